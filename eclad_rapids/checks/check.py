"""What a check is, and what it is given to judge."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from eclad_rapids.checks.finding import DOUBT, INCONCLUSIVE, NONE_FOUND, NOTE, SHORTCUT, Finding
from eclad_rapids.errors import quoted
from eclad_rapids.experiments.edit import Edit
from eclad_rapids.experiments.effects import Effect, Test
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import Thing, cause_id

NEEDS: dict[str, Callable[[Plan], bool]] = {
    "answers": lambda plan: plan.task.has_answers,
    "model": lambda plan: plan.task.has_model,
    "no model": lambda plan: not plan.task.has_model,
    "labels": lambda plan: plan.task.is_labelled,
    "boxes": lambda plan: plan.task.has_boxes,
    "colour": lambda plan: plan.preprocessing.channels > 1,
}
"""What a check can need, each with the way to tell whether a run has it."""
_WORST_FIRST = (SHORTCUT, DOUBT, NOTE, INCONCLUSIVE, NONE_FOUND)


@dataclass(frozen=True)
class Measurements:
    """Holds all that an audit has measured."""

    run: StoredRun
    details: Mapping[str, Any]  # the store's attribute `audit`
    effects: Mapping[Test, Effect]
    concepts: pd.DataFrame = None  # as `Audit.concepts`
    shortcuts: pd.DataFrame | None = None  # as `Audit.shortcuts`
    has_trials: bool = True  # An older audit kept only summaries, and judged no class on its own.
    things: Sequence[Thing] = ()
    earlier: list[Finding] = field(default_factory=list)  # from the checks before this one

    @cached_property
    def _by_edit(self) -> dict[str, list[Effect]]:
        found: dict[str, list[Effect]] = {}
        for effect in self.effects.values():
            found.setdefault(effect.edit, []).append(effect)
        return found

    def effects_of(self, *edits: str) -> list[Effect]:
        return [effect for edit in edits for effect in self._by_edit.get(edit, ())]

    def concept_role(self, concept: int) -> str | None:
        return self.details.get("concept_names", {}).get(str(concept), {}).get("role")

    def subject(self, kind: str, classes: tuple[str, ...]) -> str:
        """Return the id under which a review judges what one test has found."""
        is_for_all = len(classes) in (0, self.run.plan.n_classes) or not self.has_trials
        return kind if is_for_all else cause_id(kind, classes[0])


@dataclass(frozen=True, kw_only=True)
class Check:
    """Describes one check. To add one, write its file and list it in `registry.py`."""

    kind: str
    revision: int  # raised whenever the measurement changes, so that no older audit is reused
    judge: Callable[[Measurements, Limits], Iterable[Finding]]
    needs: frozenset[str] = frozenset()
    if_unmet: str = ""  # why it is untested, if a run lacks something that it needs, or nothing
    edits: tuple[str | Edit, ...] = ()
    """The edits that every class is tested with: keys of the built-in ones, or its own."""
    is_open: Callable[[Effect, Limits], bool] = lambda _effect, _limits: False
    """Says whether more pairs could change what one of its tests shows."""
    other_kinds: tuple[str, ...] = ()
    """The kinds of its findings besides its own, so that a review can judge those too."""

    @property
    def edit_keys(self) -> list[str]:
        return [edit if isinstance(edit, str) else edit.key for edit in self.edits]

    def applies_to(self, plan: Plan) -> bool:
        return all(NEEDS[need](plan) for need in self.needs)


def severity(finding: Finding) -> tuple[int, bool]:
    """Return a key that sorts the findings of tests, the worst first."""
    return _WORST_FIRST.index(finding.outcome), not finding.is_near_limit


def one_for_each_alarm(measured: Measurements, findings: Sequence[Finding]) -> Iterator[Finding]:
    """Yield one check's alarms, and for each other outcome a single finding on all its classes.

    The findings come the worst first. No review can then clear one class's alarm with another's.
    """
    if not measured.has_trials:
        yield from findings[:1]
        return
    yield from (each for each in findings if each.is_alarm or each.is_near_limit)
    for outcome in (INCONCLUSIVE, NONE_FOUND):
        alike = [each for each in findings if each.outcome == outcome and not each.is_near_limit]
        if len(alike) < 2:
            yield from alike
            continue
        first, classes = alike[0], tuple(name for each in alike for name in each.classes)
        others = [name for name in classes if name not in first.classes]
        also = "It is inconclusive for" if outcome == INCONCLUSIVE else "Nothing was found for"
        ending = "too" if outcome == INCONCLUSIVE else "either"
        yield replace(
            first,
            text=f"{first.text} {also} {quoted(others)} {ending}.",
            classes=classes,
            subject=first.kind if len(alike) == len(findings) else None,
            n_tests=len(alike),
        )
