"""How well a run's model does, in its task's own measures and words."""

import numpy as np
import pandas as pd

from eclad_rapids._formatting import counted, figure, percent, quantity
from eclad_rapids.errors import some_of
from eclad_rapids.models.tasks import EMBEDDING, REGRESSION
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.runs.answers import Answers, Measurements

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
    "mae": "Mean absolute error",
    "r2": "R²",
    "mean": "Mean output",
    "std": "Standard deviation",
}
"""What a page calls each column of `performance_table`."""

_SHARES = ("accuracy", "sensitivity", "specificity", "nearest", "precision", "recall")


def performance_table(
    plan: Plan, answers: Answers, counts: np.ndarray | None = None
) -> pd.DataFrame:
    """Return the table that `Run.performance` describes, for the images that `counts` flags."""
    counts = np.ones(plan.n_images, bool) if counts is None else counts
    if isinstance(answers, Measurements):
        return _regression_table(plan, answers, counts)
    task, groups = plan.task, answers.groups()[counts]
    sizes = groups.sum(axis=0)
    table = pd.DataFrame({"images": sizes.astype(int)}, pd.Index(plan.class_names, name="class"))
    if not task.is_labelled:
        return table
    given = answers.given()[counts]
    hits = pd.Series(groups.multiply(given).sum(axis=0), table.index)
    if task.name == EMBEDDING:
        return table.assign(nearest=hits / sizes)
    calls, others = given.sum(axis=0).astype(int), counts.sum() - sizes
    rates = {
        "sensitivity": hits / sizes,
        "specificity": (others - (calls - hits)) / others,
        "auc": answers.aucs(counts),
    }
    if task.has_accuracy:
        return table.assign(accuracy=hits / sizes, **rates)
    return table.assign(given=calls, precision=hits / calls, recall=hits / sizes, **rates)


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


def _regression_table(plan: Plan, answers: Measurements, counts: np.ndarray) -> pd.DataFrame:
    values = pd.DataFrame(
        answers.values[counts], columns=pd.Index(plan.task.targets, name="target")
    )
    if not plan.task.is_labelled:
        return pd.DataFrame({"images": len(values), "mean": values.mean(), "std": values.std()})
    labels = pd.DataFrame(answers.labels[counts], columns=values.columns)
    errors = values - labels
    r2 = (1 - (errors**2).mean() / labels.var(ddof=0)).replace(-np.inf, np.nan)
    return pd.DataFrame({"images": len(values), "mae": errors.abs().mean(), "r2": r2})


def cell_text(column: str, value: float) -> str:
    """Format a value of one of `performance_table`'s columns."""
    if column in ("images", "given"):
        return f"{int(value):,}"
    if column in _SHARES:
        return percent(value)
    return figure(value) if column in ("auc", "r2") else quantity(value)


def performance_sentence(plan: Plan, answers: Answers) -> str:
    """Say in a sentence or two how well the model does, or without labels what it answers."""
    task, table, is_right = plan.task, performance_table(plan, answers), ~answers.is_wrong()
    rows = list(table.itertuples())
    if not task.has_answers:
        return "The model gives an embedding and the images have no labels, so nothing is scored."
    if task.name == REGRESSION and task.is_labelled:
        parts = (f"{quantity(row.mae)} for “{row.Index}” (R² {figure(row.r2)})" for row in rows)
        return f"The model's mean absolute error on these images is {some_of(parts)}."
    if task.name == REGRESSION:
        parts = (f"“{row.Index}” {quantity(row.mean)} ± {quantity(row.std)}" for row in rows)
        return f"The images have no labels. The model gives {some_of(parts)}."
    if not task.is_labelled:
        rows.sort(key=lambda row: -row.images)
        parts = (f"“{row.Index}” in {counted(row.images, 'image')}" for row in rows)
        return f"The images have no labels. The model finds {some_of(parts)}."
    if task.name == EMBEDDING:
        return (
            f"{percent(is_right.mean())} of these images lie nearest to their own group's mean "
            "embedding. The means come from the same images, which flatters that."
        )
    if task.has_accuracy:
        return f"The model is right on {percent(is_right.mean())} of these images."
    text = f"The model gets every {task.noun} right in {percent(is_right.mean())} of these images."
    if (aucs := table["auc"].dropna()).empty:
        return text
    lowest = f", and lowest for “{aucs.idxmin()}”, at {figure(aucs.min())}" if len(aucs) > 1 else ""
    return f"{text} Its mean AUC is {figure(aucs.mean())}{lowest}."


def coverage_of_answers(plan: Plan, answers: Answers) -> list[str]:
    """Warn of the images that get none of the run's classes, and so add nothing to it."""
    task, count = plan.task, int((answers.given().sum(axis=1) == 0).sum())
    if not count or not (task.is_spatial or (task.is_exclusive and not task.is_labelled)):
        return []
    return [
        f"The model finds none of the run's classes in {counted(count, 'image')} of "
        f"{plan.n_images:,}, so those are not explained."
    ]
