"""How two models answer the shared images: which answers differ, and whose are better."""

import numpy as np
import pandas as pd
from scipy import stats

from eclad_rapids.checks.finding import INCONCLUSIVE
from eclad_rapids.comparison.findings import BETTER, SEED_NOISE, WORSE
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.experiments.intervals import Interval, difference_interval
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.tasks.multilabel import SeveralAnswers
from eclad_rapids.tasks.regression import FAR_OFF, RegressorAnswers
from eclad_rapids.tasks.task import Task

MEAN_ERROR, SHARE_WRONG = "mean absolute error", "share of wrong answers"
AREA_WRONG = "share of wrong area"

_SIGNIFICANCE_LEVEL = 0.05  # for all rows of a table together
_SEVERAL = 3
_SMALLEST = 0.05  # change, as a share of a mean error or of the area
_OVERLAP = "audit/mask_overlap"
_ACCURACY_COLUMNS = ["class", "images", "accuracy_a", "accuracy_b", "low", "high", "change"]
_ERROR_COLUMNS = ["target", "measure", "images", "error_a", "error_b", "low", "high", "change"]


def shared_predictions(
    first: StoredRun, second: StoredRun, positions: tuple[np.ndarray, np.ndarray]
) -> pd.DataFrame:
    """Return both runs' label, answer and confidence for the images at their `positions`."""
    columns = {"name": first.store.read("image_name")[positions[0]].tolist()}
    for suffix, run, rows in zip("ab", (first, second), positions, strict=True):
        columns |= {
            f"class_{suffix}": run.answers.label_texts(rows),
            f"predicted_{suffix}": run.answers.answer_texts(rows),
            f"confidence_{suffix}": run.answers.confidence()[rows].astype(float),
            f"correct_{suffix}": ~run.is_wrong()[rows],
            f"image_{suffix}": rows,
        }
    table = pd.DataFrame(columns)
    if first.plan.task.has_one_label and not set(table["class_a"]) & set(table["class_b"]):
        raise InputError(
            f"The shared images have the classes {some_of(table['class_a'].unique())} in one run, "
            f"and {some_of(table['class_b'].unique())} in the other. Name them alike."
        )
    return table


def changed_images(first: StoredRun, second: StoredRun, predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the table that `Comparison.images` describes."""
    differs = predictions["predicted_a"] != predictions["predicted_b"]
    if isinstance(first.answers, RegressorAnswers) and isinstance(second.answers, RegressorAnswers):
        old = first.answers.values[predictions["image_a"]]
        new = second.answers.values[predictions["image_b"]]
        differs = (abs(new - old) > FAR_OFF * np.array(first.plan.task.spreads)).any(axis=1)
    elif not first.plan.task.is_exclusive:  # The runs may list their classes in another order.
        names = [predictions[f"predicted_{side}"].str.split("|").map(frozenset) for side in "ab"]
        differs = names[0] != names[1]
    changed = predictions[differs]
    order = np.lexsort((-changed["confidence_b"].fillna(0), changed["correct_b"]))
    return changed.iloc[order].reset_index(drop=True)


def chance_of_flips(first: np.ndarray, second: np.ndarray) -> float:
    """Return the p-value of McNemar's exact test, for two flags of the same images."""
    gains, losses = int((first & ~second).sum()), int((second & ~first).sum())
    return stats.binomtest(gains, gains + losses).pvalue if gains != losses else 1


def is_large_fall(share: float, n_images: int, *, is_overall: bool) -> bool:
    """Say whether so many more answers are wrong that it must not pass, even if it is not sure."""
    return share > SEED_NOISE / (2 if is_overall else 1) and round(share * n_images) >= _SEVERAL


def change_of(rise: float, *, is_clear: bool, is_large: bool) -> str | None:
    """Name a rise in some error, or return None if it is neither clear nor large."""
    if is_clear:
        return WORSE if rise > 0 else BETTER
    return INCONCLUSIVE if is_large else None


def accuracy_changes(task: Task, predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the table that `Comparison.accuracy` describes."""
    groups = [(None, predictions), *predictions.groupby("class_a")] if task.has_accuracy else []
    rows = []
    for name, images in groups:
        old, new = images["correct_a"].to_numpy(), images["correct_b"].to_numpy()
        gain = difference_interval(new, old, np.arange(len(images)))
        # With many classes, some would otherwise differ by chance.
        level = _SIGNIFICANCE_LEVEL / 2 / (1 if name is None else len(groups) - 1)
        change = change_of(
            -gain.mean,
            is_clear=chance_of_flips(new, old) < level,
            is_large=is_large_fall(-gain.mean, len(images), is_overall=name is None),
        )
        rows.append((name, len(images), old.mean(), new.mean(), gain.low, gain.high, change))
    return pd.DataFrame(rows, columns=_ACCURACY_COLUMNS)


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
    level = _SIGNIFICANCE_LEVEL / max(1, len(measured))
    return pd.DataFrame([_error_row(*each, level) for each in measured], columns=_ERROR_COLUMNS)


def _error_row(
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
