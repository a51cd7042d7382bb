"""Dividing the images between the fine-tuning and the proof, with no twin or group in both."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from eclad_rapids._files import is_path
from eclad_rapids._progress import log
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.models.training_record import TrainingRecord
from eclad_rapids.options.repairs import RepairOptions
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import HANDFUL
from eclad_rapids.sources.factory import open_source
from eclad_rapids.sources.label_tables import labelled_groups, with_labels_of_run
from eclad_rapids.sources.preprocessing import FROM_DATASET
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.splits import in_training_split, is_test_folder
from eclad_rapids.sources.transforms import Transform, transform_of_run
from eclad_rapids.training.split import Part, by_split, split_images, with_units, without_twins_of
from eclad_rapids.verdicts.stored import SECTION

_HELD_OUT = 0.2
_MAX_HELD_OUT, _MAX_HELD_OUT_PER_CLASS = 2000, 10  # whichever is more


class Division(NamedTuple):
    """Holds the images to train on, and those that the training must never see."""

    train: Part
    test: Part


def labelled_images(
    data: Any, option: str, plan: Plan, transform: Transform | None, pattern: str | None
) -> Source:
    """Open other images of a run's classes, to be prepared as the run's own were."""
    used, class_names = plan.preprocessing, plan.class_names
    gives_inputs = used.transform == FROM_DATASET and not is_path(data)
    own = transform_of_run(used, transform, is_preprocessed=gives_inputs)
    labels: dict[str, Any] = {"labelled": not plan.task.allows_no_label}
    if is_path(data):
        labels |= {"pattern": pattern, "targets": plan.task.label_columns}
    images = open_source(data, **labels).ready_for(used, own)
    if not plan.task.is_exclusive:
        images = with_labels_of_run(images, plan.task, class_names, option)
        return replace(images, preprocessing=used)
    if images.numbered and not set(images.class_names) <= set(class_names):
        named = tuple(plan.output_name(int(number)) for number in images.class_names)
        images = replace(images, class_names=named)
    if unknown := sorted(set(images.class_names) - set(class_names)):
        raise InputError(
            f"The images of {option} have the classes {some_of(unknown)}, which the run lacks. "
            f"Give them its classes: {some_of(class_names)}."
        )
    classes = pd.Index(class_names).get_indexer(images.class_names)[images.classes]
    return replace(images, class_names=class_names, classes=classes, preprocessing=used)


def divide_images(
    run: StoredRun,
    old: Inputs,
    cued: Sequence[int],
    options: RepairOptions,
    limit: int,
    device: Device,
) -> Division:
    """Choose up to about `limit` images to train on, and those for the proof. Read each once.

    `old` has the run's model and images, and `cued` the classes that the causes are signs of.
    """
    opened = partial(
        labelled_images, plan=run.plan, transform=options.transform, pattern=options.pattern
    )
    source = old.images if options.train is None else opened(options.train, "--train")
    candidates, others = by_split(source)
    candidates = _drawn(source, candidates, limit, options.seed)
    sides = [(source, candidates)]
    if options.test is not None:
        tested = opened(options.test, "--test")
        sides.append((tested, np.arange(len(tested))))
    elif len(others):
        log.info("Training on the manifest's training split, and testing on its other splits")
        sides.append((source, others))
    sides = [(images, _fully_labelled(images, positions)) for images, positions in sides]
    candidates = sides[0][1]
    train, *given = with_units(sides, _group_column(run, sides, options), device)
    is_test = np.isin(train.digests, _test_digests(run, old.card.record, options))
    is_test = np.isin(train.units, train.units[is_test])
    if is_test.all():  # The user has named these very images for training.
        is_test[:] = False
    if is_test.any():
        log.info("%d of the run's test images, or their twins, are not trained on", is_test.sum())
    if given:
        division = Division(without_twins_of(given[0], train.only(~is_test)), given[0])
    else:
        n_held = max(_MAX_HELD_OUT, _MAX_HELD_OUT_PER_CLASS * run.plan.n_classes)
        share = min(_HELD_OUT, n_held / len(candidates))
        strata = np.unique(source.classes[candidates], return_inverse=True)[1]
        is_test[split_images(strata, train.units, share, options.seed)[1].numpy()] = True
        division = Division(train.only(~is_test), train.only(is_test))
    _require_all_classes(run.plan, cued, division)
    return division


def _test_digests(run: StoredRun, record: TrainingRecord, options: RepairOptions) -> np.ndarray:
    """Return the digests of those of a run's images that are known not to be for training."""
    digests = run.store.read("image_digest")
    if (splits := run.splits()) is not None:
        return digests[~in_training_split(splits)]
    if run.image_root is not None and is_test_folder(run.image_root):
        return digests
    if options.train is None and record.trained_on is not None:  # `train` has held these out.
        return np.setdiff1d(digests, np.array(record.digests, np.uint64))
    return digests[:0]


def require_training_images(run: StoredRun, known: Sequence[int], remedy: str) -> None:
    """Refuse to train on a run's own images, unless something shows that they are for training.

    A run is usually made on test images. `known` has the digests of the model's training images.
    """
    is_seen = np.isin(run.store.read("image_digest"), np.array(known, np.uint64)).mean() > 0.5
    if not (run.is_said_to_be_for_training() or is_seen):
        raise InputError(
            "Nothing shows that the run's images are for training, and training on test images "
            f"would spoil them. {remedy}, even if they are the same."
        )


def _drawn(source: Source, positions: np.ndarray, limit: int, seed: int) -> np.ndarray:
    """Draw the same share of each class, but enough of a small one for the proof."""
    wanted = (limit + _MAX_HELD_OUT) / len(positions)
    rng, kept = random_generator(seed, Stream.IMAGE_DRAW), []
    for members in pd.Series(positions).groupby(source.classes[positions]).indices.values():
        count = max(math.ceil(wanted * len(members)), round(HANDFUL / _HELD_OUT))
        kept.append(rng.permutation(positions[members])[:count])
    return np.sort(np.concatenate(kept))


def _group_column(
    run: StoredRun, sides: list[tuple[Source, np.ndarray]], options: RepairOptions
) -> str | None:
    audited = (run.attributes.get(SECTION) or {}).get("group")
    column = audited if options.group is None else options.group or None
    if column and any(column not in source.manifest_columns() for source, _ in sides):
        raise InputError(
            f"The images must be grouped by {column!r}, so that no group is both trained and "
            "tested on, but some lack that column. Give manifests with it, or else --group ''."
        )
    return column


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


def _fully_labelled(images: Source, positions: np.ndarray) -> np.ndarray:
    """Leave out the images with a blank among their labels."""
    if images.labels is None:
        return positions
    is_blank = np.isnan(images.labels[positions]).any(axis=1)
    if is_blank.all():
        raise InputError(
            "A repair needs images that are labelled in every column, and each of these has a "
            "blank. If a blank means 0, fill that in."
        )
    if is_blank.any():
        log.warning("The repair leaves out %d images that have a blank label.", is_blank.sum())
    return positions[~is_blank]
