"""Plain NumPy and SciPy versions of the steps that run on the device."""

import numpy as np
import torch
from scipy import ndimage, signal
from torch.nn import functional


def signatures(pixels):
    grey = pixels.float().mean(dim=3)[:, None]
    small = functional.interpolate(grey, (32, 32), mode="bilinear", antialias=True)[:, 0].numpy()
    detail = (small - ndimage.gaussian_filter(small, 2, axes=(1, 2))).reshape(len(pixels), -1)
    scale = 16 / detail.std(axis=1, keepdims=True).clip(0.05)
    return (detail * scale).round().clip(-127, 127).astype(np.int8)


def are_twins(first, second):
    first, second = first.astype(np.float32), second.astype(np.float32)
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return (np.vecdot(first, second) > 0.95 * lengths) & (abs(first - second).max(axis=1) <= 24)


def pattern(first, second):
    sigma = max(first.shape[1:3]) / 24
    details = [x - ndimage.gaussian_filter(x, sigma, axes=(1, 2)) for x in (first, second)]
    change = details[0].mean(axis=0) - details[1].mean(axis=0)
    variance = np.sum([detail.var(axis=0, ddof=1) / len(detail) for detail in details], axis=0)
    power, noise = (ndimage.uniform_filter(x.mean(axis=2), 3) for x in (change**2, variance))
    return change * (1 - (2.5 * noise / power.clip(1e-6)) ** 2).clip(0)[..., None]


def same_place(masks):
    flat = masks.reshape(len(masks), -1).astype(float)
    areas = flat.mean(axis=1)
    first, second = np.triu_indices(len(masks), 1)
    shared = (flat @ flat.T)[first, second] / flat.shape[1]
    chance, most = areas[first] * areas[second], np.minimum(areas[first], areas[second])
    return np.mean((shared - chance) / (most - chance).clip(1e-9))


def likeness(image, mask, other):
    sigma = max(mask.shape) / 64
    own, theirs = (x - ndimage.gaussian_filter(x, sigma, axes=(0, 1)) for x in (image, other))
    (box,) = ndimage.find_objects(mask.astype(int))
    weights = mask[box][..., None].astype(float)
    patch = own[box] * weights
    products = signal.correlate(theirs, patch, "valid")
    energies = signal.correlate((theirs**2).sum(axis=2, keepdims=True), weights, "valid")
    return (2 * products / (energies + (patch**2).sum() + weights.sum())).max()


def directions(descriptors, widths):
    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-30)

    parts = np.split(descriptors, np.cumsum(widths)[:-1], axis=-1)
    return unit(np.concatenate(list(map(unit, parts)), axis=-1))


def painted(points, classes, region_map, centroids, concept_classes):
    """Return each region's concept or −1, and each pixel's."""
    found = np.full(points.shape[:2], -1)
    for image, region in np.ndindex(found.shape):
        own = np.flatnonzero(concept_classes == classes[image])
        cosines = centroids[own] @ points[image, region]
        if len(own) and cosines.max() >= 0.15:
            found[image, region] = own[cosines.argmax()]
    return found, np.stack(
        [np.r_[-1, row][numbers] for row, numbers in zip(found, region_map, strict=True)]
    )


def strongest_regions(mask, evidence):
    """Return one image's regions, the strongest first."""
    parts = ndimage.label(ndimage.binary_dilation(mask, np.ones((5, 5))))[0] * mask
    totals = np.bincount(parts.ravel(), (evidence * mask).ravel())
    order = np.argsort(-totals)[:8]
    return [torch.from_numpy(parts == n) for n in order if totals[n] > 0.02 * totals.max()]
