"""A regressor, whose classes are the two sides of each output's mean: "higher" and "lower"."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from eclad_rapids._formatting import counted, figure, quantity
from eclad_rapids._lazy import torch
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.tasks.answers import LEAD, UNCLEAR, Shortfall
from eclad_rapids.tasks.multilabel import MultiLabel, MultiLabelHead, SeveralAnswers
from eclad_rapids.tasks.task import Task

FAR_OFF = 0.5  # the error, in standard deviations of the labels, from which a value is wrong
_UNCLEAR_SHARE = 1 / 3  # of the answers, which lie nearest to the mean


def regression_classes(targets: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{side} {target}" for target in targets for side in ("higher", "lower"))


def values_of(task: Task, odds: np.ndarray) -> np.ndarray:
    """Return a regressor's (..., target) outputs, from its (..., class) odds."""
    return odds[..., ::2].astype(float) * task.spreads + task.means


class RegressionHead(MultiLabelHead):
    """Scores each output by its standard deviations above the mean, and below it."""

    def as_logits(self, output: torch.Tensor) -> torch.Tensor:
        if not self.task.means:  # A survey has yet to measure them.
            return output
        above = self._standardised(output)
        return torch.stack([above, -above], dim=2).flatten(1)

    def survey(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def _standardised(self, values: torch.Tensor) -> torch.Tensor:
        return (values - values.new_tensor(self.task.means)) / values.new_tensor(self.task.spreads)

    def scores(self, logits: torch.Tensor) -> torch.Tensor:
        return logits[:, ::2]  # One backward pass serves both directions.

    def losses(
        self, logits: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        errors = self.scores(logits) - self._standardised(labels).to(logits)
        return errors.square().sum(dim=1), (errors.abs() <= FAR_OFF).all(dim=1)


class RegressorAnswers(SeveralAnswers):
    """Reads a regressor's run."""

    @cached_property
    def values(self) -> np.ndarray:
        """The model's (image, target) outputs."""
        return values_of(self._task, self.odds)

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
        return np.nan_to_num(abs(self.values - self.labels))  # A blank label shows no error.

    def _worst_errors(self) -> np.ndarray:
        return (self.errors() / self._task.spreads).max(axis=1)

    def is_wrong(self) -> np.ndarray:
        return self._worst_errors() > FAR_OFF

    def mistakes(self) -> tuple[np.ndarray, np.ndarray]:
        if not self._task.is_labelled:
            return super().mistakes()
        excess = np.nan_to_num(self.odds - self._task.label_odds(self.labels))
        return np.where(self.is_wrong(), excess.argmax(axis=1), -1), np.full(len(excess), -1)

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

    def answer_text(self, row: np.ndarray) -> str:
        values = values_of(self._task, row[: self._plan.n_classes]).round(12).tolist()
        pairs = zip(self._task.targets, values, strict=True)
        return ", ".join(f"{name} {quantity(value)}" for name, value in pairs)

    def performance(self, counts: np.ndarray | None = None) -> pd.DataFrame:
        rows, targets = slice(None) if counts is None else counts, self._task.targets
        values = pd.DataFrame(self.values[rows], columns=pd.Index(targets, name="target"))
        if not self._task.is_labelled:
            return pd.DataFrame({"images": len(values), "mean": values.mean(), "std": values.std()})
        labels = pd.DataFrame(self.labels[rows], columns=values.columns)
        errors = values - labels
        r2 = (1 - (errors**2).mean() / labels.var(ddof=0)).replace(-np.inf, np.nan)
        return pd.DataFrame({"images": labels.count(), "mae": errors.abs().mean(), "r2": r2})

    def sentence(self) -> str:
        rows = self.performance().itertuples()
        if not self._task.is_labelled:
            parts = (f"“{row.Index}” {quantity(row.mean)} ± {quantity(row.std)}" for row in rows)
            return f"The images have no labels. The model gives {some_of(parts)}."
        parts = (f"{quantity(row.mae)} for “{row.Index}” (R² {figure(row.r2)})" for row in rows)
        return f"The model's mean absolute error on these images is {some_of(parts)}."

    def class_facts(self) -> list[str]:
        sides = zip(self.groups().sum(axis=0), cycle(("above", "below")))
        return [f"{counted(int(size), 'image')} {side} the mean" for size, side in sides]

    def shortfalls(self, n_outputs: int) -> list[Shortfall]:
        opening = "The model explains under a tenth of the variance in"
        return self._below("r2", LEAD, opening, "the order of --targets and the labels' units")


class Regression(MultiLabel):
    head, answers, gives = RegressionHead, RegressorAnswers, "values"
    takes_min_confidence, allows_no_label = False, False
    classes_per_target = 2
    words = MultiLabel.words._replace(
        noun="direction",
        nouns="directions",
        odds="output, in standard deviations,",
        confidence=None,
        outcomes=(("wrong", "✗ Far off", "Far off"), ("right", "✓ Close", "Close")),
        remark="An answer flips if it crosses the mean.",
    )

    def are_opposites(self, n_classes: int) -> bool:
        return n_classes == 2

    def measured(self, rows: np.ndarray, classes: np.ndarray) -> Task:
        """Without labels, take the mean and the spread of the model's own outputs."""
        names = tuple(f"output {k}" for k in range(rows.shape[1]))
        if constant := np.compress(np.ptp(rows, axis=0) == 0, names).tolist():
            raise InputError(
                f"The model gives the same {some_of(constant)} for {len(rows)} images, so nothing "
                "raises or lowers it. Check the weights and the images."
            )
        means, spreads = (tuple(f(rows, axis=0, dtype=float).tolist()) for f in (np.mean, np.std))
        return replace(self, targets=names, means=means, spreads=spreads)

    def by_class(self, values: np.ndarray) -> np.ndarray:
        both = np.stack([values, -values], axis=-1)
        return both.reshape(*values.shape[:-1], 2 * values.shape[-1])

    def label_odds(self, labels: np.ndarray) -> np.ndarray:
        return self.by_class((labels - self.means) / self.spreads)

    def reading(self, name: str, odds: float) -> tuple[str, str]:
        side, _, target = name.partition(" ")
        k, sign = self.targets.index(target), 1 if side == "higher" else -1
        return target, quantity(self.means[k] + sign * odds * self.spreads[k])

    def speaks_for(self, name: str, *, is_confirmed: bool) -> str:
        side, _, target = name.partition(" ")
        ending = " (confirmed)" if is_confirmed else ", by an estimate (untested)"
        return f"{'Raises' if side == 'higher' else 'Lowers'} “{target}”{ending}"


TASK = Regression
