"""Measuring how much of each image's evidence, and of each class's, lies outside the masks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

from eclad_rapids.audits.session import Arrays
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.lads.importance import mean_or_zero
from eclad_rapids.sources.previews import preview
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.windows import resize_labels

N_PICTURES = 6  # how many images keep their evidence maps, for the report
_THUMBNAIL = (48, 48)
_DEVIATIONS = 3  # evidence starts this many median absolute deviations above the median
# A class is judged if its evidence per image is at least this share of the strongest class's.
_MIN_STRENGTH = 0.25
# A concept is listed if its evidence outside the masks is at least this share of the class's total.
_MIN_CONCEPT_SHARE = 0.05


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


def _above_noise(values: np.ndarray, own: tuple[slice, slice]) -> np.ndarray:
    """Return how far the values in an image's `own` part rise above their noise, and else 0.

    A constant level only acts as a bias, and faint noise would add up over a large background.
    """
    found, above = np.zeros(values.shape), values[own].astype(float) - np.median(values[own])
    found[own] = (above - _DEVIATIONS * np.median(abs(above))).clip(0)
    return found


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
    return [_above_noise(x, worker.own_part(i, x.shape)) for i, x in zip(chosen, maps, strict=True)]


def _thumbnail(values: np.ndarray) -> np.ndarray:
    small = Image.fromarray(values.astype(np.float32)).resize(_THUMBNAIL, Image.Resampling.BOX)
    return np.asarray(small).ravel()


def locate_evidence(worker: ExperimentWorker, block: int) -> list[Evidence]:
    """Measure the evidence outside the masks in a block's audited images.

    An image whose mask marks no important primitive is left out, and so is one with no class.
    """
    n_concepts, region = worker.run.n_concepts, worker.region
    chosen = worker.in_block(block, region.sample)
    labels = worker.regions(chosen)
    maps = _evidence_maps(worker, chosen, labels)
    found = []
    for position, evidence, concepts in zip(chosen.tolist(), maps, labels, strict=True):
        if worker.images.classes[position] >= 0 and (marked := region.marked(position)).any():
            allowed = ndimage.distance_transform_edt(~marked) <= region.margin
            allowed |= region.unscored(position)
            own = worker.own_part(position, allowed.shape)
            is_outside = ~allowed[own] & (concepts[own] < n_concepts)
            there = concepts[own][is_outside]
            outside = np.bincount(there, evidence[own][is_outside], n_concepts)
            area = np.bincount(there, minlength=n_concepts) / is_outside.size
            shares = (evidence.sum(), outside, area, (~allowed[own]).mean())
            small = (_thumbnail(evidence), _thumbnail(allowed))
            found.append(Evidence(position, *shares, *small, (evidence, allowed)))
    return ranked_keeping_top_maps(found)


def ranked_keeping_top_maps(found: Sequence[Evidence]) -> list[Evidence]:
    """Sort images by their evidence outside, most first. Only the first `N_PICTURES` keep maps."""
    ranked = sorted(found, key=lambda image: -image.outside.sum())
    return ranked[:N_PICTURES] + [image._replace(maps=None) for image in ranked[N_PICTURES:]]


def by_class(found: Sequence[Evidence], images: Source, *, has_noise: bool) -> pd.DataFrame:
    """Return the table that `Audit.shortcuts` describes, with `class` as a column.

    `has_noise` is false if a class with no evidence of its own is known to have maps of zeros.
    """
    groups: dict[int, list[Evidence]] = {}
    for image in sorted(found, key=lambda image: image.position):
        groups.setdefault(images.classes[image.position], []).append(image)
    rows = []
    for position, group in groups.items():
        total = np.sum([image.total for image in group])
        outside = mean_or_zero(np.sum([image.outside for image in group], axis=0), total)
        area = np.mean([image.area_outside for image in group], axis=0)
        # Rank by density: the halo around a shortcut may hold more evidence than the shortcut.
        order = np.argsort(-mean_or_zero(outside, area), kind="stable")
        rows.append(
            {
                "class": images.class_names[position],
                "images": len(group),
                "strength": total / len(group),
                "evidence_outside": outside.sum(),
                "area_outside": np.mean([image.share_outside for image in group]),
                "concepts": order[outside[order] >= _MIN_CONCEPT_SHARE].tolist(),
            }
        )
    table = pd.DataFrame(rows)
    table["strength"] = mean_or_zero(table["strength"].to_numpy(), table["strength"].max())
    # A class that the model recognises by the absence of another's feature has no evidence of its
    # own, so its map is only noise.
    strength = table["strength"]
    return table.assign(judged=strength >= _MIN_STRENGTH if has_noise else strength > 0)


def pictures(found: Sequence[Evidence], images: Source) -> Arrays:
    """Return the arrays to store, with their dimensions, for the images that kept their maps."""
    shown = [(image.position, *image.maps) for image in found if image.maps is not None]
    pixels = np.stack([preview(images, index) for index, _, _ in shown])
    size = pixels.shape[1:3]
    maps = (Image.fromarray(evidence.astype(np.float32)) for _, evidence, _ in shown)
    evidence = np.array([full.resize(size[::-1], Image.Resampling.BOX) for full in maps])
    allowed = resize_labels(np.stack([mask for _, _, mask in shown]), size)
    return {
        "image": (np.array([index for index, _, _ in shown]), ("picture",)),
        "pixels": (pixels, ("picture", "y", "x", "colour")),
        "evidence": (evidence, ("picture", "y", "x")),
        "allowed": (allowed.astype(np.uint8), ("picture", "y", "x")),
    }
