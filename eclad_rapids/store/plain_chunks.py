"""Uncompressed chunks, with the same bytes as Zarr's but without its three copies."""

import math
from collections.abc import Sequence
from pathlib import Path

import google_crc32c
import numpy as np

from eclad_rapids._checksums import CHECKSUM_BYTES, CHECKSUM_OF_WHOLE, append_checksum, checksum
from eclad_rapids._files import replacing


def write_plain_chunk(path: Path, pieces: Sequence[np.ndarray], dtype: np.dtype) -> None:
    """Write consecutive rows as one chunk, followed by its checksum. The caller flushes it."""
    with replacing(path, flush=False) as partial, partial.open("wb+") as file:
        for piece in pieces:
            file.write(np.ascontiguousarray(piece, dtype.newbyteorder("<")).data)
        append_checksum(file)


def read_plain_chunk(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Read a chunk, and raise ValueError if it fails its checksum."""
    with path.open("rb") as file:
        if checksum(file) != CHECKSUM_OF_WHOLE:
            raise ValueError(path)
        file.seek(0)
        return np.fromfile(file, dtype.newbyteorder("<"), math.prod(shape)).reshape(shape)


def map_plain_chunk(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Check a chunk as `read_plain_chunk` does, and return a memory map of it, not a copy.

    This is for a CPU worker alone. It has one block in flight, so no thread waits while the
    checksum holds the GIL, and its run holds the lock, so nobody deletes the file.
    """
    content = np.asarray(np.memmap(path, np.uint8, mode="c"))
    if google_crc32c.value(content) != CHECKSUM_OF_WHOLE:
        raise ValueError(path)
    return content[:-CHECKSUM_BYTES].view(dtype.newbyteorder("<")).reshape(shape)
