"""An audit as text and as JSON, for `check` and `audit`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eclad_rapids._formatting import percent, records
from eclad_rapids._terminal import printable
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.output import labelled_lines, rounded_table, table
from eclad_rapids.errors import some_of

if TYPE_CHECKING:
    from eclad_rapids.audits.results import Audit

_MAX_ROWS = 30
_SHOWN = [
    *("concept", "outcome", "tested_class", "pairs", "effect"),
    *("paste_flips", "paste_sham_flips", "take_out_flips", "take_out_sham_flips"),
]


def describe_audit(
    result: "Audit", report: Path | None, *, with_tables: bool = False, only_alarms: bool = False
) -> Outcome:
    """Describe a new audit. The verdict comes last, where a terminal leaves it in view."""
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
        "findings": result.findings,
        "checks": result.checks,
        "failed": result.failed,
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
    shown = experiments.filter([*_SHOWN, "name", "merged_into"])
    tables = (shortcuts, shown, concepts) if with_tables else ()
    parts = [rounded_table(each) for each in tables if each is not None and len(each)]
    checks = [c for c in result.checks if not only_alarms or c["outcome"] in ("shortcut", "doubt")]
    tables_of_verdict = () if only_alarms else (_causes(result.causes), _classes(result.classes))
    parts += filter(None, [_findings(checks), *tables_of_verdict, conclusion_text(result, report)])
    return Outcome(document, "\n\n".join(parts), failed=result.failed)


def _findings(checks: list[dict[str, Any]]) -> str:
    width = max((len(check["outcome"]) for check in checks), default=0)
    return "\n".join(f"{check['outcome']:<{width}}  {printable(check['text'])}" for check in checks)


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


def _classes(classes: list[dict[str, Any]]) -> str:
    """List the classes, the worst first, and of many also count the outcomes."""
    from eclad_rapids.verdicts.causes import CLASS_OUTCOMES

    ranked = sorted(classes, key=lambda each: CLASS_OUTCOMES.index(each["outcome"]))
    rows = [[each["name"], each["outcome"], some_of(each["causes"])] for each in ranked[:_MAX_ROWS]]
    text = table([["class", "outcome", "causes"], *rows])
    if len(classes) == len(rows):
        return text
    counts = ", ".join(f"{n:,} {name}" for name, n in Counter(c["outcome"] for c in ranked).items())
    return f"{text}\nOf all {len(classes):,} classes, which --json lists: {counts}."


def conclusion_text(result: "Audit", report: Path | None) -> str:
    lines = {
        "Outcome": result.outcome,
        "Verdict": result.verdict,
        "Next": result.next_step,
        "Failed": result._failure,
        "Store": result.run.path,
        "Report": report,
    }
    return labelled_lines(lines)
