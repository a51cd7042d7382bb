"""One statement of a verdict."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from eclad_rapids.experiments.effects import Effect
from eclad_rapids.runs.things import cause_id
from eclad_rapids.tasks.task import Task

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
    classes: tuple[str, ...] = ()  # that it is about; none if it is about the whole run
    subject: int | str | None = None  # the concept or the `cause_id` under which a review judges it
    name: str = ""  # of its cause in a few words, if that is a thing in the model or the data
    test: Effect | None = None  # that it rests on, or the worst of several
    n_tests: int = 1  # that it sums up
    is_near_limit: bool = False  # whether it is inconclusive, but shows too much to pass
    topic: str | None = None  # of its pictures in an older audit, if that is not its kind
    judgement: str | None = None  # from a review
    by: str | None = None  # who made it
    set_aside_from: str | None = None  # the outcome that it would have if it were not expected
    is_gap: bool = False  # whether a shortcut could hide behind it, so that no gate may pass
    is_in_use: bool = False  # whether the model goes by it, even if that is no cause for concern
    part_of: str | None = None  # the id of the more specific finding that has the same cause

    @property
    def is_set_aside(self) -> bool:
        return self.set_aside_from is not None

    @property
    def id(self) -> str:
        """What `review` and a policy call it."""
        return self.kind if self.subject is None else str(self.subject)

    @property
    def ids(self) -> list[str]:
        """Its `id`, and one for each of its classes."""
        kind = self.subject.partition(":")[0] if isinstance(self.subject, str) else self.kind
        return [self.id, *(cause_id(kind, name) for name in self.classes)]

    @property
    def is_alarm(self) -> bool:
        return self.outcome in (SHORTCUT, DOUBT)

    @property
    def is_concern(self) -> bool:
        """Whether it counts against the model, until someone marks it as expected."""
        return self.is_alarm or self.is_near_limit or self.is_gap

    def as_check(self) -> dict[str, Any]:
        """Return the entry that `Audit.checks` describes."""
        names = ("id", "kind", "outcome", "concept", "figures", "text", "judgement", "by")
        return {name: getattr(self, name) for name in names} | {"classes": list(self.classes)}


def remedies(task: Task, subject: int | str, in_the_data: str) -> str:
    """Say how to get rid of a shortcut: by a repair if that applies, or by hand."""
    if task.can_be_repaired:
        command = f"eclad repair --remove {shlex.quote(str(subject))}"
        return f"run `{command}` on this store. Or {in_the_data}, and retrain."
    return f"{in_the_data}, and retrain."


def if_unwanted(task: Task, subject: int | str, in_the_data: str, name: str = "it") -> str:
    """Return the next step for a cause that may also be a real one."""
    return (
        f"Look at the pictures, and decide whether {name} should sway the answer. If not, "
        f"{remedies(task, subject, in_the_data)}"
    )


def to_accept(subject: int | str) -> str:
    """Return the command that marks something as expected, without its store."""
    return f"eclad review --expected {shlex.quote(str(subject))}"
