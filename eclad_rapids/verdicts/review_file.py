"""The file in which a report saves a review, read as a list of changes."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from eclad_rapids._formatting import without_home
from eclad_rapids.errors import InputError, first_line, require_known
from eclad_rapids.runs.review import JUDGEMENTS, Review
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.subjects import finding_ids

_FORMAT, _VERSION = "eclad-rapids-review", 1
_FIELDS = {
    "concepts": ("name", "merged_into", "judgement", "by", "note"),
    "findings": ("judgement", "by", "note"),
    "images": ("note",),
}
_KEYS = ("format", "version", "run", "reviewer", "time", "note", *_FIELDS)

_Change = tuple[str, int | str, dict[str, Any]]  # the group, the subject, and its fields


class ReviewFile(NamedTuple):
    """Holds what a file sets. What it does not mention stays as the store has it."""

    reviewer: str
    note: str | None
    entries: list[_Change]


def review_document(run: StoredRun, review: Review) -> dict[str, Any]:
    """Return a review of a run as its file holds it."""
    return {"format": _FORMAT, "version": _VERSION, "run": run.store.identity} | review.as_json()


def read_review_file(path: Path, run: StoredRun) -> ReviewFile:
    """Read a review, and refuse one that is damaged or is of another run."""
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
    if (version := document.get("version")) != _VERSION:
        remedy = "Install a newer release" if isinstance(version, int) else "Make it that number"
        raise InputError(
            f"{path} has version {version!r}, and this eclad-rapids reads {_VERSION}. {remedy}."
        )
    if document.get("run") != run.store.identity:
        raise InputError(
            f"{path} is a review of another run than {run.path}, and each run numbers its concepts "
            "anew. Give the store whose report it was saved from."
        )
    try:
        require_known(document, _KEYS, "key")
        reviewer = _text(document.get("reviewer"), "reviewer")
        note = _text(document["note"], "note") if "note" in document else None
        return ReviewFile(reviewer, note, list(_entries(document, run)))
    except InputError as error:
        raise InputError(f"Cannot use {path}. {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object. By default, a repeated key would silently hide the earlier one."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} is there twice")
    return dict(pairs)


def _entries(document: dict[str, Any], run: StoredRun) -> Iterator[_Change]:
    for group, known in _FIELDS.items():
        entries = _object(document.get(group, {}), group)
        if group == "findings":
            require_known(entries, finding_ids(run), "finding")
        if group == "images":
            names = run.store.read("image_name").tolist()
            of_page = {without_home(name, run.image_root): name for name in names}
            entries = {of_page.get(name, name): entry for name, entry in entries.items()}
            require_known(entries, names, "image")
        for key, entry in entries.items():
            place = f"{group}/{key}"
            require_known(_object(entry, place), known, f"field in {place}")
            fields = {name: _value(name, entry[name], place, run) for name in entry}
            yield group, _number(key, run) if group == "concepts" else key, fields


def _value(name: str, value: Any, place: str, run: StoredRun) -> Any:
    if name == "merged_into":
        return None if value is None else _number(value, run)
    text = _text(value, f"{place}/{name}")
    if name == "judgement" and text not in ("", *JUDGEMENTS):
        raise InputError(f"{place}/{name} must be expected, unexpected or empty, not {text!r}.")
    return text


def _number(value: Any, run: StoredRun) -> int:
    return Review().number_of(value, run.n_concepts)


def _text(value: Any, place: str) -> str:
    if value is not None and not isinstance(value, str):
        raise InputError(f"{place} must be text in quotation marks, not {value!r}.")
    return value or ""


def _object(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place} must be an object in braces, not {str(value)[:40]!r}.")
    return value
