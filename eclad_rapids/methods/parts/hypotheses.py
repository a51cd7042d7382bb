"""Joining parts into the things that go with a class, and telling which of them are its subject."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage, stats
from scipy.sparse.csgraph import connected_components

from eclad_rapids.runs.things import GRID

_MAX_PARTS, _MAX_MARKS = 4, 2
MAX_PER_CLASS = _MAX_PARTS + _MAX_MARKS
_PRESENT_FROM = 0.01  # of an image
# These only choose what to test, and so raise no alarm.
_PART_CHANCE, _THING_CHANCE, _KIND_CHANCE = 0.05, 0.01, 0.25
_ODDS = 1.5  # how much commoner a part must be in its class
_ALIKE_FROM, _TOGETHER_FROM, _ONE_KIND_FROM = 0.7, 0.65, 0.8

_KNOWN_FROM = 0.035  # how well a class's words must fit its best part
_OF_BEST_WORD, _OF_BEST_PART, _LEAST_OF_BEST_PART = 0.72, 0.55, 0.42


def lean(has: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Return the chance that a thing is so much commoner in a class by luck, by Fisher's test.

    `has` is (image, thing). `sides` is (view, image), and says which images are of the class by
    their labels and by the model's answers. The view with the lower chance counts.
    """
    inside, total, sizes = sides.astype(int) @ has, has.sum(axis=0), sides.sum(axis=1)[:, None]
    chances = stats.hypergeom.sf(inside - 1, len(has), total, sizes)
    is_commoner = inside * (len(has) - sizes) > _ODDS * (total - inside) * sizes
    return np.where(is_commoner, chances, 1).min(axis=0)


@dataclass(frozen=True)
class Parts:
    """Holds the parts of some images."""

    labels: np.ndarray  # (image, GRID, GRID)
    count: int

    @cached_property
    def areas(self) -> np.ndarray:
        """The (image, part) shares. Labels beyond `count` belong to no part."""
        counts = [np.bincount(each.ravel(), minlength=self.count) for each in self.labels]
        return np.array([each[: self.count] for each in counts]) / GRID**2

    @property
    def has(self) -> np.ndarray:
        return self.areas >= _PRESENT_FROM

    def masks(self, parts: np.ndarray) -> np.ndarray:
        """Return the union of some parts. It is blank where an image has only a stray bit."""
        areas = self.areas[:, parts].sum(axis=1)
        typical = np.quantile(areas[areas > 0], 0.75) if areas.any() else 0
        return np.isin(self.labels, parts) & (areas >= typical / 4)[:, None, None]


def subject_parts(
    class_fits: np.ndarray, word_fits: np.ndarray, is_common: np.ndarray
) -> np.ndarray:
    """Flag the parts that a class's words describe, from each part's fits. There may be none.

    The words must fit one of the class's common parts about as well as any word does. They also
    fit the subject's surroundings a little, so the others are measured against that best part.
    """
    leads = class_fits >= _OF_BEST_WORD * word_fits.max(axis=1)
    peak = class_fits[is_common & leads].max(initial=0)
    needed = peak * np.where(leads, _LEAST_OF_BEST_PART, _OF_BEST_PART)
    return (class_fits >= needed) & (peak >= _KNOWN_FROM)


def leaning_things(
    parts: Parts, word_fits: np.ndarray, sides: np.ndarray, is_subject: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the masks of the things besides the subject that go with a class, the surest first.

    Parts are one thing if the same words fit them, or if similar ones do and they occur together.
    """
    profiles = word_fits - word_fits.mean(axis=0)
    profiles /= np.linalg.norm(profiles, axis=1, keepdims=True).clip(1e-9)
    alike, has = profiles @ profiles.T, parts.has.astype(int)
    both = has.T @ has
    together = both / (both.diagonal() + both.diagonal()[:, None] - both).clip(1)
    is_joined = (alike >= _ALIKE_FROM) | ((together >= _TOGETHER_FROM) & (alike >= _ALIKE_FROM / 2))
    is_leaning = (lean(parts.has, sides) < _PART_CHANCE) & ~is_subject
    count, numbers = connected_components(is_joined[is_leaning][:, is_leaning])
    things = []
    for members in (np.flatnonzero(is_leaning)[numbers == number] for number in range(count)):
        similar = (alike[members].max(axis=0) >= _ALIKE_FROM) & ~is_leaning & ~is_subject
        things.append(parts.masks(_grown(parts, members, np.flatnonzero(similar), sides)))
    chances = [lean(np.c_[masks.any(axis=(1, 2))], sides)[0] for masks in things]
    yield from (things[i] for i in np.argsort(chances)[:_MAX_PARTS] if chances[i] < _THING_CHANCE)


def _grown(parts: Parts, members: np.ndarray, others: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Add the parts that are too rare to lean on their own, unless they weaken the lean."""
    for part in others:
        areas = parts.areas[:, members].sum(axis=1)
        has = np.c_[areas, areas + parts.areas[:, part]] >= _PRESENT_FROM
        before, after = lean(has, sides)
        members = np.append(members, part) if after <= before else members
    return members


def leaning_marks(kinds: Parts, likeness: np.ndarray, sides: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the masks of the marks that are commoner in a class, however rare, the surest first.

    A scanner's lettering on every image must not hide the calipers on some. So kinds are one mark
    only if their (kind, kind) `likeness` is high, or if one nearly always touches the other.
    """
    has = kinds.areas > 0
    cells = kinds.labels[:, None] == np.arange(kinds.count)[:, None, None]
    near = ndimage.maximum_filter(cells, (1, 1, 3, 3)).reshape(*has.shape, -1)
    touches = (cells.reshape(near.shape) @ near.mT).sum(axis=0) / has.sum(axis=0).clip(1)[:, None]
    is_joined = (likeness >= _ONE_KIND_FROM) | (touches >= _TOGETHER_FROM)
    leaning = np.flatnonzero(lean(has, sides) < _KIND_CHANCE)
    count, numbers = connected_components(is_joined[leaning][:, leaning], directed=False)
    marks = [np.isin(kinds.labels, leaning[numbers == number]) for number in range(count)]
    marks.sort(key=lambda masks: lean(np.c_[masks.any(axis=(1, 2))], sides)[0])
    yield from marks[:_MAX_MARKS]
