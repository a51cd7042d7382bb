"""Joining the findings that have one cause, under the most specific of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from eclad_rapids.checks.check import Measurements
from eclad_rapids.checks.finding import DOUBT, NOTE, OUTCOMES, SHORTCUT, Finding
from eclad_rapids.experiments.edit import FRAME, PATTERN, after
from eclad_rapids.experiments.effects import Effect, Test
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.things import SUBJECT, SUSPECT

_MOVE_PIXELS = (FRAME, PATTERN)  # These bring along whatever lies in their place.


def joined(measured: Measurements, findings: Sequence[Finding], limits: Limits) -> list[Finding]:
    """Give findings their `part_of`, and withdraw the alarms that the subject explains."""
    found, explanations = list(findings), _explanations(measured, limits)
    leads = _leads_of_regions(measured, findings)
    # An aspect can be explained only by a stronger one, which must be settled first.
    for place in sorted(range(len(found)), key=lambda i: (not found[i].is_alarm, -found[i].weight)):
        finding = found[place]
        if finding.test is not None and finding.test.test in explanations and finding.is_concern:
            finding = _explained(finding, explanations[finding.test.test], leads)
            if finding.is_concern:
                leads[finding.id] = leads.get(finding.part_of or "", finding)
        elif (lead := leads.get(finding.id)) is not None and lead.id != finding.id:
            finding = replace(finding, part_of=lead.id)
        found[place] = finding
    return found


def _leads_of_regions(measured: Measurements, findings: Sequence[Finding]) -> dict[str, Finding]:
    """Return for the id of each concept or thing that is a concern the finding that names it."""
    ids = {each.id for each in measured.things}
    regions = [f for f in findings if f.is_concern and (f.id in ids or isinstance(f.subject, int))]
    alike = DisjointSet(each.id for each in regions)
    members = [(each.id, member) for each in measured.things for member in each.members]
    for pair in (*measured.details.get("same", ()), *members):
        if all(each in alike for each in pair):
            alike.merge(*pair)

    def rank(each: Finding) -> tuple[int, bool, bool, float]:
        # A thing's outline covers all of it, and a concept's may be only its edge.
        is_concept = each.concept is not None
        return OUTCOMES.index(each.outcome), each.kind != SUSPECT, is_concept, -each.weight

    first = {alike[each.id]: each for each in sorted(regions, key=rank, reverse=True)}
    return {each.id: first[alike[each.id]] for each in regions}


def _explanations(measured: Measurements, limits: Limits) -> dict[Test, list[str]]:
    """Return for each test that was tried what takes its effect away, the most thorough first."""
    found = defaultdict(list)
    for row in measured.details.get("joins", ()):
        edit, target = test = row["edit"], row["target"]
        rest, whole = measured.effects[after(edit, row["after"]), target], measured.effects[test]
        found[test].append((_size(rest) / max(_size(whole), 1e-6), row["ids"]))
    return {
        test: [each for left, ids in sorted(rows) if left < limits.left_over for each in ids]
        for test, rows in found.items()
    }


def _size(effect: Effect) -> float:
    return float(np.mean([each.effect.mean for each in effect.directions]))


def _explained(finding: Finding, ids: Sequence[str], leads: Mapping[str, Finding]) -> Finding:
    """Join an aspect's finding to what explains it."""
    moves_pixels = finding.kind in _MOVE_PIXELS
    for lead in (leads[each] for each in ids if each in leads):
        # A region has the lighting of its image, so one that may be a real cause explains none.
        if lead.outcome == SHORTCUT or moves_pixels or lead.outcome == finding.outcome:
            text = f"{finding.text} Little of that is left once {lead.name} is evened out."
            cause = finding.cause
            if OUTCOMES.index(finding.outcome) < OUTCOMES.index(lead.outcome):
                cause = f"{cause}, and in that {lead.name}"
            return replace(finding, text=text, cause=cause, part_of=lead.id)
    if SUBJECT not in ids:
        if finding.kind == FRAME and finding.is_alarm:
            remark = "The tests cannot tell which thing in the frame does that."
            return replace(finding, text=f"{finding.text} {remark}")
        return finding
    if moves_pixels:
        text = f"{finding.text} But this edit moves the subject itself, which explains its effect."
        return replace(finding, outcome=NOTE, text=text, is_near_limit=False, is_gap=False)
    return replace(
        finding,
        outcome=max(finding.outcome, DOUBT, key=OUTCOMES.index),
        text=f"{finding.text} But it acts through the subject, which may really differ in this.",
        cause=f"the model responds to {finding.name} of the subject, which may really differ",
        is_gap=finding.is_gap or finding.outcome == SHORTCUT,
    )
