"""Keeping a verdict short, although a check has a result for every class."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from eclad_rapids.checks.check import Measurements
from eclad_rapids.checks.finding import DOUBT, INCONCLUSIVE, NONE_FOUND, SHORTCUT, Finding, quoted

_WORST_FIRST = (SHORTCUT, DOUBT, INCONCLUSIVE, NONE_FOUND)


def severity(finding: Finding) -> tuple[int, bool]:
    """Return a key that sorts the findings of tests, the worst first."""
    return _WORST_FIRST.index(finding.outcome), not finding.is_near_limit


def one_for_each_alarm(measured: Measurements, findings: Sequence[Finding]) -> Iterator[Finding]:
    """Yield one check's alarms, and for each other outcome a single finding on all its classes.

    The findings come the worst first. No review can then clear one class's alarm with another's.
    """
    if not measured.has_trials:
        yield from findings[:1]
        return
    yield from (each for each in findings if each.is_alarm or each.is_near_limit)
    for outcome in (INCONCLUSIVE, NONE_FOUND):
        alike = [each for each in findings if each.outcome == outcome and not each.is_near_limit]
        if len(alike) < 2:
            yield from alike
            continue
        first, classes = alike[0], tuple(name for each in alike for name in each.classes)
        others = [name for name in classes if name not in first.classes]
        also = "It is inconclusive for" if outcome == INCONCLUSIVE else "Nothing was found for"
        ending = "too" if outcome == INCONCLUSIVE else "either"
        yield replace(
            first,
            text=f"{first.text} {also} {quoted(others)} {ending}.",
            classes=classes,
            subject=first.kind if len(alike) == len(findings) else None,
            n_tests=len(alike),
        )
