"""Measuring how much of each image's evidence lies outside its mask."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from eclad_rapids.audits.worker import AuditWorker
from eclad_rapids.images.masks import MaskFiles
from eclad_rapids.lads.importance import mean_or_zero
from eclad_rapids.runs.ground_truth import MaskLegend

N_PICTURES = 6  # how many images keep their evidence maps, for the report
_DEVIATIONS = 3  # evidence starts this many median absolute deviations above the median


class Evidence(NamedTuple):
    """Holds how much evidence one image has, and how much of it lies outside the masks."""

    place: int  # the image's index in the job
    total: float
    outside: np.ndarray  # per concept
    area_outside: np.ndarray  # per concept, as a share of the image
    share_outside: float  # of the image, whether or not a concept covers it
    maps: tuple[np.ndarray, np.ndarray] | None  # the evidence, and where it may lie


def _above_noise(values: np.ndarray) -> np.ndarray:
    """Return how far each value rises above the noise around the median, or 0.

    A constant level only acts as a bias, and faint noise would add up over a large background.
    """
    above = values.astype(float) - np.median(values)
    return (above - _DEVIATIONS * np.median(abs(above))).clip(0)


def _evidence_maps(worker: AuditWorker, block: int, labels: np.ndarray) -> Sequence[np.ndarray]:
    """Return the evidence in a block's audited images: the run's own, or else from the model."""
    chosen = worker.in_block(block)
    if worker.run.traits.has_evidence_maps:
        maps = worker.stored("evidence", chosen) / 255
        is_for_own_class = worker.stored("evidence_class", chosen) == worker.images.classes[chosen]
        maps *= (labels < worker.run.n_concepts) & is_for_own_class[:, None, None]
        # Each image counts equally, or a few with diffuse evidence would outweigh the rest.
        return list(mean_or_zero(maps, maps.sum(axis=(1, 2), keepdims=True)))
    maps = worker.engine.margin_maps(worker.pixels(chosen), worker.images.groups(chosen))
    return [_above_noise(values) for values in maps]


def locate_evidence(
    worker: AuditWorker, block: int, masks: MaskFiles, legend: MaskLegend, margin: float
) -> list[Evidence]:
    """Measure the evidence outside the masks in a block's audited images.

    An image whose mask marks no important primitive is left out.
    """
    plan, n_concepts = worker.plan, worker.run.n_concepts
    chosen = worker.in_block(block)
    labels = worker.regions(chosen)
    maps = _evidence_maps(worker, block, labels)
    found = []
    for index, evidence, concepts in zip(chosen, maps, labels, strict=True):
        primitives = masks.read(index, plan.preprocessing.size, legend.white)
        if (marked := np.isin(primitives, list(legend.important))).any():
            allowed = ndimage.distance_transform_edt(~marked) <= margin
            is_outside = ~allowed & (concepts < n_concepts)
            outside = np.bincount(concepts[is_outside], evidence[is_outside], n_concepts)
            area = np.bincount(concepts[is_outside], minlength=n_concepts) / plan.n_pixels
            total, share = evidence.sum(), (~allowed).mean()
            found.append(Evidence(index, total, outside, area, share, (evidence, allowed)))
    return ranked_keeping_top_maps(found)


def ranked_keeping_top_maps(found: Sequence[Evidence]) -> list[Evidence]:
    """Sort images by their evidence outside, most first. Only the first `N_PICTURES` keep maps."""
    ranked = sorted(found, key=lambda image: -image.outside.sum())
    return ranked[:N_PICTURES] + [image._replace(maps=None) for image in ranked[N_PICTURES:]]
