"""Applying a person's judgements to the findings."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from eclad_rapids.checks import question
from eclad_rapids.checks.finding import DOUBT, NOTE, SHORTCUT, Finding
from eclad_rapids.experiments.edit import CONCEPT, MASKS
from eclad_rapids.experiments.effects import Effect, Test
from eclad_rapids.runs import wording
from eclad_rapids.runs.outcomes import CONFIRMED, UNTESTED, WITHOUT_EFFECT
from eclad_rapids.runs.review import EXPECTED, UNEXPECTED, Review, Stance
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import PART, THING_KINDS, cause_id
from eclad_rapids.store.review_entries import FINDING, JUDGEMENT, Entry
from eclad_rapids.verdicts.policy import Policy

_WEIGHT = 10  # What a person has rejected, and an experiment has shown, gives the headline.
_NEXT_STEP = "Run `eclad repair --flagged` on this store, or remove {} from the data and retrain."


def with_review(
    run: StoredRun, findings: list[Finding], effects: Mapping[Test, Effect], policy: Policy
) -> list[Finding]:
    """Set aside the findings that are expected, and add one for each unexpected concept."""
    rejected = list(_unexpected_concepts(run, effects))
    # A finding on a rejected concept takes the place of those on its signs of an artefact.
    concepts = {finding.concept for finding in rejected if finding.outcome == SHORTCUT}
    by_policy = (
        Entry(FINDING, each, JUDGEMENT, EXPECTED, "The policy") for each in policy.expected
    )
    reviews = (run.review, Review(tuple(by_policy)))
    leads = {each.id: each for each in reversed(findings)}

    def stances(finding: Finding) -> list[Stance]:
        lead = [leads[finding.part_of]] if finding.part_of else []
        return [stance_on(each, review) for each in (finding, *lead) for review in reviews]

    kept = [
        _judged(finding, stances(finding))
        for finding in findings
        if finding.kind not in ("artefact", PART, question.KIND)
        or finding.concept is None
        or run.review.whole(finding.concept) not in concepts
    ]
    return [*kept, *rejected]


def _judged(finding: Finding, stances: list[Stance]) -> Finding:
    """Apply the first of some stances that has a judgement."""
    stance = next((each for each in stances if each.judgement), Stance())
    if not stance.judgement:
        return finding
    judged = replace(finding, judgement=stance.judgement, by=stance.by)
    text = f"{finding.text} {stance.by} marked this as {stance.judgement}"
    if stance.judgement == EXPECTED and finding.is_concern:
        text += ", so it does not count against the model."
        cleared = replace(judged, outcome=NOTE, is_near_limit=False, is_gap=False)
        return replace(cleared, text=text, set_aside_from=finding.outcome)
    text += f".{_dissent(stance)}"
    if finding.kind == question.KIND and finding.concept is None:  # Its experiment is strong.
        return replace(judged, outcome=SHORTCUT, text=text, cause=finding.name)
    # An opinion does not make a weak experiment a strong one, so the outcome stays.
    return replace(judged, text=text)


def _dissent(stance: Stance) -> str:
    sentence = f" {stance.disputed_by} marked it as expected, which is not settled yet."
    return sentence if stance.disputed_by else ""


def stance_on(finding: Finding, review: Review) -> Stance:
    """Return what a review says of a finding: for its own class, or else for all of its kind."""
    own, *of_classes = finding.ids
    by_class = [stance for stance in map(review.stance, of_classes) if stance.judgement]
    # One exchange can test two opposite classes, and then the id of either will do.
    is_exchange = finding.test is not None and finding.n_tests == 1 and finding.kind != MASKS
    if not is_exchange and len(by_class) < len(of_classes):
        by_class = []
    by_class.sort(key=lambda each: each.judgement == EXPECTED)
    first = review.stance(own if finding.subject is None else finding.subject)
    stances = [first, *by_class, review.stance(own.partition(":")[0]), review.stance(finding.kind)]
    if isinstance(finding.subject, str) and finding.kind in (*THING_KINDS, question.KIND):
        stances[-1:-1] = (review.stance(cause_id(finding.kind, name)) for name in finding.classes)
    stance = next((each for each in stances if each.judgement), Stance())
    if finding.kind == "outside-masks" and not stance.judgement:
        carriers = [review.stance(concept) for concept in finding.figures["concepts"]]
        if carriers and all(each.judgement == EXPECTED for each in carriers):
            return carriers[0]
    return stance


def _unexpected_concepts(run: StoredRun, effects: Mapping[Test, Effect]) -> Iterator[Finding]:
    summary, review = run.merged.summary, run.review
    for concept in summary.report_order.tolist():
        if (stance := review.stance(concept)).judgement != UNEXPECTED:
            continue
        label, tested = run.concept_label(concept), summary.outcome(concept)
        if tested == CONFIRMED:
            outcome, remark = SHORTCUT, "and experiments confirm that the model uses it"
            cause = f"{label}, which {stance.by} marked as unexpected"
            next_step = f"Remove {label} from the data, and retrain."
            if run.plan.task.can_be_repaired:
                next_step = _NEXT_STEP.format(label)
        else:
            outcome, remark = DOUBT, "but the experiments on it were inconclusive"
            if tested == WITHOUT_EFFECT:
                outcome, remark = NOTE, "but it has no effect in the experiments"
            elif tested == UNTESTED:
                remark = "but no experiment has tested it"
            cause = f"{stance.by} marked {label} as unexpected, and its effect is not known"
            next_step = "Run `eclad audit` on this store, with more images if there are any."
        text = f"{stance.by} marked {label} as unexpected, {remark}.{_dissent(stance)}"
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
            by=stance.by,
            classes=(summary.class_names[summary.class_to_test(concept)],),
            subject=concept,
            is_gap=outcome == DOUBT,
            name=run.concept_name(concept),
            test=effects.get((CONCEPT, summary.measured_as(concept))),
        )
