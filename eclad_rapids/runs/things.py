"""The *things* that an audit has found in a sample of the images, and their outlines.

A thing is a part of the data such as a forest, a burnt-in mark, or a suspect that the user gave.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from eclad_rapids.store.group import Store

PART, MARK, SUSPECT = THING_KINDS = ("part", "mark", "suspect")
SUBJECT, FOREIGN, UNKNOWN = ("subject", "foreign", "unknown")
"""A thing is what its class is named after, or something else, or that cannot be told."""

USED, MISSING = "used", "missing"
"""What became of an audit's references, unless the user chose to have none."""

GRID = 64  # Outlines have this many cells on each side of the model's input.
WITHIN_FROM = 0.5  # the share of one outline in another, from which both may be one thing
TINY_BELOW = 0.015  # of an image. Such an outline often marks only a thing's edge, or beside it.
OUTLINE_BYTES = GRID**2 // 8
_ALIKE_SIZES = 6
_SMALLEST = 0.01  # of an image, for an outline around a thing however tiny
_ARRAYS = ("outlined_image", "outline", "searched_image")


def packed(masks: np.ndarray) -> np.ndarray:
    """Turn boolean (..., GRID, GRID) masks into rows of bytes."""
    return np.packbits(masks.reshape(*masks.shape[:-2], GRID**2), axis=-1)


def unpacked(rows: np.ndarray) -> np.ndarray:
    return np.unpackbits(rows, axis=-1).reshape(*rows.shape[:-1], GRID, GRID).view(bool)


class Outlines(NamedTuple):
    """Holds where something is in the images that have it."""

    images: np.ndarray  # their sorted positions in the run
    rows: np.ndarray  # (image, OUTLINE_BYTES)

    @classmethod
    def of(cls, images: np.ndarray, masks: np.ndarray) -> "Outlines":
        """Keep those of some images whose boolean masks mark anything."""
        return cls.joined([cls(images[has := masks.any(axis=(1, 2))], packed(masks[has]))])

    @classmethod
    def joined(cls, parts: Iterable["Outlines"]) -> "Outlines":
        """Return the union."""
        every = [cls(np.zeros(0, int), np.zeros((0, OUTLINE_BYTES), np.uint8)), *parts]
        images, places = np.unique(np.concatenate([p.images for p in every]), return_inverse=True)
        rows = np.zeros((len(images), OUTLINE_BYTES), np.uint8)
        np.bitwise_or.at(rows, places, np.concatenate([part.rows for part in every]))
        return cls(images, rows)

    def at(self, images: Any) -> np.ndarray:
        """Return the rows of any images. They are blank for those that lack it."""
        found, has = np.zeros((len(images), OUTLINE_BYTES), np.uint8), np.isin(images, self.images)
        found[has] = self.rows[np.searchsorted(self.images, np.asarray(images)[has])]
        return found

    @property
    def areas(self) -> np.ndarray:
        """The share of each image that it covers."""
        return np.bitwise_count(self.rows).sum(axis=1) / GRID**2

    def away_from(self, other: "Outlines", cells: int) -> "Outlines":
        """Leave out what lies within some cells of another."""
        near = ndimage.maximum_filter(unpacked(other.at(self.images)), 2 * cells + 1, axes=(1, 2))
        return Outlines.of(self.images, unpacked(self.rows) & ~near)

    def share_within(self, other: "Outlines", among: np.ndarray) -> float:
        """Return how much of it lies in another, in those of its images that are `among` some."""
        is_among = np.isin(self.images, among)
        own = self.rows[is_among]
        shared = np.bitwise_count(own & other.at(self.images[is_among])).sum()
        return float(shared / max(1, np.bitwise_count(own).sum()))


def cause_id(kind: str, name: str) -> str:
    """Return the id of the finding on one class or column, such as `colour:rust`.

    What would end an item of a flag's list, or a command in a sentence, is written as in a URL.
    """
    return f"{kind}:" + re.sub(r"[%,=`]|\s", lambda found: f"%{ord(found[0]):02X}", name)


