"""`eclad report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import eclad_rapids as eclad
from eclad_rapids.cli import options
from eclad_rapids.cli.command import Outcome


def report(
    run: options.RunPath,
    out: Annotated[Path | None, Option(help="The HTML file. Default: beside the store.")] = None,
    overwrite: options.Overwrite = False,
) -> Outcome:
    """Write a run's report, as one offline HTML file."""
    path = eclad.write_report(run, out, overwrite=overwrite).absolute()
    return Outcome({"report": str(path)}, f"Report: {path}")
