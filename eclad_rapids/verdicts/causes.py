"""Grouping a verdict's findings by their cause, and judging every class by its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eclad_rapids.checks import coverage
from eclad_rapids.checks.finding import DOUBT, INCONCLUSIVE, NONE_FOUND, SHORTCUT, UNTESTED, Finding
from eclad_rapids.experiments.edit import MASKS
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import HANDFUL
from eclad_rapids.runs.things import Thing
from eclad_rapids.verdicts.groups import Presence, where_it_is
from eclad_rapids.verdicts.stored import SECTION

CLASS_OUTCOMES = (SHORTCUT, DOUBT, UNTESTED, INCONCLUSIVE, NONE_FOUND)
"""The outcomes of a class, the worst first."""


def causes_of(run: StoredRun, findings: Sequence[Finding]) -> list[dict[str, Any]]:
    """Return the entries that `Audit.causes` describes. The findings come the worst first."""
    by_id: dict[str, list[Finding]] = {}
    for finding in findings:
        counts = finding.is_alarm or finding.is_near_limit or finding.is_set_aside
        if (counts or finding.is_in_use) and finding.name and finding.subject is not None:
            by_id.setdefault(cause_of(run, finding), []).append(finding)
    things = {each.id: each for each in run.things}
    return [_cause(run, name, alike, things.get(name)) for name, alike in by_id.items()]


def cause_of(run: StoredRun, finding: Finding) -> str:
    """Return the id of a finding's cause."""
    lead = finding.part_of or finding.id
    return str(run.review.whole(int(lead))) if lead.isdecimal() else lead


def most_telling(findings: Sequence[Finding]) -> Finding:
    """Return the first of a cause's findings whose test flips at least half as much as any does.

    The first is the most specific, but an outline can miss much of the thing that it lies on.
    """
    flips = [-1 if f.test is None else np.nan_to_num(f.test.strongest.flips.mean) for f in findings]
    enough = min(max(flips), max(flips) / 2)
    return next(each for each, own in zip(findings, flips, strict=True) if own >= enough)


def _cause(
    run: StoredRun, cause_id: str, findings: list[Finding], thing: Thing | None
) -> dict[str, Any]:
    outcome = findings[0].outcome
    findings = sorted(findings, key=lambda each: each.part_of is not None)
    first = findings[0]
    classes = list(dict.fromkeys(name for each in findings for name in each.classes))
    presence = None
    if cause_id.isdecimal():
        presence = Presence(np.arange(run.plan.n_images), run.merged.holds(int(cause_id)))
    elif thing is not None and len(thing.searched):
        presence = Presence(thing.searched, thing.is_held)
    figures: dict[str, float | None] = dict.fromkeys(("flips", "sham_flips", "effect"))
    # The test of the masks edits the marked region, and its cause is whatever lies outside that.
    if (test := most_telling(findings).test) and test.edit != MASKS:
        strongest = test.strongest
        values = (strongest.raw_flips.mean, strongest.sham_flips.mean, strongest.effect.mean)
        figures = {n: None if np.isnan(v) else v for n, v in zip(figures, values, strict=True)}
    return {
        "id": cause_id,
        "name": first.name,
        "outcome": outcome,
        "classes": classes,
        **where_it_is(run, presence, first.classes),
        **figures,
        "checks": list(dict.fromkeys(each.kind for each in findings)),
        "findings": list(dict.fromkeys(each.id for each in findings)),
    }


def classes_of(
    run: StoredRun,
    findings: Sequence[Finding],
    causes: Sequence[dict[str, Any]],
    *,
    has_trials: bool,
) -> list[dict[str, Any]]:
    """Return the entries that `Audit.classes` describes.

    An audit without trials has reported only each aspect's worst class, and so clears no other.
    """
    outcomes: dict[str, set[str]] = {name: set() for name in run.plan.class_names}
    tested, left_out = set[str](), set[str]()
    for finding in findings:
        if finding.kind == coverage.KIND:
            left_out.update(finding.figures.get("classes", ()))
            continue
        if finding.test is not None and (has_trials or len(finding.classes) == len(outcomes)):
            tested.update(finding.classes)
        if finding.outcome in CLASS_OUTCOMES:
            for name in finding.classes:
                outcomes[name].add(finding.outcome)
    if not run.plan.task.has_model and run.attributes[SECTION]["predictors"]:
        sizes = run.answers.performance()["images"]
        tested.update(sizes.index[sizes >= HANDFUL])
    ids: dict[str, list[str]] = {name: [] for name in outcomes}
    for cause in causes:
        for name in cause["classes"]:
            ids[name].append(cause["id"])
    rows = []
    for name, found in outcomes.items():
        found.add(NONE_FOUND if name in tested and name not in left_out else UNTESTED)
        outcome = min(found, key=CLASS_OUTCOMES.index)
        rows.append({"name": name, "outcome": outcome, "causes": ids[name]})
    return rows
