"""The verdict with which a run's report begins, and the pictures that go with its findings."""

from collections import defaultdict
from typing import Any

from scipy.special import logit

from eclad_rapids._formatting import without_folders
from eclad_rapids.audits.results import Audit
from eclad_rapids.checks.finding import (
    INCONCLUSIVE,
    NONE_FOUND,
    NOTE,
    UNTESTED,
    Finding,
)
from eclad_rapids.report import pictures
from eclad_rapids.report.audit_section import reading_of
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.causes import CLASS_OUTCOMES
from eclad_rapids.verdicts.stored import SECTION
from eclad_rapids.verdicts.verdict import verdict_without_audit

_LISTS = {
    "What to know besides": (NOTE,),
    "What was tested, with nothing found": (NONE_FOUND,),
    "What was not or could not be tested": (INCONCLUSIVE, UNTESTED),
}
_MAX_PICTURED = 24


def verdict_values(run: StoredRun, audit: Audit | None, pairs: dict[int, Any]) -> dict[str, Any]:
    """Return the values for the verdict's template. `pairs` is from `pair_pictures`."""
    if audit is None:
        verdict, figures = verdict_without_audit(run), {}
    else:
        verdict, figures = audit._verdict, _figures_by_topic(run)

    def shown(finding: Finding) -> list[dict[str, Any]]:
        if finding.concept is None or finding.kind not in ("artefact", "review"):
            of_test = figures.get(finding.test.topic) if finding.test else None
            return of_test or figures.get(finding.topic or finding.kind, [])
        is_whole = finding.kind == "review"
        part = run.merged.summary.measured_as(finding.concept) if is_whole else finding.concept
        return pairs.get(part, [])

    # A caution that is no more than a note has a box of its own on the page.
    findings = [f for f in verdict.findings if f.kind != "cautions" or f.is_alarm or f.is_set_aside]
    told = [finding.text for finding in findings]
    warnings = map(without_folders, run.attributes["warnings"])
    boxes = [text for text in warnings if not any(each.startswith(text) for each in told)]
    opening: list[dict[str, Any]] = []
    lists: dict[str, list[dict[str, Any]]] = {title: [] for title in _LISTS}
    n_pictured = 0
    for finding in findings:
        row: dict[str, Any] = {"finding": finding, "subject": finding.subject, "pictures": []}
        if finding.subject is None and (finding.is_concern or finding.is_set_aside):
            row["subject"] = finding.id
        if n_pictured < _MAX_PICTURED and shown(finding):
            row["pictures"], n_pictured = shown(finding), n_pictured + 1
        if finding.is_concern or finding.judgement or finding.kind == "top-concept":
            opening.append(row)
        else:
            next(lists[t] for t, kinds in _LISTS.items() if finding.outcome in kinds).append(row)
    ranked = sorted(verdict.classes, key=lambda each: CLASS_OUTCOMES.index(each["outcome"]))
    values = {"opening": _with_pictures_early(opening), "lists": lists, "classes": ranked}
    return verdict._asdict() | values | {"boxes": boxes, "failure": audit and audit.failure}


def _with_pictures_early(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put the top concept second if the first finding has no pictures, and show it only once."""
    top = [row for row in rows if row["finding"].kind == "top-concept"]
    others = [row for row in rows if row["finding"].kind != "top-concept"]
    if top and any(row["subject"] == top[0]["finding"].concept for row in others):
        return others
    if others and not others[0]["pictures"]:
        return [others[0], *top, *others[1:]]
    return others + top


def _figures_by_topic(run: StoredRun) -> dict[str, list[dict[str, Any]]]:
    found = defaultdict(list)
    if rows := run.attributes[SECTION].get("figures"):
        for row, pixels in zip(rows, run.store.read(f"{SECTION}/figure_pixels"), strict=True):
            picture = {"caption": row["caption"], "src": pictures.jpeg_uri(pixels), "chance": None}
            if row["probability"] is not None:
                picture |= reading_of(run, row["about"], logit(row["probability"]))
            found[row["topic"]].append(picture)
    return found
