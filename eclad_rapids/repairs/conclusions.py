"""The outcomes that a repair can have."""

from typing import NamedTuple

NOTHING_ELSE, STILL_RELIES, HARMED, OTHER_SHORTCUT, INCONCLUSIVE, UNUSED, REPAIRED = OUTCOMES = (
    "nothing-else",
    "still-relies",
    "harmed",
    "other-shortcut",
    "inconclusive",
    "unused",
    "repaired",
)
"""The outcomes, from the worst. Only the last two pass."""

TRAIN_MORE = "Repair again with more --steps, and without --last-layer if you gave it."


class Conclusion(NamedTuple):
    """Holds an outcome, the reason for it, and what to do next."""

    outcome: str
    verdict: str
    next_step: str
