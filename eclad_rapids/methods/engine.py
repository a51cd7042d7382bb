"""A network on a device, run in batches that shrink when memory runs out."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch import nn

from eclad_rapids._fallbacks import report_fallback
from eclad_rapids.backend.device import OUT_OF_MEMORY, Device
from eclad_rapids.errors import InputError, RunError
from eclad_rapids.methods.plan import Plan
from eclad_rapids.models.network import ForwardPass, Network

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound="Batching")


class Located(NamedTuple):
    """A run's concepts in some images. These are host arrays."""

    predicted: np.ndarray  # (image, 2): the top output and its probability
    regions: np.ndarray  # (image, y, x) labels, or (image, concept, y, x) masks
    counts: np.ndarray  # (image, concept)
    sums: np.ndarray | None  # of the sensitivities, (image, concept, class), if the method has any


def on_device(step: Callable[Concatenate[E, P], T]) -> Callable[Concatenate[E, P], T]:
    """Make a method run through `Batching.retrying`."""

    @wraps(step)
    def guarded(engine: E, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return engine.retrying(lambda: step(engine, *args, **kwargs))

    return guarded


class Batching:
    """A device and a batch size. `free_memory` gives some memory up, and says whether it could."""

    def __init__(
        self, device: Device, batch_size: int, free_memory: Callable[[], bool] = lambda: False
    ) -> None:
        self.device = device
        self.batch_size = batch_size
        self._free_memory = free_memory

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
        # The cache goes first: small batches would slow every block, and free far less.
        if self._free_memory():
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


class BaseEngine(Batching):
    def __init__(
        self,
        module: nn.Module,
        plan: Plan,
        device: Device,
        batch_size: int,
        free_memory: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__(device, batch_size, free_memory)
        self.plan = plan
        with device.computing():
            self.network = Network(
                module,
                plan.layers,
                plan.class_outputs,
                plan.settings.target,
                plan.preprocessing,
                device.torch,
                plan.settings.precision,
                plan.head,
            )

    def checked_predictions(self, forward: ForwardPass) -> np.ndarray:
        """This waits for the device."""
        return self.predictions(outcomes(forward).cpu().numpy())

    def predictions(self, outcomes: np.ndarray) -> np.ndarray:
        """Return each image's top output and its probability, if every value is finite."""
        is_finite = outcomes[:, :-2].all(axis=0)
        if not is_finite.all():
            places = [f"The layer {layer.name}" for layer in self.plan.layers] + ["The model"]
            raise InputError(
                f"{places[is_finite.argmin()]} gives NaN or infinite values. "
                "Check the weights, the images, and --mean and --std."
            )
        return outcomes[:, -2:]


def outcomes(forward: ForwardPass) -> torch.Tensor:
    """Make a row per image: which layers and logits are finite, the top output, its confidence."""
    sums = [tensor.flatten(1).sum(dim=1) for tensor in (*forward.activations, forward.logits)]
    top = forward.logits.argmax(dim=1, keepdim=True)
    return torch.cat([torch.stack(sums, dim=1).isfinite(), top, forward.confidence[:, None]], dim=1)


def finite_gradients(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError(
            "The model's gradients are NaN or infinite, as those of a square root at zero are. "
            "Fix the model, or choose --layers after that operation."
        )
    return values


def located_by_masks(predicted: Sequence[np.ndarray], masks: np.ndarray) -> Located:
    counts = np.count_nonzero(masks, axis=(2, 3))
    return Located(np.concatenate(predicted), masks.view(np.uint8), counts, None)
