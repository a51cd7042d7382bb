"""Carrying one run's review over to another, for the concepts that lie in the same places."""

from collections.abc import Iterator
from dataclasses import replace

from eclad_rapids.comparison.overlap import Overlap, shared_images
from eclad_rapids.runs.review import Entry, Review
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.review_command import change_review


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
    others = [
        each for each in (*new.findings, *new.images) if each not in {**old.findings, **old.images}
    ]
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
        findings={**first.review.findings, **own.findings},
        images={**images, **own.images},
    )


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
        if entry.name in own.named.values():  # A name must stand for one concept.
            entry = replace(entry, name="")
        if (heir := heirs.setdefault(whole, concept)) != concept:
            entry = replace(entry, name="", note="", merged_into=heir)
        if entry != Entry():
            yield concept, entry
