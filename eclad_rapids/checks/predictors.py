"""Whether something that should not matter predicts a class. That raises a doubt at most."""

from collections.abc import Iterator
from typing import Any

from eclad_rapids._formatting import percent
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import DOUBT, NONE_FOUND, NOTE, UNTESTED, Finding
from eclad_rapids.errors import quoted
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.things import cause_id

_PROPERTIES = {
    "size": "the image's size",
    "aspect": "the image's aspect ratio",
    "format": "the file's format",
    "brightness": "the mean brightness",
}


def _name(row: dict[str, Any]) -> str:
    return _PROPERTIES.get(row["property"]) or f"the column “{row['column']}”"


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    """Yield a finding for each property that predicts a class, and one for all that do not."""
    (subject, images), rows = measured.run.plan.task.words.predicted, measured.details["predictors"]
    if not rows:
        text = (
            "Whether size, format or brightness predicts the class was not tested. That takes two "
            f"classes with {limits.min_units} different images each."
        )
        yield Finding("predictors", UNTESTED, text)
    harmless = []
    for row in rows:
        name, gain = _name(row), row["hits"] - row["false_alarms"]
        if gain < limits.predicts_from or row["p_value"] > limits.predictor_chance:
            harmless.append(name)
            continue
        outcome, remark = (
            DOUBT,
            f"So {images} may have been collected in different ways.",
        )
        if row["is_bookkeeping"]:
            outcome, remark = NOTE, "It seems only to number the rows or to repeat the label."
        if others := row.get("other_classes", ()):
            remark = f"It picks out {quoted(others)} too. {remark}"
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
            classes=(row["class"], *others),
            subject=row["property"] if row["column"] is None else cause_id("column", row["column"]),
            name=name,
        )
    if harmless:
        text = f"None of these alone clearly predicts a {subject}: {', '.join(harmless)}."
        yield Finding("predictors", NONE_FOUND, text, {"images": rows[0]["images"]})


CHECK = Check(
    kind="predictors",
    revision=1,
    judge=_judge,
    needs=frozenset({"labels"}),
    if_unmet="Without labels, nothing shows whether size, format or brightness predicts one.",
    other_kinds=(*_PROPERTIES, "column"),
)
