"""The ids of the findings that a review can judge."""

from eclad_rapids.checks.finding import cause_id
from eclad_rapids.checks.registry import CHECKS
from eclad_rapids.experiments.edit import MASKS
from eclad_rapids.pipeline.plan import Plan

KINDS = tuple(kind for check in CHECKS for kind in check.subjects)
"""Each of these stands for the findings of its kind in all classes."""


def finding_ids(plan: Plan) -> list[str]:
    """List the `KINDS`, and then each class's id for the kinds that test it on its own."""
    by_class = [check.kind for check in CHECKS if check.edits or check.kind == MASKS]
    return [*KINDS, *(cause_id(kind, name) for kind in by_class for name in plan.class_names)]
