"""The tables and pictures of a run's report that come from its audit."""

from typing import Any

import pandas as pd

from eclad_rapids.audits.results import StoredAudit
from eclad_rapids.report import pictures
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.stored import SECTION

_MAX_ROWS, _MAX_COLUMNS, _MAX_CONCEPTS = 20, 4, 6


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
