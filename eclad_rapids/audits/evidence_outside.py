"""Measuring how much of each image's evidence lies outside its mask."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.lads.importance import mean_or_zero

N_PICTURES = 6  # how many images keep their evidence maps, for the report
_THUMBNAIL = (48, 48)
_DEVIATIONS = 3  # evidence starts this many median absolute deviations above the median


class Evidence(NamedTuple):
    """Holds how much evidence one image has, and how much of it lies outside the masks."""

    position: int  # of the image, in the run
    total: float
    outside: np.ndarray  # per concept
    area_outside: np.ndarray  # per concept, as a share of the image
    share_outside: float  # of the image, whether or not a concept covers it
    small_evidence: np.ndarray  # a flattened thumbnail of the map
    small_allowed: np.ndarray  # the same of where it may lie
    maps: tuple[np.ndarray, np.ndarray] | None  # the evidence, and where it may lie


def _above_noise(values: np.ndarray) -> np.ndarray:
    """Return how far each value rises above the noise around the median, or 0.

    A constant level only acts as a bias, and faint noise would add up over a large background.
    """
    above = values.astype(float) - np.median(values)
    return (above - _DEVIATIONS * np.median(abs(above))).clip(0)


def _evidence_maps(
    worker: ExperimentWorker, chosen: np.ndarray, labels: np.ndarray
) -> Sequence[np.ndarray]:
    """Return the evidence in some images of a block: the run's own, or else from the model."""
    run = worker.run
    if run.traits.has_evidence_maps:
        maps = run.rows_of("evidence", chosen) / 255
        classes = np.append(run.store.read("concept_class"), -1)[labels.clip(max=run.n_concepts)]
        maps *= classes == worker.images.classes[chosen, None, None]
        # Each image counts equally, or a few with diffuse evidence would outweigh the rest.
        return list(mean_or_zero(maps, maps.sum(axis=(1, 2), keepdims=True)))
    maps = worker.engine.margin_maps(worker.pixels(chosen), worker.images.groups(chosen.tolist()))
    return [_above_noise(values) for values in maps]


def _thumbnail(values: np.ndarray) -> np.ndarray:
    small = Image.fromarray(values.astype(np.float32)).resize(_THUMBNAIL, Image.Resampling.BOX)
    return np.asarray(small).ravel()


def locate_evidence(worker: ExperimentWorker, block: int) -> list[Evidence]:
    """Measure the evidence outside the masks in a block's audited images.

    An image whose mask marks no important primitive is left out, and so is one with no class.
    """
    plan, n_concepts, region = worker.plan, worker.run.n_concepts, worker.region
    chosen = worker.in_block(block, region.sample)
    labels = worker.regions(chosen)
    maps = _evidence_maps(worker, chosen, labels)
    found = []
    for position, evidence, concepts in zip(chosen.tolist(), maps, labels, strict=True):
        if worker.images.classes[position] >= 0 and (marked := region.marked(position)).any():
            allowed = ndimage.distance_transform_edt(~marked) <= region.margin
            is_outside = ~allowed & (concepts < n_concepts)
            outside = np.bincount(concepts[is_outside], evidence[is_outside], n_concepts)
            area = np.bincount(concepts[is_outside], minlength=n_concepts) / plan.n_pixels
            shares = (evidence.sum(), outside, area, (~allowed).mean())
            small = (_thumbnail(evidence), _thumbnail(allowed))
            found.append(Evidence(position, *shares, *small, (evidence, allowed)))
    return ranked_keeping_top_maps(found)


def ranked_keeping_top_maps(found: Sequence[Evidence]) -> list[Evidence]:
    """Sort images by their evidence outside, most first. Only the first `N_PICTURES` keep maps."""
    ranked = sorted(found, key=lambda image: -image.outside.sum())
    return ranked[:N_PICTURES] + [image._replace(maps=None) for image in ranked[N_PICTURES:]]
