"""Applying a person's judgements to the findings."""

from collections.abc import Iterator
from dataclasses import replace

from eclad_rapids.audits.findings.finding import DOUBT, NOTE, SHORTCUT, Finding
from eclad_rapids.runs import wording
from eclad_rapids.runs.outcomes import CONFIRMED, UNTESTED, WITHOUT_EFFECT
from eclad_rapids.runs.review import EXPECTED, FINDINGS, UNEXPECTED, Entry, Review
from eclad_rapids.runs.stored_run import StoredRun

_WEIGHT = 10  # What a person has rejected, and an experiment has shown, gives the headline.
_NEXT_STEP = "Run `eclad repair --flagged` on this store, or remove {} from the data and retrain."


def subject_of(finding: Finding) -> int | str | None:
    """Return the concept or the kind under which a review can judge a finding, if it can."""
    if finding.kind in ("artefact", "confounder", "review"):
        return finding.concept
    if finding.kind == "outside-masks":
        return "masks"
    return finding.kind if finding.kind in FINDINGS and finding.figures else None


def with_review(run: StoredRun, findings: list[Finding]) -> list[Finding]:
    """Set aside the findings that are expected, and add one for each unexpected concept."""
    rejected = list(_unexpected_concepts(run))
    # A finding on a rejected concept takes the place of those on its signs of an artefact.
    concepts = {finding.concept for finding in rejected if finding.outcome == SHORTCUT}
    kept = [
        _judged(finding, run.review)
        for finding in findings
        if finding.kind != "artefact"
        or finding.concept is None
        or run.review.whole(finding.concept) not in concepts
    ]
    return [*kept, *rejected]


def _judged(finding: Finding, review: Review) -> Finding:
    entry = _entry_for(finding, review)
    if not entry.judgement:
        return finding
    judged = replace(finding, judgement=entry.judgement, by=entry.by)
    text = f"{finding.text} {entry.by} marked this as {entry.judgement}"
    if entry.judgement == EXPECTED and finding.outcome in (SHORTCUT, DOUBT):
        text += ", so it does not count against the model."
        return replace(judged, outcome=NOTE, text=text, is_set_aside=True)
    # An opinion does not make a weak experiment a strong one, so the outcome stays.
    return replace(judged, text=f"{text}.")


def _entry_for(finding: Finding, review: Review) -> Entry:
    subject = subject_of(finding)
    entry = Entry() if subject is None else review.entry(subject)
    if finding.kind == "outside-masks" and not entry.judgement:
        carriers = [review.entry(concept) for concept in finding.figures["concepts"]]
        if carriers and all(each.judgement == EXPECTED for each in carriers):
            return carriers[0]
    return entry


def _unexpected_concepts(run: StoredRun) -> Iterator[Finding]:
    summary, review = run.merged.summary, run.review
    for concept in summary.report_order.tolist():
        if (entry := review.entry(concept)).judgement != UNEXPECTED:
            continue
        label, tested = review.label(concept), summary.outcome(concept)
        if tested == CONFIRMED:
            outcome, remark = SHORTCUT, "and experiments confirm that the model uses it"
            cause = f"{label}, which {entry.by} marked as unexpected"
            next_step = f"Remove {label} from the data, and retrain."
            if run.plan.task.can_be_repaired:
                next_step = _NEXT_STEP.format(label)
        else:
            outcome, remark = DOUBT, "but the experiments on it were inconclusive"
            if tested == WITHOUT_EFFECT:
                outcome, remark = NOTE, "but it has no effect in the experiments"
            elif tested == UNTESTED:
                remark = "but no experiment has tested it"
            cause = f"{entry.by} marked {label} as unexpected, and its effect is not known"
            next_step = "Run `eclad audit` on this store, with more images if there are any."
        text = f"{entry.by} marked {label} as unexpected, {remark}."
        yield Finding(
            "review",
            outcome,
            f"{text} {wording.experiment_sentences(summary, concept)}".rstrip(),
            {"experiments": tested},
            concept,
            cause=cause,
            next_step=next_step,
            weight=_WEIGHT if outcome == SHORTCUT else 1,
            judgement=UNEXPECTED,
            by=entry.by,
        )
