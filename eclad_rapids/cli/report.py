"""`eclad report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Cases, MovedData, Overwrite, StorePath


def report(
    run: StorePath,
    out: Annotated[Path | None, Option(help="The HTML file. Default: beside the store.")] = None,
    overwrite: Overwrite = False,
    cases: Cases = None,
    data: MovedData = None,
) -> Outcome:
    """Write a run's report, as one offline HTML file."""
    path = eclad.write_report(run, out, overwrite=overwrite, cases=cases, data=data).absolute()
    return Outcome({"report": str(path)}, f"Report: {path}")
