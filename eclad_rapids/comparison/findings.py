"""Which of the audits' findings differ between two runs.

Two outcomes can differ although the models hardly do, and the other way round. So wherever there
are measurements, their difference is tested. It is shown, ruled out, or cannot be told.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from eclad_rapids.audits.results import StoredAudit
from eclad_rapids.checks import coverage, guesses, question
from eclad_rapids.checks.finding import DOUBT, INCONCLUSIVE, NONE_FOUND, SHORTCUT, Finding
from eclad_rapids.checks.registry import CHECKS
from eclad_rapids.comparison.causes import is_firm
from eclad_rapids.comparison.concepts import STRONGER, WEAKER
from eclad_rapids.comparison.overlap import Overlap
from eclad_rapids.experiments.edit import CONCEPT, MASKS
from eclad_rapids.experiments.effects import Effect, Estimate
from eclad_rapids.experiments.intervals import Interval
from eclad_rapids.runs.review import EXPECTED
from eclad_rapids.runs.summary import HANDFUL
from eclad_rapids.runs.things import PART, THING_KINDS
from eclad_rapids.verdicts.stored import has_trials
from eclad_rapids.verdicts.subjects import FLOOR

BETTER, WORSE = "better", "worse"
SEED_NOISE = 0.2  # in an effect or a share; set on 16 pairs of seeds

_SHOWN, _RULED_OUT = "shown", "ruled out"
_LEVELS = {SHORTCUT: 4, DOUBT: 3, INCONCLUSIVE: 1}  # Near a limit is 2, and anything else 0.
_ABOUT_A_CONCEPT = ("artefact", "review", PART)
_WITH_MASKS = (MASKS, "outside-masks", "overlap")
# These say what was not measured, or depend on the seed, and so show no fault of a model.
_NO_EVIDENCE = (coverage.KIND, guesses.KIND, "concepts", "older-audit", "confounder", MASKS)
_COLUMNS = [
    *("kind", "concept_a", "concept_b", "outcome_a", "outcome_b", "change", "cause", "text"),
    *("higher_in", "rise", "low", "high"),
]


class _Difference(NamedTuple):
    """Holds how one audit's finding exceeds its counterpart in another."""

    finding: Finding
    counterpart: Finding | None
    state: str  # _SHOWN, _RULED_OUT or INCONCLUSIVE
    rise: Interval | None = None


def finding_changes(
    audits: Sequence[StoredAudit], overlap: Overlap, concepts: pd.DataFrame
) -> pd.DataFrame:
    """Return the table that `Comparison.findings` describes. `concepts` is the one of concepts."""
    rows: list[dict[str, Any]] = []
    if audits:
        first, second = audits
        stronger = set(concepts.loc[concepts["change"] == STRONGER, "concept_b"])
        weaker = set(concepts.loc[concepts["change"] == WEAKER, "concept_a"])
        for each in _differences(second, first, overlap.reversed, stronger):
            change = {_SHOWN: WORSE, INCONCLUSIVE: INCONCLUSIVE}.get(each.state)
            if change or each.finding.is_alarm:
                rows.append(_row(each, "b", change))
        for each in _differences(first, second, overlap, weaker):
            is_unmeasured = each.finding.is_gap and each.state == INCONCLUSIVE and not each.rise
            if each.finding.is_alarm and not is_unmeasured:
                rows.append(_row(each, "a", BETTER if each.state == _SHOWN else None))
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return table.astype({"concept_a": "Int64", "concept_b": "Int64"})


def has_fewer_shortcuts(
    audits: Sequence[StoredAudit], overlap: Overlap, concepts: pd.DataFrame, side: int
) -> bool:
    """Say whether one of two audits is shown to lack a firm shortcut, and can have none more."""
    changed = [
        set(concepts.loc[concepts["change"] == change, column])
        for change, column in ((WEAKER, "concept_a"), (STRONGER, "concept_b"))
    ]
    found = [
        list(_differences(audits[k], audits[1 - k], (overlap, overlap.reversed)[k], changed[k]))
        for k in (side, 1 - side)
    ]
    own, theirs = (
        [each for each in found[n] if is_firm(each.finding, audits[k]._verdict.findings)]
        for n, k in enumerate((side, 1 - side))
    )
    # What only this audit has left untested could hide a shortcut.
    own += [x for x in found[0] if x.finding.is_gap and not (x.finding.test or x.counterpart)]
    return any(x.state == _SHOWN for x in theirs) and all(x.state == _RULED_OUT for x in own)


