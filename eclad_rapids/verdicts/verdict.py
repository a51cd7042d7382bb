"""The verdict on a run, and on its audit if it has one, in plain words."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from eclad_rapids._formatting import listed
from eclad_rapids.checks.accuracy import performance_finding
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import (
    DOUBT,
    INCONCLUSIVE,
    NONE_FOUND,
    OUTCOMES,
    SHORTCUT,
    UNTESTED,
    Finding,
)
from eclad_rapids.checks.registry import CHECKS
from eclad_rapids.checks.top_concept import opening_findings
from eclad_rapids.errors import some_of
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.causes import causes_of, classes_of
from eclad_rapids.verdicts.gate import floor_findings
from eclad_rapids.verdicts.joins import joined
from eclad_rapids.verdicts.judgements import with_review
from eclad_rapids.verdicts.policy import Policy

_BEYOND_REACH = Finding(
    "scope",
    UNTESTED,
    "No test covers a shortcut that these images do not show, or images from another source.",
)
_NO_MODEL = Finding(
    "model",
    UNTESTED,
    "Whether a model goes by any of this was not tested. `eclad check` does that.",
)
_NO_ANSWERS = Finding(
    "concepts",
    DOUBT,
    "Experiments do not apply to an embedding without labels, which gives no answer that an edit "
    "could change. Only the data was checked.",
    cause="without labels, no experiment can show what an embedding goes by",
    next_step="Put the images into a folder for each class, and check again.",
    is_gap=True,
)
_OLDER_AUDIT = Finding(
    "older-audit",
    DOUBT,
    "An earlier release made this audit, with no tests of the whole image or of the data.",
    cause="this audit lacks most of today's tests",
    next_step="Run `eclad audit` on this store again.",
    is_gap=True,
)


class Verdict(NamedTuple):
    """Holds a conclusion, and the findings behind it with the worst first."""

    outcome: str  # UNTESTED for a run without an audit
    headline: str
    next_step: str
    findings: list[Finding]
    causes: list[dict[str, Any]]
    classes: list[dict[str, Any]]


def verdict_without_audit(run: StoredRun) -> Verdict:
    headline = "Check that the top concepts lie where they should."
    if run.attributes["warnings"]:
        headline = "Read the cautions below first."
    if run.n_concepts:
        headline += " No audit has looked for shortcuts yet."
    next_step = "Run `eclad audit` on this store to look for shortcuts."
    findings = with_review(run, [performance_finding(run), *opening_findings(run)], {}, Policy())
    return Verdict(UNTESTED, headline, next_step, findings, [], [])


def verdict_of(measured: Measurements, policy: Policy) -> Verdict:
    """Let every check judge what an audit has measured, apply the review, and conclude."""
    run, found = measured.run, measured.earlier
    for check in CHECKS:
        found += list(_findings_of(check, measured, policy.limits))
    if not run.plan.task.has_model:
        found.append(_NO_MODEL)
    elif not run.plan.task.has_answers:
        found.append(_NO_ANSWERS)
    elif not _has_experiments(measured):
        found.append(_OLDER_AUDIT)
    found += [*floor_findings(run, policy), _BEYOND_REACH]
    found = with_review(run, joined(measured, found, policy.limits), measured.effects, policy)
    findings = _by_cause(sorted(found, key=_rank))
    causes = causes_of(run, findings)
    classes = classes_of(run, findings, causes, has_trials=measured.has_trials)
    caveat = _open_classes(classes) if measured.has_trials else ""
    outcome, headline, next_step = _conclusion(findings, caveat)
    if outcome == NONE_FOUND and not run.plan.task.has_model:
        headline = headline.replace("no shortcut", "nothing in the data to mislead a model")
        next_step = "Train a model, and test it with `eclad check`."
    if assumed := run.attributes.get("assumed"):
        headline += f" This assumes that the model was trained with {assumed}."
    return Verdict(outcome, headline, next_step, findings, causes, classes)


def _open_classes(classes: list[dict[str, Any]]) -> str:
    """Return the clause that counts the classes that were not cleared, if there are any."""
    counts = Counter(each["outcome"] for each in classes)
    words = {INCONCLUSIVE: "some proved inconclusive for", UNTESTED: "some went untested for"}
    parts = [f"{text} {counts[outcome]:,}" for outcome, text in words.items() if counts[outcome]]
    return f", but {' and '.join(parts)} of the {len(classes):,} classes" if parts else ""


def _has_experiments(measured: Measurements) -> bool:
    """Say whether an audit has the tests that the first release lacked."""
    return "twins" in measured.details


def _findings_of(check: Check, measured: Measurements, limits: Limits) -> Iterator[Finding]:
    plan, needs_answers = measured.run.plan, "answers" in check.needs
    if not _has_experiments(measured) and (needs_answers or check.kind in ("twins", "predictors")):
        return
    if check.applies_to(plan):
        yield from check.judge(measured, limits)
    elif plan.task.has_answers and check.if_unmet:  # Otherwise one finding says it for all checks.
        yield Finding(check.kind, UNTESTED, check.if_unmet)


def _rank(finding: Finding) -> tuple[int, bool, bool, float]:
    """Rank a finding by its outcome, and then by its weight. Harmless ones keep their order.

    One near a limit follows the doubts, apart from those of negative weight.
    """
    weight = finding.weight if finding.is_alarm or finding.is_near_limit else 0
    outcome = DOUBT if finding.is_near_limit else finding.outcome
    return OUTCOMES.index(outcome), weight < 0, finding.is_near_limit, -weight


def _by_cause(findings: list[Finding]) -> list[Finding]:
    """Give the finding that names a cause the place of the worst that has its outcome."""
    places: dict[tuple[str, str], int] = {}
    for place, each in enumerate(findings):
        places.setdefault((each.part_of or each.id, each.outcome), place)
    leads = {each.part_of for each in findings}

    def place_of(item: tuple[int, Finding]) -> tuple[int, bool]:
        place, each = item
        is_joined = each.part_of is not None or each.id in leads
        return places[each.part_of or each.id, each.outcome] if is_joined else place, bool(
            each.part_of
        )

    return [each for _, each in sorted(enumerate(findings), key=place_of)]


def _conclusion(findings: list[Finding], caveat: str) -> tuple[str, str, str]:
    """Return the outcome, the headline and the next step."""
    first = findings[0]
    if first.outcome == SHORTCUT:
        return SHORTCUT, f"The model probably relies on a shortcut: {first.cause}.", first.next_step
    if first.outcome == DOUBT:
        return DOUBT, f"There are reasons for doubt: {first.cause}.", first.next_step
    if first.is_near_limit:  # An effect that may reach its limit is no pass.
        headline = f"There are reasons for doubt: the test of {first.name} cannot clear the model."
        return DOUBT, headline, "Look at its pictures, or check again with more images."
    if unmade := next((f for f in findings if f.outcome == UNTESTED and f.cause), None):
        return DOUBT, f"There are reasons for doubt: {unmade.cause}.", unmade.next_step
    ending = "They cannot rule out one of another kind."
    if unanswered := dict.fromkeys(f.name or f.kind for f in findings if f.outcome == INCONCLUSIVE):
        first_few = listed([*unanswered]) if len(unanswered) <= 3 else some_of(unanswered, 3)
        ending = f"No answer came from the tests of {first_few}."
    judges = (str(each.by) for each in findings if each.is_set_aside)
    if names := dict.fromkeys(re.sub("^The ", "the ", name) for name in judges):
        caveat = f" apart from what {some_of(names)} marked as expected{caveat}"
    return (
        NONE_FOUND,
        f"These tests found no shortcut{caveat}. {ending}",
        "Have an expert look at the top concepts, and test on images from a new source.",
    )
