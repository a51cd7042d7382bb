"""Uncompressed chunks, with the same bytes as Zarr's but without its three copies.

Other threads must keep the GPU busy meanwhile, so no step here may hold the GIL for long.
`google_crc32c` releases it only for a `bytes` object of 1 MB or more, never for an array.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import google_crc32c
import numpy as np

from eclad_rapids._files import replacing

_PART_BYTES = 2**20
_CHECKSUM_OF_WHOLE = 0x48674BC7  # the CRC-32C of any bytes that end in their own CRC-32C


def write_plain_chunk(path: Path, pieces: Sequence[np.ndarray], dtype: np.dtype) -> None:
    """Write consecutive rows as one chunk, followed by its checksum."""
    with replacing(path) as partial, partial.open("wb+") as file:
        for piece in pieces:
            file.write(np.ascontiguousarray(piece, dtype.newbyteorder("<")).data)
        file.write(_checksum(file).to_bytes(4, "little"))


def read_plain_chunk(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Read a chunk, and raise ValueError if it fails its checksum."""
    with path.open("rb") as file:
        if _checksum(file) != _CHECKSUM_OF_WHOLE:
            raise ValueError(path)
        file.seek(0)
        return np.fromfile(file, dtype.newbyteorder("<"), math.prod(shape)).reshape(shape)


def map_plain_chunk(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """As `read_plain_chunk`, but return a view of the system's file cache in place of a copy.

    This is for a CPU worker alone. It has one block in flight, so no thread waits while the
    checksum holds the GIL, and its run holds the lock, so nobody deletes the file.
    """
    content = np.asarray(np.memmap(path, np.uint8, mode="c"))
    if google_crc32c.value(content) != _CHECKSUM_OF_WHOLE:
        raise ValueError(path)
    return content[:-4].view(dtype.newbyteorder("<")).reshape(shape)


def _checksum(file: BinaryIO) -> int:
    """Return a whole file's CRC-32C. Reading makes `bytes` without the GIL, unlike `tobytes`."""
    file.seek(0)
    checksum = 0
    while part := file.read(_PART_BYTES):
        checksum = google_crc32c.extend(checksum, part)
    return checksum
