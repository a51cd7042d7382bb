"""A limit on the memory that a process's threads spend on decoding at one time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from eclad_rapids.images.decoding import MAX_IMAGE_PIXELS

DECODING_LIMIT = 16 * MAX_IMAGE_PIXELS  # bytes, enough for the largest image that is allowed

_changed = threading.Condition()
_in_use = 0


@contextmanager
def room_to_decode(size: int) -> Iterator[None]:
    """Wait until that many bytes fit within the limit, and hold them for the block."""
    global _in_use
    with _changed:
        _changed.wait_for(lambda: _in_use == 0 or _in_use + size <= DECODING_LIMIT)
        _in_use += size
    try:
        yield
    finally:
        with _changed:
            _in_use -= size
            _changed.notify_all()
