"""`eclad validate` and `eclad study`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import eclad_rapids as eclad
from eclad_rapids.cli import options
from eclad_rapids.cli.describing import records, table
from eclad_rapids.cli.running import Outcome


def validate(
    run: options.RunPath,
    masks: Annotated[
        Path | None,
        Option(help="Default: components or ground_truth beside the data, or the data's folder."),
    ] = None,
    important: options.Important = None,
    mask_type: options.MaskType = "auto",
    unmasked: options.Unmasked = None,
    max_per_class: options.MaxPerClass = None,
    threshold: Annotated[
        float | None, Option(help="The DST below which a concept can be aligned.")
    ] = None,
    threshold_pixels: Annotated[float | None, Option(help="The same for DST in pixels.")] = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    no_report: options.NoReport = False,
) -> Outcome:
    """Score a run's concepts against ground-truth masks."""
    result = eclad.validate(**options.for_run(locals()))
    from eclad_rapids.report.pages import figure
    from eclad_rapids.report.run_page import score_rows

    report = None if no_report else str(eclad.write_report(run))
    concepts = [
        (
            n,
            figure(c.importance),
            c.primitive_pixels,
            figure(c.dst_pixels),
            "aligned" * c.aligned_pixels,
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
        *([f"Report: {report}"] if report else []),
    ]
    document = {
        "summed": asdict(result.summed),
        "per_pixel": asdict(result.per_pixel),
        "primitives": records(result.primitives.reset_index()),
        "concepts": records(result.concepts.reset_index()),
        "report": report,
    }
    return Outcome(document, "\n\n".join(parts))


def study(
    study: Annotated[Path, Argument(help="A study file, in TOML.")],
    out: Annotated[Path | None, Option(help="The folder. Default: stores/<STUDY>.")] = None,
    data_root: Annotated[
        Path | None, Option(help="Where the study's data paths start. Default: its own folder.")
    ] = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
) -> Outcome:
    """Generate, train, extract and validate over a grid. The same command again resumes."""
    from eclad_rapids.report.pages import figure
    from eclad_rapids.report.study_page import summarise

    result = eclad.run_study(
        study, out=out, data_root=data_root, device=device, workers=workers, scheduler=scheduler
    )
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
    return Outcome(document, text, failed=failed > 0)
