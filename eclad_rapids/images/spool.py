"""A temporary file of decoded items, so that a Dataset that is read for its labels is read once."""

import shutil
import tempfile
import threading
import weakref
from typing import Any

import numpy as np

from eclad_rapids._progress import log
from eclad_rapids.images.windows import Size, Window

_SHARE_OF_DISK = 0.25  # of what is free in the folder for temporary files

Prepared = tuple[np.ndarray, Size, Window]


class Spool:
    """Keeps the first items that fit. The file has no name, and goes when this object does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._room = _SHARE_OF_DISK * shutil.disk_usage(tempfile.gettempdir()).free
        self._entries: dict[int, tuple[int, Size, Window]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A worker in another process reads the Dataset itself.

    @property
    def is_full(self) -> bool:
        return self._room < 0

    def put(self, index: int, item: Prepared) -> None:
        """Add an item. All are added before any is read."""
        pixels, size, window = item
        self._entries[index] = self._file.tell(), size, window
        np.save(self._file, pixels)
        self._room -= pixels.nbytes
        if self.is_full:
            log.info("The items after %d are read twice, for lack of room in TMPDIR", index)

    def get(self, index: int) -> Prepared | None:
        if (entry := self._entries.get(index)) is None:
            return None
        with self._lock:
            self._file.seek(entry[0])
            return np.load(self._file), *entry[1:]
