"""Files that end in their own CRC-32C, as Zarr's chunks and the journal's records do.

Other threads must keep the GPU busy meanwhile, so no step here may hold the GIL for long.
`google_crc32c` releases it only for a `bytes` object of 1 MB or more, never for an array.
"""

from pathlib import Path
from typing import BinaryIO

import google_crc32c

CHECKSUM_BYTES = 4
CHECKSUM_OF_WHOLE = 0x48674BC7  # the CRC-32C of any bytes that end in their own CRC-32C
_PART_BYTES = 2**20


def checksum(file: BinaryIO) -> int:
    """Return a whole file's CRC-32C.

    It reads the file, since that makes `bytes` without the GIL and an array's `tobytes` does not.
    """
    file.seek(0)
    value = 0
    while part := file.read(_PART_BYTES):
        value = google_crc32c.extend(value, part)
    return value


def append_checksum(file: BinaryIO) -> None:
    file.write(checksum(file).to_bytes(CHECKSUM_BYTES, "little"))


def is_intact(path: Path) -> bool:
    """Say whether a file exists and ends in its own checksum."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return checksum(file) == CHECKSUM_OF_WHOLE
