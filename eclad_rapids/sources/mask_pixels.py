"""Reading a mask's pixels as numbers, and counting what they hold."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd
from PIL import Image

from eclad_rapids.errors import InputError

WHITE = 255
_COLOUR = 1 << 24  # is added to a colour's 24 bits, so that none has the number of a grey
_COUNTS = ["pixels", "at_edge", "flat"]


def number_of(value: int | str) -> int:
    """Return the number of a mask's value, which may be a colour such as #ff8000."""
    text = str(value).strip()
    try:
        if text.startswith("#"):
            red, green, blue = bytes.fromhex(text[1:])
            return int(_packed(np.array([red, green, blue])))
        return int(text)
    except ValueError as error:
        raise InputError(
            f"A mask's value is a whole number, or a colour such as #ff8000, not {value!r}."
        ) from error


def is_colour(number: int) -> bool:
    return number >= _COLOUR


def value_text(number: int) -> str:
    """Write a mask's value as `number_of` reads it."""
    return f"#{number - _COLOUR:06x}" if is_colour(number) else str(number)


def _packed(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours[..., :3].astype(np.int32), -1, 0)
    return np.where((red == green) & (red == blue), red, _COLOUR | red << 16 | green << 8 | blue)


def shades_of(picture: Image.Image) -> np.ndarray:
    """Return what a mask shows, as (y, x) grey levels or colours' numbers. Transparent is 0."""
    if picture.mode == "F" or picture.mode.startswith("I"):
        values = np.where(
            np.asarray(picture) == -1, WHITE, np.asarray(picture)
        )  # Both mean "not scored".
        if not ((values >= 0) & (values < 2**16) & (values == values.round())).all():
            raise ValueError("a mask must hold whole numbers from 0 to 65,535")
        return values.astype(np.uint16)
    if picture.mode in ("L", "1"):
        return np.asarray(picture.convert("L"))
    colours = np.asarray(picture.convert("RGBA"))
    shades, opacity = _packed(colours), colours[..., 3]
    if opacity.min() == WHITE:
        return shades
    is_drawn = opacity > opacity.max() // 2
    if not shades[is_drawn].any():  # It is drawn in black on nothing.
        return WHITE * is_drawn.astype(np.uint8)
    return shades * is_drawn


def brightness_of(shades: np.ndarray) -> np.ndarray:
    """Return grey levels as they are, and for a colour its strongest channel."""
    if shades.max() < _COLOUR:
        return shades
    return np.maximum.reduce([shades >> shift & WHITE for shift in (16, 8, 0)])


@dataclass(frozen=True)
class MaskCensus:
    """Counts the pixels of some masks, with a row for each shade and position in a palette.

    `at_edge` are those on the image's border, and `flat` those that equal two neighbours.
    """

    counts: pd.DataFrame = field(default_factory=pd.DataFrame)

    @classmethod
    def of(cls, picture: Image.Image) -> Self:
        shades = shades_of(picture)
        has_palette = picture.mode == "P"
        values = np.asarray(picture) if has_palette else shades
        codes, distinct = pd.factorize(values.ravel())
        grid, shade = codes.reshape(values.shape), np.zeros(len(distinct), int)
        shade[codes] = shades.ravel()
        corner = grid[:-1, :-1]
        flat = corner[(corner == grid[1:, :-1]) & (corner == grid[:-1, 1:])]
        edge = np.concatenate([grid[0], grid[-1], grid[:, 0], grid[:, -1]])
        counts = [np.bincount(each, minlength=len(distinct)) for each in (codes, edge, flat)]
        position = distinct.astype(int) if has_palette else np.full(len(distinct), -1)
        index = pd.MultiIndex.from_arrays([shade, position], names=["shade", "position"])
        return cls(pd.DataFrame(np.column_stack(counts), index, _COUNTS))

    def __add__(self, other: "MaskCensus") -> "MaskCensus":
        if self.counts.empty or other.counts.empty:
            return other if self.counts.empty else self
        return MaskCensus(self.counts.add(other.counts, fill_value=0))

    @property
    def is_by_position(self) -> bool:
        """Whether positions in a palette are the masks' numbers.

        They are not if they only stand for greys, or if each file has a palette of its own, as
        after a PNG optimiser. Masks with no palette do not matter as long as they are empty.
        """
        pairs = self.counts.index.to_frame(index=False)
        listed, others = pairs[pairs["position"] >= 0], pairs[pairs["position"] < 0]
        if listed.empty or others["shade"].any() or not listed["position"].is_unique:
            return False
        return is_colour(listed["shade"].max()) or not listed["shade"].is_unique

    def by_value(self, *, by_position: bool) -> pd.DataFrame:
        """Return the counts for each of the masks' numbers, in order."""
        values = self.counts.index.get_level_values("position" if by_position else "shade")
        return self.counts.groupby(np.maximum(values, 0)).sum()
