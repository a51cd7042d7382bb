"""The verdict with which a run's report begins, and the pictures that go with its findings."""

from collections import defaultdict
from typing import Any

from eclad_rapids.audits.findings.finding import (
    DOUBT,
    INCONCLUSIVE,
    NONE_FOUND,
    NOTE,
    SHORTCUT,
    UNTESTED,
    Finding,
)
from eclad_rapids.audits.results import SECTION, Audit
from eclad_rapids.audits.verdict import verdict_of, verdict_without_audit
from eclad_rapids.report import pictures
from eclad_rapids.runs.stored_run import StoredRun

_LISTS = {
    "What to know besides": (NOTE,),
    "What was tested, with nothing found": (NONE_FOUND,),
    "What was not or could not be tested": (INCONCLUSIVE, UNTESTED),
}
_MAX_ALARMS = 12  # that get pictures


def verdict_values(run: StoredRun, audit: Audit | None, pairs: dict[int, Any]) -> dict[str, Any]:
    """Return the values for the verdict's template. `pairs` is from `pair_pictures`."""
    if audit is None:
        verdict = verdict_without_audit(run)
        return verdict._asdict() | {"alarms": [], "lists": {"": verdict.findings}, "pictured": []}
    verdict = verdict_of(run, audit, run.attributes[SECTION])
    figures = _figures_by_topic(run)

    def shown(finding: Finding) -> list[dict[str, Any]]:
        if finding.concept in pairs and finding.kind == "artefact":
            return pairs[finding.concept]["pictures"]
        return figures.get(finding.topic or finding.kind, [])

    # The cautions have boxes of their own on the page.
    findings = [finding for finding in verdict.findings if finding.kind != "cautions"]
    alarms = [finding for finding in findings if finding.outcome in (SHORTCUT, DOUBT)]
    return verdict._asdict() | {
        "alarms": [(each, shown(each) if i < _MAX_ALARMS else []) for i, each in enumerate(alarms)],
        "lists": {
            title: [finding for finding in findings if finding.outcome in outcomes]
            for title, outcomes in _LISTS.items()
        },
        "pictured": [(each, shown(each)) for each in findings[len(alarms) :] if shown(each)],
    }


def _figures_by_topic(run: StoredRun) -> dict[str, list[dict[str, Any]]]:
    found = defaultdict(list)
    if rows := run.attributes[SECTION].get("figures"):
        for row, pixels in zip(rows, run.store.read(f"{SECTION}/figure_pixels"), strict=True):
            found[row["topic"]].append(row | {"src": pictures.jpeg_uri(pixels)})
    return found
