"""Each stage's wall time, kept in the store."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from eclad_rapids.store.group import Store


class Stopwatch:
    """A timer of stages. With a store, it adds their seconds to those of earlier attempts.

    If the process is killed outright, the time of the stage that was running is lost.
    """

    def __init__(self, store: Store | None = None) -> None:
        self._store = store
        self.seconds: dict[str, float] = dict(store.attributes.get("seconds", {})) if store else {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = round(self.seconds.get(name, 0) + time.perf_counter() - start, 3)
            if self._store is not None:
                with suppress(OSError):  # A full disk must not hide the stage's own error.
                    self._store.update(seconds=self.seconds)
