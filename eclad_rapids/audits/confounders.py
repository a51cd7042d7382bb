"""Finding the concepts behind errors, and those whose area follows a manifest's column.

Both are computed from the store alone, without running the model.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse, stats

from eclad_rapids._numbers import as_numbers
from eclad_rapids.runs.regions import NO_CONCEPT, region_classes
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.columns import read_circumstances
from eclad_rapids.tasks.box_answers import BoxAnswers

_MAX_VALUES = 30  # a numeric column with more distinct values is cut into quartiles
_SIGNIFICANCE_LEVEL = 0.01  # for one column, over all concepts


def concepts_behind_errors(run: StoredRun) -> np.ndarray:
    """Return the concept behind each image's error, or `NO_CONCEPT`.

    It is the concept that most favours the class that is wrongly given over the true one. With the
    evidence method it is that of the strongest region for that class. Other methods name none.
    """
    if isinstance(run.answers, BoxAnswers):
        return run.answers.concepts_behind_errors()
    if not run.n_concepts:
        return np.full(run.plan.n_images, NO_CONCEPT)
    (given, true), behind = run.answers.mistakes(), np.full(run.plan.n_images, NO_CONCEPT)
    wrong = np.flatnonzero(((given >= 0) | (true >= 0)) & run.traits.locates_evidence)
    for _, positions in pd.Series(wrong).groupby(wrong // run.plan.block_size):
        images, rows = positions.to_numpy(), np.arange(len(positions))
        if run.traits.has_evidence_maps:
            concepts = run.rows_of("regions/concept", images)
            classes = region_classes(run.rows_of("evidence_class", images), concepts.shape[1])
            # Where an answer displaces the true class, all regions are for that answer.
            is_for_it = (classes == given[images, None]) | (true[images, None] >= 0)
            found, counts = concepts[rows, is_for_it.argmax(axis=1)], is_for_it.any(axis=1)
        else:  # The added zeros stand for the class −1.
            sums = np.pad(run.rows_of("sensitivity_sum", images), ((0, 0), (0, 0), (0, 1)))
            pushes = sums[rows, :, given[images]] - sums[rows, :, true[images]]
            found, counts = pushes.argmax(axis=1), pushes.max(axis=1) > 0
        behind[images] = np.where(counts, found, NO_CONCEPT)
    return behind


def _sums_by_group(
    run: StoredRun, groupings: Sequence[np.ndarray]
) -> tuple[list[sparse.csr_array], np.ndarray]:
    """Add up each concept's share of the images, in one pass that holds a few images at a time.

    Return the (group, concept) sums for each numbering of the images, and the sums of squares.
    """
    sums = [sparse.csr_array((groups.max() + 1, run.n_concepts)) for groups in groupings]
    squares = np.zeros(run.n_concepts)
    for rows, counts in run.areas():
        shares, images = counts / run.plan.n_pixels, np.arange(counts.shape[0])
        squares += (shares**2).sum(axis=0)
        for i, groups in enumerate(groupings):
            shape = (sums[i].shape[0], len(images))
            sums[i] += (
                sparse.csr_array((np.ones(len(images)), (groups[rows], images)), shape) @ shares
            )
    return sums, squares


def _grouped(column: pd.Series) -> pd.Series:
    """Cut a column of many different numbers into quartiles. Return any other as it is."""
    numbers = as_numbers(column)
    if column.nunique() <= _MAX_VALUES or numbers.nunique() < column.nunique() / 2:
        return column
    quartiles = pd.qcut(numbers, 4, duplicates="drop")
    # Cells such as "n/a" join the empty ones.
    return quartiles.cat.rename_categories(str).cat.add_categories("").fillna("")


def area_by(run: StoredRun, column: str) -> pd.DataFrame:
    """Return the table that `Audit.area_by` describes."""
    groups = _grouped(run.manifest_column(column, "area_by"))
    by_value = groups.groupby(groups, observed=True)
    (sums,), _ = _sums_by_group(run, [by_value.ngroup().to_numpy()])
    sizes = by_value.size()
    means = pd.DataFrame(sums.toarray() / sizes.to_numpy()[:, None], sizes.index)
    return means.rename_axis(columns="concept")[run.summary.ranking]


def confounders(run: StoredRun) -> pd.DataFrame:
    """Measure how much of the variance in each concept's area a column explains beyond class."""
    n_images, classes, finer = run.plan.n_images, pd.factorize(run.answers.combinations())[0], {}
    for title, column in read_circumstances(run.store).items():
        groups = pd.factorize(classes * n_images + pd.factorize(_grouped(column))[0])[0]
        # Skip a column that identifies each image, or that only repeats the class.
        if classes.max() < groups.max() < n_images - 1:
            finer[title] = groups
    rows = []
    if finer and run.n_concepts:
        groupings = [classes, *finer.values()]
        sums, squares = _sums_by_group(run, groupings)
        before, *afters = (
            (squares - (1 / np.bincount(groups)) @ each**2).clip(0)
            for groups, each in zip(groupings, sums, strict=True)
        )
        dof_before, varies = n_images - 1 - classes.max(), before > 1e-12 * (1 + 100 * squares)
        for (title, groups), after in zip(finer.items(), afters, strict=True):
            dof_after = n_images - 1 - groups.max()
            limit = stats.beta.isf(
                _SIGNIFICANCE_LEVEL / len(before), (dof_before - dof_after) / 2, dof_after / 2
            )
            for concept in np.flatnonzero(varies).tolist():
                share = 1 - after[concept] / before[concept]
                adjusted = max(0.0, 1 - (1 - share) * dof_before / dof_after)
                rows.append((title, concept, adjusted, bool(share > limit)))
    table = pd.DataFrame(rows, columns=["column", "concept", "explained", "significant"])
    return table.sort_values("explained", ascending=False, kind="stable", ignore_index=True)
