"""Where a run's concepts are: one label per pixel, or one mask per concept if they can overlap."""

from collections.abc import Mapping, Sequence

import numpy as np

from eclad_rapids.backend.arrays import Array
from eclad_rapids.lads.assignment import concept_masks, label_dtype

NO_CONCEPT = -1  # in arrays of signed numbers


def as_masks(regions: Array, n_concepts: int) -> Array:
    """Return boolean (image, concept, y, x) masks, from rows of a store's `labels` or `masks`."""
    return concept_masks(regions, n_concepts) if regions.ndim == 3 else regions != 0


def masks_of(regions: np.ndarray, concepts: Sequence[int]) -> np.ndarray:
    """Return boolean (concept, y, x) masks of some concepts, from one image's labels or masks."""
    chosen = np.array(concepts, int)
    return regions == chosen[:, None, None] if regions.ndim == 2 else regions[chosen] != 0


def union_of(regions: np.ndarray, concepts: np.ndarray) -> np.ndarray:
    """Return the (y, x) mask of the pixels that any of some concepts cover in one image."""
    return np.isin(regions, concepts) if regions.ndim == 2 else regions[concepts].any(axis=0)


def merge_regions(regions: np.ndarray, merges: Mapping[int, int]) -> np.ndarray:
    """Give each part's pixels to the concept that it is merged into, in rows of labels or masks."""
    merged = regions.copy() if merges else regions
    for part, whole in merges.items():
        if regions.ndim == 3:
            merged[regions == part] = whole
        else:
            merged[:, whole] |= regions[:, part]
            merged[:, part] = 0
    return merged


def merge_totals(totals: np.ndarray, merges: Mapping[int, int]) -> np.ndarray:
    """Add each part's (image, concept, ...) totals to those of the concept it is merged into."""
    merged = totals.copy()
    for part, whole in merges.items():
        merged[:, whole] += totals[:, part]
        merged[:, part] = 0
    return merged


def as_labels(regions: np.ndarray, ranking: np.ndarray) -> np.ndarray:
    """Return one image's (y, x) labels. Where masks overlap, the first in `ranking` wins."""
    if regions.ndim == 2:
        return regions
    dtype = np.dtype(label_dtype(len(ranking)))
    labels = np.full(regions.shape[1:], no_concept(dtype), dtype)
    for concept in ranking[::-1]:
        labels[regions[concept] != 0] = concept
    return labels


def region_classes(evidence_classes: np.ndarray, n_regions: int) -> np.ndarray:
    """Return the class of each (image, region) of the evidence method, from its images' classes."""
    slots = evidence_classes.reshape(len(evidence_classes), -1)
    return slots.repeat(n_regions // slots.shape[1], axis=1)


def no_concept(dtype: np.dtype) -> int:
    """Return the label of a pixel that has no concept: the largest value of the type."""
    return int(np.iinfo(dtype).max)
