"""A classifier, which gives each image the class with the highest logit."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from eclad_rapids._formatting import percent
from eclad_rapids._lazy import torch
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.errors import some_of
from eclad_rapids.tasks.answers import Answers, Layouts, Shortfall, auc, near_chance
from eclad_rapids.tasks.head import Head
from eclad_rapids.tasks.task import Task

_ODDS_AT_ONCE = 2**23
_CONVINCING = 0.6  # the share of their images that reassigned classes must get right
_DISTRUST = "Until then, do not trust the concepts' classes or importances."


class ClassifierHead(Head):
    def record(self, logits: torch.Tensor) -> torch.Tensor:
        if not self.task.is_labelled:
            return self.answers(logits)
        return torch.cat([self.answers(logits), self.class_odds(logits)], dim=1)


class ClassifierAnswers(Answers):
    """Reads a classifier's run. With labels it has every class's odds, which the AUCs need."""

    def layouts(self) -> Layouts:
        odds = {"class_odds": ({"class": self._plan.n_classes}, "float32")}
        return super().layouts() | (odds if self._task.is_labelled else {})

    def finish(self) -> None:
        if self._task.is_labelled:
            self._store.put("class_auc", self.measure_aucs(), "class")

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
            [auc(of_own[classes == k], of_drawn[others != k, k]) for k in range(plan.n_classes)]
        )

    def _figures(self, rates: pd.DataFrame, counts: np.ndarray) -> dict[str, Any]:
        both = dict(rates[["sensitivity", "specificity"]])
        return {"accuracy": rates["sensitivity"], **both, "auc": self.aucs(counts)}

    def sentence(self) -> str:
        if not self._task.is_labelled:
            return super().sentence()
        return f"The model is right on {self._share_right()} of these images."

    def _class_fact(self, row: Any) -> str:
        return f"{percent(row.accuracy)} right"

    def shortfalls(self, n_outputs: int) -> list[Shortfall]:
        if not self._task.is_labelled:
            return []
        names, outputs = self._plan.class_names, self._plan.class_outputs
        return of_classifier(self.classes(), self.main_outputs(), names, outputs, n_outputs)


def of_classifier(
    classes: np.ndarray,
    predicted: np.ndarray,
    names: Sequence[str],
    outputs: Sequence[int],
    n_outputs: int,
) -> list[Shortfall]:
    """Judge a classifier's predictions. `classes` holds positions in `names` and `outputs`."""
    correct = predicted == np.take(outputs, classes)
    recalls = np.bincount(classes, correct) / np.bincount(classes)
    accuracy = correct.mean()
    chance = 1 / n_outputs
    # Average over classes, or a model that always predicts the largest class would look good.
    isnear_chance = recalls.mean() < near_chance(n_outputs)
    level = None
    if accuracy < chance:
        level = "below chance"
    elif isnear_chance:
        level = "near chance"
    opening = f"The model's accuracy on these images is {accuracy:.0%}"
    if level == "near chance" and accuracy > recalls.mean() + 0.01:
        opening += f", or {recalls.mean():.0%} if each class counts alike"
    opening += f", {level}." if level else "."

    if (better := _better_outputs(classes, predicted, np.array(outputs), n_outputs)) is not None:
        pairs = ",".join(f"{name}={output}" for name, output in zip(names, better, strict=True))
        text = (
            f"{opening} Some classes seem to be matched to the wrong outputs, since it would be "
            f"{(predicted == better[classes]).mean():.0%} with --class-map {shlex.quote(pairs)} "
            f"--overwrite. {_DISTRUST}"
        )
        return [Shortfall(text)]
    found = []
    if level:
        text = (
            f"{opening} Check that it is the trained classifier, that --size, --mean and --std "
            f"are those of its training, and --class-map. {_DISTRUST}"
        )
        found.append(Shortfall(text))
    if missed := tuple(names[position] for position in np.flatnonzero(recalls == 0).tolist()):
        text = (
            f"The model recognises no image of {some_of(missed)}, so concepts say little about "
            "how it would. Check the labels and --class-map."
        )
        found.append(Shortfall(text, missed))
    return found


def _better_outputs(
    classes: np.ndarray, predicted: np.ndarray, outputs: np.ndarray, n_outputs: int
) -> np.ndarray | None:
    """Find the output for each class that fits the predictions best, if it is clearly better."""
    shape = (len(outputs), n_outputs)
    positions = np.arange(len(outputs))
    confusion = sparse.csr_array((np.ones(len(classes)), (classes, predicted)), shape)
    # The current pairs win ties, and make sure that a full matching exists.
    current = sparse.csr_array((np.full(len(outputs), 0.5), (positions, outputs)), shape)
    _, best = min_weight_full_bipartite_matching(confusion + current, maximize=True)
    is_moved = best != outputs
    affected = is_moved[classes]
    n_moved = is_moved.sum()
    before, after = ((predicted == table[classes])[affected].sum() for table in (outputs, best))
    # Reassigning a class can always make one of its images right, so only the others count.
    others = affected.sum() - n_moved
    is_convincing = others > 0 and after - n_moved >= _CONVINCING * others and after >= 2 * before
    return best if is_convincing else None


class Classification(Task):
    head, answers = ClassifierHead, ClassifierAnswers


TASK = Classification
CLASSIFIER = Classification(name="classification")
