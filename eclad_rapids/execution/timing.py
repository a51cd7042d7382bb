"""Each stage's wall time, kept in the store."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from eclad_rapids.store.group import Store


class Stopwatch:
    """A timer that adds each stage's seconds to those of earlier attempts, in the store.

    If the process is killed outright, the time of the stage that was running is lost.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = dict(self._store.attributes.get("seconds", {}))
            seconds[name] = round(seconds.get(name, 0) + time.perf_counter() - start, 3)
            with suppress(OSError):  # A full disk must not hide an error that the stage raised.
                self._store.update(seconds=seconds)
