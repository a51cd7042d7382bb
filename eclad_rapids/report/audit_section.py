"""The audit's part of a run's report."""

from typing import Any

from eclad_rapids.audits.results import Audit
from eclad_rapids.report import pictures
from eclad_rapids.runs.outcomes import tested_in
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.stored import SECTION

_MAX_ROWS, _MAX_COLUMNS, _MAX_CONCEPTS = 20, 4, 10
_CAPTIONS = (  # along the store's `variant` axis
    "With the concept",
    "Taken out",
    "Sham: taken out elsewhere",
    "Another class",
    "Pasted in",
    "Sham: pasted from its own class",
)
_CAPTIONS_WITHOUT = (*_CAPTIONS[:3], "Another image", "Pasted in", "Sham: pasted from a like image")


def reading_of(run: StoredRun, name: str, odds: float) -> dict[str, str]:
    """Return what a caption says of the model's answer: what it is `about`, and its `chance`."""
    position = run.plan.class_names.index(name) if run.plan.task.targets else 0
    return dict(zip(("about", "chance"), run.plan.task.reading(position, name, odds), strict=True))


def audit_values(run: StoredRun, audit: Audit) -> dict[str, Any]:
    """Return the values for the template of the audit's section."""
    shortcuts, tested = audit.shortcuts, audit.experiments
    shortcut_rows = None
    if shortcuts is not None:
        shortcuts = shortcuts.sort_values(["judged", "evidence_outside"], ascending=False)
        shortcut_rows = shortcuts.reset_index().to_dict("records")[:_MAX_ROWS]
    strongest = audit.confounders.drop_duplicates("column").head(_MAX_COLUMNS)
    return run.attributes[SECTION] | {
        "splits": _split_rows(audit) if run.plan.task.has_accuracy else [],
        "shortcuts": shortcut_rows,
        "pictures": [] if shortcuts is None else _evidence_pictures(run),
        "concepts": audit.concepts.reset_index().to_dict("records")[:_MAX_ROWS],
        "experiments": []
        if tested is None
        else tested.reset_index().to_dict("records")[:_MAX_ROWS],
        "confounders": [
            row | {"areas": audit.area_by(row["column"]).iloc[:_MAX_ROWS, :_MAX_CONCEPTS]}
            for row in strongest.to_dict("records")
        ],
    }


def _split_rows(audit: Audit) -> list[dict[str, Any]]:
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
        captions = _CAPTIONS if run.plan.task.is_exclusive else _CAPTIONS_WITHOUT
        found[int(concept)] = [
            {"caption": caption, "src": pictures.jpeg_uri(picture)} | reading_of(run, name, value)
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
