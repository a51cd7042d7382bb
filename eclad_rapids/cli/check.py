"""`eclad check`."""

import eclad_rapids as eclad
from eclad_rapids.cli.audit_output import describe_audit
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, with_flags
from eclad_rapids.cli.output import check_new_report_path
from eclad_rapids.options.checks import CHECK_SUFFIX, CheckOptions


@with_flags(CheckOptions)
def check(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Look for shortcuts in a model, and give a verdict. The same command again resumes."""
    if not no_report:
        check_new_report_path(arguments, CHECK_SUFFIX)
    result = eclad.check(**arguments)
    return describe_audit(result, None if no_report else eclad.write_report(result.run))
