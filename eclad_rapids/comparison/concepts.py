"""Which concepts a later run has kept, gained and lost, and whether their effects have changed.

Another seed cuts the same thing into other concepts. So a concept's effect is not compared with
that of its best match alone, but with the most that all of the other run's concepts could have in
its place.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from eclad_rapids.audits.results import StoredAudit
from eclad_rapids.checks.finding import SHORTCUT
from eclad_rapids.comparison.overlap import Overlap
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.outcomes import CONFIRMED, EXPERIMENTS, INCONCLUSIVE
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import HANDFUL
from eclad_rapids.verdicts.stored import SECTION

LOST, GAINED, KEPT, UNMATCHED = STATUSES = ("lost", "gained", "kept", "unmatched")
WEAKER, STRONGER = "weaker", "stronger"

# What another seed can move, beyond an effect's interval. Diffuse evidence has no outline, so the
# seed decides much more of a wide concept, and of any concept of a model that reads a diffuse cue.
_EFFECT_NOISE, _DIFFUSE_NOISE, _IMPORTANCE_NOISE = 0.1, 0.4, 0.5
_WIDE_FROM = 0.25  # of the images that hold it
_DIFFUSE = ("lighting", "histogram", "colour", "texture")
_COLUMNS = [
    *("status", "concept_a", "concept_b", "name", "class", "overlap"),
    *("effect_a", "effect_b", "noise", "change"),
]


class _Effects(NamedTuple):
    """Holds what one run has measured for each concept."""

    value: np.ndarray
    low: np.ndarray  # the least that another seed could give
    high: np.ndarray
    is_used: np.ndarray
    is_spoiled: np.ndarray  # whether a sham left its effect unknown
    classes: np.ndarray  # their names

    @classmethod
    def of(cls, run: StoredRun, noise: float | None) -> "_Effects":
        """Take the experiments' effects, or without their `noise` the sizes of the importances."""
        summary, concepts = run.summary, range(run.n_concepts)
        classes = np.array(
            [summary.class_names[summary.class_to_test(c)] for c in concepts], object
        )
        if noise is None or (table := summary.experiments) is None:
            size = abs(summary.importance)
            is_used = np.array([summary.evidence_for(each) is not None for each in concepts], bool)
            return cls(
                size, size - _IMPORTANCE_NOISE, size, is_used, np.zeros_like(is_used), classes
            )
        value = table["effect"].to_numpy(float)
        means, lows, highs = (
            table[[f"{name}_{part}" for name in EXPERIMENTS]].to_numpy(float)
            for part in ("effect", "low", "high")
        )
        low = np.where(means == value[:, None], lows, -np.inf).max(axis=1)
        # The audit's other seeds, if it had any, show how much of a concept they find again.
        stability = np.nan_to_num(run.store.read(f"{SECTION}/stability"), nan=1)
        is_wide = summary.area.sum(axis=1) > _WIDE_FROM * summary.presence.sum(axis=1)
        high = highs.max(axis=1)
        shams = table[[f"{name}_sham_flips" for name in EXPERIMENTS]].max(axis=1)
        is_unknown = np.isnan(high) | (np.isnan(value) & (table["outcome"] == INCONCLUSIVE))
        return cls(
            value,
            low - np.where(is_wide, _DIFFUSE_NOISE, noise) - (1 - stability) * value,
            np.where(is_unknown, 1, high).clip(0),
            (table["outcome"] == CONFIRMED).to_numpy(),
            ((table["outcome"] == INCONCLUSIVE) & (shams > Limits.max_sham_flips)).to_numpy(),
            classes,
        )


