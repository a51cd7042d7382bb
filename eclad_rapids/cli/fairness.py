"""`eclad fairness`."""

from dataclasses import replace
from typing import Annotated

from typer import Option

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, with_flags
from eclad_rapids.cli.output import check_new_report_path, describe_fairness
from eclad_rapids.errors import require_range
from eclad_rapids.options.scores import FairnessOptions


@with_flags(FairnessOptions)
def fairness(
    arguments: Arguments,
    fail_beyond: Annotated[
        float | None, Option(help="Exit with 1 if a pair leans further than this from 0.5.")
    ] = None,
    no_report: NoReport = False,
) -> Outcome:
    """Score whether a model leans to one concept over another, with no labels for either."""
    require_range("--fail-beyond, a distance from 0.5,", fail_beyond, 0, 0.499)
    if not no_report:
        check_new_report_path(arguments, "-fairness")
    result = eclad.fairness(**arguments)
    outcome = describe_fairness(result, None if no_report else eclad.write_report(result))
    failed = fail_beyond is not None and bool((result.pairs["lean"] > fail_beyond).any())
    note = f"\n\nFailed: a pair leans beyond {fail_beyond}." * failed
    return replace(
        outcome,
        document=outcome.document | {"failed": failed},
        text=outcome.text + note,
        failed=failed,
    )
