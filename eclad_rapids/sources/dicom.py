"""Rendering a DICOM file as a viewer shows it. pydicom, which is optional, does the reading.

Only the pixels leave this module, so no field about a patient can reach a store or a report.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from eclad_rapids.errors import first_line

_PREAMBLE = 128
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")  # of an old file, which has no preamble
_PIXEL_FIELDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_FRAME_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_GREY_SETTINGS = ("PixelValueTransformationSequence", "FrameVOILUTSequence")
_OPTIONAL_FIELDS = (
    "RescaleSlope",
    "RescaleIntercept",
    "WindowCenter",
    "WindowWidth",
    "VOILUTFunction",
)
_FAR = 1e30  # beyond either end of any window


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
            shares = (
                _grey(values, dataset, window) if self.mode == "L" else _colour(values, dataset)
            )
        return Image.fromarray((255 * shares).round().astype(np.uint8))


def _grey(stored: np.ndarray, dataset: Any, window: tuple[float, float] | None) -> np.ndarray:
    """Rescale and window stored values, and return them from 0 for black to 1 for white."""
    from pydicom.pixels import apply_modality_lut, apply_voi, apply_windowing

    for group in (dataset[name][0] for name in _FRAME_GROUPS if dataset.get(name)):
        for settings in (group[name][0] for name in _GREY_SETTINGS if group.get(name)):
            dataset.update(settings)  # The "enhanced" kinds of file keep them there.
    for name in [name for name in _OPTIONAL_FIELDS if name in dataset and dataset[name].is_empty]:
        del dataset[name]
    values = apply_modality_lut(stored, dataset)
    if window is not None:
        low, high = window
    elif dataset.get("VOILUTSequence"):
        low, high = 0, 2 ** dataset.VOILUTSequence[0].LUTDescriptor[2] - 1
        values = apply_voi(values.round().astype(np.int64), dataset)
    elif "WindowCenter" in dataset and "WindowWidth" in dataset:
        if (width := np.ravel(dataset.WindowWidth)[0]) < 1 and "VOILUTFunction" not in dataset:
            raise ValueError(
                f"its window has a width of {width:g}; give --intensity-range LOW,HIGH"
            )
        with np.errstate(over="ignore"):  # in a sigmoid window
            low, high = apply_windowing(np.array([-_FAR, _FAR]), dataset)
            values = apply_windowing(values, dataset)
    else:
        padding = dataset.get("PixelPaddingValue")
        is_picture = stored != (np.nan if padding is None else padding)
        shown = values[is_picture] if is_picture.any() else values
        low, high = float(shown.min()), float(shown.max())
    shares = ((values.astype(np.float32) - low) / (high - low or 1)).clip(0, 1)
    return 1 - shares if dataset.PhotometricInterpretation == "MONOCHROME1" else shares


def _colour(stored: np.ndarray, dataset: Any) -> np.ndarray:
    """Return (y, x, 3) colours from 0 to 1."""
    from pydicom.pixels import apply_color_lut

    if dataset.PhotometricInterpretation != "PALETTE COLOR":
        return stored / (2**dataset.BitsStored - 1)
    colours = apply_color_lut(stored, dataset)[..., :3]
    return colours / np.iinfo(colours.dtype).max
