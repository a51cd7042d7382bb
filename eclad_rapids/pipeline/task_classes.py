"""Giving a task its classes: from the labels if there are any, and else from the model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from eclad_rapids._formatting import counted
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.models.classes import match_outputs, name_of_output
from eclad_rapids.models.segmenters import is_background_name
from eclad_rapids.models.tracing import Trace
from eclad_rapids.models.weights import ModelCard
from eclad_rapids.options.choices import MAX_CLASSES
from eclad_rapids.options.shared import DataOptions, TaskOptions
from eclad_rapids.sources.label_tables import (
    chosen_labels,
    is_in_order,
    label_table,
    require_zeros_and_ones,
    with_label_table,
    with_means_of,
    without_no_label,
)
from eclad_rapids.sources.labels import with_labels
from eclad_rapids.sources.source import Source
from eclad_rapids.tasks.logit_location import CLASSES, DETECTIONS, MAP
from eclad_rapids.tasks.regression import regression_classes
from eclad_rapids.tasks.task import Task

_ALL_IMAGES = "all images"  # the one group of an embedding without labels


class Classes(NamedTuple):
    """Holds a task, its images with their labels, and the model's output for each class."""

    task: Task
    images: Source
    outputs: tuple[int, ...]  # empty if a survey has yet to choose them


def classes_of(
    task: Task,
    images: Source,
    card: ModelCard,
    trace: Trace,
    options: DataOptions,
    asked: TaskOptions,
) -> Classes:
    """Give a task its classes, and match them to the model's outputs."""
    class_map = options.outputs_by_class
    if task.form == MAP and class_map:
        things = {name: k for name, k in class_map.items() if not is_background_name(name)}
        if 0 < len(things) < len(class_map):
            log.warning("The background is no class to explain, so it is left out of --class-map.")
            class_map = things
    if not task.is_labelled:
        return _unlabelled_classes(task, images, trace, card, class_map)
    if task.is_exclusive:
        images = _with_one_class_each(images, task.name)
        if len(images.class_names) > MAX_CLASSES:
            raise InputError(f"The limit is {MAX_CLASSES:,} classes. Run on a part of them.")
    if task.has_accuracy:
        return Classes(task, images, _class_outputs(images, card, trace, class_map))
    return _labelled_classes(task, images, trace, card, class_map, asked.target_columns)


def _class_outputs(
    images: Source, card: ModelCard, trace: Trace, class_map: dict[str, int] | None
) -> tuple[int, ...]:
    """Return the model's output for each class. Labels that are numbers name their outputs."""
    is_named = set(images.class_names) <= set(card.class_names or ())
    if class_map is None and images.numbered and not is_named:
        class_map = {label: int(label) for label in images.class_names}
    try:
        return match_outputs(
            images.class_names, trace.n_outputs, card.class_names, class_map, images.dataset_labels
        )
    except InputError as error:
        if images.layout_warning is None:
            raise
        raise InputError(f"{images.layout_warning} {error}") from None


def _with_one_class_each(images: Source, name: str) -> Source:
    """Turn columns of which each image has exactly one into classes."""
    if images.labels is None:
        return images
    labels = np.nan_to_num(images.labels)  # An image that has one class lacks the others.
    if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
        raise InputError(
            f"--task {name} takes one class for each image, and these labels are other numbers. "
            "Give each image its class, or choose --task multilabel or regression."
        )
    present, classes = np.unique(labels.argmax(axis=1), return_inverse=True)
    outputs = {label: output for output, label in enumerate(images.label_names)}
    names = tuple(images.label_names[k] for k in present)
    images = replace(
        images, class_names=names, classes=classes, dataset_labels=outputs, labels=None
    )
    return images.subset(np.argsort(classes, kind="stable").tolist())