def _level(finding: Finding | None) -> int:
    """Rank a finding by what was measured, whatever a review has made of it."""
    if finding is None:
        return 0
    return 2 if finding.is_near_limit else _LEVELS.get(finding.set_aside_from or finding.outcome, 0)


def _differences(
    audit: StoredAudit, other: StoredAudit, overlap: Overlap, changed: set[int]
) -> Iterator[_Difference]:
    """Yield the findings in which an audit seems worse than another.

    `changed` has the audit's concepts whose effects the other run clearly lacks.
    """
    for finding in _concerns(audit):
        if finding.kind in _ABOUT_A_CONCEPT and finding.concept is not None:
            found = _of_concept(finding, audit, other, overlap, changed)
        else:
            ids = overlap.ids_like(finding.id)
            alike = (
                each for each in other._verdict.findings if _is_like(each, finding, other, ids)
            )
            counterpart = max(alike, key=_level, default=None)
            if finding.test is None:
                found = _without_test(finding, counterpart, other)
            else:
                found = _of_test(
                    finding, counterpart, list(_same_tests(finding, audit, other, ids))
                )
        if found is not None:
            yield found


def _concerns(audit: StoredAudit) -> Iterator[Finding]:
    """Yield the findings that count against a model, with one for each test."""
    for finding in audit._verdict.findings:
        counts = finding.is_alarm or finding.is_gap or (_level(finding) and finding.test)
        if not counts or finding.judgement == EXPECTED or finding.kind == FLOOR:
            continue
        if (finding.kind, finding.outcome) == (question.KIND, DOUBT):  # It may be the real cause.
            continue
        if finding.n_tests == 1:
            yield finding
            continue
        for name in finding.classes:
            text = f"The test of {finding.name} is inconclusive for “{name}”."
            yield replace(finding, classes=(name,), text=text, n_tests=1)


def _is_on_a_thing(finding: Finding) -> bool:
    return finding.kind in (*THING_KINDS, question.KIND) and finding.test is not None


def _is_like(own: Finding, finding: Finding, audit: StoredAudit, ids: list[str]) -> bool:
    """Say whether an audit's own finding answers for another audit's.

    Both must be of one kind and share a class. An audit without trials reports only the worst one.
    """
    if _is_on_a_thing(finding):
        return own.id in ids and own.classes == finding.classes
    is_by_class = own.classes and finding.classes and has_trials(audit._details)
    return (
        own.kind == finding.kind
        and own.figures.get("column") == finding.figures.get("column")
        and not (is_by_class and {*own.classes}.isdisjoint(finding.classes))
    )


def _of_concept(
    finding: Finding, audit: StoredAudit, other: StoredAudit, overlap: Overlap, changed: set[int]
) -> _Difference | None:
    assert finding.concept is not None
    members, review = audit._run.review.members(finding.concept), other._run.review
    matches = {match for each in members for match in overlap.matches(each)}
    places = set(map(review.whole, matches))
    alike = (
        each
        for each in other._verdict.findings
        if each.kind in _ABOUT_A_CONCEPT and each.concept is not None
        if review.whole(each.concept) in places and not {*each.classes}.isdisjoint(finding.classes)
    )
    counterpart = max(alike, key=_level, default=None)
    if _level(finding) <= _level(counterpart):
        return None
    # An effect too small to stand out still counts if it is new and decides the verdict.
    is_new = not places and overlap.images[0][members].max() >= HANDFUL
    decides = finding.outcome == SHORTCUT and other.outcome != SHORTCUT
    if finding.is_alarm and (changed.intersection(members) or (is_new and decides)):
        return _Difference(finding, counterpart, _SHOWN)
    summary = other._run.summary
    rivals = [
        _rises(finding.test, other._effects[CONCEPT, match])
        for match in matches
        if finding.test is not None and (CONCEPT, match) in other._effects
        if summary.class_names[summary.class_to_test(match)] in finding.classes
    ]
    is_alike = any(rises and all(each.high <= SEED_NOISE for each in rises) for rises in rivals)
    return _Difference(finding, counterpart, _RULED_OUT if is_alike else INCONCLUSIVE)


