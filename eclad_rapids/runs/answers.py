"""A run's labels and the model's answers, read alike whatever the task."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from eclad_rapids._formatting import quantity
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.images.groups import main_classes
from eclad_rapids.models.tasks import FAR_OFF, REGRESSION
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.store.group import Store

LACKS, UNCLEAR = -1, -2
"""What `sides` has for an image that is not given the class, and for one that is too close."""

_UNCLEAR_SHARE = 1 / 3  # of a regressor's answers, which lie nearest to the mean
_ODDS_AT_ONCE = 2**23

Rows = slice | np.ndarray


def answers_of(store: Store, plan: Plan) -> "Answers":
    """Return the reader for a run's task. It can be used once the capture stage is over."""
    if plan.task.is_exclusive:
        return Answers(store, plan)
    return (Measurements if plan.task.name == REGRESSION else SeveralAnswers)(store, plan)


class Answers:
    """Reads a run in which the model gives each image one class. Others override what differs.

    An image's *groups* are the classes that it is labelled with, or without labels those that the
    model gives it.
    """

    def __init__(self, store: Store, plan: Plan) -> None:
        self._store = store
        self._plan = plan
        self._task = plan.task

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

    def confidence(self) -> np.ndarray:
        """Return each answer's probability, or NaN where there is none."""
        is_stored = "confidence" in self._store or "confidence" in self._store.attributes.get(
            "arrays", ()
        )
        if is_stored and self._task.has_answers:
            return self._store.read("confidence")
        return np.full(self._plan.n_images, np.nan)

    def aucs(self, counts: np.ndarray) -> np.ndarray:
        """Return each class's AUC against the rest, among the images that `counts` flags.

        An older run has NaN, as it kept no odds.
        """
        if "class_auc" not in self._store:
            return np.full(self._plan.n_classes, np.nan)
        return self._store.read("class_auc") if counts.all() else self.measure_aucs(counts)

    def measure_aucs(self, counts: np.ndarray | bool = True) -> np.ndarray:
        """Rank each class's images among the others, or among a bounded sample of very many."""
        plan, classes = self._plan, np.where(counts, self.classes(), -1)
        rng = random_generator(plan.settings.seed, Stream.AUC_IMAGES)
        is_drawn = (rng.permutation(plan.n_images) < _ODDS_AT_ONCE // plan.n_classes) & counts
        own, drawn = [], []
        for rows in map(plan.rows, range(plan.n_blocks)):
            odds = self._store.read("class_odds", rows)
            own.append(odds[np.arange(len(odds)), classes[rows]])
            drawn.append(odds[is_drawn[rows]])
        of_own, of_drawn, others = np.concatenate(own), np.concatenate(drawn), classes[is_drawn]
        return np.array(
            [_auc(of_own[classes == k], of_drawn[others != k, k]) for k in range(plan.n_classes)]
        )

    def hardest_first(self) -> np.ndarray:
        """Order the images: errors from the most confident down, then the others from the least."""
        is_wrong, confidence = self.is_wrong(), np.nan_to_num(self.confidence())
        return np.lexsort((np.where(is_wrong, -confidence, confidence), ~is_wrong))

    def label_texts(self, rows: Rows = slice(None)) -> np.ndarray:
        """Return some images' labels as text, which is empty if they have none."""
        if not self._task.is_labelled:
            return np.full(self._plan.n_images, "", object)[rows]
        return np.array(self._plan.class_names, object)[self.classes()[rows]]

    def answer_texts(self, rows: Rows = slice(None)) -> list[str]:
        outputs = self._store.read("predicted_class")[rows]
        return [answer_text(self._plan, row) for row in outputs[:, None]]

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


class SeveralAnswers(Answers):
    """Reads a run in which the model gives or withholds each class on its own."""

    @cached_property
    def odds(self) -> np.ndarray:
        """The (image, class) odds, which are above 0 where the model gives the class."""
        return self._store.read("class_odds")

    @cached_property
    def labels(self) -> np.ndarray:
        """The (image, target) labels, which only a labelled run has."""
        return self._store.read("image_label")

    @cached_property
    def _is_member(self) -> np.ndarray:
        return (self._task.label_odds(self.labels) if self._task.is_labelled else self.odds) > 0

    @cached_property
    def _classes(self) -> np.ndarray:
        return main_classes(self._is_member)

    def classes(self) -> np.ndarray:
        return self._classes

    def groups(self) -> sparse.csr_array:
        return sparse.csr_array(self._is_member, dtype=float)

    def given(self) -> sparse.csr_array:
        return sparse.csr_array(self.odds > 0, dtype=float)

    def main_outputs(self) -> np.ndarray:
        return np.take([*self._plan.class_outputs, LACKS], main_classes(self.clearly_given()))

    def _odds_of(self, output: int) -> np.ndarray:
        return self.odds[:, self._plan.class_outputs.index(output)]

    def sides(self, output: int) -> np.ndarray:
        return np.where(self._odds_of(output) > 0, output, LACKS)

    def errors(self) -> np.ndarray:
        """Return the size of each (image, target) error. A wrong label counts 1."""
        return (self._is_member != (self.odds > 0)).astype(float)

    def is_wrong(self) -> np.ndarray:
        return self.errors().sum(axis=1) > 0

    def aucs(self, counts: np.ndarray) -> np.ndarray:
        pairs = zip(self._is_member[counts].T, self.odds[counts].T, strict=True)
        return np.array([_auc(odds[has_it], odds[~has_it]) for has_it, odds in pairs])

    def mistaken_classes(self) -> np.ndarray:
        """Return the class that each wrong answer gives most surely without cause, or −1."""
        excess = np.where(self._is_member, 0, self.odds)
        return np.where(excess.max(axis=1) > 0, excess.argmax(axis=1), -1)

    def confidence(self) -> np.ndarray:
        """Return the probability of each image's surest error, or else of its least sure answer."""
        probabilities, is_error = self._task.probabilities(self.odds), self.errors() > 0
        sureness = np.where(self.odds > 0, probabilities, 1 - probabilities)
        return np.where(
            is_error.any(axis=1), (sureness * is_error).max(axis=1), sureness.min(axis=1)
        )

    def label_texts(self, rows: Rows = slice(None)) -> np.ndarray:
        if not self._task.is_labelled:
            return super().label_texts(rows)
        odds = self._task.label_odds(self.labels[rows])
        return np.array([answer_text(self._plan, row) for row in odds], object)

    def answer_texts(self, rows: Rows = slice(None)) -> list[str]:
        return [answer_text(self._plan, row) for row in self.odds[rows]]

    def columns(self) -> dict[str, Any]:
        if not self._task.is_labelled:
            return {}
        return {"class": self.label_texts(), "correct": ~self.is_wrong()}

    def last_columns(self) -> dict[str, Any]:
        by_class = zip(self._plan.class_names, self._task.probabilities(self.odds).T, strict=True)
        return super().last_columns() | {f"probability[{name}]": each for name, each in by_class}


class Measurements(SeveralAnswers):
    """Reads a regressor's run, whose classes are the two sides of each output's mean."""

    @cached_property
    def values(self) -> np.ndarray:
        """The model's (image, target) outputs."""
        return self._task.values(self.odds)

    def compared_groups(self) -> sparse.csr_array:
        # A thing that is counted raises the output alike in all images, so no contrast shows it.
        return sparse.csr_array(np.ones(self.odds.shape))

    def sides(self, output: int) -> np.ndarray:
        """Leave out the answers near the mean, which any edit would push across it."""
        odds, sides = self._odds_of(output), super().sides(output)
        for is_on_side in (odds > 0, odds <= 0):
            if is_on_side.any():
                limit = np.quantile(abs(odds[is_on_side]), _UNCLEAR_SHARE)
                sides[is_on_side & (abs(odds) < limit)] = UNCLEAR
        return sides

    def clearly_given(self) -> sparse.csr_array:
        columns = [self.sides(output) == output for output in self._plan.class_outputs]
        return sparse.csr_array(np.column_stack(columns), dtype=float)

    def errors(self) -> np.ndarray:
        if not self._task.is_labelled:
            return np.zeros(self.values.shape)
        return abs(self.values - self.labels)

    def _worst_errors(self) -> np.ndarray:
        return (self.errors() / self._task.spreads).max(axis=1)

    def is_wrong(self) -> np.ndarray:
        return self._worst_errors() > FAR_OFF

    def mistaken_classes(self) -> np.ndarray:
        if not self._task.is_labelled:
            return super().mistaken_classes()
        excess = self.odds - self._task.label_odds(self.labels)
        return np.where(self.is_wrong(), excess.argmax(axis=1), -1)

    def confidence(self) -> np.ndarray:
        return np.full(self._plan.n_images, np.nan)

    def hardest_first(self) -> np.ndarray:
        """Order the images by their errors, or without labels by their distance from the mean."""
        sizes = self._worst_errors() if self._task.is_labelled else self.odds.max(axis=1)
        return np.argsort(-sizes, kind="stable")

    def columns(self) -> dict[str, Any]:
        if not self._task.is_labelled:
            return {}
        return dict(zip(self._task.targets, self.labels.T, strict=True))

    def last_columns(self) -> dict[str, Any]:
        tables = {"predicted": self.values}
        if self._task.is_labelled:
            tables["error"] = self.values - self.labels
        return {
            f"{title}[{name}]": values[:, k]
            for title, values in tables.items()
            for k, name in enumerate(self._task.targets)
        }


def _auc(own: np.ndarray, others: np.ndarray) -> float:
    """Return the chance that one of a class's odds exceeds another image's. A tie counts half."""
    if not (len(own) and len(others)):
        return np.nan
    ranked = np.sort(others)
    below, up_to = ranked.searchsorted(own), ranked.searchsorted(own, "right")
    return float((below + up_to).mean() / 2 / len(others))


def answer_text(plan: Plan, row: np.ndarray) -> str:
    """Put one image's answer into words. `row` starts as `Head.answers` gives it."""
    task = plan.task
    if task.is_exclusive:
        return plan.output_name(int(row[0])) if task.has_answers else ""
    odds = row[: plan.n_classes]
    if task.name != REGRESSION:
        return "|".join(plan.class_names[k] for k in np.flatnonzero(odds > 0).tolist())
    pairs = zip(task.targets, task.values(odds).round(12).tolist(), strict=True)
    return ", ".join(f"{name} {quantity(value)}" for name, value in pairs)
