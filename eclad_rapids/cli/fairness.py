"""`eclad fairness`."""

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, with_flags
from eclad_rapids.cli.output import check_new_report_path, describe_fairness
from eclad_rapids.options.scores import FairnessOptions


@with_flags(FairnessOptions)
def fairness(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Score whether a model leans to one concept over another, with no labels for either."""
    if not no_report:
        check_new_report_path(arguments, "-fairness")
    result = eclad.fairness(**arguments)
    outcome = describe_fairness(result, None if no_report else eclad.write_report(result))
    text = outcome.text
    if result.failed:
        text += f"\n\nFailed: {result.failure}"
    gate = {"failed": result.failed, "failure": result.failure}
    return Outcome(outcome.document | gate, text, failed=result.failed)
