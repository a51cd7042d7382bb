"""The gate, which passes only a model that reaches a policy's floors, and that the tests clear."""

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd

from eclad_rapids._formatting import counted
from eclad_rapids.checks.finding import (
    DOUBT,
    INCONCLUSIVE,
    NONE_FOUND,
    SHORTCUT,
    UNTESTED,
    Finding,
)
from eclad_rapids.checks.registry import CHECKS
from eclad_rapids.runs.performance import SCORES, TITLES, cell_text
from eclad_rapids.runs.review import EXPECTED
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import cause_id
from eclad_rapids.sources.splits import in_training_split
from eclad_rapids.verdicts.policy import Policy
from eclad_rapids.verdicts.stored import recorded_in_training
from eclad_rapids.verdicts.subjects import FLOOR

_KINDS_OF_CHECK = {check.kind: (check.kind, *check.other_kinds) for check in CHECKS}


def gate_failure(findings: Sequence[Finding], fail_on: Collection[str]) -> str | None:
    """Say why the findings fail a gate, if they do. `fail_on` has outcomes and findings' ids."""
    for finding in findings:
        if finding.judgement != EXPECTED and (reason := _reason(finding, fail_on)):
            return f"{reason} If you accept that, mark {finding.id} as expected."
    return None


def _reason(finding: Finding, fail_on: Collection[str]) -> str | None:
    if finding.kind == FLOOR and finding.is_alarm:
        return finding.text
    if not fail_on:
        return None
    if finding.outcome == SHORTCUT:
        return f"The check has found a shortcut: {finding.cause}."
    if finding.is_gap:
        return f"The tests cannot clear the model. {finding.text}"
    if finding.outcome == UNTESTED and any(
        each.partition(":")[0] in _KINDS_OF_CHECK.get(finding.kind, [finding.kind])
        for each in fail_on
    ):
        return f"The policy names a test that was not made. {finding.text}"
    is_listed = not {DOUBT, finding.kind, *finding.ids}.isdisjoint(fail_on)
    if is_listed and finding.outcome == DOUBT:
        return f"The check has a doubt: {finding.cause}."
    if is_listed and finding.outcome == INCONCLUSIVE and finding.classes:
        return f"A test was inconclusive. {finding.text}"
    return None


def floor_findings(run: StoredRun, policy: Policy) -> Iterator[Finding]:
    """Yield a doubt for each floor that is missed, or one finding that all are reached."""
    if not (policy.floors or policy.class_floors):
        return
    is_new = ~_seen_in_training(run)
    table = run.answers.performance(is_new)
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
    if (is_seen := recorded_in_training(run)) is not None:
        return is_seen
    splits = run.splits()
    return np.zeros(run.plan.n_images, bool) if splits is None else in_training_split(splits)


def _missed(
    run: StoredRun, where: str, name: str | None, figure: str, value: float, floor: float
) -> Finding:
    title = TITLES[figure] if figure in SCORES else TITLES[figure].lower()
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
