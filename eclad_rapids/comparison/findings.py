"""Which of the audits' findings differ between two runs, and whether by more than a seed would."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from eclad_rapids.audits.results import Audit
from eclad_rapids.checks.finding import DOUBT, NONE_FOUND, SHORTCUT, UNTESTED, Finding
from eclad_rapids.comparison.concepts import STRONGER, WEAKER
from eclad_rapids.comparison.overlap import Overlap
from eclad_rapids.experiments.edit import MASKS
from eclad_rapids.experiments.effects import Test
from eclad_rapids.runs.summary import HANDFUL
from eclad_rapids.verdicts.stored import has_trials

BETTER, WORSE = "better", "worse"

_SEED_NOISE = 0.2  # in a finding's main figure
_LEVELS = {SHORTCUT: 2, DOUBT: 1}  # Any other outcome has 0.
_COLUMNS = ["kind", "concept_a", "concept_b", "outcome_a", "outcome_b", "change", "cause", "text"]
_ABOUT_A_CONCEPT = ("artefact", "review")


def finding_changes(
    audits: Sequence[Audit], overlap: Overlap, concepts: pd.DataFrame
) -> pd.DataFrame:
    """Return the table that `Comparison.findings` describes. `concepts` is the one of concepts."""
    rows: list[dict[str, Any]] = []
    if audits:
        first, second = audits
        stronger = set(concepts.loc[concepts["change"] == STRONGER, "concept_b"])
        weaker = set(concepts.loc[concepts["change"] == WEAKER, "concept_a"])
        for alarm, other, is_clear in _raised(second, first, overlap.reversed, stronger):
            rows.append(_row(other, alarm, alarm) | {"change": WORSE if is_clear else None})
        for alarm, other, is_clear in _raised(first, second, overlap, weaker):
            rows.append(_row(alarm, other, alarm) | {"change": BETTER if is_clear else None})
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return table.astype({"concept_a": "Int64", "concept_b": "Int64"})


def _level(finding: Finding | None) -> int:
    return 0 if finding is None else _LEVELS.get(finding.outcome, 0)


def _raised(
    audit: Audit, other: Audit, overlap: Overlap, changed: set[int]
) -> Iterator[tuple[Finding, Finding | None, bool]]:
    """Yield each alarm that the other audit has only more mildly, with its counterpart there.

    The third value says whether they differ by more than noise. `changed` has the audit's concepts
    whose effects the other run clearly lacks.
    """
    for finding in filter(_level, audit._verdict.findings):
        if finding.kind in _ABOUT_A_CONCEPT and finding.concept is not None:
            members = audit._run.review.members(finding.concept)
            places = {other._run.review.whole(c) for each in members for c in overlap.matches(each)}
            counterparts = [
                each
                for each in other._verdict.findings
                if each.kind in _ABOUT_A_CONCEPT and each.concept is not None
                if other._run.review.whole(each.concept) in places
            ]
            counterpart = max(counterparts, key=_level, default=None)
            # An effect too small to stand out still counts if it is new and decides the verdict.
            is_new = not places and overlap.images[0][members].max() >= HANDFUL
            decides = finding.outcome == SHORTCUT and other.outcome != SHORTCUT
            is_clear = bool(changed.intersection(members)) or (is_new and decides)
        else:
            counterparts = [
                each for each in other._verdict.findings if _is_like(each, finding, other)
            ]
            counterpart = max(counterparts, key=_level, default=None)
            # Only the finding about masks is left out by an audit that has made its test.
            has_passed = finding.kind == "outside-masks" and other.shortcuts is not None
            is_clear = _differ_clearly(finding, other, counterpart) if counterpart else has_passed
        if _level(finding) > _level(counterpart):
            yield finding, counterpart, is_clear


def _is_like(own: Finding, finding: Finding, audit: Audit) -> bool:
    """Say whether an audit's own finding answers for another audit's.

    Both must be of one kind and share a class. An audit without trials reports only the worst one.
    """
    is_by_class = own.classes and finding.classes and has_trials(audit._details)
    return own.kind == finding.kind and not (
        is_by_class and {*own.classes}.isdisjoint(finding.classes)
    )


def _differ_clearly(finding: Finding, audit: Audit, other: Finding) -> bool:
    """Say whether an alarm exceeds another audit's finding by more than chance and a seed would."""
    if other.outcome == UNTESTED:
        return False
    if finding.test is not None and other.test is not None and finding.kind != MASKS:
        theirs = audit._effects.get(_same_test(finding, audit), other.test)
        return any(
            first.mean - second.mean > _SEED_NOISE and first.low > second.high
            for own, their in zip(finding.test.directions, theirs.directions, strict=True)
            for first, second in ((own.effect, their.effect), (own.flips, their.flips))
        ) or (finding.outcome, other.outcome) == (SHORTCUT, NONE_FOUND)
    ours, outside = (each.figures.get("evidence_outside") for each in (finding, other))
    if ours is not None and outside is not None and ours - outside > _SEED_NOISE:
        return True
    return _level(finding) - _level(other) > 1


def _same_test(finding: Finding, audit: Audit) -> Test:
    """Return what another audit calls the test of the same edit and class."""
    assert finding.test is not None
    names = audit._run.plan.class_names
    is_known = finding.classes and finding.classes[0] in names
    return finding.test.edit, names.index(finding.classes[0]) if is_known else -1


def _row(old: Finding | None, new: Finding | None, worse: Finding) -> dict[str, Any]:
    return {
        "kind": worse.kind,
        "concept_a": old and old.concept,
        "concept_b": new and new.concept,
        "outcome_a": old and old.outcome,
        "outcome_b": new and new.outcome,
        "cause": worse.cause,
        "text": worse.text,
    }
