"""Carrying one run's review over to another.

"Expected" was said of what the first model does. So it carries over only to the same cause in the
same class, and never to something that the first run did not show.
"""

from collections.abc import Iterator
from dataclasses import replace

from eclad_rapids.audits.results import audit_of
from eclad_rapids.checks.finding import Finding
from eclad_rapids.comparison.overlap import Overlap, shared_images
from eclad_rapids.runs.review import EXPECTED, Entry, Review
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.judgements import entry_for
from eclad_rapids.verdicts.review_steps import change_review
from eclad_rapids.verdicts.subjects import finding_ids


def carry_review(first: StoredRun, second: StoredRun, overlap: Overlap) -> list[str]:
    """Add the first run's review to the second's store, and return what it was added to.

    Whatever the second run's own review mentions stays as it is.
    """

    def carried(run: StoredRun) -> tuple[Review, str]:
        return _with_review_of(first, run, overlap), f"carried over from {first.path.name}"

    new, _ = carried(second)
    if new == (old := second.review):
        return []
    change_review(second.path, carried)
    concepts = dict.fromkeys(new.whole(each) for each in new.concepts if each not in old.concepts)
    known = {*old.findings, *old.images}
    others = [each for each in (*new.findings, *new.images) if each not in known]
    return [*map(new.label, concepts), *others]


def _with_review_of(first: StoredRun, second: StoredRun, overlap: Overlap) -> Review:
    own = second.review
    images = {}
    if first.review.images:
        pairs = zip((first, second), shared_images(first, second), strict=True)
        names = zip(
            *(run.store.read("image_name")[rows].tolist() for run, rows in pairs), strict=True
        )
        images = {new: first.review.images[old] for old, new in names if old in first.review.images}
    return replace(
        own,
        concepts={**dict(_concept_entries(first, second, overlap)), **own.concepts},
        findings={**dict(_finding_entries(first, second)), **own.findings},
        images={**images, **own.images},
    )


def _finding_entries(first: StoredRun, second: StoredRun) -> Iterator[tuple[str, Entry]]:
    known = set(finding_ids(second))
    for subject, entry in first.review.findings.items():
        if entry.judgement != EXPECTED and subject in known:
            yield subject, entry
    earlier, later = (audit_of(run) for run in (first, second))
    if earlier is None or later is None:
        return
    accepted = [each for each in earlier._verdict.findings if each.is_set_aside]
    for finding in later._verdict.findings:
        if finding.judgement or isinstance(finding.subject, int) or not finding.is_concern:
            continue
        alike = [each for each in accepted if _cause_of(each) == _cause_of(finding)]
        entries = (entry_for(each, first.review) for each in alike)
        entry = next((each for each in entries if each.judgement == EXPECTED), Entry())
        covered = {name for each in alike for name in each.classes}
        if entry.judgement and covered.issuperset(finding.classes):
            # The bare kind would stand for every class, and so only does where it is about all.
            is_partial = 0 < len(finding.classes) < second.plan.n_classes and ":" not in finding.id
            yield from ((each, entry) for each in (finding.ids[1:] if is_partial else [finding.id]))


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


def _concept_entries(
    first: StoredRun, second: StoredRun, overlap: Overlap
) -> Iterator[tuple[int, Entry]]:
    """Yield the entry of each concept's best match. Those that share a reviewed one are merged."""
    own, backwards = second.review, overlap.reversed
    heirs: dict[int, int] = {}  # by the first run's whole concept
    for concept in second.summary.report_order.tolist():
        is_reviewed = concept in own.concepts or own.parts(concept)
        if is_reviewed or not (matches := backwards.matches(concept)):
            continue
        whole = first.review.whole(matches[0])
        entry = first.review.entry(whole)
        if entry == Entry() and not first.review.parts(whole):
            continue
        is_expected = entry.judgement == EXPECTED
        if is_expected and not _is_same_cause(first, second, overlap, whole, concept):
            continue
        if entry.name in own.named.values():  # A name must stand for one concept.
            entry = replace(entry, name="")
        if (heir := heirs.setdefault(whole, concept)) != concept:
            entry = replace(entry, name="", note="", merged_into=heir)
        if entry != Entry():
            yield concept, entry
