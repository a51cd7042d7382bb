"""A multi-label model, which gives or withholds each class on its own."""

from __future__ import annotations

from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from eclad_rapids._formatting import figure, percent
from eclad_rapids._lazy import torch
from eclad_rapids.sources.labels import main_classes
from eclad_rapids.tasks.answers import LACKS, Answers, Layouts, Rows, Shortfall, auc, near_chance
from eclad_rapids.tasks.head import NO_CLASS, Head
from eclad_rapids.tasks.logit_location import ROWS
from eclad_rapids.tasks.task import Task
from eclad_rapids.tasks.words import Words


class MultiLabelHead(Head):
    """Reads a model that gives or withholds each class on its own."""

    n_rivals = 0

    def class_odds(self, logits: torch.Tensor) -> torch.Tensor:
        """Return (image, class) odds, which are above 0 where the class is given."""
        return self.class_scores(logits) - self.task.cut

    def given_classes(self, logits: torch.Tensor, limit: int) -> torch.Tensor:
        odds, classes = self.class_odds(logits).topk(limit)
        needed = max(1, int((odds > 0).sum(dim=1).max()))
        return classes.where(odds > 0, NO_CLASS)[:, :needed]

    def answers(self, logits: torch.Tensor) -> torch.Tensor:
        return self.class_odds(logits)

    def survey(self, logits: torch.Tensor) -> torch.Tensor:
        return self._outputs_on(logits)[(self.class_odds(logits) > 0).nonzero()[:, 1]]

    def odds(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        is_own = self._outputs_on(logits) == outputs[:, None]
        return self.class_odds(logits).where(is_own, 0).sum(dim=1)

    def gives(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        return self.odds(logits, outputs) > 0

    def losses(
        self, logits: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scores, labels = self.class_scores(logits), labels.to(logits)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            scores, labels, reduction="none"
        )
        return loss.sum(dim=1), ((scores > self.task.cut) == (labels > 0)).all(dim=1)


class SeveralAnswers(Answers):
    """Reads a run in which the model gives or withholds each class on its own."""

    def layouts(self) -> Layouts:
        return {"class_odds": ({"class": self._plan.n_classes}, "float32")}

    @cached_property
    def odds(self) -> np.ndarray:
        """The (image, class) odds, which are above 0 where the model gives the class."""
        return self._store.read("class_odds")

    @cached_property
    def labels(self) -> np.ndarray:
        """The (image, target) labels, which only a labelled run has."""
        return self._store.read("image_label")

    def is_labelled(self) -> np.ndarray:
        """Say for each (image, target) whether its cell holds a label. Without labels, all do."""
        return ~np.isnan(self.labels) if self._task.is_labelled else np.ones((1, 1), bool)

    def _judged(self, counts: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        is_labelled = self.is_labelled()[counts]
        return self.given()[counts].multiply(is_labelled).tocsr(), is_labelled.sum(axis=0)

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

    def given_by_name(self) -> tuple[list[str], sparse.csr_array]:
        return list(self._plan.class_names), self.given()

    def combinations(self) -> np.ndarray:
        return np.unique(self._is_member, axis=0, return_inverse=True)[1]

    def main_outputs(self) -> np.ndarray:
        return np.take([*self._plan.class_outputs, LACKS], main_classes(self.clearly_given()))

    def _odds_of(self, output: int) -> np.ndarray:
        return self.odds[:, self._plan.class_outputs.index(output)]

    def sides(self, output: int) -> np.ndarray:
        return np.where(self._odds_of(output) > 0, output, LACKS)

    def errors(self) -> np.ndarray:
        """Return the size of each (image, target) error. A wrong label counts 1."""
        return ((self._is_member != (self.odds > 0)) & self.is_labelled()).astype(float)

    def is_wrong(self) -> np.ndarray:
        return self.errors().sum(axis=1) > 0

    def mistakes(self) -> tuple[np.ndarray, np.ndarray]:
        """Take the class that each wrong answer gives most surely. It displaces no other."""
        excess = np.where(self._is_member | ~self.is_labelled(), 0, self.odds)
        return np.where(excess.max(axis=1) > 0, excess.argmax(axis=1), -1), np.full(len(excess), -1)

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
        return np.array([self.answer_text(row) for row in odds], object)

    def answer_texts(self, rows: Rows = slice(None)) -> list[str]:
        return list(map(self.answer_text, self.odds[rows]))

    def answer_text(self, row: np.ndarray) -> str:
        return "|".join(compress(self._plan.class_names, row > 0))

    def columns(self) -> dict[str, Any]:
        if not self._task.is_labelled:
            return {}
        return {"class": self.label_texts(), "correct": ~self.is_wrong()}

    def last_columns(self) -> dict[str, Any]:
        by_class = zip(self._plan.class_names, self._task.probabilities(self.odds).T, strict=True)
        return super().last_columns() | {f"probability[{name}]": each for name, each in by_class}

    def _figures(self, rates: pd.DataFrame, counts: np.ndarray) -> dict[str, Any]:
        pairs = zip(self.labels[counts].T, self.odds[counts].T, strict=True)
        aucs = [auc(odds[labels == 1], odds[labels == 0]) for labels, odds in pairs]
        first, last = rates[["given", "precision"]], rates[["sensitivity", "specificity"]]
        return {**first, "recall": rates["sensitivity"], **last, "auc": aucs}

    def sentence(self) -> str:
        if not self._task.is_labelled:
            return super().sentence()
        share, noun = self._share_right(), self._task.words.noun
        text = f"The model gets every {noun} right in {share} of these images."
        if (aucs := self.performance()["auc"].dropna()).empty:
            return text
        lowest = f", and lowest for “{aucs.idxmin()}”, at {figure(aucs.min())}"
        return f"{text} Its mean AUC is {figure(aucs.mean())}{lowest if len(aucs) > 1 else ''}."

    def _class_fact(self, row: Any) -> str:
        return f"recall {percent(row.recall)}, AUC {figure(row.auc)}"

    def shortfalls(self, n_outputs: int) -> list[Shortfall]:
        opening = f"The model is near chance, with an AUC under {near_chance(2):g}, for"
        return self._below(
            "auc", near_chance(2), opening, "and the order of --targets or --class-map"
        )


class MultiLabel(Task):
    head, answers, form = MultiLabelHead, SeveralAnswers, ROWS
    is_exclusive, takes_min_confidence, allows_no_label = False, True, True
    words = Words(
        noun="label",
        nouns="labels",
        between="between images with opposite answers",
        within="between like ones",
        answer="answer",
        donors="that lack it",
        pasted_into="that get the opposite answer",
        aspect_captions=(
            *("An image", "With the other's {}", "Sham: with a like image's"),
            *("An image with the opposite answer", "With the first one's {}"),
            "Sham: with a like image's",
        ),
        paste_captions=("Another image", "Pasted in", "Sham: pasted from a like image"),
        predicted=("label", "those images"),
    )


TASK = MultiLabel
