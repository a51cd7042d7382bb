"""`eclad audit`."""

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, with_flags
from eclad_rapids.cli.output import check_report_path, records, rounded
from eclad_rapids.options.checks import AuditOptions


@with_flags(AuditOptions)
def audit(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Check a run for shortcuts, and say how sure its concepts are."""
    run = arguments["run"]
    if not no_report:
        check_report_path(run)
    result = eclad.audit(**arguments)
    from eclad_rapids.audits.verdict import verdict
    from eclad_rapids.runs.stored_run import StoredRun

    report = None if no_report else str(eclad.write_report(run))
    headline, findings = verdict(StoredRun.open(run), result)
    shortcuts = None if result.shortcuts is None else result.shortcuts.reset_index()
    parts = [
        "\n  ".join(finding.text for finding in (headline, *findings)),
        *([] if shortcuts is None else [rounded(shortcuts)]),
        rounded(result.concepts.reset_index()),
        *[f"Failed: a class has over {arguments['fail_above']} of its evidence outside."]
        * result.failed,
        *([f"Report: {report}"] if report else []),
    ]
    document = {
        "verdict": headline.text,
        "findings": [finding.text for finding in findings],
        "failed": result.failed,
        "shortcuts": None if shortcuts is None else records(shortcuts),
        "agreement": result.agreement,
        "concepts": records(result.concepts.reset_index()),
        "errors": records(result.errors),
        "confounders": records(result.confounders),
        "report": report,
    }
    return Outcome(document, "\n\n".join(parts), failed=result.failed)
