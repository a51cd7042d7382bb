"""The commands that test the methods on known data: `synth`, `train`, `validate`, `study`."""

from dataclasses import asdict

import eclad_rapids as eclad
from eclad_rapids._formatting import figure, records
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, with_flags
from eclad_rapids.cli.output import check_report_path, concept_cell, table
from eclad_rapids.options.checks import ValidateOptions
from eclad_rapids.options.studies import StudyOptions, SynthesizeOptions, TrainOptions


@with_flags(SynthesizeOptions)
def synth(arguments: Arguments) -> Outcome:
    """Draw one of the paper's synthetic datasets, with exact masks."""
    data = eclad.synthesize(**arguments)
    masks = arguments["out"] / "components"
    return Outcome({"data": str(data), "masks": str(masks)}, f"Images: {data}\nMasks:  {masks}")


@with_flags(TrainOptions)
def train(arguments: Arguments) -> Outcome:
    """Train a classifier. Its weights file holds all that `extract` needs to know."""
    result = eclad.train(**arguments)
    out = result.weights
    text = f"Accuracy after {result.epochs} epochs: {result.train_accuracy:.1%} in training"
    if result.held_out_accuracy is not None:
        text += f", {result.held_out_accuracy:.1%} on {result.held_out_images} held-out images"
    return Outcome(asdict(result) | {"weights": str(out)}, f"{text}\nWeights: {out}")


@with_flags(ValidateOptions)
def validate(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Score a run's concepts against ground-truth masks."""
    from eclad_rapids.report.run_page import score_rows

    run = arguments["run"]
    if not no_report:
        check_report_path(run)
    result = eclad.validate(**arguments)
    report = None if no_report else str(eclad.write_report(run))
    concepts = [
        (
            concept_cell(result._review, n),
            figure(c.importance),
            c.primitive_pixels,
            figure(c.dst_pixels),
            "aligned" if c.aligned_pixels else "",
        )
        for n, c in result.concepts.iterrows()
    ]
    scores = [
        (title, s.aligned, figure(s.rc), figure(s.ic), s.reason or "")
        for title, s in score_rows(result).items()
    ]
    parts = [
        table([("concept", "importance", "nearest", "DST in pixels", ""), *concepts]),
        table([("", "aligned", "RC", "IC", ""), *scores]),
    ]
    if report:
        parts.append(f"Report: {report}")
    document = {
        "summed": asdict(result.summed),
        "per_pixel": asdict(result.per_pixel),
        "primitives": records(result.primitives.reset_index()),
        "concepts": records(result.concepts.reset_index()),
        "report": report,
    }
    return Outcome(document, "\n\n".join(parts))


@with_flags(StudyOptions)
def study(arguments: Arguments) -> Outcome:
    """Generate, train, extract and validate over a grid. The same command again resumes."""
    return describe_study(eclad.run_study(**arguments))


def describe_study(result: "eclad.StudyResult") -> Outcome:
    from eclad_rapids.study.page import summarise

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
