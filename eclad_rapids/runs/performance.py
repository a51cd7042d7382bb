"""How well a run's model does, in its task's own measures and words."""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from eclad_rapids._formatting import counted, figure, percent, quantity
from eclad_rapids.errors import some_of
from eclad_rapids.models.tasks import EMBEDDING, REGRESSION
from eclad_rapids.pipeline.accuracy import accuracy_warnings
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.runs.answers import Answers, Measurements, SeveralAnswers

TITLES = {
    "images": "Images",
    "accuracy": "Accuracy",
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

_SHARES = ("accuracy", "nearest", "precision", "recall")
_POOR_AUC, _POOR_R2, _POOR_NEAREST = 0.7, 0.5, 0.5
_CHECK = "Check the weights, --size, --mean and --std"


def performance_table(plan: Plan, answers: Answers) -> pd.DataFrame:
    """Return the table that `Run.performance` describes."""
    if isinstance(answers, Measurements):
        return _regression_table(plan, answers)
    task, groups = plan.task, answers.groups()
    sizes = groups.sum(axis=0)
    table = pd.DataFrame({"images": sizes.astype(int)}, pd.Index(plan.class_names, name="class"))
    if not task.is_labelled:
        return table
    given = answers.given()
    hits = pd.Series(groups.multiply(given).sum(axis=0), table.index)
    if not isinstance(answers, SeveralAnswers):
        return table.assign(**{"nearest" if task.name == EMBEDDING else "accuracy": hits / sizes})
    aucs = [
        roc_auc_score(labels, odds) if np.ptp(labels) else np.nan
        for labels, odds in zip(answers.labels.T, answers.odds.T, strict=True)
    ]
    calls = given.sum(axis=0).astype(int)
    return table.assign(given=calls, precision=hits / calls, recall=hits / sizes, auc=aucs)


def _regression_table(plan: Plan, answers: Measurements) -> pd.DataFrame:
    values = pd.DataFrame(answers.values, columns=pd.Index(plan.task.targets, name="target"))
    if not plan.task.is_labelled:
        return pd.DataFrame({"images": len(values), "mean": values.mean(), "std": values.std()})
    errors = values - answers.labels
    r2 = (1 - (errors**2).mean() / answers.labels.var(axis=0)).replace(-np.inf, np.nan)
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


def performance_warnings(plan: Plan, answers: Answers, n_outputs: int) -> list[str]:
    """Warn if the model does so poorly that its concepts may mean little."""
    task = plan.task
    if not task.is_labelled:
        return []
    if task.has_accuracy:
        names, outputs = plan.class_names, plan.class_outputs
        return accuracy_warnings(
            answers.classes(), answers.main_outputs(), names, outputs, n_outputs
        )
    table = performance_table(plan, answers)
    if task.name == EMBEDDING:
        measure, limit, remedy = "nearest", _POOR_NEAREST, "and that the folders differ"
        opening = "The embedding puts under half of the images nearest to their own mean in"
    elif task.name == REGRESSION:
        measure, limit, remedy = "r2", _POOR_R2, "the order of --targets and the labels' units"
        opening = "The model explains under half of the variance in"
    else:
        measure, limit, remedy = "auc", _POOR_AUC, "and the order of --targets or --class-map"
        opening = f"The model has an AUC under {_POOR_AUC} for"
    poor = [f"“{name}”" for name in table.index[table[measure] < limit]]
    return [f"{opening} {some_of(poor)}. {_CHECK}, {remedy}."] if poor else []


def coverage_of_answers(plan: Plan, answers: Answers) -> list[str]:
    """Warn of the images that get none of the run's classes, and so add nothing to it."""
    task, count = plan.task, int((answers.given().sum(axis=1) == 0).sum())
    if not count or not (task.is_spatial or (task.is_exclusive and not task.is_labelled)):
        return []
    return [
        f"The model finds none of the run's classes in {counted(count, 'image')} of "
        f"{plan.n_images:,}, so those are not explained."
    ]
