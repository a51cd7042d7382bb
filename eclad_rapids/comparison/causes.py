"""Matching the causes of several audits, and putting them into one table."""

from collections.abc import Mapping, Sequence
from itertools import combinations, product
from string import ascii_lowercase
from typing import Any

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from eclad_rapids.audits.results import StoredAudit
from eclad_rapids.checks.artefact import SAME_PIXELS
from eclad_rapids.checks.finding import DOUBT, NONE_FOUND, OUTCOMES, SHORTCUT, UNTESTED, Finding
from eclad_rapids.comparison.overlap import Overlap
from eclad_rapids.runs.things import THING_KINDS

LETTERS = ascii_lowercase
"""These stand for the runs, in their order."""

Entry = Mapping[str, Any]  # one of an audit's `causes`


def alarms(audit: StoredAudit) -> list[dict[str, Any]]:
    return [each for each in audit._verdict.causes if each["outcome"] in (SHORTCUT, DOUBT)]


def is_firm(finding: Finding, findings: Sequence[Finding]) -> bool:
    """Say whether a shortcut rests on more than always looking alike, which a real cause can do."""
    lead = next((each for each in findings if each.id == finding.part_of), finding)
    is_only_alike = lead.figures.get("signs") == [SAME_PIXELS] and not lead.judgement
    return finding.outcome == SHORTCUT and not is_only_alike


def unsure_shortcuts(audit: StoredAudit) -> list[Finding]:
    """Return the shortcuts that are not firm, and so may be real causes."""
    findings = audit._verdict.findings
    return [each for each in findings if each.outcome == SHORTCUT and not is_firm(each, findings)]


def _own_ids(cause: Entry) -> list[str]:
    """Return the ids of a cause's regions, or else its own. Two causes can share the frame."""
    kinds = tuple(f"{kind}-" for kind in THING_KINDS)
    regions = [each for each in cause["findings"] if each.isdecimal() or each.startswith(kinds)]
    return regions or [cause["id"]]


def _ids_like(cause: Entry, overlap: Overlap) -> set[str]:
    """Return what may stand for a cause in the other run."""
    return {like for each in _own_ids(cause) for like in overlap.ids_like(each)}


def are_one(first: Entry, second: Entry, overlap: Overlap) -> bool:
    """Say whether a cause of the first run and one of the second are the same."""
    share_class = not first["classes"] or {*first["classes"]} & {*second["classes"]}
    return bool(share_class and _ids_like(first, overlap).intersection(_own_ids(second)))


def _outcome_in(audit: StoredAudit, cause: Entry, overlap: Overlap) -> str:
    """Return what an audit says of another's cause, which is none of its own alarms."""
    ids, findings = _ids_like(cause, overlap), audit._verdict.findings
    if outcomes := [each.outcome for each in findings if ids.intersection(each.ids)]:
        return min(outcomes, key=OUTCOMES.index)
    # Harmless tests have no finding of their own. A concept that a model lacks needs no test.
    edits = {edit for edit, _ in audit._effects} | {
        f.kind for f in findings if f.outcome == NONE_FOUND
    }
    is_tested = any(each.partition(":")[0] in edits for each in ids)
    return NONE_FOUND if is_tested or cause["id"].isdecimal() else UNTESTED


def cause_table(
    audits: Sequence[StoredAudit], overlaps: Mapping[tuple[int, int], Overlap]
) -> pd.DataFrame:
    """Return the table that `Comparison.causes` describes. `overlaps` has each ascending pair."""
    found = [list(enumerate(alarms(audit))) for audit in audits]
    same = DisjointSet((run, place) for run, own in enumerate(found) for place, _ in own)
    for a, b in combinations(range(len(audits)), 2):
        for (i, first), (j, second) in product(found[a], found[b]):
            if are_one(first, second, overlaps[a, b]):
                same.merge((a, i), (b, j))
    rows = []
    for members in map(sorted, same.subsets()):
        by_run = {run: found[run][place][1] for run, place in reversed(members)}
        lead = by_run[home := members[0][0]]
        row = {"name": lead["name"], "classes": lead["classes"], "is_shared": len(by_run) > 1}
        for run, (audit, letter) in enumerate(zip(audits, LETTERS, strict=False)):
            if (own := by_run.get(run)) is None:
                overlap = overlaps[home, run] if home < run else overlaps[run, home].reversed
                own = {"id": None, "outcome": _outcome_in(audit, lead, overlap), "flips": None}
            row |= {f"{name}_{letter}": own[name] for name in ("id", "outcome", "flips")}
        rows.append((min(OUTCOMES.index(each["outcome"]) for each in by_run.values()), row))
    by_run_titles = (f"{n}_{x}" for x in LETTERS[: len(audits)] for n in ("id", "outcome", "flips"))
    titles = ["name", "classes", "is_shared", *by_run_titles]
    return pd.DataFrame([row for _, row in sorted(rows, key=lambda each: each[0])], columns=titles)
