"""The commands that score a model: `consistency` and `fairness`."""

from pathlib import Path

import eclad_rapids as eclad
from eclad_rapids._formatting import records
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, with_flags
from eclad_rapids.cli.output import check_new_report_path, rounded_table, stored_outcome
from eclad_rapids.options.scores import ConsistencyOptions, FairnessOptions


@with_flags(ConsistencyOptions)
def consistency(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Score how well five attribution methods agree about a model."""
    if not no_report:
        check_new_report_path(arguments, "-consistency")
    result = eclad.consistency(**arguments)
    return describe_consistency(result, None if no_report else eclad.write_report(result))


def describe_consistency(result: "eclad.Consistency", report: Path | None = None) -> Outcome:
    document = {
        "score": result.score,
        "baseline": result.baseline,
        "matrix": result.matrix.to_dict(),
        "images": records(result.images),
        "without_detection": result.without_detection,
    }
    return stored_outcome(result, report, document, rounded_table(result.models))


@with_flags(FairnessOptions)
def fairness(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Score whether a model leans to one concept over another, with no labels for either."""
    if not no_report:
        check_new_report_path(arguments, "-fairness")
    result = eclad.fairness(**arguments)
    outcome = describe_fairness(result, None if no_report else eclad.write_report(result))
    text = f"{outcome.text}\n\nFailed: {result.failure}" if result.failed else outcome.text
    gate = {"failed": result.failed, "failure": result.failure}
    return Outcome(outcome.document | gate, text, failed=result.failed)


def describe_fairness(result: "eclad.Fairness", report: Path | None = None) -> Outcome:
    columns = ["label", "a", "b", "layer", "score", "spread", "accuracy", "strength"]
    columns += ["flips", "verdict"]  # An older store has no flips.
    tables = (result.layers.filter(columns), result.pairs.assign(layer="all").filter(columns))
    text = "\n\n".join(map(rounded_table, tables))
    return stored_outcome(result, report, {"without_detection": result.without_detection}, text)
