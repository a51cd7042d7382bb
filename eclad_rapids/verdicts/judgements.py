"""Applying a person's judgements to the findings."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from eclad_rapids.checks.finding import DOUBT, NOTE, SHORTCUT, Finding, cause_id
from eclad_rapids.experiments.edit import CONCEPT, MASKS
from eclad_rapids.experiments.effects import Effect, Test
from eclad_rapids.runs import wording
from eclad_rapids.runs.outcomes import CONFIRMED, UNTESTED, WITHOUT_EFFECT
from eclad_rapids.runs.review import EXPECTED, UNEXPECTED, Entry, Review
from eclad_rapids.runs.stored_run import StoredRun

_WEIGHT = 10  # What a person has rejected, and an experiment has shown, gives the headline.
_NEXT_STEP = "Run `eclad repair --flagged` on this store, or remove {} from the data and retrain."


def with_review(
    run: StoredRun, findings: list[Finding], effects: Mapping[Test, Effect]
) -> list[Finding]:
    """Set aside the findings that are expected, and add one for each unexpected concept."""
    rejected = list(_unexpected_concepts(run, effects))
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
    if entry.judgement == EXPECTED and (finding.is_alarm or finding.is_near_limit):
        text += ", so it does not count against the model."
        return replace(judged, outcome=NOTE, text=text, is_set_aside=True, is_near_limit=False)
    # An opinion does not make a weak experiment a strong one, so the outcome stays.
    return replace(judged, text=f"{text}.")


def _entry_for(finding: Finding, review: Review) -> Entry:
    """Return what a review says of a finding: for its own class, or else for all of its kind."""
    if not isinstance(finding.subject, str):
        return Entry() if finding.subject is None else review.entry(finding.subject)
    kind = finding.subject.partition(":")[0]
    # One exchange can test two opposite classes, and then the id of either will do.
    is_exchange = finding.test is not None and finding.n_tests == 1 and kind != MASKS
    either = [cause_id(kind, name) for name in finding.classes if is_exchange]
    entries = map(review.entry, [finding.subject, *either, kind])
    entry = next((each for each in entries if each.judgement), Entry())
    if finding.kind == "outside-masks" and not entry.judgement:
        carriers = [review.entry(concept) for concept in finding.figures["concepts"]]
        if carriers and all(each.judgement == EXPECTED for each in carriers):
            return carriers[0]
    return entry


def _unexpected_concepts(run: StoredRun, effects: Mapping[Test, Effect]) -> Iterator[Finding]:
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
            classes=(summary.class_names[summary.class_to_test(concept)],),
            subject=concept,
            name=label,
            test=effects.get((CONCEPT, summary.measured_as(concept))),
        )
