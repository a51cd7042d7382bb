"""How well the model does, and whether that was measured on its training images."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from eclad_rapids._formatting import percent, records
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import DOUBT, NOTE, Finding
from eclad_rapids.checks.guesses import guess_in
from eclad_rapids.checks.leakage import accuracy_table
from eclad_rapids.errors import quoted, some_of
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.splits import is_training_split


def performance_finding(run: StoredRun) -> Finding:
    """Say how well the model does, in its task's own measures."""
    text = run.answers.sentence()
    if run.plan.task.has_accuracy:
        return Finding("accuracy", NOTE, text)
    table = run.answers.performance().reset_index()
    return Finding("performance", NOTE, text, {"rows": records(table)} | run.answers.figures())


def _judge(measured: Measurements, _limits: Limits) -> Iterator[Finding]:
    """Yield the accuracy, whether it is on training images, and the run's cautions."""
    run, training = measured.run, measured.details.get("training")
    if not run.plan.task.has_accuracy:
        yield performance_finding(run)
        if run.plan.task.is_labelled and run.plan.task.has_model:
            text = "That may be on training images, as nothing records which those were."
            yield Finding("training", NOTE, text)
        yield from _caution_findings(run)
        return
    table = accuracy_table(run)
    table["right"] = table["images"] * table["accuracy"]

    def accuracy_by(column: str) -> pd.Series:
        sums = table.groupby(column)[["right", "images"]].sum()
        return sums["right"] / sums["images"]

    by_class, by_split = accuracy_by("class"), accuracy_by("split").drop("", errors="ignore")
    text = f"The model is right on {percent(run.accuracy)} of these images"
    if by_class.nunique() > 1:
        text += f", and least often on “{by_class.idxmin()}”, at {percent(by_class.min())}"
    if len(by_split):
        splits = (f"“{name}” {percent(share)}" for name, share in by_split.items())
        text += f". By split: {some_of(splits)}"
    yield Finding("accuracy", NOTE, f"{text}.", {"accuracy": run.accuracy})
    yield Finding("training", NOTE, _training_sentence(training, by_split.index), training or {})
    yield from _caution_findings(run)


def _caution_findings(run: StoredRun) -> Iterator[Finding]:
    """Yield a doubt wherever the model is too poor to test, and the other warnings as a note."""
    poor = run.answers.shortfalls(run.attributes["model"]["n_outputs"])
    for text, classes in poor:
        yield Finding(
            "cautions",
            DOUBT,
            text,
            cause=text.partition(". ")[0].rstrip(".").replace("The ", "the ", 1),
            next_step="Find out why the model is so often wrong, and check again.",
            weight=0 if classes else 2,  # For the whole model, it makes every test meaningless.
            classes=classes,
            is_gap=True,
        )
    told = {each.text for each in poor}
    if others := [w for w in run.attributes["warnings"] if w not in told and not guess_in(w)]:
        yield Finding("cautions", NOTE, " ".join(others))


def _training_sentence(training: dict[str, Any] | None, splits: pd.Index) -> str:
    if training is None:
        if named := [name for name in splits if is_training_split(name)]:
            return f"With the split {quoted(named)}, that is partly accuracy on training images."
        return "The accuracy may be on training images, as nothing records which those were."
    if not training["seen"]:
        return (
            "None of them is a file that the model was trained on, or a twin here of such a file."
        )
    text = (
        f"The model was trained on {training['seen']:,} of these images or on their twins, which "
        "flatters its accuracy."
    )
    if training["new"]:
        text += f" On the other {training['new']:,} it is {percent(training['accuracy_on_new'])}."
    return text


CHECK = Check(
    kind="performance", revision=2, judge=_judge, other_kinds=("accuracy", "training", "cautions")
)
