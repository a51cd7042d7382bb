"""`eclad study`."""

import eclad_rapids as eclad
from eclad_rapids._formatting import figure
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, with_flags
from eclad_rapids.cli.output import records, table
from eclad_rapids.options.studies import StudyOptions


@with_flags(StudyOptions)
def study(arguments: Arguments) -> Outcome:
    """Generate, train, extract and validate over a grid. The same command again resumes."""
    from eclad_rapids.report.study_page import summarise

    result = eclad.run_study(**arguments)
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
