"""`eclad review`."""

import re
from typing import Any

import eclad_rapids as eclad
from eclad_rapids._formatting import records
from eclad_rapids._progress import log
from eclad_rapids.cli.checks import conclusion_text
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, Cases, MovedData, NoReport, split_names, with_flags
from eclad_rapids.cli.output import check_report_path, table
from eclad_rapids.errors import InputError, require_range
from eclad_rapids.options.reviews import ReviewOptions

_NEXT_NAME = re.compile(r",(?=\s*\d+\s*=)")  # A name may hold commas.


@with_flags(ReviewOptions)
def review(
    arguments: Arguments, no_report: NoReport = False, cases: Cases = None, data: MovedData = None
) -> Outcome:
    """Name, merge and judge a run's concepts and findings. With no option, print the review."""
    is_change = any(value for name, value in arguments.items() if name not in ("run", "reviewer"))
    writes_report = is_change and not no_report
    if writes_report:
        require_range("--cases", cases, 0)
        check_report_path(arguments["run"])
    elif cases is not None or data is not None:
        log.warning("--cases and --data have no effect if no report is written.")
    run = eclad.review(**arguments | _parsed_flags(arguments))
    report = eclad.write_report(run, cases=cases, data=data) if writes_report else None
    audit, decisions = eclad.read_audit(run), run.review
    document = {
        "review": records(decisions),
        "entries": [each.as_json() for each in run._stored.review.entries],
        "outcome": audit and audit.outcome,
        "verdict": audit and audit.verdict,
        "store": str(run.path),
        "report": report and str(report),
    }
    shown = decisions.dropna(axis="columns", how="all").map(lambda c: "" if c is None else c)
    parts = [table([shown.columns, *shown.values]) if len(shown) else "The run has no review."]
    if audit is not None:
        parts.append(conclusion_text(audit, report))
    elif report is not None:
        parts.append(f"Report: {report}")
    return Outcome(document, "\n\n".join(parts))


def _parsed_flags(arguments: Arguments) -> dict[str, Any]:
    """Turn the texts of the repeated flags into the Python function's lists and mappings."""
    names = [pair for text in arguments["name"] or () for pair in _NEXT_NAME.split(text)]
    parsed: dict[str, Any] = {
        "name": _pairs("--name", names),
        "note": _pairs("--note", arguments["note"] or []),
        "merge": [split_names(text) for text in arguments["merge"] or ()],
    }
    for name in ("expected", "unexpected", "separate", "clear"):
        parsed[name] = split_names(*arguments[name] or ())
    return {name: value or None for name, value in parsed.items()}


def _pairs(option: str, texts: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        key, sign, value = text.partition("=")
        if not sign:
            raise InputError(f"{option} takes a concept and a text, as in 3=tag, not {text!r}.")
        if pairs.setdefault(key.strip(), value) != value:
            raise InputError(f"{option} is given twice for {key.strip()}. Keep one.")
    return pairs
