"""`eclad report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Overwrite, StorePath
from eclad_rapids.options.reviews import DEFAULT_CASES

_CASES = (
    "How many errors, unsure answers and random images a run's page holds, besides its examples. "
    f"Default: {DEFAULT_CASES}, in under 15 MB. Each further one adds up to 50 kB."
)


def report(
    run: StorePath,
    out: Annotated[Path | None, Option(help="The HTML file. Default: beside the store.")] = None,
    overwrite: Overwrite = False,
    cases: Annotated[int | None, Option(help=_CASES)] = None,
    data: Annotated[
        Path | None, Option(help="The run's images. Needed only if they have moved.")
    ] = None,
) -> Outcome:
    """Write a run's report, as one offline HTML file."""
    path = eclad.write_report(run, out, overwrite=overwrite, cases=cases, data=data).absolute()
    return Outcome({"report": str(path)}, f"Report: {path}")
