"""Choosing the images that training holds out, so that none has a twin or a group on both sides."""

from contextlib import closing

import numpy as np
import pandas as pd
import torch

from eclad_rapids._progress import log
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.images import twins
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.images.splits import split_column


def warn_of_splits(images: ImageSource) -> None:
    splits = split_column(images.manifest_columns())
    if splits is not None and splits.nunique() > 1:
        log.warning(
            "The manifest has the splits %s, and training draws on all of them. To keep a split "
            "out of training, give a manifest without its rows.",
            some_of(sorted(splits.unique())),
        )


def column_groups(images: ImageSource, column: str | None) -> np.ndarray:
    """Give the images with one value in a manifest's column one number, or else each its own."""
    if column is None:
        return np.arange(len(images))
    table = images.manifest_columns()
    if column not in table:
        hint = f"It has {some_of(table, 20)}" if len(table) else "Train from a manifest CSV"
        raise InputError(f"--group takes a manifest's column, and there is no {column!r}. {hint}.")
    if (table[column] == "").any():
        raise InputError(f"The column {column} has empty cells. Put every image into a group.")
    return pd.factorize(table[column])[0]


def with_twins_joined(
    groups: np.ndarray, signatures: torch.Tensor, digests: np.ndarray
) -> np.ndarray:
    """Join the groups that share twins."""
    with closing(Device()) as host:
        found, are_too_alike = twins.twin_groups(digests, signatures, host)
    if are_too_alike:
        log.info("Most images look like one another, so only exact copies count as twins")
    if count := int((np.bincount(found)[found] > 1).sum()):
        log.info("%d images have a twin, and each stays on its twin's side of the split", count)
    return twins.merged_groups(groups, found)


def split_images(
    classes: np.ndarray, groups: np.ndarray, share: float, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the positions of the training images, and those of the held-out images.

    As nearly as whole groups allow, the same share of each class is held out. At least one image
    of each class is kept for training.
    """
    rng = random_generator(seed, Stream.TRAINING_SPLIT)
    sizes, members = np.bincount(classes), pd.Series(classes).groupby(groups).indices
    wanted = np.minimum((share * sizes).round(), sizes - 1)
    held, counts = np.zeros(len(classes), bool), np.zeros_like(sizes)
    for position in range(len(sizes)):
        for image in rng.permutation(np.flatnonzero(classes == position)):
            if counts[position] >= wanted[position]:
                break
            group = members[groups[image]]
            after = counts + np.bincount(classes[group], minlength=len(sizes))
            is_closer = abs(after - wanted).sum() < abs(counts - wanted).sum()
            is_first = counts[position] == 0 and after[position] <= sizes[position] / 2
            if not held[image] and (after < sizes).all() and (is_closer or is_first):
                held[group], counts = True, after
    if lacking := int(((counts == 0) & (wanted > 0)).sum()):
        log.warning(
            "No image is held out of %d of the classes, since their groups or twins are too large "
            "to spare. Add other images, or hold more out.",
            lacking,
        )
    return torch.from_numpy(np.flatnonzero(~held)), torch.from_numpy(np.flatnonzero(held))
