"""Why accuracy may flatter a model: twins, splits that share them, and images seen in training."""

from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.splits import is_training_split

_EXAMPLES = 3  # pairs of twins, for each finding


def image_table(run: StoredRun) -> pd.DataFrame:
    """Return each image's `name`, `class`, whether it is `correct`, and its `split` or None."""
    names, labels = run.store.read("image_name").tolist(), run.answers.label_texts()
    table = pd.DataFrame({"name": names, "class": labels, "correct": ~run.is_wrong()})
    return table.rename_axis("image").assign(split=run.splits())


def accuracy_table(run: StoredRun) -> pd.DataFrame:
    """Return the table that `Audit.accuracy` describes."""
    run.require_accuracy()
    groups = image_table(run).groupby(["split", "class"], dropna=False)["correct"]
    return groups.agg(images="size", accuracy="mean").reset_index()


def twin_table(run: StoredRun, groups: np.ndarray) -> pd.DataFrame:
    """Return the table that `Audit.twins` describes."""
    return _twins_among(run, image_table(run).assign(group=groups))


def _twins_among(run: StoredRun, images: pd.DataFrame) -> pd.DataFrame:
    is_exact = pd.Series(run.store.read("image_digest")).duplicated(keep=False)
    table = images.drop(columns="correct").assign(exact=is_exact)
    return table[table.duplicated("group", keep=False)].sort_values("group", kind="stable")


def _examples(twins: pd.DataFrame, column: str) -> list[int]:
    """Return the positions of a few pairs of twins that differ in a column."""
    distinct = twins.drop_duplicates(["group", column])
    pairs = distinct[distinct.duplicated("group", keep=False)].groupby("group").head(2)
    return pairs.index[: 2 * _EXAMPLES].tolist()


def twin_figures(run: StoredRun, groups: np.ndarray) -> tuple[dict[str, Any], dict[str, list[int]]]:
    """Count the twins. Also return the positions of some examples, by the kind of finding."""
    images = image_table(run).assign(group=groups)
    twins = _twins_among(run, images)
    if run.plan.task.targets:  # Measurements differ a little anyway, so only their sides count.
        twins["class"] = run.answers.combinations()[twins.index] * run.plan.task.is_labelled
    is_mixed = twins.groupby("group")["class"].transform("nunique") > 1
    figures: dict[str, Any] = {
        "images": len(groups),
        "with_twin": len(twins),
        "exact": int(twins["exact"].sum()),
        "with_other_label": int(is_mixed.sum()),
        "splits": _shared_between_splits(images),
    }
    if not run.plan.task.has_accuracy:
        for row in figures["splits"] or ():
            del row["accuracy_without"]
    examples = {
        "twins": _examples(twins, "name"),
        "twin-labels": _examples(twins, "class"),
        "twin-splits": _examples(twins, "split"),
    }
    return figures, examples


def _shared_between_splits(images: pd.DataFrame) -> list[dict[str, Any]] | None:
    """Count each split's images with a twin in another. Return None with under two splits."""
    images = images[images["split"].fillna("") != ""]
    if images["split"].nunique() < 2:
        return None
    is_shared = images.groupby("group")["split"].transform("nunique") > 1
    rows = []
    for split, members in images.groupby("split"):
        shared = is_shared[members.index]
        elsewhere = images["group"].isin(members["group"]) & (images["split"] != split)
        rows.append(
            {
                "split": split,
                "images": len(members),
                "with_twin": int(shared.sum()),
                "twins_in": sorted(set(images.loc[elsewhere, "split"])),
                "accuracy_without": None
                if shared.all()
                else float(members["correct"][~shared].mean()),
            }
        )
    # Twins harm the splits that test the model, so those come first.
    return sorted(
        rows, key=lambda row: (is_training_split(row["split"]), -row["with_twin"] / row["images"])
    )


def seen_in_training(
    run: StoredRun, groups: np.ndarray, trained_on: tuple[int, ...] | None
) -> np.ndarray | None:
    """Flag the images that the model was trained on, and their twins, if anything records them.

    `trained_on` holds digests of files, so the items of a Dataset cannot be looked up in it.
    """
    if trained_on is None or run.image_root is None or not run.plan.task.has_accuracy:
        return None
    is_listed = np.isin(run.store.read("image_digest"), np.array(trained_on, np.uint64))
    return np.isin(groups, groups[is_listed])


def training_figures(run: StoredRun, is_seen: np.ndarray) -> dict[str, Any]:
    """Count the images that training has seen, and give the accuracy on the others."""
    is_correct = ~run.is_wrong()[~is_seen]
    return {
        "seen": int(is_seen.sum()),
        "new": len(is_correct),
        "accuracy_on_new": float(is_correct.mean()) if len(is_correct) else None,
    }
