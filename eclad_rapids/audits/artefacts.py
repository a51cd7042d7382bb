"""Measuring the signs that a concept is an artefact, such as a tag, and not a part of the scene."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage, signal

from eclad_rapids.audits.found_regions import share_outside
from eclad_rapids.audits.frame import frame_mask
from eclad_rapids.audits.pairs import small_masks
from eclad_rapids.audits.session import AuditSession
from eclad_rapids.audits.worker import AuditWorker
from eclad_rapids.runs.regions import masks_of
from eclad_rapids.runs.summary import HANDFUL

_DETAIL = 1 / 64  # the width of the blur whose residue is compared, as a share of the side


def measure_artefacts(
    session: AuditSession, confirmed: dict[int, pd.DataFrame], twin_groups: np.ndarray
) -> list[dict[str, Any]]:
    """Return a row of figures for each confirmed concept, from its pairs."""
    pairs = {}
    for concept, table in confirmed.items():
        # Twins have anything in the same place, with the same pixels. But a tag on images from a
        # fixed camera makes them all twins, and must still be seen.
        distinct = table[~pd.Series(twin_groups[table["carrier"]]).duplicated().to_numpy()]
        pairs[concept] = (distinct if len(distinct) >= HANDFUL else table)[["carrier", "partner"]]
    return session.map("Looking for artefacts", _measure, list(pairs), pairs)


def _measure(worker: AuditWorker, concept: int, pairs: dict[int, pd.DataFrame]) -> dict[str, Any]:
    carriers, partners = pairs[concept].sort_values("carrier").to_numpy().T
    masks = np.concatenate([masks_of(regions, [concept]) for regions in worker.regions(carriers)])
    own, others = (worker.pixels(positions).numpy() for positions in (carriers, partners))
    in_frame = (masks & frame_mask(*masks.shape[1:])).sum(axis=(1, 2)) / masks.sum(axis=(1, 2))

    def likeness_to(images: np.ndarray) -> float:
        return float(np.median(list(worker.device.threads.map(likeness, own, masks, images))))

    context = {}
    if worker.plan.task.is_spatial:
        context["outside_found"] = share_outside(worker, concept, carriers, masks)
    return context | {
        "concept": concept,
        "images": len(masks),
        "area": float(np.median(masks.mean(axis=(1, 2)))),
        "on_masks": _on_masks(worker, carriers, masks),
        "same_place": same_place(small_masks(masks)),
        "at_edge": float((in_frame > 0.5).mean()),
        "same_pixels": likeness_to(np.roll(own, 1, axis=0)),
        "same_pixels_elsewhere": likeness_to(others),
    }


def _on_masks(worker: AuditWorker, carriers: np.ndarray, masks: np.ndarray) -> float | None:
    """Return how often a concept touches what the user's masks mark, or None if too few do mark."""
    if worker.shared.region is None:
        return None
    pairs = zip(masks, map(worker.region.marked, carriers), strict=True)
    touches = [marked[mask].any() for mask, marked in pairs if marked.any()]
    return float(np.mean(touches)) if len(touches) >= HANDFUL else None


def same_place(masks: np.ndarray) -> float:
    """Return how far (mask, y, x) masks overlap: 0 as by chance, and 1 if they are the same.

    Each pair's overlap is a share of the smaller mask, since an outline may catch only a part.
    """
    flat = masks.reshape(len(masks), -1).astype(float)
    areas = flat.mean(axis=1)
    first, second = np.triu_indices(len(masks), 1)
    shared = (flat @ flat.T)[first, second] / flat.shape[1]
    chance, most = areas[first] * areas[second], np.minimum(areas[first], areas[second])
    return float(np.mean((shared - chance) / (most - chance).clip(1e-9)))


def likeness(image: np.ndarray, mask: np.ndarray, other: np.ndarray) -> float:
    """Return how well the detail under a mask recurs anywhere in another image, where 1 is exactly.

    Both images are (y, x, channel).
    """
    sigma = _DETAIL * max(mask.shape)
    own, theirs = (
        pixels - ndimage.gaussian_filter(pixels, sigma, axes=(0, 1))
        for pixels in (image.astype(np.float32), other.astype(np.float32))
    )
    (box,) = ndimage.find_objects(mask.astype(int))
    weights = mask[box][..., None].astype(np.float32)
    patch = own[box] * weights
    products = signal.correlate(theirs, patch, "valid", "fft")
    energies = signal.correlate((theirs**2).sum(axis=2, keepdims=True), weights, "valid", "fft")
    # One grey level per pixel keeps two flat patches from counting as alike.
    return float((2 * products / (energies + (patch**2).sum() + weights.sum())).max())