class _Side(NamedTuple):
    """Holds one run's concepts, as the other run sees them."""

    own: _Effects
    other: _Effects
    overlap: Overlap  # with a row for each of its own

    def margin(self, concept: int) -> float:
        """Return how far a concept's least effect exceeds the most that the other run has there."""
        most = np.minimum(1, 2 * self.overlap.inside[concept]) * self.other.high
        covered = self.overlap.shared[concept] / max(1, self.overlap.areas[0][concept])
        most = np.maximum(most, covered * self.other.is_spoiled)
        is_alike = self.other.classes == self.own.classes[concept]
        return float(self.own.low[concept] - most[is_alike].sum())

    def stands_out(self, concept: int) -> bool:
        """Say whether a concept has an effect that the other run clearly lacks in its place."""
        is_seen = self.overlap.images[0][concept] >= HANDFUL
        return bool(is_seen and self.own.is_used[concept] and self.margin(concept) > 0)

    def is_only_here(self, concept: int) -> bool:
        matches, own_class = self.overlap.matches(concept), self.own.classes[concept]
        is_used_there = self.other.is_used[matches] & (self.other.classes[matches] == own_class)
        return self.stands_out(concept) and not is_used_there.any()


def _effect_noise(audits: Sequence[StoredAudit]) -> float | None:
    def is_diffuse(audit: StoredAudit) -> bool:
        alarms = (c for c in audit._verdict.findings if c.outcome == SHORTCUT or c.is_set_aside)
        return any(finding.kind in _DIFFUSE for finding in alarms)

    if not audits:
        return None
    return _DIFFUSE_NOISE if all(map(is_diffuse, audits)) else _EFFECT_NOISE


def concept_changes(
    first: StoredRun, second: StoredRun, overlap: Overlap, audits: Sequence[StoredAudit]
) -> pd.DataFrame:
    """Return the table that `Comparison.concepts` describes. `audits` has both, or none."""
    a, b = (_Effects.of(run, _effect_noise(audits)) for run in (first, second))
    forwards, backwards = _Side(a, b, overlap), _Side(b, a, overlap.reversed)

    def best(side: _Side, concept: int) -> int | None:
        return next(iter(side.overlap.matches(concept)), None)

    pairs: list[tuple[int | None, int | None]] = [
        (concept, best(forwards, concept)) for concept in first.summary.report_order.tolist()
    ]
    listed = {theirs for _, theirs in pairs}
    rest = (concept for concept in second.summary.report_order.tolist() if concept not in listed)
    pairs += [(best(backwards, concept), concept) for concept in rest]
    rows = []
    for ours, theirs in pairs:
        name = None if ours is None else first.review.name(ours)
        name = name or (None if theirs is None else second.review.name(theirs))
        row = _compared(forwards, backwards, ours, theirs)
        rows.append(row | {"concept_a": ours, "concept_b": theirs, "name": name})
    table = pd.DataFrame(rows, columns=_COLUMNS)
    table = table.astype(
        {"concept_a": "Int64", "concept_b": "Int64"}
        | dict.fromkeys(["overlap", "effect_a", "effect_b", "noise"], float)
    )
    order = np.lexsort((table["change"].isna(), table["status"].map(STATUSES.index)))
    return table.iloc[order].reset_index(drop=True)


def _compared(
    forwards: _Side, backwards: _Side, ours: int | None, theirs: int | None
) -> dict[str, Any]:
    """Compare a concept with its best match, or with nothing."""
    a, b = forwards.own, backwards.own
    effect_a = np.nan if ours is None else a.value[ours]
    effect_b = np.nan if theirs is None else b.value[theirs]
    row = {"status": UNMATCHED, "effect_a": effect_a, "effect_b": effect_b, "change": None}
    if ours is not None and theirs is not None:
        row |= {"status": KEPT, "overlap": forwards.overlap.iou[ours, theirs]}
    fall = np.nan_to_num(effect_a) - np.nan_to_num(effect_b)
    if ours is not None and (theirs is None or fall >= 0):
        side, concept, change, status = forwards, ours, WEAKER, LOST
    else:
        assert theirs is not None
        side, concept, change, status = backwards, theirs, STRONGER, GAINED
    row["class"] = side.own.classes[concept]
    if np.isfinite(margin := side.margin(concept)):
        row["noise"] = abs(fall) - margin
    if side.stands_out(concept):
        row["change"] = change
    if side.is_only_here(concept):
        row["status"] = status
    return row
