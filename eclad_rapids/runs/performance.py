"""The titles and formats of `Run.performance`, and a classifier's confusion matrix."""

import numpy as np
import pandas as pd

from eclad_rapids._formatting import figure, percent, quantity
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.tasks.answers import Answers

TITLES = {
    "images": "Images",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "nearest": "Nearest to its own mean",
    "given": "Given by the model",
    "precision": "Precision",
    "recall": "Recall",
    "auc": "AUC",
    "boxes": "Boxes",
    "ap50": "AP50",
    "ap": "AP50-95",
    "mae": "Mean absolute error",
    "r2": "R²",
    "mean": "Mean output",
    "std": "Standard deviation",
}
"""What a page calls each column of `Answers.performance`."""

SCORES = ("auc", "r2", "ap50", "ap")  # shown as decimals, under titles that are abbreviations
_SHARES = ("accuracy", "sensitivity", "specificity", "nearest", "precision", "recall")


def confusion_counts(plan: Plan, answers: Answers) -> pd.DataFrame:
    """Count a classifier's `images` for each `class` and `predicted` name that occur together."""
    pairs = np.column_stack([answers.classes(), answers.main_outputs()])
    pairs, counts = np.unique(pairs, axis=0, return_counts=True)
    names = [(plan.class_names[k], plan.output_name(output)) for k, output in pairs.tolist()]
    return pd.DataFrame(names, columns=["class", "predicted"]).assign(images=counts)


def confusion_matrix(plan: Plan, answers: Answers) -> pd.DataFrame:
    """Return the table that `Run.confusion` describes."""
    counts = confusion_counts(plan, answers).groupby(["class", "predicted"])["images"].sum()
    matrix = counts.unstack(fill_value=0)
    columns = list(dict.fromkeys([*plan.class_names, *matrix.columns]))
    return matrix.reindex(index=list(plan.class_names), columns=columns, fill_value=0)


def cell_text(column: str, value: float) -> str:
    """Format a value of one of `Answers.performance`'s columns."""
    if column in ("images", "given", "boxes"):
        return f"{int(value):,}"
    if column in _SHARES:
        return percent(value)
    return figure(value) if column in SCORES else quantity(value)
