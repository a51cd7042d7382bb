"""What the old and the new model answered in the proof, and the tables that sum it up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from eclad_rapids._formatting import listed, quantity
from eclad_rapids.experiments.intervals import Interval, difference_interval, share_interval
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.repairs.causes import Cause
from eclad_rapids.tasks.regression import values_of

MODELS = ("before", "after")
BEFORE, AFTER = range(2)
UNEDITED = 0  # the first version of each image
ALL_TOGETHER = "all together"
OTHERS = "the other classes"
ENOUGH_IMAGES = 15  # in a group, and independent of each other


class Experiment(NamedTuple):
    """Holds the causes that one experiment edits, and the two versions that it makes."""

    label: str
    causes: tuple[Cause, ...]
    given: int
    removed: int

    @property
    def subject(self) -> str:
        return listed([cause.label for cause in self.causes])

    @property
    def versions(self) -> dict[str, int]:
        return {"with": self.given, "without": self.removed}


def experiments_on(causes: Sequence[Cause]) -> list[Experiment]:
    """Return an experiment for each cause. The last edits them all."""
    groups: list[tuple[str, tuple[Cause, ...]]] = [(cause.label, (cause,)) for cause in causes]
    if len(causes) > 1:
        groups.append((ALL_TOGETHER, tuple(causes)))
    return [Experiment(*group, 2 * i + 1, 2 * i + 2) for i, group in enumerate(groups)]


class Example(NamedTuple):
    """Holds every version of one image of the proof."""

    row: int
    name: str
    pixels: np.ndarray  # (version, y, x, 3) uint8


class Group(NamedTuple):
    """Holds how both models do on the images of a class, or of the rest, with or without causes."""

    experiment: Experiment
    name: str
    has_it: bool
    is_edited: bool  # whether it has all the class's images, of which some were edited to fit
    is_right: np.ndarray  # (model, image)
    units: np.ndarray

    @property
    def is_too_small(self) -> bool:
        return len(np.unique(self.units)) < ENOUGH_IMAGES

    @property
    def text(self) -> str:
        name = self.name if self.name == OTHERS else f"“{self.name}”"
        return f"{name} {'with' if self.has_it else 'without'} {self.experiment.subject}"

    def accuracy(self, model: int) -> Interval:
        if not len(self.units):
            return Interval(math.nan, 0, 1)
        return share_interval(self.is_right[model], self.units)


@dataclass(frozen=True)
class Answers:
    """Holds both models' top output for each version of each image of the proof."""

    plan: Plan
    experiments: list[Experiment]
    classes: np.ndarray  # (image,)
    units: np.ndarray  # (image,)
    has: np.ndarray  # (image, cause), as it is
    top: np.ndarray  # (model, version, image)
    examples: list[Example]

    measure = "accuracy"  # what the share of right answers is called

    @property
    def n_images(self) -> int:
        return len(self.classes)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.plan.class_names

    @property
    def class_outputs(self) -> tuple[int, ...]:
        """What `top` has for each class."""
        return self.plan.class_outputs

    def cued_class(self, experiment: Experiment) -> int:
        return experiment.causes[0].cued_class

    def sides(self, position: int) -> list[np.ndarray]:
        """Return the rows of one class, and those that it must be told from."""
        return [np.flatnonzero(self.classes == position), np.flatnonzero(self.classes != position)]

    def row_of(self, image: int, position: int) -> int:
        """Return the row that says whether an image is of a class."""
        return image

    def answer_text(self, model: int, version: int, row: int) -> str:
        return self.plan.output_name(self.top[model, version, row])

    @cached_property
    def is_right(self) -> np.ndarray:
        return self.top == np.take(self.class_outputs, self.classes)

    def by_class(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each class's name, and the rows of its images."""
        for position, rows in pd.Series(self.classes).groupby(self.classes).indices.items():
            yield self.class_names[position], rows

    def version_names(self, experiment: Experiment) -> dict[str, str]:
        """Return what a table calls the images with and without an experiment's causes."""
        cause, *others = experiment.causes
        if others:
            return {"with": "with all of them", "without": "with none of them"}
        if cause.is_region:
            return {"with": f"{cause.label} pasted in", "without": f"{cause.label} taken out"}
        name = self.plan.class_names[cause.cued_class]
        return {"with": f"{cause.label} of “{name}”", "without": f"{cause.label} of another class"}

    def accuracy(self, model: int, version: int, rows: Any = slice(None)) -> Interval:
        return share_interval(self.is_right[model, version, rows], self.units[rows])

    def reliance(self, model: int, experiment: Experiment, rows: np.ndarray) -> Interval:
        """Return by how much the accuracy differs with and without a cause, whichever way."""
        given, removed = self.is_right[model, [experiment.given, experiment.removed]][:, rows]
        better, worse = (given, removed) if given.sum() >= removed.sum() else (removed, given)
        return difference_interval(better, worse, self.units[rows])

    def groups(self, experiment: Experiment, position: int) -> Iterator[Group]:
        """Yield a class and the rest, with and without some causes: as they are, and evened up."""
        has = self.has[:, [self.experiments[-1].causes.index(each) for each in experiment.causes]]
        unedited = self.is_right[:, UNEDITED]
        for rows in filter(len, self.sides(position)):
            first, *others = np.unique(self.classes[rows])
            name = OTHERS if others else self.class_names[first]
            for has_it, version in ((True, experiment.given), (False, experiment.removed)):
                fits = (has == has_it).all(axis=1)
                evened = np.where(fits, unedited, self.is_right[:, version])
                for is_edited, own in ((False, rows[fits[rows]]), (True, rows)):
                    yield Group(
                        experiment, name, has_it, is_edited, evened[:, own], self.units[own]
                    )

    def unedited_groups(self) -> list[Group]:
        """Return each cause's groups of images as they are."""
        single = (each for each in self.experiments if len(each.causes) == 1)
        return [
            g
            for each in single
            for g in self.groups(each, self.cued_class(each))
            if not g.is_edited
        ]

    def group_table(self) -> pd.DataFrame:
        """Return the table that `Repair.groups` describes."""
        return pd.DataFrame(
            {"removed": group.experiment.label, "class": group.name, "has_it": group.has_it}
            | {"images": len(group.units), "is_too_small": group.is_too_small}
            | _columns([group.accuracy(model) for model in (BEFORE, AFTER)])
            for group in self.unedited_groups()
        )

    def accuracy_table(self) -> pd.DataFrame:
        """Return the table that `Repair.accuracy` describes."""
        versions: list[tuple[str | None, str, int]] = [(None, "unedited", UNEDITED)]
        for experiment in self.experiments:
            versions += [(experiment.label, *item) for item in experiment.versions.items()]
        return pd.DataFrame(
            {"removed": label, "class": name, "version": title, "images": len(rows)}
            | _columns([self.accuracy(model, version, rows) for model in (BEFORE, AFTER)])
            for label, title, version in versions
            for name, rows in self.by_class()
        )

    def reliance_table(self) -> pd.DataFrame:
        """Return the table that `Repair.reliance` describes."""
        return pd.DataFrame(
            {"removed": experiment.label, "class": name, "images": len(rows)}
            | _columns([self.reliance(model, experiment, rows) for model in (BEFORE, AFTER)])
            for experiment in self.experiments
            for name, rows in self.by_class()
        )


class Labels(Answers):
    """Holds a multi-label model's answers, as a row for each label of each image.

    Each label makes two classes: that of the images that have it, and that of those that lack it.
    """

    @property
    def n_images(self) -> int:
        return len(self.classes) // self.plan.n_targets

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(side + name for name in self.plan.class_names for side in ("", "not "))

    @property
    def class_outputs(self) -> tuple[int, ...]:
        return tuple(range(2 * self.plan.n_targets))

    def cued_class(self, experiment: Experiment) -> int:
        return 2 * experiment.causes[0].cued_class

    def sides(self, position: int) -> list[np.ndarray]:
        return [np.flatnonzero(self.classes == each) for each in (position, position ^ 1)]

    def row_of(self, image: int, position: int) -> int:
        return image * self.plan.n_targets + position // 2

    def answer_text(self, model: int, version: int, row: int) -> str:
        return self.class_names[self.top[model, version, row]]


@dataclass(frozen=True)
class Values(Labels):
    """Holds a regressor's answers. The two classes of a target are the two sides of its mean."""

    values: np.ndarray  # (model, version, row)
    labels: np.ndarray  # (row,)

    measure = "share on the right side of the mean"

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.plan.class_names

    def cued_class(self, experiment: Experiment) -> int:
        return experiment.causes[0].cued_class

    def answer_text(self, model: int, version: int, row: int) -> str:
        return f"{quantity(self.values[model, version, row])} for {quantity(self.labels[row])}"

    @cached_property
    def errors(self) -> np.ndarray:
        return abs(self.values - self.labels)


def answers_by_target(
    plan: Plan,
    experiments: list[Experiment],
    labels: np.ndarray,
    units: np.ndarray,
    has: np.ndarray,
    odds: np.ndarray,
    examples: list[Example],
) -> Labels:
    """Lay out (image, target) labels and (model, version, image, class) odds as rows."""

    def as_classes(odds: np.ndarray) -> np.ndarray:
        is_lacking = odds[..., :: plan.n_classes // plan.n_targets] <= 0
        return (2 * np.arange(plan.n_targets) + is_lacking).reshape(*odds.shape[:-2], -1)

    classes, top = as_classes(plan.task.label_odds(labels)), as_classes(odds)
    units, has = (each.repeat(plan.n_targets, axis=0) for each in (units, has))
    fields = (plan, experiments, classes, units, has, top, examples)
    if not plan.task.targets:
        return Labels(*fields)
    return Values(*fields, values_of(plan.task, odds).reshape(top.shape), labels.ravel())


def _columns(intervals: list[Interval]) -> dict[str, float]:
    return {
        model + suffix: value
        for model, interval in zip(MODELS, intervals, strict=True)
        for suffix, value in zip(("", "_low", "_high"), interval, strict=True)
    }
