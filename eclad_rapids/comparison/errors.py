"""How two models' errors differ on the shared images, for the tasks that have no accuracy."""

import numpy as np
import pandas as pd
from scipy import stats

from eclad_rapids.comparison.findings import SEED_NOISE
from eclad_rapids.comparison.predictions import (
    SIGNIFICANCE_LEVEL,
    chance_of_flips,
    change_of,
    is_large_fall,
)
from eclad_rapids.experiments.intervals import Interval, difference_interval
from eclad_rapids.runs.answers import SeveralAnswers
from eclad_rapids.runs.stored_run import StoredRun

MEAN_ERROR, SHARE_WRONG = "mean absolute error", "share of wrong answers"
AREA_WRONG = "share of wrong area"

_COLUMNS = ["target", "measure", "images", "error_a", "error_b", "low", "high", "change"]
_SMALLEST = 0.05  # change, as a share of a mean error or of the area
_OVERLAP = "audit/mask_overlap"


def _errors_by_target(run: StoredRun, rows: np.ndarray) -> pd.DataFrame:
    if isinstance(answers := run.answers, SeveralAnswers):
        names = run.plan.task.targets or run.plan.class_names
        return pd.DataFrame(answers.errors()[rows], columns=names)
    return pd.DataFrame({"all groups": run.is_wrong()[rows].astype(float)})


def error_changes(
    first: StoredRun, second: StoredRun, positions: tuple[np.ndarray, np.ndarray]
) -> pd.DataFrame:
    """Return the table that `Comparison.errors` describes."""
    task, runs, measured = first.plan.task, (first, second), []
    if all(run.plan.task.is_labelled for run in runs) and not task.has_accuracy:
        before, after = map(_errors_by_target, runs, positions)
        measure = MEAN_ERROR if task.targets else SHARE_WRONG
        shared = before.columns.intersection(after.columns)
        measured += [(target, measure, before[target], after[target]) for target in shared]
    if all(_OVERLAP in run.attributes["arrays"] for run in runs):
        both = zip(runs, positions, strict=True)
        errors = pd.DataFrame([1 - run.store.read(_OVERLAP)[rows] for run, rows in both]).T.dropna()
        measured += [("the masks", AREA_WRONG, errors[0], errors[1])] if len(errors) else []
    level = SIGNIFICANCE_LEVEL / max(1, len(measured))
    return pd.DataFrame([_row(*each, level) for each in measured], columns=_COLUMNS)


def _row(
    target: str, measure: str, old: pd.Series, new: pd.Series, level: float
) -> tuple[object, ...]:
    if measure == SHARE_WRONG:
        flags = new.to_numpy(bool), old.to_numpy(bool)
        rise, chance = difference_interval(*flags, old.index.to_numpy()), chance_of_flips(*flags)
        is_large = is_large_fall(rise.mean, len(old), is_overall=True)
    else:
        rise = Interval.of(new - old, old.index.to_series())
        scale = old.mean() if measure == MEAN_ERROR else 1
        chance = stats.wilcoxon(new - old).pvalue if abs(rise.mean) > _SMALLEST * scale else 1
        is_large = rise.mean > SEED_NOISE * scale
    is_clear = chance < level and not rise.low <= 0 <= rise.high
    change = change_of(rise.mean, is_clear=is_clear, is_large=is_large)
    return target, measure, len(old), old.mean(), new.mean(), rise.low, rise.high, change
