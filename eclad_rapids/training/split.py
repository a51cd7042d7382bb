"""Choosing the images that training holds out, so that none has a twin or a group on both sides."""

from contextlib import closing
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from eclad_rapids._progress import log, track
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device, slices
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources import twins
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.splits import in_training_split, refuse_unnamed_splits, split_column

_READ_AT_ONCE = 64


class Part(NamedTuple):
    """Holds the images for one purpose: their source, and their ascending positions in it."""

    source: Source
    positions: np.ndarray
    digests: np.ndarray
    units: np.ndarray  # Twins, and the images of one group, have the same number.

    def only(self, chosen: np.ndarray) -> "Part":
        return Part(self.source, self.positions[chosen], self.digests[chosen], self.units[chosen])


def by_split(images: Source) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions in a manifest's training split, and those of the rest.

    Without splits, all images are for training.
    """
    if (splits := split_column(images.manifest_columns())) is None:
        refuse_unnamed_splits(images.names, images.class_names, images.manifest_columns())
        return np.arange(len(images)), np.arange(0)
    is_training = in_training_split(splits)
    if not is_training.any():
        raise InputError(
            f"The manifest's column {splits.name} has {some_of(map(repr, splits.unique()))}, and "
            "none of those is for training. Call the rows to train on “train”, or give others."
        )
    return np.flatnonzero(is_training), np.flatnonzero(~is_training)


def with_units(
    sides: list[tuple[Source, np.ndarray]], column: str | None, device: Device
) -> list[Part]:
    """Read some images of each source, and number their twins and groups across all of them."""
    for source, _ in sides:
        column_groups(source, column)  # This refuses a column that is missing or has gaps.
    digests, signatures, values = [], [], []
    for source, positions in sides:
        parts = slices(len(positions), _READ_AT_ONCE)
        for part in track(parts, "Looking for twins", len(parts)):
            batch = source.read_many(positions[part].tolist(), device)
            digests.append(batch.digests)
            signatures.append(twins.looks_of(batch.pixels)["signature"])
        if column is not None:
            values.append(source.manifest_columns()[column].iloc[positions])
    found = np.concatenate(digests)
    groups = pd.factorize(pd.concat(values))[0] if values else np.arange(len(found))
    units = with_twins_joined(groups, torch.cat(signatures), found)
    ends = np.cumsum([len(positions) for _, positions in sides])[:-1]
    pieces = zip(sides, np.split(found, ends), np.split(units, ends), strict=True)
    return [Part(*side, own_digests, own_units) for side, own_digests, own_units in pieces]


def without_twins_of(test: Part, train: Part) -> Part:
    """Leave out of the training whatever the test has, or has a twin or the group of."""
    is_tested = np.isin(train.units, test.units)
    if is_tested.all():
        raise InputError(
            "Every image to train on is among those to test on, or is a twin of one or in its "
            "group. Divide the images in another way."
        )
    if is_tested.any():
        log.warning(
            "%d images are left out of the training, since they, their twins or their groups are "
            "among those to test on.",
            is_tested.sum(),
        )
    return train.only(~is_tested)


def column_groups(images: Source, column: str | None) -> np.ndarray:
    """Give the images with one value in a manifest's column one number, or else each its own."""
    if column is None:
        return np.arange(len(images))
    table = images.manifest_columns()
    if column not in table:
        hint = f"It has {some_of(table, 20)}" if len(table) else "Give a manifest CSV"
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
