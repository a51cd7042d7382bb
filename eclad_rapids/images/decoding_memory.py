"""A limit on the memory that a process's threads spend on decoding at one time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from eclad_rapids.images.decoding import MAX_IMAGE_PIXELS

DECODING_LIMIT = 16 * MAX_IMAGE_PIXELS  # bytes, enough for the largest image that is allowed

_room_freed = threading.Condition()
_bytes_in_use = 0


@contextmanager
def room_to_decode(size: int) -> Iterator[None]:
    """Wait until `size` bytes fit within the limit, and hold them for the block."""
    global _bytes_in_use
    with _room_freed:
        _room_freed.wait_for(lambda: _bytes_in_use == 0 or _bytes_in_use + size <= DECODING_LIMIT)
        _bytes_in_use += size
    try:
        yield
    finally:
        with _room_freed:
            _bytes_in_use -= size
            _room_freed.notify_all()
