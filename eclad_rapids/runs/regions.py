"""Where a run's concepts are: one label per pixel, or one mask per concept if they can overlap."""

import numpy as np

from eclad_rapids.backend.arrays import Array
from eclad_rapids.lads.assignment import concept_masks, label_dtype


def as_masks(regions: Array, n_concepts: int) -> Array:
    """Boolean (image, concept, y, x), from rows of either array."""
    return concept_masks(regions, n_concepts) if regions.ndim == 3 else regions != 0


def as_labels(regions: np.ndarray, ranking: np.ndarray) -> np.ndarray:
    """One image's (y, x) labels. Of overlapping masks, the first in `ranking` wins."""
    if regions.ndim == 2:
        return regions
    dtype, ranked = np.dtype(label_dtype(len(ranking))), regions[ranking]
    return np.where(ranked.any(axis=0), ranking[ranked.argmax(axis=0)], no_concept(dtype)).astype(
        dtype
    )


def no_concept(dtype: np.dtype) -> int:
    return int(np.iinfo(dtype).max)
