"""The ids of the findings, by which a review or a policy judges them."""

from eclad_rapids.checks import guesses
from eclad_rapids.checks.registry import CHECKS
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import SUSPECT, cause_id, thing_key
from eclad_rapids.store.columns import read_columns

FLOOR = "floor"
FIGURES = (
    "accuracy",
    "sensitivity",
    "specificity",
    "auc",
    "precision",
    "recall",
    "nearest",
    "r2",
    "ap50",
    "ap",
)
"""The columns of `Run.performance` that can have a floor."""

KINDS = (
    *(kind for check in CHECKS for kind in (check.kind, *check.other_kinds)),
    *(f"{FLOOR}-{figure}" for figure in FIGURES),
    *(FLOOR, "scope", "older-audit"),
)
"""Each of these stands for the findings of its kind in all classes."""


def finding_ids(run: StoredRun) -> list[str]:
    """List the `KINDS`, and then the ids of the findings on one class, column, guess or thing."""
    names = (*run.plan.class_names, *run.plan.task.targets)
    audit = run.attributes.get("audit") or {}
    return [
        *KINDS,
        *(cause_id(kind, name) for kind in KINDS for name in names),
        *(cause_id("column", title) for title in read_columns(run.store)),
        *(cause_id(guesses.KIND, name) for name in guesses.GUESSES),
        *(each for thing in run.things for each in (thing.key, thing.id)),
        *(thing_key(SUSPECT, name) for name in audit.get("suspects", ())),
    ]
