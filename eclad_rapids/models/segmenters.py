"""Telling from its maps of a few images how a segmenter is to be read."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eclad_rapids.errors import InputError, some_of
from eclad_rapids.models.spatial_outputs import FoundMap

_BACKGROUND = re.compile(r"back ?ground|^(bg|unlabell?ed|void|none|nothing)$", re.IGNORECASE)
_FAIR_IOU, _CLEAR_LEAD = 0.3, 0.1  # that a reading needs for the masks to choose it
_POOR_IOU = 0.5
_SURE = 1.0  # the logit from which a sigmoid clearly says yes or no
_SOME = 0.1  # of the pixels


class Maps(NamedTuple):
    """Holds what a segmenter makes of some images, and what their masks say."""

    logits: np.ndarray  # (image, output, y, x)
    blank: np.ndarray  # (output, y, x), for a flat picture in the images' usual colour
    marked: np.ndarray | None  # (image, y, x): 1 on a thing, 0 on the background, and NaN on void

    def iou(self, found: np.ndarray) -> float:
        """Compare some (image, y, x) regions with the masks. Without masks that gives 0."""
        if self.marked is None:
            return 0.0
        is_marked, is_scored = self.marked == 1, ~np.isnan(self.marked)
        return float((found & is_marked).sum() / max(1, ((found | is_marked) & is_scored).sum()))

    def iou_if_independent(self) -> float:
        return self.iou(self.logits.max(axis=1) > 0)

    def ious_by_background(self) -> np.ndarray:
        """Return the IoU that competing outputs reach with each as the background."""
        winners = self.logits.argmax(axis=1)
        return np.array([self.iou(winners != k) for k in range(self.logits.shape[1])])

    def best_iou(self) -> float:
        competing = self.ious_by_background().max() if self.logits.shape[1] > 1 else 0
        return max(self.iou_if_independent(), competing)


def _is_clearly_better(iou: float, other: float) -> bool:
    return iou >= max(_FAIR_IOU, other + _CLEAR_LEAD)


def _clear_winner(ious: Sequence[float]) -> int | None:
    second, best = np.argsort(ious)[-2:]
    return int(best) if _is_clearly_better(ious[best], ious[second]) else None


def final_map(found: Sequence[FoundMap], maps: Sequence[Maps]) -> int:
    """Choose among several maps, of which the deepest comes first.

    The masks decide if they can. Otherwise the others must be rougher versions of the first, as
    under deep supervision.
    """
    ious = [each.best_iou() for each in maps]
    if (best := _clear_winner(ious)) is not None:
        return best
    first, logits = found[0], maps[0].logits
    for other, its, iou in zip(found[1:], maps[1:], ious[1:], strict=True):
        is_ruled_out = _is_clearly_better(ious[0], iou)
        is_rougher = first.cells > other.cells or first.depth > other.depth
        if not (is_ruled_out or (is_rougher and _are_alike(logits, its.logits))):
            raise InputError(
                f"The model returns several maps, {some_of(each.name for each in found)}, and "
                f"nothing shows which is its answer. Choose one, as in --output {first.name}."
            )
    return 0


def _are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Say whether two maps have the same outputs, and those tend to rise and fall together."""
    if first.shape != second.shape:
        return False
    a, b = (each - each.mean(axis=(0, 2, 3), keepdims=True) for each in (first, second))
    return bool((a * b).sum() > 0.3 * np.sqrt((a**2).sum() * (b**2).sum()))


def are_independent(maps: Maps, *, is_usually_softmax: bool) -> bool:
    """Say whether each of several raw logits goes through a sigmoid, or else the highest wins.

    Only training with sigmoids needs all logits to be low where there is nothing. A softmax
    ignores their level, though, so they may be low there too.
    """
    ious = [maps.ious_by_background().max(), maps.iou_if_independent()]
    if (best := _clear_winner(ious)) is not None:
        return bool(best)
    top, winners = maps.logits.max(axis=1), maps.logits.argmax(axis=1)
    is_empty = top < -_SURE
    if is_usually_softmax or is_empty.mean() < _SOME:
        return False
    # An output that is highest in the empty parts, and fires elsewhere, cannot be a background.
    leader = np.bincount(winners[is_empty]).argmax()
    fires, is_unsure = maps.logits[:, leader] > _SURE, abs(top) < _SURE
    if fires.any() and is_unsure.sum() < min(is_empty.sum() / 4, 2 * (top > _SURE).sum()):
        return True
    if maps.marked is not None and max(ious) < _FAIR_IOU and not (top > 0).any():
        return True  # It misses what the masks mark in either reading, which the verdict says.
    raise InputError(
        "Where the model finds nothing, all its logits are low, so the images do not show whether "
        "it was trained with a softmax or with a sigmoid for each output. Say which with "
        "--activation softmax or --activation sigmoid."
    )


def is_background_name(name: str) -> bool:
    return _BACKGROUND.search(name.replace("_", " ").strip()) is not None


def background_of(maps: Maps, names: Sequence[str] | None, *, is_needed: bool) -> int | None:
    """Return the one of several competing outputs that stands for the background, if any does."""
    if named := [k for k, name in enumerate(names or ()) if is_background_name(name)]:
        return named[0]
    winners = maps.logits.argmax(axis=1)
    edges = np.concatenate([winners[:, [0, -1]].ravel(), winners[:, :, [0, -1]].ravel()])
    shares = np.bincount(edges) / len(edges)
    around = int(shares.argmax()) if shares.max() > 0.5 else None
    by_masks = _clear_winner(maps.ious_by_background().tolist())
    # A scene's masks number its first class 0 too, so a class with a name needs a second sign.
    if by_masks is not None and (names is None or by_masks == around):
        return by_masks
    if around == 0 and names is None:
        return 0
    on_blank = np.bincount(maps.blank.argmax(axis=0).ravel()).argmax()
    if around == on_blank and shares.max() > 0.75 and by_masks is None:
        return around
    if names is not None:
        return None
    is_poor = maps.marked is not None and (maps.marked == 1).any() and maps.best_iou() < _POOR_IOU
    if is_poor or not is_needed:  # A poor one misses the masks either way, which the verdict says.
        return 0
    raise InputError(
        f"None of the model's {maps.logits.shape[1]} outputs clearly fills the images' edges, so "
        "nothing shows which is the background, if any is. Name the others, as in --class-map "
        "road=1,car=2, or give `eclad check` the --masks."
    )
