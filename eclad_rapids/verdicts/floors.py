"""Holding a model's figures against the floors of a policy."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from eclad_rapids._formatting import counted
from eclad_rapids.checks.finding import DOUBT, NONE_FOUND, Finding, cause_id
from eclad_rapids.images.splits import in_training_split
from eclad_rapids.runs.performance import TITLES, cell_text, performance_table
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.policy import Policy
from eclad_rapids.verdicts.stored import SECTION
from eclad_rapids.verdicts.subjects import FLOOR


def floor_findings(run: StoredRun, policy: Policy) -> Iterator[Finding]:
    """Yield a doubt for each floor that is missed, or one finding that all are reached."""
    if not (policy.floors or policy.class_floors):
        return
    is_new = ~_seen_in_training(run)
    table = performance_table(run.plan, run.answers, is_new)
    where = (
        ""
        if is_new.all()
        else f", judged on the {counted(int(is_new.sum()), 'image')} not trained on"
    )
    floors = [
        (name, figure, table.at[name, figure], floor)
        for name in table.index
        for figure, floor in policy.floors_of(name).items()
    ]
    if "accuracy" in policy.floors:
        accuracy = pd.Series(~run.is_wrong()[is_new]).mean()
        floors.insert(0, (None, "accuracy", accuracy, policy.floors["accuracy"]))
    missed = [row for row in floors if not row[2] >= row[3]]  # An unknown figure reaches none.
    yield from (_missed(run, where, *row) for row in missed)
    if not missed:
        yield Finding(FLOOR, NONE_FOUND, f"The model reaches every floor of the policy{where}.")


def _seen_in_training(run: StoredRun) -> np.ndarray:
    """Flag the images that would flatter the model, by its record or else by their split."""
    if (recorded := f"{SECTION}/seen_in_training") in run.attributes["arrays"]:
        return run.store.read(recorded)
    splits = run.splits()
    return np.zeros(run.plan.n_images, bool) if splits is None else in_training_split(splits)


def _missed(
    run: StoredRun, where: str, name: str | None, figure: str, value: float, floor: float
) -> Finding:
    title = TITLES[figure] if figure in ("auc", "r2") else TITLES[figure].lower()
    what = f"the {title}" if name is None else f"the {title} for “{name}”"
    is_known = not math.isnan(value)
    return Finding(
        FLOOR,
        DOUBT,
        f"The policy asks that {what} is at least {cell_text(figure, floor)}, and it is "
        f"{cell_text(figure, value) if is_known else 'not known'}{where}.",
        {"figure": figure, "value": float(value) if is_known else None, "floor": floor},
        cause=f"{what} does not reach the policy's floor",
        next_step="Look at the errors with `eclad find --wrong`, and improve the model or its data."
        if is_known
        else "Check again with --overwrite, on new images with that class and without it.",
        classes=(name,) if name in run.plan.class_names else (),
        subject=f"{FLOOR}-{figure}" if name is None else cause_id(f"{FLOOR}-{figure}", name),
    )
