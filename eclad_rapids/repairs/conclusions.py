"""The outcomes that a repair can have."""

from typing import NamedTuple

NOTHING_ELSE, STILL_RELIES, HARMED = "nothing-else", "still-relies", "harmed"
OTHER_SHORTCUT, WEAKENED, INCONCLUSIVE = "other-shortcut", "weakened", "inconclusive"
UNUSED, REPAIRED = PASSES = ("unused", "repaired")

OUTCOMES = (NOTHING_ELSE, STILL_RELIES, HARMED, OTHER_SHORTCUT, WEAKENED, INCONCLUSIVE, *PASSES)
"""The outcomes, from the worst."""

TRAIN_MORE = "Repair again with more --steps, and without --last-layer if you gave it."


class Conclusion(NamedTuple):
    """Holds an outcome, the reason for it, and what to do next."""

    outcome: str
    verdict: str
    next_step: str
