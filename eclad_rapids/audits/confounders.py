"""The concepts behind errors, and those that follow a manifest's columns. The store is enough."""

import numpy as np
import pandas as pd
from scipy import stats

from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.columns import as_numbers, read_columns

NO_CONCEPT = -1
_MAX_VALUES = 30
_BY_LUCK = 0.01


def concepts_behind_errors(run: StoredRun) -> np.ndarray:
    """For each misclassified image, the concept that most favours the prediction over the true
    class; or if the prediction is none of the run's classes, that speaks most against the true."""
    plan, store = run.plan, run.store
    true = run.classes()
    predicted = plan.class_positions(store.read("predicted_class"))
    behind, wrong = np.full(plan.n_images, NO_CONCEPT), np.flatnonzero(predicted != true)
    for block, images in pd.Series(wrong).groupby(wrong // plan.block_size):
        rows = plan.rows(block)
        sums = store.read("sensitivity_sum", rows)
        for image in images:
            own = sums[image - rows.start]
            push = own[:, predicted[image]] * (predicted[image] >= 0) - own[:, true[image]]
            behind[image] = push.argmax() if push.max() > 0 else NO_CONCEPT
    return behind


def _areas(run: StoredRun) -> pd.DataFrame:
    return pd.DataFrame(run.store.read("pixel_count") / run.plan.n_pixels).rename_axis(
        columns="concept"
    )


def _grouped(column: pd.Series) -> pd.Series:
    """A column of many numbers is cut into its quartiles."""
    numbers = as_numbers(column)
    # Cells such as "n/a" join the empty ones.
    if column.nunique() <= _MAX_VALUES or numbers.nunique() < column.nunique() / 2:
        return column
    quartiles = pd.qcut(numbers, 4, duplicates="drop")
    return quartiles.cat.rename_categories(str).cat.add_categories("").fillna("")


def area_by(run: StoredRun, column: str) -> pd.DataFrame:
    groups = _grouped(run.manifest_column(column, "area_by"))
    return _areas(run).groupby(groups, observed=True).mean()[run.summary.ranking]


def confounders(run: StoredRun) -> pd.DataFrame:
    """How much of the variance in a concept's area a column explains beyond the class."""
    areas, classes = _areas(run), pd.Series(run.store.read("image_class"))

    def unexplained(*keys: pd.Series) -> tuple[np.ndarray, int]:
        groups = areas.groupby(list(keys), observed=True)
        residuals = areas - groups.transform("mean")
        return (residuals**2).sum().to_numpy(), len(areas) - groups.ngroups

    before, freedom = unexplained(classes)
    rows = []
    for title, column in read_columns(run.store).items():
        after, left = unexplained(classes, _grouped(column))
        if 0 < left < freedom:  # It is neither an identifier nor the class again.
            limit = stats.beta.isf(_BY_LUCK / len(before), (freedom - left) / 2, left / 2)
            for concept in np.flatnonzero(before > 1e-12).tolist():
                share = 1 - after[concept] / before[concept]
                adjusted = max(0.0, 1 - (1 - share) * freedom / left)
                rows.append((title, concept, adjusted, bool(share > limit)))
    table = pd.DataFrame(rows, columns=["column", "concept", "explained", "significant"])
    return table.sort_values("explained", ascending=False, kind="stable", ignore_index=True)
