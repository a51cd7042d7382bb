"""Joining the findings that have one cause, under the most specific of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from eclad_rapids.checks.artefact import is_tag
from eclad_rapids.checks.check import Measurements
from eclad_rapids.checks.finding import DOUBT, NOTE, OUTCOMES, SHORTCUT, Finding
from eclad_rapids.experiments.edit import FRAME, PATTERN, after
from eclad_rapids.experiments.effects import Effect, Test
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.things import FOREIGN, SUBJECT, SUSPECT

_LARGE_FROM = 0.05  # of an image
_MOVE_PIXELS = (FRAME, PATTERN)  # These bring along whatever lies in their place.


def joined(measured: Measurements, findings: Sequence[Finding], limits: Limits) -> list[Finding]:
    """Give findings their `part_of`, and withdraw the alarms that the subject explains."""
    found, explanations = list(findings), _explanations(measured, limits)
    leads = _leads_of_regions(measured, findings)
    # An aspect can be explained only by a stronger one, which must be settled first.
    for place in sorted(range(len(found)), key=lambda i: (not found[i].is_alarm, -found[i].weight)):
        finding = found[place]
        test = finding.test and finding.test.test
        if test and finding.is_concern and (test in explanations or finding.kind == FRAME):
            finding = _explained(finding, explanations.get(test, ()), leads)
            if finding.is_concern:
                leads[finding.id] = leads.get(finding.part_of or "", finding)
        elif (lead := leads.get(finding.id)) is not None and lead.id != finding.id:
            finding = replace(finding, part_of=lead.id)
        found[place] = finding
    return found


def _leads_of_regions(measured: Measurements, findings: Sequence[Finding]) -> dict[str, Finding]:
    """Return for the id of each concept or thing in use the finding that names it."""
    things = {each.id: each for each in measured.things}
    counting = (each for each in findings if each.is_concern or each.is_in_use)
    regions = [each for each in counting if each.id in things or isinstance(each.subject, int)]
    alike = DisjointSet(each.id for each in regions)
    members = [(each.id, member) for each in measured.things for member in each.members]
    for pair in (*measured.details.get("same", ()), *members):
        if all(each in alike for each in pair):
            alike.merge(*pair)

    def rank(each: Finding) -> tuple[int, bool, int, float]:
        # A part's outline covers all of a large thing, where a concept's may be only its edge. A
        # foreign thing is also found where the model ignores it. Elsewhere a concept is sharper.
        thing = things.get(each.id)
        is_better = thing is not None and (thing.role == FOREIGN or thing.area >= _LARGE_FROM)
        order = 1 if thing is None else 0 if is_better else 2
        return OUTCOMES.index(each.outcome), each.kind != SUSPECT, order, -each.weight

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
        is_as_good = SUBJECT not in ids and (moves_pixels or lead.outcome == finding.outcome)
        if lead.outcome == SHORTCUT or is_as_good:
            text = f"{finding.text} Little of that is left once {lead.name} is evened out."
            cause = finding.cause
            if OUTCOMES.index(finding.outcome) < OUTCOMES.index(lead.outcome):
                says_all = is_tag(lead.figures.get("signs", ()))
                cause = lead.name if says_all else f"{cause}, and in that {lead.name}"
            step = lead.next_step or finding.next_step
            return replace(finding, text=text, cause=cause, next_step=step, part_of=lead.id)
    if SUBJECT not in ids:
        if finding.kind == FRAME and finding.is_alarm:
            text = f"{finding.text} The tests cannot tell which thing in the frame does that."
            remark = ", though the tests cannot tell what in it" * (finding.outcome == SHORTCUT)
            return replace(finding, text=text, cause=finding.cause + remark)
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
