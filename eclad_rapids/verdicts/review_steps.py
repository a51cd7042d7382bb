"""Keeping a person's names, merges, judgements and notes in a run's store."""

import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from eclad_rapids._progress import log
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
from eclad_rapids.store.review_entries import JUDGEMENT, NAME, NOTE, RUN
from eclad_rapids.store.uploads import upload
from eclad_rapids.verdicts.review_draft import ANONYMOUS, Draft, checked_name
from eclad_rapids.verdicts.review_file import ReviewFile
from eclad_rapids.verdicts.subjects import finding_ids


def change_review(path: Path, change: Callable[[StoredRun], Draft]) -> Draft:
    """Add a step to a store's review. `change` is called while no one else can write."""
    with locked(path.resolve(), can_move=False):
        run = StoredRun(Store.open_finished(path, writable=True))
        if (draft := change(run)).added:
            run.store.update(**{REVIEW: [each.as_json() for each in draft.review.entries]})
        upload(path)
    return draft


def undo_review(path: Path) -> None:
    with locked(path.resolve(), can_move=False):
        store = Store.open_finished(path, writable=True)
        if not (entries := Review.of(store).entries):
            raise InputError(f"{path} has no review, so there is nothing to undo.")
        store.update(**{REVIEW: [e.as_json() for e in entries if e.step != entries[-1].step]})
        upload(path)


def drafted(run: StoredRun, options: ReviewOptions) -> Draft:
    """Return the review with the entries that the options ask for."""
    file = None if options.from_ is None else ReviewFile(Path(options.from_), run, options.reviewer)
    reviewer = file.reviewer if file else checked_name(options.reviewer or "")
    draft = Draft(run.review, reviewer or ANONYMOUS)
    if file is not None:
        file.add_to(draft)
    _apply_flags(draft, options, run)
    _warn_of_others(draft)
    return draft


def _apply_flags(draft: Draft, options: ReviewOptions, run: StoredRun) -> None:
    n_concepts, ids = run.n_concepts, finding_ids(run)

    def named(given: Any) -> int | str:
        return subject_named(given, draft.review, n_concepts, ids)

    for concept in as_list(options.separate):
        draft.separate(draft.review.number_of(concept, n_concepts))
    for key in as_list(options.clear):
        draft.clear(None if key == RUN else named(key))
    for group in _merge_groups(options.merge):
        concepts = [draft.review.number_of(each, n_concepts) for each in group]
        if len(set(concepts)) < 2:
            typed = ",".join(map(str, group))
            raise InputError(f"--merge takes two or more concepts, such as 3,5, not {typed!r}.")
        draft.merge(concepts)
    for concept, name in _items("name", options.name):
        draft.say(draft.review.number_of(concept, n_concepts), NAME, name)
    judged: dict[int | str, str] = {}
    for judgement, given in ((EXPECTED, options.expected), (UNEXPECTED, options.unexpected)):
        for subject in map(named, as_list(given)):
            whole = subject if isinstance(subject, str) else draft.review.whole(subject)
            if judged.setdefault(whole, judgement) != judgement:
                what = _label(draft.review, whole)
                raise InputError(f"Both --expected and --unexpected name {what}. Keep one.")
            draft.say(whole, JUDGEMENT, judgement, for_all=options.settle)
    for key, text in _items("note", options.note):
        draft.say(None if key == RUN else named(key), NOTE, text)


def _label(review: Review, subject: int | str) -> str:
    return subject if isinstance(subject, str) else review.label(subject)


def _warn_of_others(draft: Draft) -> None:
    """Say where people disagree, and which judgements of other people no longer hold."""
    before, after, authors = draft.before, draft.review, {each.by for each in draft.added}
    for subject in after.subjects:
        if (new := after.stance(subject)).disputed_by:
            log.warning(
                "%s marked %s as unexpected, and %s as expected. It counts as unexpected until "
                "someone settles that, as with --expected %s --settle.",
                *(new.by, _label(after, subject), new.disputed_by, shlex.quote(str(subject))),
            )
    for subject in before.subjects:
        old, new = before.stance(subject), after.stance(subject)
        is_lost = old.judgement not in ("", new.judgement) and not new.disputed_by
        if is_lost and old.by not in authors:
            log.warning(
                "%s had marked %s as %s, which no longer holds. --undo brings it back.",
                *(old.by, _label(before, subject), old.judgement),
            )


def _items(argument: str, given: Any) -> list[tuple[Any, str]]:
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f'{argument} takes a dict such as {{3: "tag"}}, not {given!r}.')
    return list((given or {}).items())


def _merge_groups(given: Any) -> list[list[Any]]:
    """Return the groups of concepts to merge, from one group or from several."""
    items = as_list(given)
    return [items] if items and all(map(is_single, items)) else list(map(as_list, items))
