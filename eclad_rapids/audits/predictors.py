"""Whether something that should not matter, such as an image's size, predicts its class alone."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.naive_bayes import MultinomialNB
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from eclad_rapids._numbers import as_numbers
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.runs.summary import HANDFUL
from eclad_rapids.sources.labels import is_in_class
from eclad_rapids.sources.selection import at_most_per_class
from eclad_rapids.store.columns import read_circumstances

_MAX_IMAGES, _MAX_CLASSES, _MAX_LABELS = 4000, 400, 20
_LEAVES_PER_CLASS = 4
_MAX_CATEGORIES = 30  # A column with more different numbers than this is taken as a quantity.


def cross_validate_predictors(
    worker: ExperimentWorker, twin_groups: np.ndarray, brightness: np.ndarray
) -> list[dict[str, Any]]:
    """Return a row for each property of the images, or none if the classes are too small.

    A row is about the class that the property tells best.
    """
    plan = worker.plan
    if not plan.task.is_labelled:
        return []
    if plan.task.is_exclusive:
        return _rows_for(worker, twin_groups, brightness, worker.run.classes(), plan.class_names)
    groups, step = worker.run.groups().tocsc(), plan.task.classes_per_target
    largest = step * np.argsort(-groups.sum(axis=0)[::step], kind="stable")[:_MAX_LABELS]
    is_blank = np.isnan(worker.store.read("image_label"))
    best: dict[Any, list[dict[str, Any]]] = {}
    for k in largest.tolist():  # Each label is a problem with two classes.
        lacks = np.where(is_blank[:, k // step], -1, ~is_in_class(groups, k))
        for row in _rows_for(worker, twin_groups, brightness, lacks, (plan.class_names[k], "")):
            row["p_value"] = min(1.0, row["p_value"] * len(largest))
            best.setdefault((row["property"], row["column"]), []).append(row)
    return [min(rows, key=lambda row: row["p_value"]) for rows in best.values()]


def _rows_for(
    worker: ExperimentWorker,
    twin_groups: np.ndarray,
    brightness: np.ndarray,
    classes: np.ndarray,
    names: Sequence[str],
) -> list[dict[str, Any]]:
    # One image stands for its twins, which would otherwise predict each other.
    _, chosen = np.unique(np.column_stack([twin_groups, classes]), axis=0, return_index=True)
    chosen = chosen[classes[chosen] >= 0]
    sizes = np.bincount(classes[chosen])
    largest = np.argsort(-sizes, kind="stable")[:_MAX_CLASSES]
    if len(judged := largest[sizes[largest] >= HANDFUL]) < 2:
        return []
    chosen = np.sort(chosen[np.isin(classes[chosen], judged)])
    limit = _MAX_IMAGES // len(judged)
    chosen = chosen[at_most_per_class(classes[chosen], limit, worker.plan.settings.seed)]
    rows = []
    columns = read_circumstances(worker.store).drop(columns="path", errors="ignore")
    for name, column, values in _properties(worker, columns, brightness, chosen):
        found = best_told_class(
            classes[chosen], guesses(values, classes[chosen]), worker.setup.limits
        )
        if not worker.plan.task.has_accuracy:
            del found["balanced_accuracy"]
        found["class"] = names[found["class"]]
        found["other_classes"] = [names[k] for k in found["other_classes"] if names[k]]
        found["is_bookkeeping"] = column is not None and _is_bookkeeping(columns[column], classes)
        rows.append({"property": name, "column": column, "images": len(chosen)} | found)
    return rows


def _is_bookkeeping(cells: pd.Series, classes: np.ndarray) -> bool:
    """Say whether a column numbers the rows, or is named like a label and repeats the class."""
    numbers = as_numbers(cells)
    is_index = numbers.nunique() == len(cells) and (numbers % 1 == 0).all()
    if is_index and np.median(np.diff(np.sort(numbers))) == 1:
        return True
    is_named_so = re.search("label|class|target|categor", str(cells.name), re.IGNORECASE)
    return bool(is_named_so) and (cells.groupby(classes).nunique() == 1).all()


def _properties(
    worker: ExperimentWorker, columns: pd.DataFrame, brightness: np.ndarray, chosen: np.ndarray
) -> Iterator[tuple[str, Any, np.ndarray]]:
    """Yield each property's name, its column's title or None, and its (image, value) array."""
    sizes = worker.store.read("image_size")[chosen].astype(float)
    yield "size", None, sizes
    yield "aspect", None, sizes[:, 1:] / sizes[:, :1]
    formats = np.array(list(worker.device.threads.map(worker.images.file_format, chosen.tolist())))
    if formats.any():
        yield "format", None, formats[:, None]
    yield "brightness", None, brightness[chosen, None].astype(float)
    for title, cells in columns.items():
        yield "column", title, _as_quantity_or_text(cells.iloc[chosen])[:, None]


def _as_quantity_or_text(cells: pd.Series) -> np.ndarray:
    numbers = as_numbers(cells)
    is_quantity = numbers.nunique() > max(_MAX_CATEGORIES, cells.nunique() / 2)
    # Ranks keep long numbers such as timestamps apart in the float32 that a tree works with.
    # Text stays objects, since NumPy's own would give every cell the length of the longest.
    return numbers.rank(method="dense").to_numpy(float) if is_quantity else cells.to_numpy(object)


def guesses(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Guess each image's class from its numbers or its text, by a rule fitted to other images."""
    if values.dtype.kind == "f":
        leaves = _LEAVES_PER_CLASS * len(np.unique(classes))
        rule = DecisionTreeClassifier(
            max_leaf_nodes=leaves, min_samples_leaf=3, class_weight="balanced", random_state=0
        )
    else:  # This takes the class in which a value is most common.
        rule, values = (
            MultinomialNB(alpha=1e-3, fit_prior=False),
            OneHotEncoder().fit_transform(values),
        )
    folds = StratifiedKFold(HANDFUL, shuffle=True, random_state=0)
    return cross_val_predict(rule, values, classes, cv=folds)


def best_told_class(classes: np.ndarray, guessed: np.ndarray, limits: Limits) -> dict[str, Any]:
    """Find the class whose share of `hits` most exceeds its `false_alarms` among other images.

    `p_value` is Fisher's, multiplied by the number of classes. `other_classes` are the rest of
    those that pass the limits.
    """
    present, sizes = np.unique(classes, return_counts=True)
    hits, calls = (
        np.bincount(guessed[mask], minlength=present.max() + 1)[present]
        for mask in (guessed == classes, slice(None))
    )
    recalls, false_alarms = hits / sizes, (calls - hits) / (len(classes) - sizes)
    best = (recalls - false_alarms).round(9).argmax()
    chances = stats.hypergeom.sf(hits - 1, len(classes), sizes, calls) * len(present)
    passes = (recalls - false_alarms >= limits.predicts_from) & (chances <= limits.predictor_chance)
    return {
        "class": int(present[best]),
        "hits": float(recalls[best]),
        "false_alarms": float(false_alarms[best]),
        "balanced_accuracy": float(recalls.mean()),
        "p_value": min(1.0, float(chances[best])),
        "other_classes": present[passes & (present != present[best])].tolist(),
    }