def _of_test(
    finding: Finding, counterpart: Finding | None, pairs: list[tuple[Effect, Effect]]
) -> _Difference | None:
    if not pairs and finding.test and counterpart and counterpart.test:
        pairs = [(finding.test, counterpart.test)]  # An older audit kept no test for each class.
    rises = [rise for ours, theirs in pairs for rise in _rises(ours, theirs)]
    shown = [rise for rise in rises if rise.mean > SEED_NOISE and rise.low > 0]
    largest = max(shown or rises, key=lambda rise: rise.mean, default=None)
    # One is then surely beyond the limit, and the other surely below it.
    is_apart = counterpart and (finding.outcome, counterpart.outcome) == (SHORTCUT, NONE_FOUND)
    if finding.is_alarm and (shown or is_apart):
        return _Difference(finding, counterpart, _SHOWN, largest)
    if _level(finding) <= _level(counterpart) and not shown:
        return None
    # A sham that sways the model more would hide a rise.
    shams = (
        _rise(ours.sham_flips, theirs.sham_flips)
        for both in pairs
        for ours, theirs in zip(*(each.directions for each in both), strict=True)
    )
    is_alike = rises and all(each.high <= SEED_NOISE for each in rises)
    is_alike = is_alike and not any(each.mean > SEED_NOISE for each in shams)
    return _Difference(finding, counterpart, _RULED_OUT if is_alike else INCONCLUSIVE, largest)


def _same_tests(
    finding: Finding, audit: StoredAudit, other: StoredAudit, ids: list[str]
) -> Iterator[tuple[Effect, Effect]]:
    """Yield both audits' results for each edit of a finding's check, on its class."""
    edits = next((c.edit_keys for c in CHECKS if c.kind == finding.kind), None) or [finding.kind]
    if finding.test is not None and _is_on_a_thing(finding):
        tests = (_test_of(other, each.partition(":")[0], finding.classes[0]) for each in ids)
        yield from [(finding.test, each) for each in tests if each is not None][:1]
        return
    for edit in edits if finding.classes else ():
        ours, theirs = (_test_of(each, edit, finding.classes[0]) for each in (audit, other))
        if ours is not None and theirs is not None:
            yield ours, theirs


def _test_of(audit: StoredAudit, edit: str, name: str) -> Effect | None:
    names = audit._run.plan.class_names
    return audit._effects.get((edit, names.index(name))) if name in names else None


def _rises(ours: Effect, theirs: Effect) -> list[Interval]:
    """Return by how much one result is worse than another, in each measure that they have."""
    own, other = ours.take_out, theirs.take_out
    if ours.edit == MASKS:  # Here the answers ought to change.
        rises = [_rise(other.raw_flips, own.raw_flips)]
    elif math.isnan(own.effect.mean):  # The edit takes no donor.
        rises = [_rise(own.raw_flips, other.raw_flips), _rise(own.sham_flips, other.sham_flips)]
    else:
        both = zip(ours.directions, theirs.directions, strict=True)
        rises = [r for a, b in both for r in (_rise(a.effect, b.effect), _rise(a.flips, b.flips))]
    return [rise for rise in rises if not math.isnan(rise.mean)]


def _rise(ours: Estimate, theirs: Estimate) -> Interval:
    """Return a difference with its 95% interval, from those of its terms (Newcombe, 1998)."""
    mean = ours.mean - theirs.mean
    below = math.hypot(ours.mean - ours.low, theirs.high - theirs.mean)
    above = math.hypot(ours.high - ours.mean, theirs.mean - theirs.low)
    return Interval(mean, mean - below, mean + above)


def _without_test(
    finding: Finding, counterpart: Finding | None, other: StoredAudit
) -> _Difference | None:
    table, is_higher = other.shortcuts, _level(finding) > _level(counterpart)
    if finding.kind == "outside-masks" and table is not None and finding.classes[0] in table.index:
        own = finding.figures["evidence_outside"]
        if own - table.at[finding.classes[0], "evidence_outside"] > SEED_NOISE:
            return _Difference(finding, counterpart, _SHOWN)
        return _Difference(finding, counterpart, _RULED_OUT) if is_higher else None
    has_no_masks = finding.kind in _WITH_MASKS and table is None
    if is_higher and finding.kind not in _NO_EVIDENCE and not has_no_masks:
        return _Difference(finding, counterpart, _SHOWN)
    return _Difference(finding, counterpart, INCONCLUSIVE) if is_higher or finding.is_gap else None


def _row(difference: _Difference, higher_in: str, change: str | None) -> dict[str, Any]:
    finding, counterpart, _, rise = difference
    old, new = (finding, counterpart) if higher_in == "a" else (counterpart, finding)
    cause = finding.cause
    if not finding.is_alarm and finding.name:
        cause = f"{finding.name}, for “{finding.classes[0]}”" if finding.classes else finding.name
    return {
        "kind": finding.kind,
        "concept_a": old and old.concept,
        "concept_b": new and new.concept,
        "outcome_a": old and old.outcome,
        "outcome_b": new and new.outcome,
        "change": change,
        "cause": cause,
        "text": finding.text,
        "higher_in": higher_in,
    } | dict(zip(("rise", "low", "high"), rise or (), strict=False))