def _labelled_classes(
    task: Task,
    images: Source,
    traced: Trace,
    card: ModelCard,
    class_map: dict[str, int] | None,
    targets: Sequence[str],
) -> Classes:
    """Match the labels to the outputs, for any task but classification."""
    if task.gives == "features":
        return Classes(task, images, tuple(range(len(images.class_names))))
    table = label_table(images, task, targets, traced.n_outputs)
    task = replace(task, label_columns=tuple(targets))
    if task.gives == "values":
        task = _measured(task, table, traced.n_outputs)
        names = regression_classes(task.targets)
        outputs = tuple(range(len(names)))
    else:
        require_zeros_and_ones(table, task)
        in_order = is_in_order(images, traced.n_outputs)
        known = class_map or card.class_names
        table = table if in_order else without_no_label(table, known, traced.n_outputs)
        table = table if class_map is None else chosen_labels(table, class_map)
        names = tuple(table)
        if task.has_boxes and not known and images.dataset_labels:
            log.info(
                "Taking the categories' ids for the model's outputs. --class-map changes that."
            )
            class_map = dict(images.dataset_labels)
        outputs = _outputs_of_labels(task, names, traced, card, class_map, in_order=in_order)
    return Classes(task, with_label_table(images, task, names, table), outputs)


def _measured(task: Task, table: pd.DataFrame, n_outputs: int) -> Task:
    """Describe a regressor by its labels, which must have a column for each output."""
    if len(table.columns) != n_outputs:
        raise InputError(
            f"The labels are measurements, with {counted(table.shape[1], 'number')} for each "
            f"image, but the model has {counted(n_outputs, 'output')}. For regression, name a "
            "column for each output with --targets. If they are grades, give each a name."
        )
    return with_means_of(task, table)


def _outputs_of_labels(
    task: Task,
    names: tuple[str, ...],
    traced: Trace,
    card: ModelCard,
    class_map: dict[str, int] | None,
    *,
    in_order: bool,
) -> tuple[int, ...]:
    """Return each label's output. Labels that are `in_order` may be matched by their places."""
    n_outputs, known = _count_outputs(task, traced), card.class_names
    if class_map is None and not set(names) <= set(known or ()):
        if in_order and len(names) == n_outputs:
            return tuple(range(n_outputs))
        if in_order and task.form == MAP and len(names) == n_outputs - 1:
            own = candidate_outputs(task, traced)
            if len(own) == len(names):
                return own
        if all(name.isdecimal() for name in names):
            class_map = {name: int(name) for name in names}
        elif known is None and len(names) != n_outputs:
            raise InputError(
                f"Nothing says which of the model's outputs the labels {some_of(names)} are, and "
                "it does not have exactly one for each. Give --class-map NAME=OUTPUT,..."
            )
    return match_outputs(names, n_outputs, known, class_map)


def _count_outputs(task: Task, traced: Trace) -> int:
    return MAX_CLASSES if task.form == DETECTIONS else traced.n_outputs  # A detector does not say.


def _unlabelled_classes(
    task: Task,
    images: Source,
    traced: Trace,
    card: ModelCard,
    class_map: dict[str, int] | None,
) -> Classes:
    """Take the classes that `--class-map` names, or leave them for a survey to choose."""
    names: tuple[str, ...] = ()
    outputs: tuple[int, ...] = ()
    if task.gives == "features":
        names, outputs = (_ALL_IMAGES,), (0,)
    elif class_map is not None:
        names = tuple(class_map)
        outputs = match_outputs(names, _count_outputs(task, traced), class_map=class_map)
    elif task.form == MAP and len(own := candidate_outputs(task, traced)) == 1:
        names, outputs = output_names(own, task, traced, card), own
    return Classes(task, with_labels(images, names, None, np.zeros(len(images), int)), outputs)


def candidate_outputs(task: Task, traced: Trace) -> tuple[int, ...]:
    """Return the outputs that may be classes, which are all but a segmenter's background."""
    has_background = task.form == MAP and traced.n_outputs > 1
    background = traced.logit_location.background if has_background else None
    return tuple(output for output in range(traced.n_outputs) if output != background)


def output_names(
    outputs: Sequence[int], task: Task, traced: Trace, card: ModelCard
) -> tuple[str, ...]:
    """Name some outputs as the model does, or else by their numbers."""
    known = card.class_names if max(outputs) < len(card.class_names or ()) else None
    width = traced.n_outputs if task.form == CLASSES else 0  # Only those are ImageNet's.
    names = [name_of_output(output, width, known) for output in outputs]
    uses = Counter(names)
    pairs = zip(names, outputs, strict=True)
    return tuple(name if uses[name] == 1 else f"{name} ({output})" for name, output in pairs)
