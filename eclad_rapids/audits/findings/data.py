"""Findings about the data. With no experiment on the model behind it, none shows a shortcut."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from eclad_rapids._formatting import counted, percent, records
from eclad_rapids.audits.findings.finding import (
    DOUBT,
    INCONCLUSIVE,
    NONE_FOUND,
    NOTE,
    UNTESTED,
    Finding,
    quoted,
)
from eclad_rapids.audits.leakage import accuracy_table
from eclad_rapids.errors import some_of
from eclad_rapids.images.splits import is_training_split
from eclad_rapids.models.tasks import Task
from eclad_rapids.runs.performance import (
    performance_sentence,
    performance_table,
    performance_warnings,
)
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import HANDFUL

_PREDICTS_FROM = 0.5  # a class's share of hits, less the share of false alarms
_SIGNIFICANCE_LEVEL = 0.001
_MANY_TWINS = 0.01  # as a share of the images
_PROPERTIES = {
    "size": "the image's size",
    "aspect": "the image's aspect ratio",
    "format": "the file's format",
    "brightness": "the mean brightness",
}


def performance_finding(run: StoredRun) -> Finding:
    """Say how well the model does, in its task's own measures."""
    text = performance_sentence(run.plan, run.answers)
    if run.plan.task.has_accuracy:
        return Finding("accuracy", NOTE, text)
    table = performance_table(run.plan, run.answers).reset_index()
    return Finding("performance", NOTE, text, {"rows": records(table)})


def accuracy_findings(run: StoredRun, training: dict[str, Any] | None) -> Iterator[Finding]:
    """Yield the accuracy, whether it is on training images, and the run's cautions."""
    if not run.plan.task.has_accuracy:
        yield performance_finding(run)
        if run.plan.task.is_labelled:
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
    """Yield the run's warnings. Those about poor accuracy are a doubt, and any other a note."""
    poor = performance_warnings(run.plan, run.answers, run.attributes["model"]["n_outputs"])
    if poor:
        yield Finding(
            "cautions",
            DOUBT,
            " ".join(poor),
            cause=poor[0].partition(". ")[0].rstrip(".").replace("The ", "the ", 1),
            next_step="Find out why the model is so often wrong, and check again.",
            weight=2,  # It can make every other finding meaningless.
        )
    if others := [warning for warning in run.attributes["warnings"] if warning not in poor]:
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


def _name(row: dict[str, Any]) -> str:
    return _PROPERTIES.get(row["property"]) or f"the column “{row['column']}”"


def predictor_findings(task: Task, rows: list[dict[str, Any]]) -> Iterator[Finding]:
    """Yield a finding for each property that predicts a class, and one for all that do not."""
    subject, images = ("class", "the classes") if task.is_exclusive else ("label", "those images")
    if not task.is_labelled:
        text = "Without labels, nothing shows whether size, format or brightness predicts one."
        yield Finding("predictors", UNTESTED, text)
        return
    if not rows:
        text = (
            "Whether size, format or brightness predicts the class was not tested. That takes two "
            f"classes with {HANDFUL} different images each."
        )
        yield Finding("predictors", UNTESTED, text)
    harmless = []
    for row in rows:
        name, gain = _name(row), row["hits"] - row["false_alarms"]
        if gain < _PREDICTS_FROM or row["p_value"] > _SIGNIFICANCE_LEVEL:
            harmless.append(name)
            continue
        outcome, remark = (
            DOUBT,
            f"So {images} may have been collected in different ways.",
        )
        if row["is_bookkeeping"]:
            outcome, remark = NOTE, "It seems only to number the rows or to repeat the label."
        yield Finding(
            row["property"],
            outcome,
            f"With nothing but {name}, a cross-validated rule picks out {percent(row['hits'])} of "
            f"the “{row['class']}” images, against {percent(row['false_alarms'])} of the others. "
            f"{remark}",
            {key: value for key, value in row.items() if key != "property"},
            cause=f"{name} alone predicts the {subject}",
            next_step=f"Test the model on images whose classes do not differ in {name}.",
            weight=gain / 2,
        )
    if harmless:
        text = f"None of these alone clearly predicts a {subject}: {', '.join(harmless)}."
        yield Finding("predictors", NONE_FOUND, text, {"images": rows[0]["images"]})


def twin_findings(twins: dict[str, Any]) -> Iterator[Finding]:
    """Yield findings on all twins, on those with different labels, and on those across splits."""
    figures = {name: twins[name] for name in ("images", "with_twin", "exact")}
    if twins["are_too_alike"]:
        text = (
            "Most images look like one another, so only exact copies could be told apart as twins."
        )
        yield Finding("near-twins", INCONCLUSIVE, text)
    if twins["with_twin"]:
        text = (
            f"Of {twins['images']:,} images, {twins['with_twin']:,} have a twin, which is an exact "
            f"or near copy. For {twins['exact']:,} of them it is exact."
        )
        yield Finding("twins", NOTE, text, figures)
    else:
        yield Finding(
            "twins", NONE_FOUND, "No image has a twin, which is an exact or near copy.", figures
        )
    if count := twins["with_other_label"]:
        yield Finding(
            "twin-labels",
            DOUBT if count >= _MANY_TWINS * twins["images"] else NOTE,
            f"{count:,} images have a twin with another label.",
            {"images": count},
            cause="copies of one image have different labels",
            next_step="Correct the labels of those twins. `--json` lists them all.",
        )
    yield _split_finding(twins["splits"])


def _split_finding(rows: list[dict[str, Any]] | None) -> Finding:
    if rows is None:
        text = (
            "Twins across splits were not looked for. That takes a manifest that lists both the "
            "training and the test images, with a column “split”."
        )
        return Finding("twin-splits", UNTESTED, text)
    if not (shared := [row for row in rows if row["with_twin"]]):
        return Finding("twin-splits", NONE_FOUND, "No image has a twin in another split.")
    row = shared[0]
    share = row["with_twin"] / row["images"]
    text = (
        f"{percent(share)} of the split “{row['split']}” ({counted(row['with_twin'], 'image')}) "
        f"has a twin in {quoted(row['twins_in'])}."
    )
    if row.get("accuracy_without") is not None:
        text += f" Without those, its accuracy is {percent(row['accuracy_without'])}."
    return Finding(
        "twin-splits",
        DOUBT if share >= _MANY_TWINS else NOTE,
        text,
        row,
        cause="the splits share copies of the same images",
        next_step="Split the data again with all twins on one side, and train again.",
        weight=0.5 + share,
    )
