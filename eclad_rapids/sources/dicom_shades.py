"""From a DICOM file's stored values to shades, as part 3 of the standard says in C.7.6.3 and C.11.

Tables and windows are applied here. pydicom's own steps wrap around in tables of 8 bits, refuse
those of 12, and need a field that files of floats lack.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

Shader = Callable[[np.ndarray], np.ndarray]
"""Turns stored values into shades, from 0 for black to 1 for white. They may overshoot."""

_FRAME_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_GREY_SETTINGS = ("PixelValueTransformationSequence", "FrameVOILUTSequence")
_COLOURS = ("Red", "Green", "Blue")


class _Table(NamedTuple):
    """Holds a lookup table. Values beyond either end get that end's entry."""

    entries: np.ndarray
    first: int  # the value that gets the first entry
    white: int

    @classmethod
    def read(cls, descriptor: Sequence[int], data: Any, dataset: Any) -> "_Table":
        count, first, bits = descriptor
        count = count % 2**16 or 2**16
        if isinstance(data, bytes):
            data = np.frombuffer(data, "<u2" if dataset.original_encoding[1] else ">u2")
        words = np.atleast_1d(data).astype("<u2")
        # Entries of 8 bits are packed two to a word, or each fill one.
        entries = (words.view("u1") if bits <= 8 and len(words) < count else words)[:count]
        if len(entries) < count:
            raise ValueError(f"a lookup table in it has {len(entries)} of its {count} entries")
        if first >= 2**15 and dataset.get("PixelRepresentation"):  # It was saved without its sign.
            first -= 2**16
        return cls(entries, first, 2 ** max(bits, int(entries.max()).bit_length()) - 1)

    @classmethod
    def named(cls, dataset: Any, sequence: str) -> "_Table | None":
        items = dataset.get(sequence)
        return cls.read(items[0].LUTDescriptor, items[0].LUTData, dataset) if items else None

    def look_up(self, values: np.ndarray) -> np.ndarray:
        places = np.nan_to_num(values.astype(float) - self.first).clip(0, len(self.entries) - 1)
        return self.entries[places.round().astype(np.intp)].astype(float)


def _number(dataset: Any, name: str) -> float | None:
    """Return a field's first number, or None if it is missing or empty."""
    return None if dataset.get(name) in (None, "") else float(np.ravel(dataset.get(name))[0])


def _code(dataset: Any, name: str) -> str:
    """Return a field that names a choice, without the spaces and lower case of some scanners."""
    return str(dataset.get(name) or "").strip().upper()


def grey_shader(
    dataset: Any, bands: Sequence[np.ndarray], window: tuple[float, float] | None
) -> Shader:
    """Rescale, window and present the values of a picture, which comes in `bands` of rows."""
    for group in (dataset[name][0] for name in _FRAME_GROUPS if dataset.get(name)):
        for settings in (group[name][0] for name in _GREY_SETTINGS if group.get(name)):
            dataset.update(settings)  # The "enhanced" kinds of file keep them there.
    rescale = _rescaler(dataset)
    shade = _stretched(*window) if window else _own_window(dataset)
    shade = shade or _stretched(*_range_of(dataset, bands, rescale))
    presentation = _Table.named(dataset, "PresentationLUTSequence")
    # A file may say both, and then means one inversion.
    is_inverse = dataset.PhotometricInterpretation == "MONOCHROME1"
    is_inverse = is_inverse or _code(dataset, "PresentationLUTShape") == "INVERSE"

    def shader(stored: np.ndarray) -> np.ndarray:
        shares = shade(rescale(stored))
        if presentation is not None:
            last = len(presentation.entries) - 1
            shares = presentation.look_up(shares * last) / presentation.white
        return 1 - shares if is_inverse else shares

    return shader


def _rescaler(dataset: Any) -> Shader:
    """Return the step from stored values to the modality's, such as Hounsfield units."""
    if (table := _Table.named(dataset, "ModalityLUTSequence")) is not None:
        return table.look_up
    slope, intercept = (_number(dataset, name) for name in ("RescaleSlope", "RescaleIntercept"))
    return lambda stored: stored.astype(float) * (slope or 1) + (intercept or 0)


def _stretched(low: float, high: float) -> Shader:
    return lambda values: (values - low) / (high - low) if high > low else np.sign(values - low)


def _own_window(dataset: Any) -> Shader | None:
    """Return the first table or window that a file proposes, if it has one."""
    if (table := _Table.named(dataset, "VOILUTSequence")) is not None:
        return lambda values: table.look_up(values) / table.white
    centre, width = (_number(dataset, name) for name in ("WindowCenter", "WindowWidth"))
    if centre is None or width is None:
        return None
    if width <= 0:
        raise ValueError(f"its window has a width of {width:g}; give --intensity-range LOW,HIGH")
    function = _code(dataset, "VOILUTFunction") or "LINEAR"
    if function == "SIGMOID":
        return lambda values: expit(4 * (values - centre) / width)
    if function not in ("LINEAR", "LINEAR_EXACT"):
        raise ValueError(f"its window is of the kind {function}; give --intensity-range LOW,HIGH")
    # The default window counts whole levels, so it ends one short. Fractions have no levels.
    has_levels = function == "LINEAR" and width >= 1 and "PixelData" in dataset
    return _stretched(centre - width / 2, centre + width / 2 - has_levels)


def _range_of(dataset: Any, bands: Sequence[np.ndarray], rescale: Shader) -> tuple[float, float]:
    """Return the lowest and the highest value that is neither padding nor NaN."""
    dtype = bands[0].dtype
    kind = {"f4": "Float", "f8": "DoubleFloat"}.get(dtype.str[1:], "")
    ends = [dataset.get(f"{kind}PixelPadding{end}") for end in ("Value", "RangeLimit")]
    # The cast gives a sign to a value that was saved without one.
    padding = np.array([end for end in ends if isinstance(end, int | float)]).astype(dtype)
    low, high = np.inf, -np.inf
    for band in bands:
        is_shown = np.isfinite(band)
        if len(padding):
            is_shown &= ~((band >= padding.min()) & (band <= padding.max()))
        values = rescale(band[is_shown])
        low, high = values.min(initial=low), values.max(initial=high)
    return (low, high) if low <= high else (np.inf, np.inf)


def colour_shader(dataset: Any) -> Shader:
    """Return the step to (..., 3) colours, from a palette's positions or from stored colours."""
    from pydicom.pixels import apply_color_lut

    if dataset.PhotometricInterpretation != "PALETTE COLOR":
        return lambda stored: stored / (2**dataset.BitsStored - 1)
    descriptor = dataset.RedPaletteColorLookupTableDescriptor
    if "RedPaletteColorLookupTableData" not in dataset:  # pydicom expands a segmented palette.
        return lambda stored: apply_color_lut(stored, dataset)[..., :3] / (2 ** descriptor[2] - 1)
    data = (dataset[f"{colour}PaletteColorLookupTableData"].value for colour in _COLOURS)
    tables = [_Table.read(descriptor, each, dataset) for each in data]
    # Scanners declare either depth for either content, so the entries decide.
    white = 255 if max(table.entries.max() for table in tables) <= 255 else 2**16 - 1
    return lambda stored: np.stack([table.look_up(stored) for table in tables], axis=-1) / white