def thing_key(kind: str, words: str) -> str:
    """Return a key such as `part-forest`. It goes by the name, and so holds in later runs."""
    return "-".join([kind, *re.findall(r"\w+", re.sub(r"^(an?|the) ", "", words.lower()))])


@dataclass(frozen=True, kw_only=True)
class Thing:
    """Describes one thing. Its tests have its `key` as their edit."""

    kind: str
    target: int | None  # the position of the class that it goes with; a suspect has none
    role: str
    outlines: Outlines = field(repr=False)
    searched: np.ndarray = field(repr=False)  # the positions of the images in which it was sought
    id: str = ""
    name: str = ""
    members: tuple[str, ...] = ()  # the ids of the things that it is the union of
    meaning: np.ndarray | None = field(default=None, repr=False)  # only until it has a name

    @property
    def key(self) -> str:
        return self.id.partition(":")[0]

    @property
    def area(self) -> float:
        """The share of an image that it typically covers."""
        return float(np.median(self.outlines.areas)) if len(self.outlines.images) else 0

    @property
    def is_held(self) -> np.ndarray:
        """Flags the `searched` images that have it. A stray bit of a large part does not count."""
        is_enough = self.outlines.areas >= (self.area / 4 if self.kind == PART else 0)
        return np.isin(self.searched, self.outlines.images[is_enough])

    def overlaps(self, other: "Thing") -> list[float]:
        """Return how much of each of the two lies in the other, where that one was sought."""
        both = ((self, other), (other, self))
        return [a.outlines.share_within(b.outlines, b.searched) for a, b in both]

    def has_size_of(self, other: "Thing") -> bool:
        small, large = sorted((self.area, other.area))
        return max(small, _SMALLEST) * _ALIKE_SIZES >= large

    def lies_like(self, other: "Thing") -> bool:
        """Say whether two outlines may be of one thing. A tag on a wall is not the wall."""
        return self.has_size_of(other) and max(self.overlaps(other)) >= WITHIN_FROM

    def moved_to(self, old: np.ndarray, new: np.ndarray) -> "Thing":
        """Keep what is known of the images at the `old` positions, and give them `new` ones."""
        order = np.argsort(new)
        rows = self.outlines.at(old[order])
        outlines = Outlines(new[order][has := rows.any(axis=1)], rows[has])
        return replace(self, outlines=outlines, searched=np.sort(new[np.isin(old, self.searched)]))

    def record(self) -> dict[str, Any]:
        """Return what a store's attributes hold of it."""
        sizes = {"outlined": len(self.outlines.images), "searched": len(self.searched)}
        names = ("kind", "target", "role", "id", "name", "members")
        return {name: getattr(self, name) for name in names} | sizes


def thing_arrays(things: Iterable[Thing]) -> dict[str, np.ndarray]:
    """Return the arrays that go with the things' records, in which they follow each other."""
    parts = [(*thing.outlines, thing.searched) for thing in things]
    return dict(zip(_ARRAYS, map(np.concatenate, zip(*parts, strict=True)), strict=False))


def things_from(records: list[dict[str, Any]], arrays: Mapping[str, np.ndarray]) -> list[Thing]:
    things, outlined, searched = [], 0, 0
    for record in records:
        fields: dict[str, Any] = dict(record, members=tuple(record["members"]))
        rows = slice(outlined, outlined := outlined + fields.pop("outlined"))
        sought = slice(searched, searched := searched + record["searched"])
        fields["searched"] = arrays["searched_image"][sought]
        outlines = Outlines(arrays["outlined_image"][rows], arrays["outline"][rows])
        things.append(Thing(outlines=outlines, **fields))
    return things


def read_things(store: Store) -> list[Thing]:
    """Read the things of a store's audit, if it has any."""
    if not (records := (store.attributes.get("audit") or {}).get("things")):
        return []
    return things_from(records, {name: store.read(f"audit/{name}") for name in _ARRAYS})
