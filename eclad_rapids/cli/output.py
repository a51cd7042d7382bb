"""Results as text and as JSON."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eclad_rapids._formatting import figure, percent, records
from eclad_rapids._terminal import printable
from eclad_rapids.cli.command import Outcome

if TYPE_CHECKING:
    import pandas as pd

    from eclad_rapids.runs.review import Review
    from eclad_rapids.runs.run import Run
    from eclad_rapids.scores.results import Consistency, Fairness, ScoreResult
    from eclad_rapids.study.results import StudyResult


def table(rows: Iterable[Sequence[object]]) -> str:
    """Lay rows out as text, in left-aligned columns."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def labelled_lines(values: Mapping[str, object]) -> str:
    """Give each value that is not empty a line, which starts with its label."""
    return "\n".join(f"{name + ':':<9}{printable(str(v))}" for name, v in values.items() if v)


def concept_cell(review: "Review", concept: int) -> str:
    """Return a concept's number, with its name if it has one, for a column of concepts."""
    return review.label(concept).removeprefix("concept ")


def describe_run(result: "Run", report: Path | None = None) -> Outcome:
    from eclad_rapids.runs.performance import performance_sentence
    from eclad_rapids.runs.run import reopen_run
    from eclad_rapids.runs.wording import headline, no_local_evidence

    run = reopen_run(result).merged
    concepts, attributes = run.concepts(), run.attributes
    rows = [
        (
            concept_cell(run.review, n),
            f"{figure(row.importance):>5}",
            percent(row.area),
            headline(run.summary, n),
        )
        for n, row in concepts.loc[run.summary.report_order].iterrows()
    ]
    task, images = run.plan.task, f"{attributes['n_images']:,} images"
    if task.has_accuracy:
        opening = f"{percent(run.accuracy)} accuracy on {images} in {run.plan.n_classes} classes"
    else:
        opening = f"{task.name} on {images}. {performance_sentence(run.plan, run.answers)}"
    lines = [
        printable(f"{attributes['model']['name']}: {opening}"),
        "",
        table([("concept", "importance", "area", ""), *rows]) if rows else "No concepts.",
    ]
    if note := no_local_evidence(run):
        lines += ["", note]
    document: dict[str, Any] = {"accuracy": run.accuracy} if task.has_accuracy else {}
    document["performance"] = records(result.performance.reset_index())
    document["concepts"] = records(concepts.reset_index())
    return _outcome(result, report, document, "\n".join(lines))


def describe_consistency(result: "Consistency", report: Path | None = None) -> Outcome:
    document = {
        "score": result.score,
        "baseline": result.baseline,
        "matrix": result.matrix.to_dict(),
        "images": records(result.images),
        "without_detection": result.without_detection,
    }
    return _outcome(result, report, document, rounded_table(result.models))


def describe_fairness(result: "Fairness", report: Path | None = None) -> Outcome:
    columns = ["label", "a", "b", "layer", "score", "spread", "accuracy", "strength"]
    columns += ["flips", "verdict"]  # An older store has no flips.
    tables = (result.layers.filter(columns), result.pairs.assign(layer="all").filter(columns))
    text = "\n\n".join(map(rounded_table, tables))
    return _outcome(result, report, {"without_detection": result.without_detection}, text)


def describe_study(result: "StudyResult") -> Outcome:
    from eclad_rapids.report.study_page import summarise

    summary = summarise(result.cells)
    scores = ["rc_pixels", "ic_pixels", "rc", "ic", "seconds"]
    shown = summary.drop(columns="held_out_accuracy").assign(**summary[scores].map(figure))
    failed = int(summary["failed"].sum())
    text = (
        f"Medians over seeds:\n{table([shown.columns, *shown.itertuples(index=False)])}\n\n"
        f"Table:  {result.csv}\nReport: {result.report}"
    )
    document = {
        "csv": str(result.csv),
        "report": str(result.report),
        "failed": failed,
        "summary": records(summary),
        "cells": records(result.cells),
    }
    return Outcome(document, text, is_broken=failed > 0)


def rounded_table(frame: "pd.DataFrame") -> str:
    """Lay a table out as text, with its floats to two decimals."""
    shown = frame.map(lambda cell: f"{cell:z.2f}" if isinstance(cell, float) else cell)
    for title in frame.columns.intersection(["name", "merged_into"]):  # from a review
        shown[title] = frame[title].astype("string").fillna("")
    return table([shown.columns, *shown.itertuples(index=False)])


def _outcome(
    result: "Run | ScoreResult", report: Path | None, document: dict[str, Any], text: str
) -> Outcome:
    """Add the paths of the store and the report to an outcome, and the attributes to its JSON."""
    paths = {"store": str(result.path), "report": str(report.absolute()) if report else None}
    lines = "".join(f"\n{name.title() + ':':<8}{path}" for name, path in paths.items() if path)
    return Outcome(paths | document | result.attributes, f"{text}\n{lines}")


def check_report_path(store: Path) -> None:
    """Refuse, before any work, a report that would replace a file of the user's."""
    from eclad_rapids.report.pages import check_page_path, default_report_path

    check_page_path(default_report_path(store.absolute()))


def check_new_report_path(arguments: dict[str, Any], suffix: str = "") -> None:
    """Check the report's path for a store that a command is about to write."""
    from eclad_rapids.pipeline.output import store_path

    check_report_path(store_path(arguments["out"], arguments["data"], suffix))
