"""The ids of the findings that a review can judge."""

from eclad_rapids.checks.finding import cause_id
from eclad_rapids.checks.registry import CHECKS
from eclad_rapids.experiments.edit import MASKS
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.columns import read_columns

KINDS = tuple(kind for check in CHECKS for kind in check.subjects)
"""Each of these stands for the findings of its kind in all classes."""


def finding_ids(run: StoredRun) -> list[str]:
    """List the `KINDS`, and then the ids of the findings on one class or on one column."""
    by_class = [check.kind for check in CHECKS if check.edits or check.kind == MASKS]
    classes = (cause_id(kind, name) for kind in by_class for name in run.plan.class_names)
    return [*KINDS, *classes, *(cause_id("column", title) for title in read_columns(run.store))]
