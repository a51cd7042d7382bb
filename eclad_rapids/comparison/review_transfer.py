"""Carrying one run's review over to another.

"Expected" was said of what the first model does. So it carries over only to the same cause in the
same class, and never to something that the first run did not show.
"""

from collections.abc import Iterator
from dataclasses import replace

from eclad_rapids.audits.results import audit_of
from eclad_rapids.checks.finding import Finding
from eclad_rapids.comparison.overlap import Overlap, shared_images
from eclad_rapids.runs.review import EXPECTED, Stance
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.review_entries import CONCEPT, FINDING, IMAGE, MERGED_INTO, NAME, Entry
from eclad_rapids.verdicts.judgements import stance_on
from eclad_rapids.verdicts.review_draft import Draft
from eclad_rapids.verdicts.review_steps import change_review
from eclad_rapids.verdicts.subjects import finding_ids


def carry_review(first: StoredRun, second: StoredRun, overlap: Overlap) -> list[str]:
    """Add the first run's review to the second's store, and return what it was added to.

    Whatever the second run's own review mentions stays as it is. Entries keep their authors.
    """

    def carried(run: StoredRun) -> Draft:
        draft = Draft(run.review)
        for entry in _concept_entries(first, run, overlap):
            draft.add(entry)
        others = {FINDING: dict(_finding_stances(first, run)), IMAGE: _image_stances(first, run)}
        for about, stances in others.items():
            for subject in (each for each in stances if not run.review.standing(about, [each])):
                for entry in _moved(stances[subject], about, subject):
                    draft.add(entry)
        return draft

    if not carried(second).added:  # A store with nothing to take over need not be writable.
        return []
    draft = change_review(second.path, carried)
    labels = (
        draft.review.label(draft.review.whole(subject)) if isinstance(subject, int) else subject
        for subject in (each.subject for each in draft.added)
    )
    return list(dict.fromkeys(map(str, labels)))


def _moved(stance: Stance, about: str, subject: int | str) -> list[Entry]:
    """Return the entries behind the filled fields of a stance, for another subject."""
    kept = (each for each in stance.entries if getattr(stance, each.field, None))
    return [
        Entry(about, subject, each.field, each.value, each.by, each.time)
        for each in kept
        if each.field != NAME or each.value == stance.name
    ]


def _image_stances(first: StoredRun, second: StoredRun) -> dict[str, Stance]:
    if not (noted := first.review.images):
        return {}
    pairs = zip((first, second), shared_images(first, second), strict=True)
    names = zip(*(run.store.read("image_name")[rows].tolist() for run, rows in pairs), strict=True)
    return {new: noted[old] for old, new in names if old in noted}


def _finding_stances(first: StoredRun, second: StoredRun) -> Iterator[tuple[str, Stance]]:
    known = set(finding_ids(second))
    for subject, stance in first.review.findings.items():
        if stance.judgement != EXPECTED and subject in known:
            yield subject, stance
    earlier, later = (audit_of(run) for run in (first, second))
    if earlier is None or later is None:
        return
    accepted = [each for each in earlier._verdict.findings if each.is_set_aside]
    for finding in later._verdict.findings:
        if finding.judgement or isinstance(finding.subject, int) or not finding.is_concern:
            continue
        alike = [each for each in accepted if _cause_of(each) == _cause_of(finding)]
        stances = (stance_on(each, first.review) for each in alike)
        stance = next((each for each in stances if each.judgement == EXPECTED), Stance())
        covered = {name for each in alike for name in each.classes}
        if stance.judgement and covered.issuperset(finding.classes):
            # The bare kind would stand for every class, and so only does where it is about all.
            is_partial = 0 < len(finding.classes) < second.plan.n_classes and ":" not in finding.id
            yield from (
                (each, stance) for each in (finding.ids[1:] if is_partial else [finding.id])
            )


def _cause_of(finding: Finding) -> tuple[str, str | None]:
    """Return what a finding is about, apart from its classes."""
    is_by_class = finding.id == finding.id.partition(":")[0] or finding.id in finding.ids[1:]
    return finding.kind, None if is_by_class else finding.id


def _is_same_cause(
    first: StoredRun, second: StoredRun, overlap: Overlap, whole: int, concept: int
) -> bool:
    """Say whether a later concept is for an earlier one's class, and lies mostly inside it."""
    members = first.review.members(whole)
    classes = {first.plan.class_names[first.summary.class_to_test(each)] for each in members}
    is_inside = 2 * overlap.shared[members, concept].sum() >= overlap.areas[1][concept]
    return is_inside and second.plan.class_names[second.summary.class_to_test(concept)] in classes


def _concept_entries(first: StoredRun, second: StoredRun, overlap: Overlap) -> Iterator[Entry]:
    """Yield the entries of each concept's best match. Those that share one are merged."""
    own, backwards = second.review, overlap.reversed
    heirs: dict[int, int] = {}  # by the first run's whole concept
    for concept in second.summary.report_order.tolist():
        is_reviewed = concept in own.concepts or own.parts(concept)
        if is_reviewed or not (matches := backwards.matches(concept)):
            continue
        whole = first.review.whole(matches[0])
        if not (stance := first.review.stance(whole)).entries:
            continue
        is_expected = stance.judgement == EXPECTED
        if is_expected and not _is_same_cause(first, second, overlap, whole, concept):
            continue
        if stance.name in own.named.values():  # A name must stand for one concept.
            stance = replace(stance, name="")
        if (heir := heirs.setdefault(whole, concept)) != concept:
            stance = replace(stance, name="", note="")
            yield Entry(CONCEPT, concept, MERGED_INTO, heir, stance.entries[0].by)
        yield from _moved(stance, CONCEPT, concept)
