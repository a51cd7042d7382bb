"""`eclad extract`."""

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, with_flags
from eclad_rapids.cli.output import check_new_report_path, describe_run
from eclad_rapids.options.extraction import ExtractOptions


@with_flags(ExtractOptions)
def extract(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Find, locate and score a model's concepts. The same command again resumes."""
    if not no_report:
        check_new_report_path(arguments)
    result = eclad.extract(**arguments)
    return describe_run(result, None if no_report else eclad.write_report(result))
