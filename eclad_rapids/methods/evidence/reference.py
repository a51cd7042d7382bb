"""The reference: what each layer's activations usually are in the other classes' images."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from eclad_rapids._random import Stream, random_generator

# Each reference takes twice the memory of one image's activations. With more classes than this, a
# class is a small part of all images, and one reference serves them all.
_MAX_SEPARATE = 4
_IMAGES_PER_CLASS, _POOLED_IMAGES = 32, 64
_CHANNEL_WEIGHT = 0.5  # of a channel's variance over all positions
_LAYER_WEIGHT = 0.01  # of a layer's mean variance, which keeps a constant channel from dominating


def reference_count(n_classes: int) -> int:
    """Return the number of references: one for each class, or a single one for all."""
    return n_classes if n_classes <= _MAX_SEPARATE else 1


def reference_images(classes: np.ndarray, seed: int) -> np.ndarray:
    """Draw the sorted positions of the images that the references are measured on."""
    rng = random_generator(seed, Stream.REFERENCE_IMAGES)
    classes = np.unique(classes, return_inverse=True)[1]
    order = rng.permutation(len(classes))
    n_classes = classes.max() + 1
    if reference_count(n_classes) == 1:
        # Classes take turns, so that a large one cannot fill the reference alone.
        turns = pd.Series(classes[order]).groupby(classes[order]).cumcount()
        return np.sort(order[np.argsort(turns, kind="stable")[:_POOLED_IMAGES]])
    drawn = [order[classes[order] == k][:_IMAGES_PER_CLASS] for k in range(n_classes)]
    return np.sort(np.concatenate(drawn))


def reference_weights(groups: np.ndarray, fewest: int) -> np.ndarray:
    """Return each drawn image's weight in each reference, as (reference, image).

    `groups` is boolean (image, class). A class that under `fewest` images lack gets them all.
    """
    is_used = ~groups.T
    if reference_count(groups.shape[1]) < groups.shape[1]:
        is_used = np.ones((1, len(groups)), bool)
    is_used[is_used.sum(axis=1) < fewest] = True
    return is_used / is_used.sum(axis=1, keepdims=True)


class Moments:
    """Weighted sums of one layer's activations and of their squares, for each reference."""

    def __init__(self, like: torch.Tensor, n_references: int) -> None:
        # Sums are taken around one image's values, so that the variance does not cancel.
        self._origin = like.clone()
        self._sums = like.new_zeros((2, n_references, like.numel()))

    def add(self, activations: torch.Tensor, weights: torch.Tensor) -> None:
        """Add (image, y, x, channel) activations, with their (reference, image) weights."""
        offsets = (activations - self._origin).flatten(1)
        self._sums[0].addmm_(weights, offsets)
        self._sums[1].addmm_(weights, offsets.square_())

    def mean_and_spread(self) -> Sequence[torch.Tensor]:
        """Return the mean and the spread, each as (reference, y, x, channel)."""
        offset, square = self._sums.unflatten(2, self._origin.shape)
        mean, here = self._origin + offset, (square - offset**2).clamp(min=0)
        between = mean.var(dim=(1, 2), keepdim=True, correction=0)
        overall = here.mean(dim=(1, 2), keepdim=True) + between
        variance = here + _CHANNEL_WEIGHT * overall + _LAYER_WEIGHT * overall.mean()
        return mean, variance.sqrt().where(variance > 0, 1)
