"""Labels as a table with a column for each target, where an image can have several."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.labels import (
    are_flags,
    main_classes,
    name_table,
    number_table,
    with_labels,
    with_lists_understood,
)
from eclad_rapids.sources.source import Source

if TYPE_CHECKING:
    from eclad_rapids.tasks.task import Task

_NO_LABEL = {"no finding", "no findings", "none"}


def label_table(images: Source, task: Task, targets: Sequence[str], n_outputs: int) -> pd.DataFrame:
    """Return a column for each label or number, with NaN where an image is not labelled for it."""
    if images.labels is not None:
        return pd.DataFrame(images.labels, columns=images.label_names)
    title = targets[0] if targets else "output"
    if task.gives == "values" or is_in_order(images, n_outputs):
        return number_table(images, title)
    return name_table(images)


def is_in_order(images: Source, n_outputs: int) -> bool:
    """Say whether the labels come as a number for each output, and not as names."""
    # With several outputs, a blank beside 0 and 1 is an empty list of outputs.
    labels = set(images.class_names) - ({""} if n_outputs == 1 else set())
    return images.labels is not None or are_flags(labels)


def require_zeros_and_ones(table: pd.DataFrame, task: Task) -> None:
    if others := sorted(set(np.unique(table.fillna(0)).tolist()) - {0, 1}):
        raise InputError(
            f"--task {task.name} takes labels that are 0 or 1, not {some_of(others)}. Decide "
            "which of the two each of those is, or choose --task regression."
        )


def without_no_label(
    table: pd.DataFrame, known: Collection[str] | None, n_outputs: int
) -> pd.DataFrame:
    """Drop a name such as "No Finding", unless the model has an output for it."""
    for name in [name for name in table if name.casefold() in _NO_LABEL]:
        has_output = table.shape[1] == n_outputs if known is None else name in known
        if not has_output:
            log.info("Taking %r to mean that an image has no label", name)
            table = table.drop(columns=name)
    if table.columns.empty:
        raise InputError("No image has any label. Fill them in, or leave their column out.")
    return table


def chosen_labels(table: pd.DataFrame, class_map: dict[str, int]) -> pd.DataFrame:
    """Keep the labels that `--class-map` names. It also gives names to a Dataset's numbers."""
    if list(table) == [f"output {k}" for k in range(table.shape[1])]:
        table = table.rename(columns={f"output {k}": name for name, k in class_map.items()})
    if not (chosen := [name for name in table if name in class_map]):
        raise InputError(f"--class-map names none of the labels, which are {some_of(table, 10)}.")
    if left_out := [name for name in table if name not in class_map]:
        log.warning("--class-map does not name %s, which are left out.", some_of(left_out, 20))
    return table[chosen]


def with_means_of(task: Task, table: pd.DataFrame) -> Task:
    """Record a regressor's targets, with the mean and the spread of their labels."""
    if constant := table.columns[table.nunique() < 2].tolist():
        raise InputError(
            f"Every image has the same {some_of(constant)}, so none is higher or lower. Give "
            "images with different labels."
        )
    means, spreads = tuple(table.mean().tolist()), tuple(table.std(ddof=0).tolist())
    return replace(task, targets=tuple(table), means=means, spreads=spreads)


def with_label_table(
    images: Source, task: Task, class_names: tuple[str, ...], table: pd.DataFrame
) -> Source:
    """Return the images with a table's rows as their labels."""
    labels = table.to_numpy(float)
    if len(blanks := table.isna().sum()[lambda counts: counts > 0]):
        log.warning(
            "A blank cell means that an image is not labelled for that column, so it counts as "
            "neither right nor wrong there: %s. If a blank means 0, fill that in.",
            some_of(f"{count:,} in {name}" for name, count in blanks.items()),
        )
    return with_labels(images, class_names, labels, main_classes(task.label_odds(labels) > 0))


def with_labels_of_run(
    images: Source, task: Task, class_names: tuple[str, ...], option: str
) -> Source:
    """Read other images' labels as a multi-label run or a regressor's has read its own."""
    names = task.targets or class_names
    images = images if task.targets else with_lists_understood(images, names, len(names))
    table = label_table(images, task, task.label_columns, len(names))
    if not task.targets:
        require_zeros_and_ones(table, task)
    if not task.targets and not is_in_order(images, len(names)):
        table = without_no_label(table, names, len(names))
        if set(table) & set(names):  # The run may have left some labels out.
            if others := [name for name in table if name not in names]:
                log.warning("The run lacks the labels %s of %s.", some_of(others), option)
            table = table.reindex(columns=names, fill_value=0)
    elif set(names) <= set(table):
        table = table[list(names)]
    elif table.shape[1] == len(names):
        table = table.set_axis(names, axis=1)
    if tuple(table) != names:
        raise InputError(
            f"The images of {option} have the labels {some_of(table)}. Give them the run's, which "
            f"are {some_of(names)}."
        )
    return with_label_table(images, task, class_names, table)


def labelled_groups(task: Task, images: Source, positions: np.ndarray) -> np.ndarray:
    """Say which classes some images are labelled with, as booleans of shape (image, class)."""
    if images.labels is None:
        return images.groups(positions.tolist())
    return task.label_odds(images.labels[positions]) > 0
