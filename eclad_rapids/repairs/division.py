"""Dividing the images between the fine-tuning and the proof, with no twin or group in both."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from eclad_rapids._files import is_path
from eclad_rapids._progress import log, track
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device, slices
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.images import twins
from eclad_rapids.images.datasets import open_dataset
from eclad_rapids.images.manifests import find_files
from eclad_rapids.images.preprocessing import FROM_DATASET
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.images.splits import is_training_split, split_column
from eclad_rapids.images.transforms import Transform
from eclad_rapids.models.tasks import MULTILABEL
from eclad_rapids.options.repairs import RepairOptions
from eclad_rapids.pipeline.label_tables import labelled_groups, with_labels_of_run
from eclad_rapids.pipeline.original_inputs import transform_of_run
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import HANDFUL
from eclad_rapids.training.split import (
    column_groups,
    split_images,
    warn_of_splits,
    with_twins_joined,
)
from eclad_rapids.verdicts.stored import SECTION

_HELD_OUT = 0.2
_MAX_HELD_OUT, _MAX_HELD_OUT_PER_CLASS = 2000, 10  # whichever is more
_READ_AT_ONCE = 64


class Part(NamedTuple):
    """Holds the images for one purpose: their source, and their ascending positions in it."""

    source: ImageSource
    positions: np.ndarray
    digests: np.ndarray
    units: np.ndarray  # Twins, and the images of one group, have the same number.

    def only(self, chosen: np.ndarray) -> "Part":
        return Part(self.source, self.positions[chosen], self.digests[chosen], self.units[chosen])


class Division(NamedTuple):
    """Holds the images to train on, and those that the training must never see."""

    train: Part
    test: Part


def labelled_images(
    data: Any, option: str, plan: Plan, transform: Transform | None, pattern: str | None
) -> ImageSource:
    """Open other images of a run's classes, to be prepared as the run's own were."""
    used, class_names = plan.preprocessing, plan.class_names
    gives_inputs = used.transform == FROM_DATASET and not is_path(data)
    own = transform_of_run(used, transform, is_preprocessed=gives_inputs)
    images: ImageSource
    if is_path(data):
        needs_label, columns = plan.task.name != MULTILABEL, plan.task.label_columns
        images = find_files(Path(data), pattern, labelled=needs_label, targets=columns)
        images = images.prepared_by(used, own)
    else:
        images = open_dataset(data, used, own, knows_normalisation=True, use_listed_labels=False)
    if not plan.task.is_exclusive:
        return replace(
            with_labels_of_run(images, plan.task, class_names, option), preprocessing=used
        )
    if images.numbered and not set(images.class_names) <= set(class_names):
        images = replace(
            images, class_names=tuple(plan.output_name(int(n)) for n in images.class_names)
        )
    if unknown := sorted(set(images.class_names) - set(class_names)):
        raise InputError(
            f"The images of {option} have the classes {some_of(unknown)}, which the run lacks. "
            f"Give them its classes: {some_of(class_names)}."
        )
    classes = pd.Index(class_names).get_indexer(images.class_names)[images.classes]
    return replace(images, class_names=class_names, classes=classes, preprocessing=used)


def divide_images(
    run: StoredRun,
    own: ImageSource,
    cued: Sequence[int],
    options: RepairOptions,
    limit: int,
    device: Device,
) -> Division:
    """Choose up to about `limit` images to train on, and those for the proof. Read each once.

    `own` has the run's images, and `cued` the classes that the causes are signs of.
    """
    source = own
    if options.train is not None:
        source = labelled_images(
            options.train, "--train", run.plan, options.transform, options.pattern
        )
    candidates, others = _by_split(source)
    candidates = _drawn(source, candidates, limit, options.seed)
    sides = [(source, candidates)]
    if options.test is not None:
        tested = labelled_images(
            options.test, "--test", run.plan, options.transform, options.pattern
        )
        sides.append((tested, np.arange(len(tested))))
    elif len(others):
        log.info("Training on the manifest's training split, and testing on its other splits")
        sides.append((source, others))
    train, *given = _with_units(sides, _group_column(run, source, options), device)
    if given:
        division = Division(_without_twins_of(given[0], train), given[0])
    else:
        n_held = max(_MAX_HELD_OUT, _MAX_HELD_OUT_PER_CLASS * run.plan.n_classes)
        share = min(_HELD_OUT, n_held / len(candidates))
        strata = np.unique(source.classes[candidates], return_inverse=True)[1]
        rows = split_images(strata, train.units, share, options.seed)
        division = Division(*(train.only(each.numpy()) for each in rows))
    _require_all_classes(run.plan, cued, division)
    return division


def _by_split(source: ImageSource) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions in a manifest's training split, or else all, and those of the rest."""
    splits = split_column(source.manifest_columns())
    if splits is None or not (is_training := splits.map(is_training_split).to_numpy()).any():
        warn_of_splits(source)
        return np.arange(len(source)), np.arange(0)
    return np.flatnonzero(is_training), np.flatnonzero(~is_training)


