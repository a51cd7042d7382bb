"""Validating any method's concepts, from arrays."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from itertools import zip_longest
from typing import Any

import numpy as np

from eclad_rapids.backend.device import choose_device, open_device
from eclad_rapids.errors import InputError
from eclad_rapids.validation.correctness import Validation, choose_thresholds, conclude
from eclad_rapids.validation.distances import Totals, add_totals, measure


def validate_masks(
    masks: Iterable[Any],
    importances: Any,
    primitives: Iterable[Any],
    *,
    important: Collection[int],
    names: Mapping[int, str] | None = None,
    threshold: float | None = None,
    threshold_pixels: float | None = None,
    device: str = "auto",
) -> Validation:
    """Score the concepts of a method from outside this package.

    For each image, `masks` gives boolean (concept, y, x) masks, which may overlap, and `primitives`
    a (y, x) map of primitive numbers. Both may be generators of host arrays. `importances` has one
    number per concept, on any scale, and `important` lists the primitives that decide the class.
    """
    importances = np.asarray(importances, dtype=np.float64)
    if importances.ndim != 1 or not len(importances) or not np.isfinite(importances).all():
        raise InputError("`importances` must hold one finite number for each concept.")
    totals: Totals = {}
    size = None
    with closing(open_device(choose_device(device))) as opened, opened.computing():
        for index, (concepts, label_map) in enumerate(zip_longest(masks, primitives)):
            if concepts is None or label_map is None:
                raise InputError(f"One of `masks` and `primitives` ends early, at image {index}.")
            concepts, label_map = np.asarray(concepts), np.asarray(label_map)
            size = size or label_map.shape
            _check(index, concepts, label_map, (len(importances), *size))
            on_device = opened.from_host(concepts.astype(bool)[None])
            totals = add_totals([totals, measure(on_device, label_map[None], opened)])
    if size is None:
        raise InputError("`masks` and `primitives` are empty. Give at least one image.")
    thresholds = choose_thresholds((size[0], size[1]), threshold, threshold_pixels)
    return conclude(totals, importances, important, names or {}, thresholds)


def _check(index: int, concepts: np.ndarray, label_map: np.ndarray, shape: tuple[int, ...]) -> None:
    if len(shape) != 3 or concepts.shape != shape or label_map.shape != shape[1:]:
        raise InputError(
            f"Image {index} has masks of shape {concepts.shape} and primitives of shape "
            f"{label_map.shape}. They must be ({shape[0]}, y, x) and (y, x), with one size for all."
        )
    if concepts.dtype != bool and not np.isin(concepts, (0, 1)).all():
        raise InputError(f"The masks of image {index} are not boolean. Threshold them first.")
    if label_map.dtype.kind not in "biu":
        raise InputError(
            f"The primitives of image {index} must be integers, not {label_map.dtype}."
        )
