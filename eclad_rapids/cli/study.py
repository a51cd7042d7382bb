"""`eclad study`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import eclad_rapids as eclad
from eclad_rapids.cli import options
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.output import records, table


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
    from eclad_rapids._formatting import figure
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
