"""An audit as text and as JSON, for `check` and `audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from eclad_rapids._formatting import records
from eclad_rapids._terminal import printable
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.output import labelled_lines, rounded_table

if TYPE_CHECKING:
    from eclad_rapids.audits.results import Audit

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
        "outcome": result.outcome,
        "verdict": result.verdict,
        "next_step": result.next_step,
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
    parts = [rounded_table(table) for table in tables if table is not None and len(table)]
    checks = [c for c in result.checks if not only_alarms or c["outcome"] in ("shortcut", "doubt")]
    parts += filter(None, [_findings(checks), conclusion_text(result, report)])
    return Outcome(document, "\n\n".join(parts), failed=result.failed)


def _findings(checks: list[dict[str, Any]]) -> str:
    width = max((len(check["outcome"]) for check in checks), default=0)
    return "\n".join(f"{check['outcome']:<{width}}  {printable(check['text'])}" for check in checks)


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
