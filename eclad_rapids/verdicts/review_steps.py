"""Keeping a person's names, merges, judgements and notes in a run's store."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from eclad_rapids.errors import InputError
from eclad_rapids.options.reviews import ReviewOptions
from eclad_rapids.runs.review import (
    EXPECTED,
    UNEXPECTED,
    Review,
    as_list,
    is_single,
    subject_named,
)
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.group import REVIEW, Store
from eclad_rapids.store.locks import locked
from eclad_rapids.verdicts.review_draft import Draft, checked_name
from eclad_rapids.verdicts.review_file import ReviewFile, read_review_file, review_document
from eclad_rapids.verdicts.subjects import finding_ids

_ANONYMOUS = "The reviewer"  # A login name would end up in pages that are sent to others.
_WHOLE_RUN = "run"  # the subject of a note on no concept or finding


def change_review(path: Path, change: Callable[[StoredRun], tuple[Review, str]]) -> bool:
    """Add a step to a store's review, and say whether it has changed anything.

    `change` is called while no one else can write. It returns the whole review, and who made it.
    """
    with locked(path.resolve(), can_move=False):
        run = StoredRun(Store.open_finished(path, writable=True))
        changed, reviewer = change(run)
        if changed == run.review:
            return False
        time = datetime.now(UTC).isoformat(timespec="seconds")
        step = review_document(run, changed) | {"reviewer": reviewer, "time": time}
        run.store.update(**{REVIEW: [*run.attributes.get(REVIEW, []), step]})
    return True


def undo_review(path: Path) -> None:
    with locked(path.resolve(), can_move=False):
        store = Store.open_finished(path, writable=True)
        if not (history := store.attributes.get(REVIEW)):
            raise InputError(f"{path} has no review, so there is nothing to undo.")
        store.update(**{REVIEW: history[:-1]})


def drafted(run: StoredRun, options: ReviewOptions) -> tuple[Review, str]:
    """Return the whole review after the changes that the options ask for, and the reviewer."""
    draft = Draft(run.review)
    file = None if options.from_ is None else read_review_file(Path(options.from_), run)
    reviewer = checked_name(options.reviewer or (file.reviewer if file else ""))
    if file is not None:
        _apply_file(draft, file, reviewer)
    reviewer = reviewer or _ANONYMOUS
    _apply_flags(draft, options, reviewer, run)
    draft.warn_of_overruled(reviewer)
    return draft.review, reviewer


def _apply_file(draft: Draft, file: ReviewFile, reviewer: str) -> None:
    merges: list[list[int]] = []
    for group, key, fields in file.entries:
        if fields.get("merged_into") is not None:
            merges.append([fields["merged_into"], int(key)])
            fields = fields | {"merged_into": None}  # It first leaves any merge that it is in.
        if fields.get("judgement") and not fields.get("by", "").strip():
            if not reviewer:
                raise InputError("The review does not say who made it. Give --reviewer NAME.")
            fields = fields | {"by": reviewer}
        elif not fields.get("judgement"):
            fields = {name: value for name, value in fields.items() if name != "by"}
        draft.set_fields(group, key, **fields)
    if file.note is not None:
        draft.set_note(file.note)
    for concepts in merges:
        draft.merge(concepts)


def _apply_flags(draft: Draft, options: ReviewOptions, reviewer: str, run: StoredRun) -> None:
    n_concepts, ids = run.n_concepts, finding_ids(run)

    def subjects(given: Any) -> list[int | str]:
        return [subject_named(each, draft.review, n_concepts, ids) for each in as_list(given)]

    for concept in as_list(options.separate):
        draft.separate(draft.review.number_of(concept, n_concepts))
    for key in as_list(options.clear):
        if key == _WHOLE_RUN:
            draft.set_note("")
        else:
            draft.clear(subjects(key)[0])
    for group in _merge_groups(options.merge):
        concepts = [draft.review.number_of(each, n_concepts) for each in group]
        if len(set(concepts)) < 2:
            typed = ",".join(map(str, group))
            raise InputError(f"--merge takes two or more concepts, such as 3,5, not {typed!r}.")
        draft.merge(concepts)
    for concept, name in _items("name", options.name):
        draft.update(draft.review.number_of(concept, n_concepts), name=name)
    judged: dict[int | str, str] = {}
    for judgement, given in ((EXPECTED, options.expected), (UNEXPECTED, options.unexpected)):
        for subject in subjects(given):
            whole = subject if isinstance(subject, str) else draft.review.whole(subject)
            if judged.setdefault(whole, judgement) != judgement:
                what = whole if isinstance(whole, str) else draft.review.label(whole)
                raise InputError(f"Both --expected and --unexpected name {what}. Keep one.")
            draft.update(whole, judgement=judgement, by=reviewer)
    for key, text in _items("note", options.note):
        if key == _WHOLE_RUN:
            draft.set_note(text)
        else:
            draft.update(subjects(key)[0], note=text)


def _items(argument: str, given: Any) -> list[tuple[Any, str]]:
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f'{argument} takes a dict such as {{3: "tag"}}, not {given!r}.')
    return list((given or {}).items())


def _merge_groups(given: Any) -> list[list[Any]]:
    """Return the groups of concepts to merge, from one group or from several."""
    items = as_list(given)
    return [items] if items and all(map(is_single, items)) else list(map(as_list, items))
