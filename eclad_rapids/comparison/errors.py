"""How two models' errors differ on the shared images, for the tasks that have no accuracy."""

import numpy as np
import pandas as pd
from scipy import stats

from eclad_rapids.comparison.findings import BETTER, WORSE
from eclad_rapids.comparison.predictions import SIGNIFICANCE_LEVEL, chance_of_flips
from eclad_rapids.experiments.intervals import Interval, difference_interval
from eclad_rapids.runs.answers import SeveralAnswers
from eclad_rapids.runs.stored_run import StoredRun

MEAN_ERROR, SHARE_WRONG = "mean absolute error", "share of wrong answers"

_COLUMNS = ["target", "measure", "images", "error_a", "error_b", "low", "high", "change"]
_SMALLEST_CHANGE = 0.05  # of a mean error


def _errors_by_target(run: StoredRun, rows: np.ndarray) -> pd.DataFrame:
    if isinstance(answers := run.answers, SeveralAnswers):
        names = run.plan.task.targets or run.plan.class_names
        return pd.DataFrame(answers.errors()[rows], columns=names)
    return pd.DataFrame({"all groups": run.is_wrong()[rows].astype(float)})


def error_changes(
    first: StoredRun, second: StoredRun, positions: tuple[np.ndarray, np.ndarray]
) -> pd.DataFrame:
    """Return the table that `Comparison.errors` describes."""
    task = first.plan.task
    if task.has_accuracy or not task.is_labelled:
        return pd.DataFrame(columns=_COLUMNS)
    before, after = map(_errors_by_target, (first, second), positions)
    shared, rows = before.columns.intersection(after.columns), []
    for target in shared:
        old, new = before[target], after[target]
        if task.targets:
            rise = Interval.of(new - old, old.index.to_series())
            is_sizeable = abs(rise.mean) > _SMALLEST_CHANGE * old.mean()
            chance = stats.wilcoxon(new - old).pvalue if is_sizeable else 1
        else:
            flags = new.to_numpy(bool), old.to_numpy(bool)
            rise, chance = (
                difference_interval(*flags, old.index.to_numpy()),
                chance_of_flips(*flags),
            )
        is_clear = chance < SIGNIFICANCE_LEVEL / len(shared) and not rise.low <= 0 <= rise.high
        change = (WORSE if rise.mean > 0 else BETTER) if is_clear else None
        measure = MEAN_ERROR if task.targets else SHARE_WRONG
        rows.append(
            (target, measure, len(old), old.mean(), new.mean(), rise.low, rise.high, change)
        )
    return pd.DataFrame(rows, columns=_COLUMNS)
