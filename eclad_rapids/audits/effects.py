"""From the model's answers on pairs of images to effects, their intervals and an outcome.

An effect is a change in log-odds, as a share of the mean gap between carriers and partners. So 1
means that what was exchanged alone accounts for the difference between the two.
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

VARIANTS = ("carrier", "take_out", "take_out_sham", "partner", "paste", "paste_sham")
"""The images that one pair gives."""

SMALLEST_EFFECT = 0.1  # An effect below this counts as none.
MAX_SHAM_FLIPS = 0.25  # Beyond this, the seam itself decides the answer.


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
        return self.sham_flips <= MAX_SHAM_FLIPS

    @property
    def shows_effect(self) -> bool:
        return self.is_valid and self.net.low > SMALLEST_EFFECT

    @property
    def shows_none(self) -> bool:
        return self.raw.is_negligible or (self.is_valid and self.net.is_negligible)


def with_answers(pairs: pd.DataFrame, odds: np.ndarray, top: np.ndarray) -> pd.DataFrame:
    """Add the model's (pair, variant) log-odds and top outputs to a table of pairs.

    Each row gains `<variant>_odds`, and `<variant>_wins`, which says that its `output` is the top.
    """
    columns = {f"{name}_odds": odds[:, i] for i, name in enumerate(VARIANTS)}
    columns |= {f"{name}_wins": top[:, i] == pairs["output"] for i, name in enumerate(VARIANTS)}
    return pairs.assign(**columns)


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


def _results(pairs: pd.DataFrame) -> dict[str, Result]:
    """Return what pasting and taking out showed, from a table of pairs `with_answers`."""
    return {experiment: _result(pairs, experiment) for experiment in EXPERIMENTS}


def figures_of(pairs: pd.DataFrame) -> dict[str, float]:
    """Return the `MEASURES` of both experiments, under names such as `paste_flips`."""
    return _figures(_results(pairs), len(pairs))


def _figures(results: dict[str, Result], n_pairs: int) -> dict[str, float]:
    figures: dict[str, float] = {"pairs": n_pairs}
    for experiment, result in results.items():
        values = (*result.net, result.flips, result.sham_flips)
        names = (f"{experiment}_{measure}" for measure in MEASURES)
        figures |= dict(zip(names, map(float, values), strict=True))
    return figures


def typical_pair(pairs: pd.DataFrame) -> Any:
    """Return the row nearest to the median effects of all edits and shams, as a named tuple."""
    edits = [name for name in VARIANTS if name not in ("carrier", "partner")]
    effects = np.column_stack([changes(pairs, name)[0] for name in edits])
    distances = np.linalg.norm(effects - np.median(effects, axis=0), axis=1)
    return next(pairs.iloc[[distances.argmin()]].itertuples())


def odds_of(pair: Any) -> list[float]:
    """Return a pair's log-odds, in the order of `VARIANTS`."""
    return [getattr(pair, f"{name}_odds") for name in VARIANTS]


def judge(pairs: pd.DataFrame) -> dict[str, Any]:
    """Return one concept's row of the table of outcomes, from its pairs `with_answers`."""
    results = _results(pairs)
    outcome, reason = _outcome(list(results.values()), pairs["unit"].nunique())
    effect = max((each.net.mean for each in results.values() if each.is_valid), default=np.nan)
    return {"outcome": outcome, "reason": reason, "effect": effect} | _figures(results, len(pairs))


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
