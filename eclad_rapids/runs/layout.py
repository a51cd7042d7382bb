"""Recognising a concept that only marks a place in the image, or a halo around another concept.

Both are judged on the example pictures in the store, so they cost the same for a run of any size.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from eclad_rapids.runs.examples import WHOLE_IMAGE, Examples

_SIDE = 64  # Masks are thinned out to about this many pixels on a side.
_MIN_PICTURES = 4
_SAME_PLACE_FROM = 0.6  # the overlap between images of different classes, beyond chance
_HALO_REACH = 1 / 4  # of the image's side
_MOSTLY = 0.75


class Layout:
    """Says how a run's concepts lie in its example pictures. `classes` has each image's class."""

    def __init__(self, examples: Examples, classes: np.ndarray) -> None:
        self._examples = examples
        self._classes = classes

    def marks_position(self, concept: int) -> bool:
        """Say whether a concept covers the same place in an image, whatever its class."""
        images, masks = self._examples.small_masks([WHOLE_IMAGE], [concept], _SIDE)
        flat = masks.reshape(len(masks), -1).astype(float)
        differ = self._classes[images][:, None] != self._classes[images]
        area = flat.mean()
        if len(images) < _MIN_PICTURES or not differ.any() or area in (0, 1):
            return False
        overlap = (flat @ flat.T)[differ].mean() / flat.shape[1]
        return bool((overlap - area**2) / (area - area**2) >= _SAME_PLACE_FROM)

    def core_of(self, concept: int, candidates: Sequence[int]) -> int | None:
        """Return the first of the `candidates` that a concept is a halo of, if there is one."""
        shown = [WHOLE_IMAGE, concept]
        _, masks = self._examples.small_masks(shown, [concept, *candidates], _SIDE)
        masks = masks[masks[:, 0].any(axis=(1, 2))]
        if len(masks) < _MIN_PICTURES:
            return None
        for position, candidate in enumerate(candidates, start=1):
            if np.mean([is_halo(image[0], image[position]) for image in masks]) >= _MOSTLY:
                return candidate
        return None


def is_halo(ring: np.ndarray, core: np.ndarray) -> bool:
    """Say whether one mask stays near another, and lies on at least three of its four sides."""
    if not core.any() or (ring & core).sum() > (1 - _MOSTLY) * core.sum():
        return False
    sides = np.zeros(ring.shape, int)
    for axis in (0, 1):
        passed = ring.cumsum(axis)
        sides += passed > 0
        sides += passed < ring.sum(axis, keepdims=True)
    is_near = ndimage.distance_transform_edt(~core)[ring] <= _HALO_REACH * max(ring.shape)
    return bool((sides[core] >= 3).mean() >= 0.5 and is_near.mean() >= _MOSTLY)
