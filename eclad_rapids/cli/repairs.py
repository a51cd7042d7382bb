"""The commands that change a model and show the change: `repair` and `compare`."""

from pathlib import Path

import eclad_rapids as eclad
from eclad_rapids._formatting import between, percent, records
from eclad_rapids._terminal import printable
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, assignments, split_names, with_flags
from eclad_rapids.cli.output import check_report_path, labelled_lines, table
from eclad_rapids.options.repairs import CompareOptions, RepairOptions

_WHY = (
    "--fail-on worse passes only a run that is shown to be no worse. A finding that you mark as "
    "expected in the later run stops counting."
)


@with_flags(RepairOptions)
def repair(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Teach a model to ignore a shortcut, and prove it on other images. Exit with 1 if it fails."""
    from eclad_rapids.repairs.paths import check_store_of, page_of
    from eclad_rapids.report.pages import check_page_path

    out = Path(arguments["out"]).absolute()
    if not no_report:
        check_page_path(page_of(out))
        check_report_path(check_store_of(out))
    arguments["remove"] = split_names(*arguments["remove"] or ())
    arguments["suspect"] = assignments("--suspect", arguments["suspect"] or [])
    result = eclad.repair(**arguments)
    report = check_report = None
    if not no_report:  # A page links only to one that is there already.
        eclad.write_report(result)
        check_report, report = eclad.write_report(result.check.run), eclad.write_report(result)
    document = {
        "outcome": result.outcome,
        "verdict": result.verdict,
        "next_step": result.next_step,
        "findings": result.findings,
        "failed": result.failed,
        "removed": result.removed,
        "method": result.method,
        "left": result.left,
        "to_collect": result.to_collect,
        "rare_groups": result.rare_groups and str(result.rare_groups),
        "groups": records(result.groups),
        "sides" if result._answers.plan.task.targets else "accuracy": records(result.accuracy),
        "reliance": records(result.reliance),
        "weights": str(result.weights),
        "report": report and str(report),
        "check": {
            "outcome": result.check.outcome,
            "verdict": result.check.verdict,
            "checks": result.check.checks,
            "store": str(result.check.run.path),
            "report": check_report and str(check_report),
        },
    }
    conclusion = {
        "Outcome": result.outcome,
        "Verdict": result.verdict,
        "Next": result.next_step,
        "Failed": result.check.failure,
        "Weights": result.weights,
        "Rare": result.rare_groups,
        "Check": result.check.run.path,
        "Report": report,
    }
    parts = [
        _accuracy_table(result),
        "\n".join(map(printable, result.findings)),
        labelled_lines(conclusion),
    ]
    return Outcome(document, "\n\n".join(parts), failed=result.failed)


def _accuracy_table(result: "eclad.Repair") -> str:
    from eclad_rapids.report.repair_page import classes_to_show

    answers = result._answers
    names = {each.label: answers.version_names(each) for each in answers.experiments}
    rows = [
        (
            names.get(row["removed"], {}).get(row["version"], row["version"]),
            row["class"],
            row["images"],
            *(_with_interval(row, model) for model in ("before", "after")),
        )
        for row in records(result.accuracy[result.accuracy["class"].isin(classes_to_show(result))])
    ]
    rows += [
        (
            f"unedited, {'with' if row['has_it'] else 'without'} {row['removed']}",
            row["class"],
            row["images"],
            *(_with_interval(row, model) if row["images"] else "" for model in ("before", "after")),
        )
        for row in records(result.groups)
    ]
    measure = "right side" if answers.plan.task.targets else answers.measure
    return table([("images", "class", "count", f"{measure} before", f"{measure} after"), *rows])


def _with_interval(row: dict[str, float], model: str) -> str:
    low, high = percent(row[f"{model}_low"]), percent(row[f"{model}_high"])
    return f"{percent(row[model]):>5} ({between(low, high)})"


@with_flags(CompareOptions)
def compare(arguments: Arguments) -> Outcome:
    """Say which of two or more runs on the same images is safer, and what differs."""
    result = eclad.compare(**arguments)
    document = result._document()
    counts = result.concepts["status"].value_counts(sort=False)
    conclusion = {
        "Matches": ", ".join(f"{count} {status}" for status, count in counts.items()),
        "Outcome": result.outcome,
        "Verdict": result.verdict,
        "Failed": result.failed and _WHY,
        "Report": document["report"],
    }
    changes = table((each["change"], each["text"]) for each in result.changes)
    text = "\n\n".join(
        filter(None, [table(result._cause_rows()), changes, labelled_lines(conclusion)])
    )
    return Outcome(document, text, failed=result.failed)
