"""What a run's page calls its classes and its answers, which depends on the task."""

from typing import Any

from eclad_rapids._formatting import counted, figure, percent
from eclad_rapids.models.tasks import EMBEDDING, REGRESSION, Task
from eclad_rapids.runs.performance import performance_table
from eclad_rapids.runs.stored_run import StoredRun


def page_words(task: Task) -> dict[str, Any]:
    """Return the words for the page's scripts. `outcomes` has those that the task can have."""
    outcomes = {"wrong": "✗ Wrong", "unsure": "? Unsure", "right": "✓ Right"}
    filters = {"wrong": "Wrong", "unsure": "Right but unsure", "right": "Right and sure"}
    if not task.is_labelled:
        outcomes, filters = {}, {}
    elif task.name == REGRESSION:
        outcomes, filters = (
            {"wrong": "✗ Far off", "right": "✓ Close"},
            {"wrong": "Far off", "right": "Close"},
        )
    elif task.name == EMBEDDING:
        filters = {"wrong": "Nearer to another mean", "right": "Nearest to its own mean"}
    return {
        "noun": task.noun,
        "nouns": task.nouns,
        "outcomes": outcomes,
        "filters": list(filters.items()),
        "confidence": {REGRESSION: None, EMBEDDING: "Similarity"}.get(task.name, "Confidence"),
        "showsEveryAnswer": not task.has_one_label,
        "hasAnswers": task.has_answers,
    }


def class_facts(run: StoredRun) -> list[str]:
    """Say for each class how many images it has, and how well the model does on them."""
    task, table = run.plan.task, performance_table(run.plan, run.answers)
    facts = [counted(int(size), "image") for size in run.summary.class_sizes]
    if task.name == REGRESSION:
        return [f"{fact} {'below' if k % 2 else 'above'} the mean" for k, fact in enumerate(facts)]
    if not task.is_labelled:
        return facts
    if task.is_exclusive:
        meaning = "right" if task.has_accuracy else "nearest to their own mean"
        measures = [f"{percent(share)} {meaning}" for share in table.iloc[:, 1]]
    else:
        measures = [
            f"recall {percent(row.recall)}, AUC {figure(row.auc)}" for row in table.itertuples()
        ]
    return [f"{fact}, {measure}" for fact, measure in zip(facts, measures, strict=True)]
