"""Reading a review file, and adding what it says to a draft.

A report saves a list of entries, which is version 2. Version 1 has the values alone. People write
it by hand, and earlier reports saved it.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from eclad_rapids._formatting import without_home
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, first_line, require_known
from eclad_rapids.runs.review import JUDGEMENTS, UNEXPECTED, Review
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.review_entries import (
    CONCEPT,
    FIELDS,
    FINDING,
    GROUPS,
    JUDGEMENT,
    MERGED_INTO,
    NOTE,
    RUN,
    WITHDRAWS,
    Entry,
    Subject,
    unused_id,
)
from eclad_rapids.verdicts.review_draft import ANONYMOUS, Draft, checked, checked_name
from eclad_rapids.verdicts.subjects import finding_ids

_FORMAT, _VERSION = "eclad-rapids-review", 2
_HEADER = ("format", "version", "run", "reviewer", "time")
_ENTRY_KEYS = (
    "id",
    "by",
    "time",
    "about",
    "subject",
    "field",
    "value",
    "replaces",
    "parts",
    "step",
)


def review_document(run: StoredRun) -> dict[str, Any]:
    """Return a run's review as its file holds it."""
    entries = [each.as_json() for each in run.review.entries]
    return {"format": _FORMAT, "version": _VERSION, "run": run.store.identity, "entries": entries}


class ReviewFile:
    """Holds the entries of a file. One that is damaged or is of another run is refused."""

    def __init__(self, path: Path, run: StoredRun, reviewer: str | None) -> None:
        self._path, self._run, document = path, run, _read(path, run)
        self._has_ids = document["version"] == _VERSION
        try:
            self.reviewer = checked_name(reviewer or _text(document.get("reviewer"), "reviewer"))
            self._entries = list((self._listed if self._has_ids else self._values)(document))
        except InputError as error:
            raise InputError(f"Cannot use {path}. {error}") from error

    def add_to(self, draft: Draft) -> None:
        """Add the entries that the review lacks. What it has had before changes nothing."""
        known = {each.id: each for each in draft.before.entries}
        if self._entries and all(each.id in known for each in self._entries):
            log.warning(
                "%s has been applied before. What was decided since then stays.", self._path
            )
        elif not self._has_ids:
            for each in self._entries:
                own_id = unused_id(each.id, known, draft.step)
                draft.add(replace(each, id=own_id), _replaced_by(each, draft.before))
        for each in self._entries if self._has_ids else ():
            if each.id not in known:
                draft.add(each)
            elif replace(known[each.id], step=0) != each:
                raise InputError(
                    f"The entry {each.id} of {self._path} was applied with other content, and an "
                    "entry never changes. Make the change in the report, and save again."
                )

    def _listed(self, document: dict[str, Any]) -> Iterator[Entry]:
        require_known(document, (*_HEADER, "entries"), "key")
        ids = set[str]()
        for number, item in enumerate(_list(document.get("entries"), "entries"), 1):
            place = f"entry {number}"
            require_known(_object(item, place), _ENTRY_KEYS, f"key in {place}")
            own_id, by, time, about, field = (
                _text(item.get(key), f"“{key}” in {place}")
                for key in ("id", "by", "time", "about", "field")
            )
            if not own_id or own_id in ids or not _is_time(time):
                raise InputError(f"Give {place} an id of its own, and a time as in ISO 8601.")
            ids.add(own_id)
            require_known([about], FIELDS, "kind of subject")
            require_known([field], (*FIELDS[about], WITHDRAWS), f"field in {place}")
            entry = self._entry(about, item.get("subject"), field, item.get("value"), by, place)
            replaces, parts = (_list(item.get(key, []), key) for key in ("replaces", "parts"))
            yield replace(
                entry,
                id=own_id,
                time=time,
                replaces=tuple(_text(each, f"“replaces” in {place}") for each in replaces),
                parts=tuple(map(self._number, parts)),
            )

    def _values(self, document: dict[str, Any]) -> Iterator[Entry]:
        require_known(document, (*_HEADER, NOTE, *GROUPS), "key")
        said: list[Any] = [(RUN, None, NOTE, document[NOTE], "", NOTE)] if NOTE in document else []
        for group, about in GROUPS.items():
            for key, fields in _object(document.get(group, {}), group).items():
                place, subject = f"{group}/{key}", self._subject(about, key)
                require_known(_object(fields, place), (*FIELDS[about], "by"), f"field in {place}")
                by = _text(fields.pop("by", None), f"{place}/by")
                said += [
                    (about, subject, name, value, by * (name == JUDGEMENT), f"{place}/{name}")
                    for name, value in fields.items()
                ]
        entries = (self._entry(*each) for each in said)
        return (replace(each, id=each.content_id) for each in entries)

    def _entry(self, about: str, key: Any, field: str, given: Any, by: str, place: str) -> Entry:
        value: int | str | None
        if field == MERGED_INTO:
            value = None if given is None else self._number(given)
        else:
            value = checked(field, _text(given, place))
        if field == JUDGEMENT and value not in (None, *JUDGEMENTS):
            raise InputError(f"{place} must be expected, unexpected or empty, not {value!r}.")
        if not (by := checked_name(by) or self.reviewer) and field == JUDGEMENT and value:
            raise InputError("The review does not say who made it. Give --reviewer NAME.")
        return Entry(about, self._subject(about, key), field, value, by or ANONYMOUS)

    def _subject(self, about: str, key: Any) -> Subject:
        if about in (RUN, CONCEPT):
            return None if about == RUN else self._number(key)
        known = self._findings if about == FINDING else self._images
        if (name := _text(key, f"The {about}")) not in known:
            require_known([name], known, about)
        return known[name]

    def _number(self, value: Any) -> int:
        return Review().number_of(value, self._run.n_concepts)

    @cached_property
    def _findings(self) -> dict[str, str]:
        return {each: each for each in finding_ids(self._run)}

    @cached_property
    def _images(self) -> dict[str, str]:
        """Each image's name, under itself and under what a page calls it."""
        names, root = self._run.store.read("image_name").tolist(), self._run.image_root
        return {key: name for name in names for key in (without_home(name, root), name)}


