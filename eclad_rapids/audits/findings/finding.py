"""One statement of a verdict."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from eclad_rapids.errors import some_of
from eclad_rapids.models.tasks import Task

SHORTCUT, DOUBT, NONE_FOUND, NOTE, INCONCLUSIVE, UNTESTED = OUTCOMES = (
    "shortcut",
    "doubt",
    "none-found",
    "note",
    "inconclusive",
    "untested",
)
"""The outcomes of a finding, in the order of a report. A verdict has one of the first three."""


@dataclass(frozen=True)
class Finding:
    """Holds what one check found, in a sentence or two and in figures."""

    kind: str
    outcome: str
    text: str
    figures: Mapping[str, Any] = field(default_factory=dict)
    concept: int | None = None
    cause: str = ""  # for the headline, if the outcome is a shortcut or a doubt
    next_step: str = ""
    weight: float = 0  # Of findings with one outcome, the heaviest gives the headline.
    topic: str | None = None  # of its pictures, if that is not its kind
    judgement: str | None = None  # from a review
    by: str | None = None  # who made it
    is_set_aside: bool = False  # whether it would be a shortcut or a doubt without the review

    def as_check(self) -> dict[str, Any]:
        """Return the entry that `Audit.checks` describes."""
        names = ("kind", "outcome", "concept", "figures", "text", "judgement", "by")
        return {name: getattr(self, name) for name in names}


def remedies(task: Task, flags: str, in_the_data: str) -> str:
    """Say how to get rid of a shortcut: by a repair with these flags if it applies, or by hand."""
    if task.can_be_repaired:
        return f"run `eclad repair {flags}` on this store. Or {in_the_data}, and retrain."
    return f"{in_the_data}, and retrain."


def quoted(names: Iterable[str]) -> str:
    return some_of(f"“{name}”" for name in names)
