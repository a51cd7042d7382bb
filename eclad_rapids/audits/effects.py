"""From the model's answers on a concept's pairs to its effects, their intervals and its outcome.

An effect is a change in log-odds, as a share of the mean gap between carriers and partners. So 1
means that the concept alone accounts for the difference between the two.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from eclad_rapids._formatting import percent
from eclad_rapids.runs.outcomes import (
    CONFIRMED,
    EXPERIMENTS,
    INCONCLUSIVE,
    MEASURES,
    WITHOUT_EFFECT,
)
from eclad_rapids.runs.summary import HANDFUL

SMALLEST_EFFECT = 0.1  # An effect below this counts as none.
_MAX_SHAM_FLIPS = 0.25  # Beyond this, the seam itself decides the answer.


class Interval(NamedTuple):
    """Holds a mean with its 95% interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: pd.Series, units: pd.Series) -> "Interval":
        """Return Student's interval. The values of one unit count as a single observation."""
        means = values.groupby(units).mean()
        reach = stats.t.ppf(0.975, len(means) - 1) * means.sem() if len(means) > 1 else math.nan
        return cls(means.mean(), means.mean() - reach, means.mean() + reach)

    @property
    def is_negligible(self) -> bool:
        return self.low > -SMALLEST_EFFECT and self.high < SMALLEST_EFFECT


class Result(NamedTuple):
    """Holds what one experiment on one concept showed."""

    raw: Interval
    net: Interval  # less the sham's
    flips: float
    sham_flips: float

    @property
    def is_valid(self) -> bool:
        return self.sham_flips <= _MAX_SHAM_FLIPS

    @property
    def shows_effect(self) -> bool:
        return self.is_valid and self.net.low > SMALLEST_EFFECT

    @property
    def shows_none(self) -> bool:
        return self.raw.is_negligible or (self.is_valid and self.net.is_negligible)


def changes(pairs: pd.DataFrame, variant: str) -> tuple[pd.Series, pd.Series]:
    """Return each pair's effect in one variant, and whether the model's answer flipped."""
    start, sign = ("partner", 1) if variant.startswith("paste") else ("carrier", -1)
    gap = (pairs["carrier_odds"] - pairs["partner_odds"]).mean()
    effects = sign * (pairs[f"{variant}_odds"] - pairs[f"{start}_odds"]) / gap
    return effects.astype(float), pairs[f"{variant}_wins"] != pairs[f"{start}_wins"]


def _result(pairs: pd.DataFrame, experiment: str) -> Result:
    effects, flips = changes(pairs, experiment)
    shams, sham_flips = changes(pairs, f"{experiment}_sham")
    raw = Interval.of(effects, pairs["unit"])
    # A sham that pushes the other way must not make an effect out of nothing.
    net = Interval.of(effects - shams, pairs["unit"]) if shams.mean() > 0 else raw
    return Result(raw, net, flips.mean(), sham_flips.mean())


def judge(pairs: pd.DataFrame) -> dict[str, Any]:
    """Return one concept's row of the table of outcomes, from its rows of `run_pairs`."""
    results = {experiment: _result(pairs, experiment) for experiment in EXPERIMENTS}
    outcome, reason = _outcome(list(results.values()), pairs["unit"].nunique())
    effects = [result.net.mean for result in results.values() if result.is_valid]
    row = {
        "outcome": outcome,
        "reason": reason,
        "pairs": len(pairs),
        "effect": max(effects, default=np.nan),
    }
    for experiment, result in results.items():
        values = (*result.net, result.flips, result.sham_flips)
        row |= {f"{experiment}_{name}": value for name, value in zip(MEASURES, values, strict=True)}
    return row


def _outcome(results: list[Result], n_units: int) -> tuple[str, str]:
    """Return the outcome, and for an inconclusive one a sentence that says why."""
    if n_units < HANDFUL:
        return INCONCLUSIVE, f"A verdict needs at least {HANDFUL} independent pairs."
    if any(result.shows_effect for result in results):
        return CONFIRMED, ""
    if all(result.shows_none for result in results):
        return WITHOUT_EFFECT, ""
    if spoiled := [result.sham_flips for result in results if not result.is_valid]:
        return INCONCLUSIVE, (
            f"A sham alone flips {percent(max(spoiled))} of the answers, so that experiment cannot "
            "tell the concept from the edit."
        )
    return (
        INCONCLUSIVE,
        "Its effect is too small or too uneven to confirm, but cannot be ruled out.",
    )
