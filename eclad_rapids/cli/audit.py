"""`eclad audit`."""

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, with_flags
from eclad_rapids.cli.output import check_report_path, records, rounded_table
from eclad_rapids.options.checks import AuditOptions

_SHOWN = [
    *("concept", "outcome", "tested_class", "pairs", "effect"),
    *("paste_flips", "paste_sham_flips", "take_out_flips", "take_out_sham_flips"),
]


@with_flags(AuditOptions)
def audit(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Test a run's concepts on the model, and check it for shortcuts."""
    run = arguments["run"]
    if not no_report:
        check_report_path(run)
    result = eclad.audit(**arguments)

    report = None if no_report else str(eclad.write_report(run))
    shortcuts = None if result.shortcuts is None else result.shortcuts.reset_index()
    parts = ["\n  ".join([result.verdict, *result.findings])]
    if shortcuts is not None:
        parts.append(rounded_table(shortcuts))
    assert result.experiments is not None
    experiments = result.experiments.reset_index()
    if len(experiments):
        parts.append(rounded_table(experiments[_SHOWN]))
        parts.append(rounded_table(result.concepts.reset_index()))
    if result.failed:
        parts.append(f"Failed: a class has over {arguments['fail_above']} of its evidence outside.")
    if report:
        parts.append(f"Report: {report}")
    document = {
        "verdict": result.verdict,
        "findings": result.findings,
        "failed": result.failed,
        "shortcuts": None if shortcuts is None else records(shortcuts),
        "agreement": result.agreement,
        "concepts": records(result.concepts.reset_index()),
        "experiments": records(experiments),
        "errors": records(result.errors),
        "confounders": records(result.confounders),
        "report": report,
    }
    return Outcome(document, "\n\n".join(parts), failed=result.failed)
