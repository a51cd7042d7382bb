"""The gate, which passes only a model that the tests have looked at and cleared."""

from collections.abc import Collection, Sequence

from eclad_rapids.checks.finding import DOUBT, INCONCLUSIVE, SHORTCUT, UNTESTED, Finding
from eclad_rapids.checks.registry import CHECKS
from eclad_rapids.runs.review import EXPECTED
from eclad_rapids.verdicts.subjects import FLOOR

_KINDS_OF_CHECK = {check.kind: (check.kind, *check.other_kinds) for check in CHECKS}


def gate_failure(findings: Sequence[Finding], fail_on: Collection[str]) -> str | None:
    """Say why the findings fail a gate, if they do. `fail_on` has outcomes and findings' ids."""
    for finding in findings:
        if finding.judgement != EXPECTED and (reason := _reason(finding, fail_on)):
            return f"{reason} If you accept that, mark {finding.id} as expected."
    return None


def _reason(finding: Finding, fail_on: Collection[str]) -> str | None:
    if finding.kind == FLOOR and finding.is_alarm:
        return finding.text
    if not fail_on:
        return None
    if finding.outcome == SHORTCUT:
        return f"The check has found a shortcut: {finding.cause}."
    if finding.is_gap:
        return f"The tests cannot clear the model. {finding.text}"
    if finding.outcome == UNTESTED and any(
        each.partition(":")[0] in _KINDS_OF_CHECK.get(finding.kind, [finding.kind])
        for each in fail_on
    ):
        return f"The policy names a test that was not made. {finding.text}"
    is_listed = not {DOUBT, finding.kind, *finding.ids}.isdisjoint(fail_on)
    if is_listed and finding.outcome == DOUBT:
        return f"The check has a doubt: {finding.cause}."
    if is_listed and finding.outcome == INCONCLUSIVE and finding.classes:
        return f"A test was inconclusive. {finding.text}"
    return None
