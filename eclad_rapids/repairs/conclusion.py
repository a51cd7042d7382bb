"""The outcomes of a repair, and the words that all of its judges share."""

from collections.abc import Callable
from typing import NamedTuple

from eclad_rapids._formatting import between, percent
from eclad_rapids.experiments.intervals import Interval

NOTHING_ELSE, STILL_RELIES, HARMED = "nothing-else", "still-relies", "harmed"
WEAKENED, INCONCLUSIVE = "weakened", "inconclusive"
UNUSED, REPAIRED = PASSES = ("unused", "repaired")
OUTCOMES = (NOTHING_ELSE, STILL_RELIES, HARMED, WEAKENED, INCONCLUSIVE, *PASSES)
"""The outcomes, from the worst."""

TRAIN_MORE = "Repair again with more --steps, and without --last-layer if you gave it."
TRAIN_GENTLY = "Repair again with a lower --learning-rate, or with more images in --train."


class Conclusion(NamedTuple):
    """Holds an outcome, the reason for it, and what to do next."""

    outcome: str
    verdict: str
    next_step: str


def with_range(interval: Interval, shown: Callable[[float], str] = percent, unit: str = "") -> str:
    mean, low, high = map(shown, interval)
    return f"{mean}{unit}" + f" (probably {between(low, high)})" * (low != high)
