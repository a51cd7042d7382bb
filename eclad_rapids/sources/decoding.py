"""Decoding image files into upright pictures, as a viewer shows them."""

import hashlib
import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from eclad_rapids.errors import InputError, RunError, first_line
from eclad_rapids.sources.dicom import DicomHeader, is_dicom
from eclad_rapids.sources.preprocessing import Preprocessing

MAX_IMAGE_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF")
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B")  # Pillow's modes for grey of over 8 bits

IntensityRange = tuple[float, float] | None
# What a process's threads may spend on decoding at one time.
DECODING_LIMIT = 16 * MAX_IMAGE_PIXELS  # bytes, enough for the largest image that is allowed

_room_freed = threading.Condition()
_bytes_in_use = 0


def digest(content: bytes) -> int:
    """Return a 64-bit hash, which tells whether an image has changed."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn whatever goes wrong while reading an image into a message that names it."""
    try:
        yield
    except MemoryError as error:
        raise RunError(
            f"Out of memory while reading the image {name}. Free some memory, or shrink the image."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is damaged or not in a supported format" if unknown else first_line(error)
        raise InputError(
            f"Cannot read the image {name}: {cause}. Repair, convert or remove it."
        ) from error


def open_header(file: BinaryIO) -> Image.Image:
    """Open a picture without decoding its pixels, and refuse one that is too large."""
    picture = DicomHeader(file) if is_dicom(file) else Image.open(file, formats=_FORMATS)
    if picture.width * picture.height > MAX_IMAGE_PIXELS:
        raise ValueError(
            f"at {picture.width} × {picture.height} it is over the limit of "
            f"{MAX_IMAGE_PIXELS:,} pixels"
        )
    return picture


def has_dicom_header(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return is_dicom(file)
    return False


def has_image_header(path: Path) -> bool:
    with suppress(InputError), reading(path), path.open("rb") as file:
        return open_header(file) is not None
    return False


def decode(content: bytes, intensity_range: IntensityRange = None) -> Image.Image:
    """Decode one upright picture, in the mode in which it was saved."""
    return decode_pixels(open_header(io.BytesIO(content)), intensity_range)


def decode_pixels(picture: Image.Image, intensity_range: IntensityRange) -> Image.Image:
    """Decode a picture from `open_header`, and turn it upright.

    An `intensity_range` is a DICOM file's window. It rules out 16-bit colour, which Pillow would
    reduce to 8 bits.
    """
    # A camera's MPO holds the photograph first, and then its previews.
    if picture.format != "MPO" and getattr(picture, "n_frames", 1) > 1:
        raise ValueError("it has several pages or frames, and each needs a file of its own")
    if isinstance(picture, DicomHeader):
        return picture.rendered(intensity_range)
    has_16_bits = re.search(";16[BLN]", str(getattr(picture, "tile", "")))
    if intensity_range and has_16_bits and picture.mode not in _DEEP_MODES:
        raise ValueError("16-bit colour is read at 8 bits, so --intensity-range cannot apply")
    ImageOps.exif_transpose(picture, in_place=True)
    if picture.format == "PPM" and picture.mode == "I":
        return Image.fromarray(np.asarray(picture).astype(np.uint16))
    return picture


def decoding_bytes(header: Image.Image) -> int:
    """Estimate the memory that decoding and preparing a picture takes at its peak."""
    # Pillow holds 4 bytes a pixel. Rotating adds one copy; flattening or rescaling adds three.
    is_rescaled = header.mode in _DEEP_MODES or isinstance(header, DicomHeader)
    copies = 4 if is_rescaled or header.has_transparency_data else 2
    return 4 * copies * header.width * header.height


def flatten(picture: Image.Image, *, over_white: bool = True) -> Image.Image:
    """Convert to RGB or to grey of the same depth, with transparency over white or dropped."""
    if picture.mode in _DEEP_MODES:
        return picture
    if picture.has_transparency_data and over_white:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")


def read_picture(path: Path, intensity_range: IntensityRange = None) -> Image.Image:
    """Decode a file, in the mode in which it was saved."""
    with reading(path):
        return decode(path.read_bytes(), intensity_range)


def for_display(picture: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """Return a flattened picture at its own size, as (y, x, 3) uint8."""
    if picture.mode in _DEEP_MODES:
        picture = Image.fromarray(preprocessing.deep_levels(picture).round().astype(np.uint8))
    return np.asarray(picture.convert("RGB"))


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
