"""A run's labels and the model's answers, read alike whatever the task."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from eclad_rapids._formatting import counted, percent
from eclad_rapids.errors import quoted, some_of
from eclad_rapids.store.group import Store

if TYPE_CHECKING:
    from eclad_rapids.pipeline.plan import Plan

LACKS, UNCLEAR = -1, -2
"""What `sides` has for an image that is not given the class, and for one that is too close."""


LEAD = 0.1  # over chance, below which a model is near it

Rows = slice | np.ndarray
Layouts = dict[str, tuple[dict[str, int], str]]
"""Arrays by name, each with its axes besides the image's, and its type."""


class Shortfall(NamedTuple):
    """Holds a warning that a model does so poorly that no test of it means anything.

    How good it must be beyond that is for the user to say, in a policy.
    """

    text: str
    classes: tuple[str, ...] = ()  # that it is about, unless that is the whole model


class Answers(ABC):
    """Reads a run in which the model gives each image one class. Others override what differs.

    An image's *groups* are the classes that it is labelled with, or without labels those that the
    model gives it.
    """

    def __init__(self, store: Store, plan: "Plan") -> None:
        self._store = store
        self._plan = plan
        self._task = plan.task

    def layouts(self) -> Layouts:
        """Describe the store's arrays of answers."""
        return {"predicted_class": ({}, "int64"), "confidence": ({}, "float32")}

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Split the rows that `Head.record` gives into those arrays."""
        found, start = {}, 0
        for name, (axes, dtype) in self.layouts().items():
            part = rows[:, start : (start := start + math.prod(axes.values()))]
            found[name] = part.reshape(len(rows), *axes.values()).astype(dtype)
        return found

    def finish(self) -> None:  # noqa: B027
        """Store what is worked out from all the answers together."""

    def classes(self) -> np.ndarray:
        """Return the position of each image's main group, or −1 if it is in none."""
        name = "image_class" if self._task.is_labelled else "predicted_class"
        return self._plan.class_positions(self._store.read(name))

    def groups(self) -> sparse.csr_array:
        """Return a sparse (image, class) matrix with a one for each of an image's groups."""
        return self._one_hot(self.classes())

    def compared_groups(self) -> sparse.csr_array:
        """Return the groups whose sensitivities ECLAD sets against those of the other images."""
        return self.groups()

    def given(self) -> sparse.csr_array:
        """Return a sparse (image, class) matrix with a one for each class that the model gives."""
        return self._one_hot(self._plan.class_positions(self._store.read("predicted_class")))

    def given_by_name(self) -> tuple[list[str], sparse.csr_array]:
        """Name all that the model may answer, and give an (image, name) matrix of its answers."""
        outputs = np.union1d(self._plan.class_outputs, self._top_outputs)
        images, names = np.arange(len(self._top_outputs)), map(self._plan.output_name, outputs)
        entries = (np.ones(len(images)), (images, outputs.searchsorted(self._top_outputs)))
        return list(names), sparse.csr_array(entries, (len(images), len(outputs)))

    def combinations(self) -> np.ndarray:
        """Number the images so that those in just the same groups share a number."""
        return self.classes()

    def clearly_given(self) -> sparse.csr_array:
        """Return those of the `given` classes that an experiment can start from."""
        return self.given()

    def main_outputs(self) -> np.ndarray:
        """Return the output of one class that each image is given, or `LACKS`."""
        return self._top_outputs

    def _one_hot(self, classes: np.ndarray) -> sparse.csr_array:
        images, shape = np.flatnonzero(classes >= 0), (len(classes), self._plan.n_classes)
        return sparse.csr_array((np.ones(len(images)), (images, classes[images])), shape)

    def sides(self, output: int) -> np.ndarray:
        """Return `output` for each image that the model gives it, and another number for the rest.

        Images with the same number are alike in that respect, and can stand in for each other.
        """
        return self._top_outputs

    @cached_property
    def _top_outputs(self) -> np.ndarray:
        return self._store.read("predicted_class")

    def is_wrong(self) -> np.ndarray:
        if not self._task.is_labelled:
            return np.zeros(self._plan.n_images, bool)
        return self._store.read("predicted_class") != self._store.read("image_class")

    def mistakes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the class that each image is wrongly given, and the one that this displaces.

        Either is −1 if there is none.
        """
        given, is_wrong = self._plan.class_positions(self._top_outputs), self.is_wrong()
        return np.where(is_wrong, given, -1), np.where(is_wrong, self.classes(), -1)

    def confidence(self) -> np.ndarray:
        """Return each answer's probability, or NaN where there is none."""
        is_stored = "confidence" in self._store.attributes.get("arrays", ["confidence"])
        if is_stored and self._task.has_answers:  # The first release stored none.
            return self._store.read("confidence")
        return np.full(self._plan.n_images, np.nan)

    def hardest_first(self) -> np.ndarray:
        """Order the images: errors from the most confident down, then the others from the least."""
        is_wrong, confidence = self.is_wrong(), np.nan_to_num(self.confidence())
        return np.lexsort((np.where(is_wrong, -confidence, confidence), ~is_wrong))

    def label_texts(self, rows: Rows = slice(None)) -> np.ndarray:
        """Return some images' labels as text, which is empty if they have none."""
        if not self._task.is_labelled:
            return np.full(self._plan.n_images, "", object)[rows]
        return np.array(self._plan.class_names, object)[self.classes()[rows]]

    def answer_text(self, row: np.ndarray) -> str:
        """Put one image's answer into words. `row` starts as `Head.answers` gives it."""
        return self._plan.output_name(int(row[0])) if self._task.has_answers else ""

    def answer_texts(self, rows: Rows = slice(None)) -> list[str]:
        return list(map(self.answer_text, self._top_outputs[rows, None]))

    def error_texts(self, rows: Rows = slice(None)) -> np.ndarray:
        """Say what is wrong in some images, where their labels and answers do not show it."""
        return np.full(self._plan.n_images, "", object)[rows]

    def figures(self) -> dict[str, Any]:
        """Return the figures of the whole run that its `sentence` gives and no table has."""
        return {}

    def columns(self) -> dict[str, Any]:
        """Return the columns of `Run.images` that come before a manifest's."""
        predicted = {"predicted": self._store.read("predicted_class")}
        if not self._task.is_labelled:
            return predicted if self._task.has_answers else {}
        return {"class": self.label_texts(), **predicted, "correct": ~self.is_wrong()}

    def last_columns(self) -> dict[str, Any]:
        """Return the columns of `Run.images` that follow a manifest's."""
        if not self._task.has_answers:
            return {}
        return {"predicted_name": self.answer_texts(), "confidence": self.confidence()}

    def performance(self, counts: np.ndarray | None = None) -> pd.DataFrame:
        """Return the table that `Run.performance` describes, for the images that `counts` flags."""
        counts = np.ones(self._plan.n_images, bool) if counts is None else counts
        groups, names = self.groups()[counts], pd.Index(self._plan.class_names, name="class")
        table = pd.DataFrame({"images": groups.sum(axis=0).astype(int)}, names)
        if not self._task.is_labelled:
            return table
        (given, n_judged), sizes = self._judged(counts), table["images"]
        hits = pd.Series(groups.multiply(given).sum(axis=0), names)
        calls, others = given.sum(axis=0).astype(int), n_judged - sizes
        rates = table.assign(given=calls, precision=hits / calls, sensitivity=hits / sizes)
        rates["specificity"] = (others - (calls - hits)) / others
        return table.assign(**self._figures(rates, counts))

    def _judged(self, counts: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the `given` classes that a label can judge, and how many images each class has."""
        return self.given()[counts], counts.sum()

    @abstractmethod
    def _figures(self, rates: pd.DataFrame, counts: np.ndarray) -> dict[str, Any]:
        """Return the task's columns of `performance`, from the rates that all tasks have."""

    def sentence(self) -> str:
        """Say in a sentence or two how well the model does, or without labels what it answers."""
        sizes = self.performance()["images"].sort_values(ascending=False, kind="stable")
        parts = (f"“{name}” in {counted(size, 'image')}" for name, size in sizes.items())
        return f"The images have no labels. The model finds {some_of(parts)}."

    def _share_right(self) -> str:
        return percent((~self.is_wrong()).mean())

    def class_facts(self) -> list[str]:
        """Say for each class how many images it has, and how well the model does on them."""
        rows = self.performance().itertuples()
        if not self._task.is_labelled:
            return [counted(row.images, "image") for row in rows]
        return [f"{counted(row.images, 'image')}, {self._class_fact(row)}" for row in rows]

    @abstractmethod
    def _class_fact(self, row: Any) -> str: ...

    @abstractmethod
    def shortfalls(self, n_outputs: int) -> list[Shortfall]:
        """Say where a model with labels does no better than chance, or hardly so."""

    def _below(self, figure: str, limit: float, opening: str, remedy: str) -> list[Shortfall]:
        """Return the shortfall of the classes that have less than `limit` in a `figure`."""
        if not self._task.is_labelled:
            return []
        table = self.performance()
        poor = tuple(table.index[table[figure] < limit])
        text = f"{opening} {quoted(poor)}. Check the weights, --size, --mean and --std, {remedy}."
        is_whole = self._task.targets or len(poor) == len(table)
        return [Shortfall(text, () if is_whole else poor)] if poor else []

    def unexplained(self) -> list[str]:
        """Warn of the images that get none of the run's classes, and so add nothing to it."""
        task, count = self._task, int((self.given().sum(axis=1) == 0).sum())
        if not count or not (task.is_spatial or (task.is_exclusive and not task.is_labelled)):
            return []
        return [
            f"The model finds none of the run's classes in {counted(count, 'image')} of "
            f"{self._plan.n_images:,}, so those are not explained."
        ]


def near_chance(n_choices: int) -> float:
    return min(1 / n_choices + LEAD, 3 / n_choices)


def auc(own: np.ndarray, others: np.ndarray) -> float:
    """Return the chance that one of a class's odds exceeds another image's. A tie counts half."""
    if not (len(own) and len(others)):
        return np.nan
    ranked = np.sort(others)
    below, up_to = ranked.searchsorted(own), ranked.searchsorted(own, "right")
    return float((below + up_to).mean() / 2 / len(others))
