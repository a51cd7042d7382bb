"""Cutting images into *parts*: ECLAD's clustering, on a reference network's patch tokens."""

import numpy as np
import torch
from torch.nn import functional

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device
from eclad_rapids.clustering.batched import kmeans_of_sets
from eclad_rapids.runs.things import GRID

_MAX_POINTS, _TOLERANCE = 16_384, 1e-3
_AT_ONCE = 16  # images


def centres_of(tokens: torch.Tensor, count: int, seed: int, device: Device) -> torch.Tensor:
    """Cluster a sample of (token, feature) rows. Return (centre, feature) ones of length 1 or 0."""
    drawn = random_generator(seed, Stream.PART_TOKENS).permutation(len(tokens))[:_MAX_POINTS]
    points = tokens[device.send(torch.from_numpy(drawn))][None]
    members = kmeans_of_sets(points, np.array([len(drawn)]), count, seed, _TOLERANCE)
    return functional.normalize((members @ points)[0], dim=1)


def enlarged(values: torch.Tensor, side: int = GRID) -> torch.Tensor:
    """Turn (image, patch, channel) values into (image, channel, y, x) maps."""
    n_patches = round(values.shape[1] ** 0.5)
    maps = values.mT.unflatten(2, (n_patches, n_patches))
    return functional.interpolate(maps, (side, side), mode="bilinear")


def nearest_centres(tokens: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """Return uint8 (image, y, x) labels, for (image, patch, feature) tokens."""
    maps = (enlarged(some @ centres.T) for some in tokens.split(_AT_ONCE))
    return torch.cat([each.max(dim=1).indices.byte() for each in maps])
