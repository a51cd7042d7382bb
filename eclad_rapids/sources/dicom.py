"""Rendering a DICOM file as a viewer shows it. pydicom, which is optional, does the reading.

Only the pixels leave this module, so no field about a patient can reach a store or a report.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import BinaryIO

import numpy as np
from PIL import Image

from eclad_rapids.errors import first_line
from eclad_rapids.sources.dicom_shades import colour_shader, grey_shader

_PREAMBLE = 128
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")  # of an old file, which has no preamble
_PIXEL_FIELDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_BAND_PIXELS = 1 << 18  # that are rendered at a time, in floats


def is_dicom(file: BinaryIO) -> bool:
    """Say whether an open file starts as DICOM does, and rewind it."""
    start = file.read(_PREAMBLE + 4)
    file.seek(0)
    return start[_PREAMBLE:] == b"DICM" or (start[:2] in _FIRST_GROUPS and start[2:4] < b"\x20")


@contextmanager
def _as_value_error() -> Iterator[None]:
    """Give the many error types of pydicom and its codecs one type, which `reading` reports."""
    try:
        yield
    except (MemoryError, ValueError):
        raise
    except Exception as error:
        raise ValueError(f"its DICOM data cannot be decoded ({first_line(error)})") from error


class DicomHeader(Image.Image):
    """A DICOM file that is not decoded yet. It has a size and a mode, as Pillow's files do."""

    format = "DICOM"

    def __init__(self, file: BinaryIO) -> None:
        if find_spec("pydicom") is None:
            raise ValueError("it is DICOM, which needs `pip install 'eclad-rapids[dicom]'`")
        import pydicom

        super().__init__()
        with _as_value_error():
            self._dataset = dataset = pydicom.dcmread(file, defer_size="64 KB", force=True)
            if not any(name in dataset for name in _PIXEL_FIELDS):
                raise ValueError("it is a DICOM file with no pixels, or one that was cut short")
            self.n_frames = int(dataset.get("NumberOfFrames") or 1)
            self._size = (int(dataset.Columns), int(dataset.Rows))
            self._mode = "L" if dataset.PhotometricInterpretation.startswith("MONO") else "RGB"

    def rendered(self, window: tuple[float, float] | None) -> Image.Image:
        """Return the picture in 8 bits. `window` has black and white, in place of the file's."""
        from pydicom import uid

        dataset = self._dataset
        if "TransferSyntaxUID" not in dataset.file_meta:
            is_implicit, is_little = dataset.original_encoding
            explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
            syntax = uid.ImplicitVRLittleEndian if is_implicit else explicit
            dataset.file_meta.TransferSyntaxUID = syntax
        with _as_value_error():
            values = dataset.pixel_array
            if values.shape[:2] != self.size[::-1] or values.ndim > 2 + (self.mode == "RGB"):
                raise ValueError("it has several frames, and each needs a file of its own")
            bands = np.array_split(values, 1 + values.size // _BAND_PIXELS)
            shade = (
                grey_shader(dataset, bands, window) if self.mode == "L" else colour_shader(dataset)
            )
            if values.ndim == 2 and values.itemsize <= 2:  # A table of all stored values is faster.
                unsigned = f"u{values.itemsize}"
                table = _levels(
                    shade(np.arange(256**values.itemsize, dtype=unsigned).astype(values.dtype))
                )
                shown = [table[band.astype(unsigned)] for band in bands]
            else:
                shown = [_levels(shade(band)) for band in bands]
        return Image.fromarray(np.concatenate(shown))


def _levels(shares: np.ndarray) -> np.ndarray:
    return (255 * np.nan_to_num(shares).clip(0, 1)).round().astype(np.uint8)
