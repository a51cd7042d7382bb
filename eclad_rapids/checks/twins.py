"""Whether copies of one image have different labels, or lie in different splits."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from eclad_rapids._formatting import counted, percent
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import DOUBT, INCONCLUSIVE, NONE_FOUND, NOTE, UNTESTED, Finding
from eclad_rapids.errors import quoted
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.stored_run import StoredRun


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    """Yield findings on all twins, on those with different labels, and on those across splits."""
    twins = measured.details["twins"]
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
            DOUBT if count >= limits.many_twins * twins["images"] else NOTE,
            f"{count:,} images have a twin with another label.",
            {"images": count},
            cause="copies of one image have different labels",
            next_step="Correct the labels of those twins. --json lists them all.",
            subject="twin-labels",
            name="twins with different labels",
        )
    yield _split_finding(twins["splits"], limits)
    if not measured.run.plan.task.has_model and (column := measured.details["group"]):
        yield _group_finding(measured.run, column)


def _group_finding(run: StoredRun, column: str) -> Finding:
    """Say whether the images of one patient or lot lie in different splits."""
    table = pd.DataFrame({"group": run.manifest_column(column, "--group"), "split": run.splits()})
    table = table[(table.fillna("") != "").all(axis=1)]
    if table["split"].nunique() < 2:
        return Finding("group-splits", UNTESTED, f"There are no splits for “{column}” to span.")
    spans = table.groupby("group")["split"].nunique() > 1
    if not spans.any():
        return Finding("group-splits", NONE_FOUND, f"No value of “{column}” is in two splits.")
    return Finding(
        "group-splits",
        DOUBT,
        f"Of {len(spans):,} values of “{column}”, {spans.sum():,} are in more than one split.",
        {"column": column, "values": len(spans), "shared": int(spans.sum())},
        cause=f"the splits share values of “{column}”",
        next_step=f"Split the data again, with each value of “{column}” on one side.",
        weight=0.5 + spans.mean(),
        subject="group-splits",
        name=f"one “{column}” in different splits",
    )


def _split_finding(rows: list[dict[str, Any]] | None, limits: Limits) -> Finding:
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
        DOUBT if share >= limits.many_twins else NOTE,
        text,
        row,
        cause="the splits share copies of the same images",
        next_step="Split the data again with all twins on one side, and train again.",
        weight=0.5 + share,
        subject="twin-splits",
        name="twins in different splits",
    )


CHECK = Check(
    kind="twins",
    revision=2,
    judge=_judge,
    other_kinds=("twin-labels", "twin-splits", "near-twins", "group-splits"),
)
