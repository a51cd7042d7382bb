"""The parts of a run's report that come from its audit: the verdict, pictures and tables."""

from collections import defaultdict
from typing import Any

import pandas as pd
from scipy.special import logit

from eclad_rapids._formatting import without_folders
from eclad_rapids.audits.results import StoredAudit
from eclad_rapids.checks.finding import INCONCLUSIVE, NONE_FOUND, NOTE, UNTESTED, Finding
from eclad_rapids.report import pictures
from eclad_rapids.runs.outcomes import tested_in
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.causes import CLASS_OUTCOMES
from eclad_rapids.verdicts.stored import SECTION
from eclad_rapids.verdicts.verdict import verdict_without_audit

_JOINED = "Other tests that saw the same causes"
_LISTS = {
    _JOINED: (),
    "What to know besides": (NOTE,),
    "What was tested, with nothing found": (NONE_FOUND,),
    "What was not or could not be tested": (INCONCLUSIVE, UNTESTED),
}
_ON_CONCEPTS = ("artefact", "review", "part", "question")  # kinds that show a concept's pair
_MAX_PICTURED = 24
_MAX_ROWS, _MAX_COLUMNS, _MAX_CONCEPTS = 20, 4, 10
_TAKE_OUT_CAPTIONS = ("With the concept", "Taken out", "Sham: taken out elsewhere")


def verdict_values(
    run: StoredRun, audit: StoredAudit | None, pairs: dict[int, Any]
) -> dict[str, Any]:
    """Return the values for the verdict's template. `pairs` is from `pair_pictures`."""
    if audit is None:
        verdict, figures = verdict_without_audit(run), {}
    else:
        verdict, figures = audit._verdict, _figures_by_topic(run)

    def shown(finding: Finding) -> list[dict[str, Any]]:
        if finding.concept is None or finding.kind not in _ON_CONCEPTS:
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
    n_pictured, shown_ids = 0, set[str]()
    groups = {each["id"]: each["groups"] for each in verdict.causes}
    for finding in findings:
        row: dict[str, Any] = {"finding": finding, "subject": finding.subject, "pictures": []}
        row["groups"] = groups.pop(finding.id, []) if finding.is_alarm else []
        if finding.subject is None and (finding.is_concern or finding.is_set_aside):
            row["subject"] = finding.id
        if n_pictured < _MAX_PICTURED and shown(finding):
            row["pictures"], n_pictured = shown(finding), n_pictured + 1
        if finding.part_of in shown_ids:
            lists[_JOINED].append(row)
        elif finding.is_concern or finding.judgement or finding.kind == "top-concept":
            opening.append(row)
            shown_ids.add(finding.id)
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
                picture |= _reading_of(run, row["about"], logit(row["probability"]))
            found[row["topic"]].append(picture)
    return found


def _reading_of(run: StoredRun, name: str, odds: float) -> dict[str, str]:
    """Return what a caption says of the model's answer: what it is `about`, and its `chance`."""
    return dict(zip(("about", "chance"), run.plan.task.reading(name, odds), strict=True))


def audit_values(run: StoredRun, audit: StoredAudit) -> dict[str, Any]:
    """Return the values for the template of the audit's section."""
    if (shortcuts := audit.shortcuts) is not None:
        shortcuts = shortcuts.sort_values(["judged", "evidence_outside"], ascending=False)
    strongest = audit.confounders.drop_duplicates("column").head(_MAX_COLUMNS)
    return run.attributes[SECTION] | {
        "splits": _split_rows(audit) if run.plan.task.has_accuracy else [],
        "shortcuts": _first_rows(shortcuts),
        "pictures": [] if shortcuts is None else _evidence_pictures(run),
        "concepts": _first_rows(audit.concepts),
        "experiments": _first_rows(audit.experiments),
        "confounders": [
            row | {"areas": audit.area_by(row["column"]).iloc[:_MAX_ROWS, :_MAX_CONCEPTS]}
            for row in strongest.to_dict("records")
        ],
    }


def _first_rows(table: pd.DataFrame | None) -> list[dict[str, Any]]:
    return [] if table is None else table.head(_MAX_ROWS).reset_index().to_dict("records")


def _split_rows(audit: StoredAudit) -> list[dict[str, Any]]:
    """Return the accuracy by split and class, or of too many such rows the least accurate."""
    table = audit.accuracy.dropna(subset="split")
    return table.nsmallest(_MAX_ROWS, "accuracy").sort_index().to_dict("records")


def pair_pictures(run: StoredRun) -> dict[int, list[dict[str, Any]]]:
    """Draw the images of one pair for each concept whose experiments have kept them."""
    experiments, section = run.summary.experiments, tested_in(run.store)
    if experiments is None or f"{section}/pair_concept" not in run.attributes["arrays"]:
        return {}
    names = ("pair_concept", "pair_pixels", "pair_mask", "pair_odds")
    arrays = (run.store.read(f"{section}/{name}") for name in names)
    found = {}
    for concept, pixels, mask, odds in zip(*arrays, strict=True):
        drawn = [pictures.outlined(pixels[0], mask > 0), *pixels[1:]]
        name = run.plan.class_names[experiments.at[concept, "tested_class"]]
        captions = _TAKE_OUT_CAPTIONS + run.plan.task.words.paste_captions
        found[int(concept)] = [
            {"caption": caption, "src": pictures.jpeg_uri(picture)} | _reading_of(run, name, value)
            for caption, picture, value in zip(captions, drawn, odds.tolist(), strict=True)
        ]
    return found


def _evidence_pictures(run: StoredRun) -> list[dict[str, str]]:
    """Draw the audit's example images, both plain and with their evidence in red."""
    arrays = (
        run.store.read(f"{SECTION}/{name}") for name in ("image", "pixels", "evidence", "allowed")
    )
    names = run.store.read("image_name")
    return [
        {
            "name": str(names[image]),
            "plain": pictures.jpeg_uri(pixels),
            "coloured": pictures.jpeg_uri(pictures.heat_overlay(pixels, evidence, allowed > 0)),
        }
        for image, pixels, evidence, allowed in zip(*arrays, strict=True)
    ]
