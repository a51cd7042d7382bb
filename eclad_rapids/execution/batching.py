"""Running work on a device in batches that shrink when memory runs out."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from eclad_rapids._fallbacks import report_fallback
from eclad_rapids.backend.device import OUT_OF_MEMORY, Device
from eclad_rapids.errors import RunError

P = ParamSpec("P")
T = TypeVar("T")


class _HasBatching(Protocol):
    """An object whose methods `retry_on_out_of_memory` can decorate."""

    batching: "Batching"


E = TypeVar("E", bound=_HasBatching)


def retry_on_out_of_memory(step: Callable[Concatenate[E, P], T]) -> Callable[Concatenate[E, P], T]:
    """Make a method hold the device, and try again with less memory if that runs out."""

    @wraps(step)
    def guarded(owner: E, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return owner.batching.retrying(lambda: step(owner, *args, **kwargs))

    return guarded


class Batching:
    """A device, and a batch size that shrinks when memory runs out.

    `free_memory` releases some memory, and says whether it could.
    """

    def __init__(
        self, device: Device, batch_size: int, free_memory: Callable[[], bool] = lambda: False
    ) -> None:
        self.device = device
        self.batch_size = batch_size
        self.free_memory = free_memory

    def retrying(self, step: Callable[[], T]) -> T:
        """Hold the device for a step, and try it again with less memory if that runs out."""
        with self.device.computing():
            while True:
                try:
                    return step()
                except OUT_OF_MEMORY:
                    pass  # Leaving the handler frees what the traceback holds.
                self._use_less_memory()

    def _use_less_memory(self) -> None:
        # Shrink the cache first: smaller batches would slow every block, and free far less.
        if self.free_memory():
            report_fallback("memory", "Out of memory: going on with a smaller cache")
        elif self.batch_size > 1:
            self.batch_size //= 2
            self.device.slice_bytes = max(1, self.device.slice_bytes // 2)
            report_fallback("memory", f"Out of memory: going on with batches of {self.batch_size}")
        else:
            raise RunError(
                "Out of memory with a single image per batch. Free the device and run the same "
                "command again, or lower --size or --n-concepts."
            )
