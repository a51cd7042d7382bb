"""An embedding, whose answer is the class with the nearest mean."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._formatting import figure, percent
from eclad_rapids._lazy import torch
from eclad_rapids.tasks.answers import Answers, Shortfall, near_chance
from eclad_rapids.tasks.head import Head
from eclad_rapids.tasks.logit_location import ROWS
from eclad_rapids.tasks.task import FEWEST_SURVEYED, Task
from eclad_rapids.tasks.words import Words


class EmbeddingHead(Head):
    """Scores an embedding by its cosine with each class's mean embedding."""

    def as_logits(self, output: torch.Tensor) -> torch.Tensor:
        rows = torch.nn.functional.normalize(output)
        if self.task.class_means is None:  # A survey has yet to measure them.
            return rows
        with torch.autocast(rows.device.type, enabled=False):  # Cosines differ only slightly.
            cosines = rows @ torch.nn.functional.normalize(rows.new_tensor(self.task.class_means)).T
        # Without labels there is one mean, and the evidence is what leads away from it.
        return cosines if self.task.is_labelled else -cosines

    def survey(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def odds(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        own = outputs[:, None]
        return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).amax(dim=1)


class EmbeddingAnswers(Answers):
    """Reads an embedding's run."""

    def _figures(self, rates: pd.DataFrame, counts: np.ndarray) -> dict[str, Any]:
        return {"nearest": rates["sensitivity"]}

    def sentence(self) -> str:
        if not self._task.is_labelled:
            return (
                "The model gives an embedding and the images have no labels, so nothing is scored."
            )
        return (
            f"{self._share_right()} of these images lie nearest to their own group's mean "
            "embedding. The means come from the same images, which flatters that."
        )

    def _class_fact(self, row: Any) -> str:
        return f"{percent(row.nearest)} nearest to their own mean"

    def shortfalls(self, n_outputs: int) -> list[Shortfall]:
        limit = min(1, near_chance(self._plan.n_classes))
        opening = "The embedding is near chance at telling the images of"
        return self._below("nearest", limit, opening, "and that the folders differ")


class Embedding(Task):
    head, answers, form, gives = EmbeddingHead, EmbeddingAnswers, ROWS, "features"
    words = Words(
        noun="group",
        nouns="groups",
        odds="lead in similarity",
        confidence="Similarity",
        outcomes=(
            ("wrong", "✗ Wrong", "Nearer to another mean"),
            ("right", "✓ Right", "Nearest to its own mean"),
        ),
    )

    def survey_size(self, n_outputs: int, n_classes: int) -> int:
        return int(np.clip(2048 // n_classes, 4, 32)) if self.is_labelled else FEWEST_SURVEYED

    def measured(self, rows: np.ndarray, classes: np.ndarray) -> Task:
        means = [rows[classes == k].mean(axis=0) for k in np.unique(classes)]
        return replace(self, class_means=np.stack(means))

    def confidence_text(self, confidence: float) -> str:
        return figure(confidence)

    def reading(self, name: str, odds: float) -> tuple[str, str]:
        return name, f"{odds:+z.2f} against the next"


TASK = Embedding
