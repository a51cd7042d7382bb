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
        self._evictable: list[Hashable] = []
        self._lock = threading.RLock()

    def has_room(self, size: int) -> bool:
        return size <= self._room

    def get(self, key: Hashable) -> Sequence[Array] | None:
        return self._entries.get(key)

    def offer(self, key: Hashable, arrays: Sequence[Array], *, evictable: bool = False) -> bool:
        """Keep the arrays if there is room, and say whether there was."""
        size = sum(map(size_of, arrays))
        with self._lock:
            self.take(key)
            while self._evictable and not (evictable or self.has_room(size)):
                self.take(self._evictable.pop())
            if not self.has_room(size):
                return False
            self._entries[key] = arrays
            self._room -= size
            if evictable:
                self._evictable.append(key)
        return True

    def take(self, key: Hashable) -> Sequence[Array] | None:
        with self._lock:
            arrays = self._entries.pop(key, None)
            self._room += sum(map(size_of, arrays or ()))
        return arrays

    def shrink(self) -> bool:
        """Give up half of what is held, for good, bulky entries first. Say whether any was held."""
        with self._lock:
            held = sum(size_of(array) for arrays in self._entries.values() for array in arrays)
            if not held:
                return False
            self._room = -math.ceil(held / 2)
            while self._room < 0:
                self.take(
                    self._evictable.pop() if self._evictable else next(reversed(self._entries))
                )
        return True

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._room = 0
