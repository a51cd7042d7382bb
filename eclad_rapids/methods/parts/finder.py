"""A *finder* learns from a few marked images which patch tokens show a thing."""

import torch
from torch.nn import functional

from eclad_rapids.methods.evidence.outlines import evidence_by_colour
from eclad_rapids.methods.parts.clusters import enlarged
from eclad_rapids.runs.things import GRID

FOUND_FROM = 0.85  # a token's chance, from which an image has the thing
_RIM_FROM = 0.4  # and from which its outline then reaches
_MARKED_FROM = 0.06  # the share of a patch
_PENALTY, _NEWTON_STEPS = 1, 9
_DOUBTED_FROM, _TRUSTING_STEPS = 0.22, 2
_AT_ONCE = 16  # images


def fit_finder(
    tokens: torch.Tensor, masks: torch.Tensor, *, is_large: bool = False
) -> torch.Tensor:
    """Fit a logistic regression from (image, patch, feature) tokens to (image, y, x) masks.

    Return its weights, with the intercept last. Patches that a mask only grazes do not count.
    Nor do unmarked ones that soon look marked, since the images may well have the thing already.
    For a large thing, whose edge matters more, each patch counts by the share that is marked.
    """
    side = round(tokens.shape[1] ** 0.5)
    shares = functional.adaptive_avg_pool2d(masks.float(), side).flatten()
    points = functional.pad(tokens.flatten(0, 1), (0, 1), value=1)
    is_marked = shares if is_large else (shares >= _MARKED_FROM).float()
    ridge = _PENALTY * torch.eye(points.shape[1], device=points.device)
    weights = torch.zeros_like(points[0])
    for step in range(_NEWTON_STEPS):
        chances = (points @ weights).sigmoid()
        is_plain = (shares == 0) & ((chances < _DOUBTED_FROM) | (step < _TRUSTING_STEPS))
        counts = torch.ones_like(shares) if is_large else is_marked + is_plain
        slope = points.T @ (counts * (chances - is_marked)) + _PENALTY * weights
        curvature = points.T @ (points * (counts * chances * (1 - chances))[:, None]) + ridge
        weights = weights - torch.linalg.solve_ex(curvature, slope).result
    return weights


def chances_of(tokens: torch.Tensor, finder: torch.Tensor) -> torch.Tensor:
    return (tokens @ finder[:-1] + finder[-1]).sigmoid()


def _peaks_around(maps: torch.Tensor) -> torch.Tensor:
    """Return the largest value of (image, y, x) maps within about an eighth of their side."""
    peaks = functional.max_pool2d(functional.adaptive_max_pool2d(maps, 16), 5, 1, 2)
    return functional.interpolate(peaks[None], maps.shape[1:], mode="nearest-exact")[0]


def likely_masks(chances: torch.Tensor, side: int = GRID) -> torch.Tensor:
    """Return boolean (image, y, x) masks of the likely patches that lie near a sure one."""
    maps = enlarged(chances[..., None], side)[:, 0]
    return (maps > _RIM_FROM) & (_peaks_around(maps) >= FOUND_FROM)


def found_masks(chances: torch.Tensor, photographs: torch.Tensor) -> torch.Tensor:
    """Return boolean (image, GRID, GRID) outlines, from the chances of (image, patch) tokens.

    A patch is far wider than a stroke, and pasting it would bring along what the stroke lies on.
    So of the likely patches, only the colours that are rare elsewhere in the image are kept.
    """
    found = []
    for some, colours in zip(chances.split(_AT_ONCE), photographs.split(_AT_ONCE), strict=True):
        is_near = likely_masks(some, colours.shape[2]).float()
        likeness = evidence_by_colour(255 * colours, is_near, torch.ones_like(is_near)) * is_near
        strokes = likeness > _peaks_around(likeness) / 2  # One mark must not hide another.
        found.append(functional.adaptive_max_pool2d(strokes.float(), GRID) > 0)
    return torch.cat(found)
