"""The verdict on a run, and on its audit if it has one, in plain words."""

from typing import TYPE_CHECKING, Any, NamedTuple

from eclad_rapids.audits.findings import concepts, data, masks, whole_image
from eclad_rapids.audits.findings.finding import (
    DOUBT,
    INCONCLUSIVE,
    NONE_FOUND,
    OUTCOMES,
    SHORTCUT,
    UNTESTED,
    Finding,
)
from eclad_rapids.audits.findings.review import with_review
from eclad_rapids.errors import some_of
from eclad_rapids.runs.stored_run import StoredRun

if TYPE_CHECKING:
    from eclad_rapids.audits.results import Audit

_BEYOND_REACH = Finding(
    "scope",
    UNTESTED,
    "No test covers a shortcut that looks like a natural thing in a varying place, such as a "
    "background object, or one that these images do not show. Nor does any test cover "
    "images from another source.",
)
_NO_ANSWERS = Finding(
    "concepts",
    DOUBT,
    "Experiments do not apply to an embedding without labels, which gives no answer that an edit "
    "could change. Only the data was checked.",
    cause="without labels, no experiment can show what an embedding goes by",
    next_step="Put the images into a folder for each class, and check again.",
)
_OLDER_AUDIT = Finding(
    "older-audit",
    DOUBT,
    "An earlier release made this audit, with no tests of the whole image or of the data.",
    cause="this audit lacks most of today's tests",
    next_step="Run `eclad audit` on this store again.",
)


class Verdict(NamedTuple):
    """Holds a conclusion, and the findings behind it with the worst first."""

    outcome: str  # UNTESTED for a run without an audit
    headline: str
    next_step: str
    findings: list[Finding]


def verdict_without_audit(run: StoredRun) -> Verdict:
    headline = "Check that the top concepts lie where they should."
    if run.attributes["warnings"]:
        headline = "Read the cautions below first."
    if run.n_concepts:
        headline += " No audit has tested the concepts yet."
    next_step = "Run `eclad audit` on this store to look for shortcuts."
    findings = with_review(run, [data.performance_finding(run), *concepts.opening_findings(run)])
    return Verdict(UNTESTED, headline, next_step, findings)


def verdict_of(run: StoredRun, audit: "Audit", details: dict[str, Any]) -> Verdict:
    """Conclude from an audit, whose attribute in the store is `details`."""
    findings = with_review(run, _findings(run, audit, details))
    findings.sort(key=lambda finding: (OUTCOMES.index(finding.outcome), -_weight(finding)))
    first = findings[0]
    if first.outcome == SHORTCUT:
        headline = f"The model probably relies on a shortcut: {first.cause}."
    elif first.outcome == DOUBT:
        headline = f"There are reasons for doubt: {first.cause}."
    else:
        n_open = sum(finding.outcome == INCONCLUSIVE for finding in findings)
        caveat = f", but {n_open} of them proved inconclusive" if n_open else ""
        if names := dict.fromkeys(each.by for each in findings if each.is_set_aside):
            caveat = f" apart from what {some_of(names)} marked as expected{caveat}"
        return Verdict(
            NONE_FOUND,
            f"These tests found no shortcut{caveat}. They cannot rule out one of another kind.",
            "Have an expert look at the top concepts, and test on images from a new source.",
            findings,
        )
    return Verdict(first.outcome, headline, first.next_step, findings)


def _weight(finding: Finding) -> float:
    """Return what ranks a finding among those with its outcome. Harmless ones keep their order."""
    return finding.weight if finding.outcome in (SHORTCUT, DOUBT) else 0


def _findings(run: StoredRun, audit: "Audit", details: dict[str, Any]) -> list[Finding]:
    found = [*data.accuracy_findings(run, details.get("training")), *concepts.opening_findings(run)]
    if "aspects" in details:
        found += whole_image.aspect_findings(run.plan.task, details)
        found += concepts.artefact_findings(run, details["artefacts"])
        is_explained = any(finding.outcome == SHORTCUT for finding in found)
        found.append(concepts.experiments_finding(run, is_explained=is_explained))
        found += whole_image.framing_findings(details)
        found += data.predictor_findings(run.plan.task, details["predictors"])
        found += data.twin_findings(details["twins"])
    elif not run.plan.task.has_answers:
        found += [_NO_ANSWERS, *data.twin_findings(details["twins"])]
    else:
        found.append(_OLDER_AUDIT)
    found += masks.mask_findings(run, details, audit.shortcuts)
    found += concepts.stability_findings(run, audit.concepts)
    found += concepts.confounder_findings(run, details["confounders"])
    return [*found, _BEYOND_REACH]
