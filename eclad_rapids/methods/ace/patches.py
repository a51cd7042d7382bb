"""Cutting an image into superpixels, and making each the input of a network."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import ndimage
from skimage.segmentation import slic

SEGMENT_COUNTS = (15, 50, 80)
_COMPACTNESS, _SIGMA = 20, 1.0
_MIN_AREA, _MAX_JACCARD = 0.001, 0.5
_GREY = 117.0


def segment(pixels: np.ndarray) -> np.ndarray:
    """Cut an image into superpixels at several scales, and return (scale, y, x) patch numbers.

    The numbers run from 1 across all scales. A pixel with 0 is in no patch.
    """
    colour = np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.float32) / 255
    scales = [
        slic(colour, count, _COMPACTNESS, sigma=_SIGMA, start_label=1) for count in SEGMENT_COUNTS
    ]
    return keep_distinct(scales)


def keep_distinct(scales: list[np.ndarray]) -> np.ndarray:
    """Drop segments that are tiny, or much like one kept at a coarser scale, and renumber."""
    kept: list[np.ndarray] = []
    n_kept = 0
    for labels in scales:
        areas = np.bincount(labels.ravel())
        wanted = areas > _MIN_AREA * labels.size
        for coarser in kept:
            pairs = labels.ravel() * (n_kept + 1) + coarser.ravel()
            shared = np.bincount(pairs, minlength=len(areas) * (n_kept + 1)).reshape(len(areas), -1)
            union = areas[:, None] + shared.sum(axis=0) - shared
            wanted &= ~(shared > _MAX_JACCARD * union)[:, 1:].any(axis=1)
        kept.append(((n_kept + np.cumsum(wanted)) * wanted)[labels])
        n_kept += int(wanted.sum())
    return np.stack(kept).astype(np.int16)


def stretched_patches(pixels: torch.Tensor, segments: np.ndarray) -> Iterator[torch.Tensor]:
    """Yield each patch on grey, cropped to its box and stretched to the image's size.

    The image and the patches are (y, x, channel).
    """
    image = pixels.permute(2, 0, 1).float()
    for scale, on_device in zip(
        segments, torch.as_tensor(segments, device=image.device), strict=True
    ):
        for number, box in enumerate(ndimage.find_objects(scale), start=1):
            if box is not None:
                crop = torch.where(on_device[box] == number, image[:, box[0], box[1]], _GREY)
                patch = torch.nn.functional.interpolate(crop[None], image.shape[1:], mode="bicubic")
                # Bicubic interpolation overshoots. Only 8-bit images have a known range.
                if pixels.dtype == torch.uint8:
                    patch.clamp_(0, 255)
                yield patch[0].permute(1, 2, 0)


def masks_from(segments: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Return (concept, y, x) masks, each the union of a concept's patches over all scales.

    `members` is a boolean (concept, patch) table.
    """
    return np.pad(members, ((0, 0), (1, 0)))[:, segments].max(axis=1)
