"""The commands that give a verdict: `check`, `check-data` and `audit`."""

from collections import Counter
from pathlib import Path
from typing import Any

import eclad_rapids as eclad
from eclad_rapids._formatting import percent, records
from eclad_rapids._terminal import printable
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, assignments, with_flags
from eclad_rapids.cli.output import (
    check_new_report_path,
    check_report_path,
    labelled_lines,
    rounded_table,
    table,
)
from eclad_rapids.errors import some_of
from eclad_rapids.options.checks import (
    CHECK_SUFFIX,
    DATA_SUFFIX,
    AuditOptions,
    CheckDataOptions,
    CheckOptions,
)

_MAX_ROWS = 30
_TO_JUDGE = ("shortcut", "doubt", "inconclusive")
_SHOWN = [
    *("concept", "outcome", "tested_class", "pairs", "effect"),
    *("paste_flips", "paste_sham_flips", "take_out_flips", "take_out_sham_flips"),
]


@with_flags(CheckOptions)
def check(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Look for shortcuts in a model, and give a verdict. The same command again resumes."""
    if not no_report:
        check_new_report_path(arguments, CHECK_SUFFIX)
    result = eclad.check(**_with_suspects(arguments))
    return describe_audit(result, None if no_report else eclad.write_report(result.run))


@with_flags(CheckDataOptions)
def check_data(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Look for twins, leaks and giveaways in some data. It needs no model."""
    if not no_report:
        check_new_report_path(arguments, DATA_SUFFIX)
    result = eclad.check_data(**arguments)
    return describe_audit(result, None if no_report else eclad.write_report(result.run))


@with_flags(AuditOptions)
def audit(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Test a run's concepts on the model, and check it for shortcuts."""
    if not no_report:
        check_report_path(arguments["run"])
    result = eclad.audit(**_with_suspects(arguments))
    report = None if no_report else eclad.write_report(arguments["run"], data=arguments["data"])
    return describe_audit(result, report, with_tables=True)


def _with_suspects(arguments: Arguments) -> Arguments:
    return arguments | {"suspect": assignments("--suspect", arguments["suspect"] or [])}


def describe_audit(
    result: "eclad.Audit",
    report: Path | None,
    *,
    with_tables: bool = False,
    only_alarms: bool = False,
) -> Outcome:
    """Describe a new audit. The verdict comes last, where a terminal leaves it in view."""
    from eclad_rapids.runs.performance import confusion_counts

    twins = result.twins  # This reads a row for every image.
    assert twins is not None
    shortcuts = None if result.shortcuts is None else result.shortcuts.reset_index()
    concepts = result.concepts.reset_index()
    experiments = concepts[:0] if result.experiments is None else result.experiments.reset_index()
    document: dict[str, Any] = {
        "schema": result.schema,
        "created": result.created,
        "model": result.model,
        "data": result.data,
        "outcome": result.outcome,
        "verdict": result.verdict,
        "next_step": result.next_step,
        "causes": result.causes,
        "classes": result.classes,
        "checks": result.checks,
        "failed": result.failed,
        "failure": result.failure,
        "policy": result.policy,
        "performance": records(result.run.performance.reset_index()),
        "twins": records(twins),
        "shortcuts": None if shortcuts is None else records(shortcuts),
        "agreement": result.agreement,
        "concepts": records(concepts),
        "experiments": records(experiments),
        "errors": records(result.errors),
        "confounders": records(result.confounders),
        "store": str(result.run.path),
        "report": report and str(report),
    }
    if result._run.plan.task.has_accuracy:
        document["accuracy"] = records(result.accuracy)
        document["confusion"] = records(confusion_counts(result._run.plan, result._run.answers))
    shown = experiments.filter([*_SHOWN, "name", "merged_into"])
    tables = (shortcuts, shown, concepts) if with_tables else ()
    parts = [rounded_table(each) for each in tables if each is not None and len(each)]
    checks = [c for c in result.checks if not only_alarms or c["outcome"] in ("shortcut", "doubt")]
    tables_of_verdict = () if only_alarms else (_causes(result.causes), _classes(result))
    parts += filter(None, [_findings(checks), *tables_of_verdict, conclusion_text(result, report)])
    return Outcome(document, "\n\n".join(parts), failed=result.failed)


def _findings(checks: list[dict[str, Any]]) -> str:
    """List findings, each with the id that a review takes if it may count against the model."""
    width = max((len(check["outcome"]) for check in checks), default=0)
    return "\n".join(
        printable(f"{check['outcome']:<{width}}  {check['text']}")
        + (printable(f" [{check['id']}]") if check["outcome"] in _TO_JUDGE else "")
        for check in checks
    )


def _causes(causes: list[dict[str, Any]]) -> str:
    rows = [
        [each["id"], each["outcome"], each["name"], some_of(each["classes"], 3)]
        + ["" if each[name] is None else percent(each[name]) for name in ("flips", "sham_flips")]
        for each in causes[:_MAX_ROWS]
    ]
    if not rows:
        return ""
    text = table([["cause", "outcome", "name", "classes", "flips", "sham flips"], *rows])
    return text if len(causes) == len(rows) else f"{text}\n--json lists all {len(causes):,} causes."


def _classes(result: "eclad.Audit") -> str:
    """List the classes with their figures, the worst first, and of many also count the outcomes."""
    from eclad_rapids.runs.performance import cell_text
    from eclad_rapids.verdicts.causes import CLASS_OUTCOMES

    classes = result.classes
    has_boxes = result._run.plan.task.has_boxes
    titles = (
        ["precision", "recall", "ap50", "ap"]
        if has_boxes
        else ["sensitivity", "specificity", "auc"]
    )
    figures = result.run.performance.filter(titles)
    ranked = sorted(classes, key=lambda each: CLASS_OUTCOMES.index(each["outcome"]))
    rows = [
        [
            each["name"],
            each["outcome"],
            *(cell_text(title, figures.at[each["name"], title]) for title in figures),
            some_of(each["causes"]),
        ]
        for each in ranked[:_MAX_ROWS]
    ]
    text = table([["class", "outcome", *figures, "causes"], *rows])
    if len(classes) == len(rows):
        return text
    counts = ", ".join(f"{n:,} {name}" for name, n in Counter(c["outcome"] for c in ranked).items())
    return f"{text}\nOf all {len(classes):,} classes, which --json lists: {counts}."


def conclusion_text(result: "eclad.Audit", report: Path | None) -> str:
    lines = {
        "Outcome": result.outcome,
        "Verdict": result.verdict,
        "Next": result.next_step,
        "Policy": result.policy["name"],
        "Failed": result.failure,
        "Store": result.run.path,
        "Report": report,
    }
    return labelled_lines(lines)
