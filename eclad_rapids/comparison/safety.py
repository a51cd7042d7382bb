"""Saying which of several audited models is the safest, if the audits show that."""

from collections.abc import Mapping, Sequence

import pandas as pd

from eclad_rapids.audits.results import StoredAudit
from eclad_rapids.comparison.causes import is_firm
from eclad_rapids.comparison.concepts import concept_changes
from eclad_rapids.comparison.findings import has_fewer_shortcuts
from eclad_rapids.comparison.overlap import Overlap


def _worst_case(audit: StoredAudit) -> float:
    """Estimate the worst class's accuracy, once the strongest shortcut points the wrong way."""
    run, findings = audit._run, audit._verdict.findings
    accuracy = 1 - pd.Series(run.is_wrong()).groupby(run.classes()).mean().max()
    tests = (each.test for each in findings if each.test and is_firm(each, findings))
    return accuracy * (1 - max((test.strongest.flips.mean for test in tests), default=0))


def safest(
    audits: Sequence[StoredAudit], overlaps: Mapping[tuple[int, int], Overlap]
) -> int | None:
    """Return the position of the audit that is safer than every other, or None.

    A model that always gives one answer has no shortcut, so its worst case must be better too.
    """
    worst_cases = list(map(_worst_case, audits))
    best = worst_cases.index(max(worst_cases))
    for (a, b), overlap in overlaps.items():
        if best in (a, b):
            pair = audits[a], audits[b]
            concepts = concept_changes(pair[0]._run, pair[1]._run, overlap, pair)
            is_better = worst_cases[a] != worst_cases[b]
            if not (is_better and has_fewer_shortcuts(pair, overlap, concepts, int(best == b))):
                return None
    return best
