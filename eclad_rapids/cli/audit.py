"""`eclad audit`."""

import eclad_rapids as eclad
from eclad_rapids.cli.audit_output import describe_audit
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, with_flags
from eclad_rapids.cli.output import check_report_path
from eclad_rapids.options.checks import AuditOptions


@with_flags(AuditOptions)
def audit(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Test a run's concepts on the model, and check it for shortcuts."""
    run = arguments["run"]
    if not no_report:
        check_report_path(run)
    result = eclad.audit(**arguments)
    report = None if no_report else eclad.write_report(run, data=arguments["data"])
    return describe_audit(result, report, with_tables=True)
