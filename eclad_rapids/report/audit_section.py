"""The audit's part of a run's report."""

from typing import Any

from eclad_rapids.audits.results import SECTION, Audit
from eclad_rapids.report import pictures
from eclad_rapids.runs.stored_run import StoredRun

_MAX_ROWS, _MAX_COLUMNS, _MAX_CONCEPTS = 20, 4, 10


def audit_values(run: StoredRun, audit: Audit) -> dict[str, Any]:
    """Return the values for the template of the audit's section."""
    shortcuts, errors = audit.shortcuts, audit.errors
    shortcut_rows = None
    if shortcuts is not None:
        shortcuts = shortcuts.sort_values(["judged", "evidence_outside"], ascending=False)
        shortcut_rows = shortcuts.reset_index().to_dict("records")[:_MAX_ROWS]
    errors["predicted"] = errors["predicted"].map(run.plan.output_name)
    strongest = audit.confounders.drop_duplicates("column").head(_MAX_COLUMNS)
    return run.attributes[SECTION] | {
        "shortcuts": shortcut_rows,
        "pictures": [] if shortcuts is None else _evidence_pictures(run),
        "concepts": audit.concepts.reset_index().to_dict("records")[:_MAX_ROWS],
        "n_errors": len(errors),
        "errors": errors.head(_MAX_ROWS).to_dict("records"),
        "confounders": [
            row | {"areas": audit.area_by(row["column"]).iloc[:_MAX_ROWS, :_MAX_CONCEPTS]}
            for row in strongest.to_dict("records")
        ],
    }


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
