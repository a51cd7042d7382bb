"""`eclad consistency`."""

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, with_flags
from eclad_rapids.cli.output import check_new_report_path, describe_consistency
from eclad_rapids.options.scores import ConsistencyOptions


@with_flags(ConsistencyOptions)
def consistency(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Score how well five attribution methods agree about a model."""
    if not no_report:
        check_new_report_path(arguments, "-consistency")
    result = eclad.consistency(**arguments)
    return describe_consistency(result, None if no_report else eclad.write_report(result))
