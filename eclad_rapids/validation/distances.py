"""DST (Eq. 8 and 9) and the overlap scores between concepts' and primitives' masks."""

import math
from collections.abc import Iterable

import numpy as np
from scipy.special import entr

from eclad_rapids.backend.arrays import Array, namespace, on_device_of, zeros_on_device_of
from eclad_rapids.backend.device import Device

Totals = dict[int, tuple[int, np.ndarray]]
"""By primitive number: how many images hold it, and the (measure, concept) sums over those."""


def add_totals(parts: Iterable[Totals]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for number, (images, sums) in part.items():
            earlier_images, earlier_sums = totals.get(number, (0, 0))
            totals[number] = (earlier_images + images, earlier_sums + sums)
    return totals


def _distance_maps(masks: Array, device: Device) -> Array:
    """Return each pixel's distance to each of the (image, mask, y, x) masks.

    An empty mask gets zeros, and costs no distance transform.
    """
    xp = namespace(masks)
    flat = xp.reshape(masks, (-1, *masks.shape[2:]))
    filled = device.to_host(xp.any(flat, axis=(1, 2)))
    if not filled.any():
        return xp.astype(masks, xp.float64)
    maps = device.distances_to(xp.take(flat, on_device_of(np.flatnonzero(filled), flat), axis=0))
    # Put a map of zeros first, for the empty masks to point at.
    maps = xp.concat([zeros_on_device_of((1, *maps.shape[1:]), maps), maps])
    spread = xp.take(maps, on_device_of(np.cumsum(filled) * filled, flat), axis=0)
    return xp.astype(xp.reshape(spread, masks.shape), xp.float64, copy=False)


def _sums(concepts: Array, primitives: Array, device: Device) -> list[np.ndarray]:
    """Return the two directed distance sums, the overlap, and the two areas.

    Each broadcasts to (image, primitive, concept).
    """
    xp = namespace(concepts)

    def rows(maps: Array) -> Array:
        return xp.reshape(xp.astype(maps, xp.float64, copy=False), (*maps.shape[:2], -1))

    in_concept, in_primitive = rows(concepts), rows(primitives)
    sums = [
        in_primitive @ rows(_distance_maps(concepts, device)).mT,
        rows(_distance_maps(primitives, device)) @ in_concept.mT,
        in_primitive @ in_concept.mT,
        xp.sum(in_primitive, axis=2)[:, :, None],
        xp.sum(in_concept, axis=2)[:, None, :],
    ]
    return [device.to_host(values) for values in sums]


def _overlap_scores(
    both: np.ndarray, first: np.ndarray, second: np.ndarray, total: int
) -> np.ndarray:
    """Return the Jaccard index, NMI and ARI, stacked on a new first axis.

    `first` and `second` are the masks' areas and `both` is their overlap, out of `total` pixels.
    The three arrays broadcast.
    """
    both, first, second = np.broadcast_arrays(both, first, second)
    joint = np.stack([both, first - both, second - both, total - first - second + both]) * 1.0
    margins = [np.stack([area, total - area]) * 1.0 for area in (first, second)]

    def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
        # A zero denominator means two equal partitions, which scikit-learn also scores as 1.
        return np.divide(numerator, denominator, out=np.ones(both.shape), where=denominator > 0)

    def entropy(counts: np.ndarray) -> np.ndarray:
        return entr(counts / total).sum(axis=0)

    def pairs(counts: np.ndarray) -> np.ndarray:
        return (counts * (counts - 1) / 2).sum(axis=0)

    entropies = entropy(margins[0]) + entropy(margins[1])
    chance = pairs(margins[0]) * (pairs(margins[1]) / (total * (total - 1) / 2))
    return np.stack(
        [
            ratio(joint[0], joint[:3].sum(axis=0)),
            ratio(np.maximum(entropies - entropy(joint), 0), entropies / 2),
            ratio(pairs(joint) - chance, (pairs(margins[0]) + pairs(margins[1])) / 2 - chance),
        ]
    )


def measure(concepts: Array, label_maps: np.ndarray, device: Device) -> Totals:
    """Compare (image, concept, y, x) masks on the device with (image, y, x) primitive numbers.

    Call it inside `device.computing()`.
    """
    xp = namespace(concepts)
    n_images, n_concepts, height, width = concepts.shape
    maps = device.from_host(label_maps.astype(np.int32))
    numbers = np.sort(device.to_host(xp.unique_values(maps)))

    def work(rows: slice) -> list[np.ndarray]:
        primitives = maps[rows, None, :, :] == on_device_of(numbers, maps)[:, None, None]
        return _sums(concepts[rows, ...], primitives, device)

    pieces = device.map_slices(work, n_images, 8 * height * width * (n_concepts + len(numbers)))
    to_concept, to_primitive, both, primitive_area, concept_area = map(
        np.concatenate, zip(*pieces, strict=True)
    )
    # A concept that is absent is as far from every pixel as anything in the image can be.
    diagonal = math.hypot(height, width)
    absent = concept_area == 0
    means = to_concept / primitive_area.clip(1) + to_primitive / concept_area.clip(1)
    scores = np.stack(
        [
            np.where(absent, diagonal * primitive_area, to_concept + to_primitive),
            np.where(absent, diagonal, means / 2),
            *_overlap_scores(both, primitive_area, concept_area, height * width),
        ]
    )
    has_primitive = primitive_area[..., 0] > 0
    return {
        number: (int(has_primitive[:, p].sum()), scores[:, has_primitive[:, p], p].sum(axis=1))
        for p, number in enumerate(numbers.tolist())
    }