def _replaced_by(entry: Entry, review: Review) -> list[Entry]:
    """Return what a value of version 1 replaces. Its file does not say what its author had seen."""
    standing = review.standing(entry.about, [entry.subject], entry.field)
    own = [each for each in standing if each.by == entry.by]
    if entry.field == NOTE:
        return [each for each in own if entry.value in (None, each.value)]
    if entry.field != JUDGEMENT:
        return standing
    if entry.value is not None:
        return own
    if stricter := [each for each in standing if each not in own and each.value == UNEXPECTED]:
        message = "%s's judgement of %s stays, since a file takes back no other person's objection."
        log.warning(f"{message} --clear does.", stricter[0].by, entry.subject)
    return [each for each in standing if each not in stricter]


def _read(path: Path, run: StoredRun) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON in UTF-8: {first_line(error)}. Correct that, or save the "
            "review from the report again."
        ) from error
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise InputError(f"{path} is not a review. Give the file that the report saves.")
    if (version := document.get("version")) not in (1, _VERSION):
        remedy = "Install a newer release" if isinstance(version, int) else "Make it that number"
        raise InputError(
            f"{path} has version {version!r}, and this eclad-rapids reads 1 and {_VERSION}. "
            f"{remedy}."
        )
    if document.get("run") != run.store.identity:
        raise InputError(
            f"{path} is a review of another run than {run.path}, and each run numbers its concepts "
            "anew. Give the store whose report it was saved from."
        )
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object. By default, a repeated key would silently hide the earlier one."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} is there twice")
    return dict(pairs)


def _is_time(text: str) -> bool:
    try:
        return bool(datetime.fromisoformat(text))
    except ValueError:
        return False


def _text(value: Any, place: str) -> str:
    if value is not None and not isinstance(value, str):
        raise InputError(f"{place} must be text in quotation marks, not {value!r}.")
    return value or ""


def _object(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place} must be an object in braces, not {str(value)[:40]!r}.")
    return value


def _list(value: Any, place: str) -> list[Any]:
    if not isinstance(value, list):
        raise InputError(f"{place} must be a list in brackets, not {str(value)[:40]!r}.")
    return value
