"""What a worker keeps on its device between passes."""

import math
import threading
from collections.abc import Hashable, Sequence

from eclad_rapids.backend.arrays import Array, namespace


def size_of(array: Array) -> int:
    """Return an array's size in bytes."""
    xp = namespace(array)
    info = xp.finfo if xp.isdtype(array.dtype, "real floating") else xp.iinfo
    return math.prod(array.shape) * info(array.dtype).bits // 8


class BlockCache:
    """A cache of arrays, of at most `capacity` bytes, that keeps the entries that came first.

    Passes cycle through the blocks, so evicting the least recently used would throw each block out
    just before it is needed. Only entries offered as `evictable` make way, and only for the other
    kind, which saves more work per byte.
    """

    def __init__(self, capacity: int) -> None:
        self._free_bytes = capacity
        self._entries: dict[Hashable, Sequence[Array]] = {}
        self._evictable: list[Hashable] = []
        self._lock = threading.RLock()

    def has_room(self, size: int) -> bool:
        return size <= self._free_bytes

    def get(self, key: Hashable) -> Sequence[Array] | None:
        return self._entries.get(key)

    def offer(self, key: Hashable, arrays: Sequence[Array], *, evictable: bool = False) -> bool:
        """Keep the arrays if there is room, and say whether there was."""
        size = sum(map(size_of, arrays))
        with self._lock:
            self.take(key)
            if not evictable:
                while self._evictable and not self.has_room(size):
                    self.take(self._evictable.pop())
            if not self.has_room(size):
                return False
            self._entries[key] = arrays
            self._free_bytes -= size
            if evictable:
                self._evictable.append(key)
        return True

    def take(self, key: Hashable) -> Sequence[Array] | None:
        """Remove an entry and return it, or None if there is none."""
        with self._lock:
            arrays = self._entries.pop(key, None)
            self._free_bytes += sum(map(size_of, arrays or ()))
        return arrays

    def shrink(self) -> bool:
        """Drop half of the bytes held, evictable entries first, and say whether any were held.

        The capacity falls too, so the cache does not grow back.
        """
        with self._lock:
            held = sum(size_of(array) for arrays in self._entries.values() for array in arrays)
            if not held:
                return False
            self._free_bytes = -math.ceil(held / 2)
            while self._free_bytes < 0:
                if self._evictable:
                    self.take(self._evictable.pop())
                else:
                    self.take(next(reversed(self._entries)))
        return True

    def clear(self) -> None:
        """Drop every entry, and accept no more."""
        with self._lock:
            self._entries.clear()
            self._free_bytes = 0
