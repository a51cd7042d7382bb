"""Holding a model's figures against the floors of a policy."""

import math
from collections.abc import Iterator

from eclad_rapids.checks.finding import DOUBT, NONE_FOUND, Finding, cause_id
from eclad_rapids.runs.performance import TITLES, cell_text, performance_table
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.policy import Policy
from eclad_rapids.verdicts.subjects import FLOOR


def floor_findings(run: StoredRun, policy: Policy) -> Iterator[Finding]:
    """Yield a doubt for each floor that is missed, or one finding that all are reached."""
    if not (policy.floors or policy.class_floors):
        return
    table = performance_table(run.plan, run.answers)
    floors = [
        (name, figure, table.at[name, figure], floor)
        for name in table.index
        for figure, floor in policy.floors_of(name).items()
    ]
    if "accuracy" in policy.floors:
        floors.insert(0, (None, "accuracy", run.accuracy, policy.floors["accuracy"]))
    missed = [row for row in floors if not row[2] >= row[3]]  # An unknown figure reaches none.
    yield from (_missed(run, *row) for row in missed)
    if not missed:
        yield Finding(FLOOR, NONE_FOUND, "The model reaches every floor of the policy.")


def _missed(run: StoredRun, name: str | None, figure: str, value: float, floor: float) -> Finding:
    title = TITLES[figure] if figure in ("auc", "r2") else TITLES[figure].lower()
    what = f"the {title}" if name is None else f"the {title} for “{name}”"
    is_known = not math.isnan(value)
    return Finding(
        FLOOR,
        DOUBT,
        f"The policy asks that {what} is at least {cell_text(figure, floor)}, and it is "
        f"{cell_text(figure, value) if is_known else 'not known'}.",
        {"figure": figure, "value": float(value) if is_known else None, "floor": floor},
        cause=f"{what} does not reach the policy's floor",
        next_step="Look at the errors with `eclad find --wrong`, and improve the model or its data."
        if is_known
        else "Check again with --overwrite, on images with that class and without it.",
        classes=(name,) if name in run.plan.class_names else (),
        subject=FLOOR if name is None else cause_id(FLOOR, name),
    )
