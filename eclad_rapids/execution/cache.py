"""What a worker keeps on its device between passes."""

import math
import threading
from collections.abc import Hashable, Sequence

from eclad_rapids.backend.arrays import Array, namespace


def size_of(array: Array) -> int:
    xp = namespace(array)
    info = xp.finfo if xp.isdtype(array.dtype, "real floating") else xp.iinfo
    return math.prod(array.shape) * info(array.dtype).bits // 8


class BlockCache:
    """Keeps what comes first. Passes cycle through the blocks, so evicting the least recently used
    would throw each block out just before it is needed. Only bulky entries ever make way, for
    those that save more work per byte."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: dict[Hashable, Sequence[Array]] = {}
        self._bulky: list[Hashable] = []
        self._lock = threading.RLock()

    def has_room(self, size: int) -> bool:
        return size <= self._room

    def get(self, key: Hashable) -> Sequence[Array] | None:
        return self._entries.get(key)

    def offer(self, key: Hashable, arrays: Sequence[Array], *, bulky: bool = False) -> None:
        size = sum(map(size_of, arrays))
        with self._lock:
            self.take(key)
            while self._bulky and not (bulky or self.has_room(size)):
                self.take(self._bulky.pop())
            if self.has_room(size):
                self._entries[key] = arrays
                self._room -= size
                self._bulky += [key] * bulky

    def take(self, key: Hashable) -> Sequence[Array] | None:
        with self._lock:
            arrays = self._entries.pop(key, None)
            self._room += sum(map(size_of, arrays or ()))
        return arrays

    def shut(self) -> bool:
        """Drop everything and take no more. Says whether that freed anything."""
        with self._lock:
            freed = bool(self._entries)
            self._entries.clear()
            self._room = 0
        return freed
