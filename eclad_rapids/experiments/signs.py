"""Measuring the signs that a concept is an artefact, such as a tag, and not a part of the scene."""

import numpy as np
import pandas as pd
import torch
from scipy import ndimage

from eclad_rapids.backend.constants import blurred
from eclad_rapids.backend.device import slices
from eclad_rapids.execution.journal import Record
from eclad_rapids.experiments.partners import small_masks
from eclad_rapids.experiments.worker import ExperimentWorker

_DETAIL = 1 / 64  # the width of the blur whose residue is compared, as a share of the side
_REACH = 0.04  # of the side. What lies this near to a thing belongs to it, as its edge does.


def measure_signs(worker: ExperimentWorker, pairs: pd.DataFrame) -> Record:
    """Measure one concept's signs, in the images of some of its pairs."""
    images, masks = pairs["image"].to_numpy(), worker.masks(pairs)
    own, others = worker.pixels(images), worker.pixels(pairs["donor"].to_numpy())
    frames = np.stack([worker.frame(image, masks.shape[1:]) for image in images])
    in_frame = (masks & frames).sum(axis=(1, 2)) / masks.sum(axis=(1, 2))

    def measure() -> dict[str, torch.Tensor]:
        here = worker.upload(masks)
        both, parts = (
            torch.stack([own.roll(1, dims=0), others]),
            slices(len(own), worker.batching.batch_size),
        )
        matches = torch.cat([likeness(own[p], here[p], both[:, p]) for p in parts], dim=1)
        return {"likeness": matches, "same_place": same_place(small_masks(here))}

    found = worker.device.download(worker.batching.retrying(measure))
    same_pixels, elsewhere = np.median(found["likeness"], axis=1)
    context = {}
    if worker.plan.task.is_spatial:
        context["outside_found"] = _share_outside(worker, pairs["target"].iloc[0], images, masks)
    return context | {
        "images": len(masks),
        "area": np.median(masks.mean(axis=(1, 2))),
        "on_masks": _on_masks(worker, images, masks),
        "same_place": found["same_place"],
        "at_edge": (in_frame > 0.5).mean(),
        "same_pixels": same_pixels,
        "same_pixels_elsewhere": elsewhere,
    }


def _on_masks(worker: ExperimentWorker, images: np.ndarray, masks: np.ndarray) -> float:
    """Return how often a concept touches what the user's masks mark, or NaN if too few do mark."""
    if worker.setup.region is None:
        return np.nan
    pairs = zip(masks, map(worker.region.marked, images), strict=True)
    touches = [marked[mask].any() for mask, marked in pairs if marked.any()]
    return float(np.mean(touches)) if len(touches) >= worker.setup.limits.min_units else np.nan


def _share_outside(
    worker: ExperimentWorker, concept: int, images: np.ndarray, masks: np.ndarray
) -> float:
    """Return how much of a concept typically lies away from where the model finds its class."""
    found = worker.run.found_classes(images) == worker.run.summary.class_to_test(concept)
    reach = _REACH * max(masks.shape[1:])
    pairs = zip(found, masks, strict=True)
    shares = [(ndimage.distance_transform_edt(~own)[mask] > reach).mean() for own, mask in pairs]
    return float(np.median(shares))


def same_place(masks: torch.Tensor) -> torch.Tensor:
    """Return how far (mask, y, x) masks overlap: 0 as by chance, and 1 if they are the same.

    Each pair's overlap is a share of the smaller mask, since an outline may catch only a part.
    """
    flat = masks.flatten(1).double()
    areas, shared = flat.mean(dim=1), flat @ flat.T / flat.shape[1]
    chance, most = areas[:, None] * areas, torch.minimum(areas[:, None], areas)
    overlaps = (shared - chance) / (most - chance).clamp(min=1e-9)
    return overlaps.triu(1).sum() / (len(masks) * (len(masks) - 1) / 2)


def likeness(images: torch.Tensor, masks: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Return how well the detail under each mask recurs anywhere in another image. 1 is exactly.

    `images` is (image, y, x, channel), and `others` may have further axes in front of those.
    """
    size, weights = masks.shape[1:], masks.float()
    planes = (each.movedim(-1, -3).float().contiguous() for each in (images, others))
    own, theirs = (each - blurred(each, _DETAIL * max(size)) for each in planes)
    patch = own * weights[:, None]
    products = (torch.fft.rfft2(theirs) * torch.fft.rfft2(patch).conj()).sum(dim=-3)
    energies = torch.fft.rfft2(theirs.square().sum(dim=-3)) * torch.fft.rfft2(weights).conj()
    products, energies = (torch.fft.irfft2(each, size) for each in (products, energies))
    # One grey level per pixel keeps two flat patches from counting as alike.
    floor = (patch.square().sum(dim=1) + weights).sum(dim=(1, 2), keepdim=True)
    down, across = (_stays_inside(masks.any(dim=axis)) for axis in (2, 1))
    matches = (2 * products / (energies + floor)).where(down[:, :, None] & across[:, None], -1)
    return matches.amax(dim=(-2, -1))


def _stays_inside(is_used: torch.Tensor) -> torch.Tensor:
    """Say for each (mask, shift) along one axis whether the shifted mask does not wrap around."""
    length = is_used.shape[1]
    places = torch.arange(length, device=is_used.device)
    first = places.where(is_used, length).amin(dim=1, keepdim=True)
    last = places.where(is_used, 0).amax(dim=1, keepdim=True)
    return (first + places) % length + last - first < length