def _drawn(source: ImageSource, positions: np.ndarray, limit: int, seed: int) -> np.ndarray:
    """Draw the same share of each class, but enough of a small one for the proof."""
    wanted = (limit + _MAX_HELD_OUT) / len(positions)
    rng, kept = random_generator(seed, Stream.IMAGE_DRAW), []
    for members in pd.Series(positions).groupby(source.classes[positions]).indices.values():
        count = max(math.ceil(wanted * len(members)), round(HANDFUL / _HELD_OUT))
        kept.append(rng.permutation(positions[members])[:count])
    return np.sort(np.concatenate(kept))


def _group_column(run: StoredRun, source: ImageSource, options: RepairOptions) -> str | None:
    audited = (run.attributes.get(SECTION) or {}).get("group")
    column = options.group or (audited if audited in source.manifest_columns() else None)
    column_groups(source, column)  # This refuses a column that is missing or has gaps.
    return column


def _with_units(
    sides: list[tuple[ImageSource, np.ndarray]], column: str | None, device: Device
) -> list[Part]:
    """Read some images of each source, and number their twins and groups across all of them."""
    digests, signatures, values = [], [], []
    for source, positions in sides:
        parts = slices(len(positions), _READ_AT_ONCE)
        for part in track(parts, "Looking for twins", len(parts)):
            batch = source.read_many(positions[part].tolist(), device)
            digests.append(batch.digests)
            signatures.append(twins.looks_of(batch.pixels)["signature"])
        table = source.manifest_columns()
        if column is not None and column not in table:
            log.warning(
                "The images of --test have no column %s, so their groups may be trained on. Give "
                "it a manifest with that column.",
                column,
            )
        values.append(table.reindex(positions, columns=[column])[column].astype(object))
    groups, _ = pd.factorize(pd.concat(values))
    groups = np.where(groups < 0, -1 - np.arange(len(groups)), groups)
    found = np.concatenate(digests)
    units = with_twins_joined(groups, torch.cat(signatures), found)
    ends = np.cumsum([len(positions) for _, positions in sides])[:-1]
    pieces = zip(sides, np.split(found, ends), np.split(units, ends), strict=True)
    return [Part(*side, own_digests, own_units) for side, own_digests, own_units in pieces]


def _without_twins_of(test: Part, train: Part) -> Part:
    is_tested = np.isin(train.units, test.units)
    if is_tested.all():
        raise InputError(
            "Every image to train on is among those for the proof, or is a twin of one or in its "
            "group. Give other images with --train or --test."
        )
    if is_tested.any():
        log.warning(
            "%d images are left out of the fine-tuning, since the proof uses them, their twins or "
            "their groups.",
            is_tested.sum(),
        )
    return train.only(~is_tested)


def _require_all_classes(plan: Plan, cued: Sequence[int], division: Division) -> None:
    """Require images of every class, or for the other tasks on both sides of each `cued` one."""
    for part, purpose in ((division.train, "to train on"), (division.test, "for the proof")):
        if plan.task.is_exclusive:
            is_missing = ~np.isin(np.arange(plan.n_classes), part.source.classes[part.positions])
            missing = np.compress(is_missing, plan.class_names).tolist()
        else:
            groups = labelled_groups(plan.task, part.source, part.positions)
            missing = [plan.class_names[k] for k in cued if not groups[:, k].any()]
            missing += [f"anything but {plan.class_names[k]}" for k in cued if groups[:, k].all()]
        if missing:
            raise InputError(
                f"There are no images of {some_of(missing)} "
                f"{purpose}. Give --train and --test, each with images of every class."
            )
