"""Describing a thing by its colour, size and place, which needs no reference."""

import colorsys
from typing import NamedTuple

import numpy as np

_HUES = {15: "red", 42: "orange", 70: "yellow", 165: "green", 255: "blue", 305: "purple"}
_HUES |= {340: "pink", 360: "red"}  # each up to that many degrees
_SMALL_UP_TO, _LARGE_FROM = 0.05, 0.25  # of an image
_NARROW_UP_TO = 0.2  # how far most of it lies from its middle, as a share of the side
_RIM, _ON_RIM_FROM = 0.15, 0.8
_PLACES = (
    ("in the top left corner", "at the top", "in the top right corner"),
    ("on the left", "in the middle", "on the right"),
    ("in the bottom left corner", "at the bottom", "in the bottom right corner"),
)


def colour_word(colour: np.ndarray) -> str:
    """Name an RGB colour with values from 0 to 1."""
    hue, saturation, value = colorsys.rgb_to_hsv(*colour.clip(0, 1))
    if saturation < 0.25 or value < 0.2:
        return "white" if value > 0.8 else "grey" if value > 0.35 else "dark"
    word = next(word for degrees, word in _HUES.items() if 360 * hue <= degrees)
    return "brown" if word in ("red", "orange", "yellow") and value < 0.6 else word


class Look(NamedTuple):
    """Holds what can be said of a thing without knowing what it is."""

    colour: str
    area: float
    place: str  # empty if it varies

    @classmethod
    def of(cls, masks: np.ndarray, colours: np.ndarray) -> "Look":
        """Describe a thing from its (image, y, x) masks, and its mean colour in some images."""
        places = (np.indices(masks.shape[1:]) + 0.5) / np.reshape(masks.shape[1:], (2, 1, 1))
        y, x = (np.broadcast_to(each, masks.shape)[masks] for each in places)
        thirds = [int(3 * np.median(each)) if _is_narrow(each) else None for each in (y, x)]
        row, column = (1 if third is None else third for third in thirds)
        is_placed = len(masks) > 2 and (None not in thirds or (row, column) != (1, 1))
        place = _PLACES[row][column] if is_placed else ""
        on_rim = (masks & (abs(places - 0.5) > 0.5 - _RIM).any(axis=0)).sum() / masks.sum()
        if on_rim >= _ON_RIM_FROM and not place:
            place = "near the edge"
        area = float(np.median(masks.mean(axis=(1, 2))))
        return cls(colour_word(np.median(colours, axis=0)), area, place)

    @property
    def is_small(self) -> bool:
        return self.area <= _SMALL_UP_TO

    def noun(self) -> str:
        """Return words such as "a small dark patch". What always sits in one corner is a tag."""
        if self.is_small:
            words = f"{self.colour} tag" if "corner" in self.place else f"small {self.colour} patch"
        else:
            words = (
                f"large {self.colour} area" if self.area >= _LARGE_FROM else f"{self.colour} patch"
            )
        return _with_article(words)

    def in_colour(self, word: str) -> str:
        """Add the colour to a word for a mark, if that has none."""
        if self.colour in ("grey", "brown") or {*word.split()} & {
            "black",
            "colour",
            *_HUES.values(),
        }:
            return word
        article, _, rest = word.partition(" ")
        return (
            _with_article(f"{self.colour} {rest}")
            if article in ("a", "an")
            else f"{self.colour} {word}"
        )

    def placed(self, words: str) -> str:
        return f"{words} {self.place}".rstrip()


def _is_narrow(places: np.ndarray) -> bool:
    return bool(np.quantile(abs(places - np.median(places)), 0.8) <= _NARROW_UP_TO)


def _with_article(words: str) -> str:
    return f"{'an' if words[0] in 'aeiou' else 'a'} {words}"
