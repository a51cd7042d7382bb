"""Changing a review, one decision at a time."""

import re
from dataclasses import replace
from typing import Any

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.runs.review import Entry, Review, tidy_name

MAX_NAME_LENGTH = 80
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class Draft:
    """A review while it is being changed. A subject is a concept's number or a finding's kind."""

    def __init__(self, review: Review) -> None:
        self._before = review
        self._note = review.note
        self._groups = {title: dict(entries) for title, entries in review.groups.items()}

    @property
    def review(self) -> Review:
        concepts, findings, images = (
            {key: entry for key, entry in entries.items() if entry != Entry()}
            for entries in self._groups.values()
        )
        return Review(concepts, findings, images, self._note)

    def set_note(self, text: str) -> None:
        """Set the note on the run as a whole."""
        self._note = checked_text(text)

    def set_fields(self, group: str, key: int | str, **fields: Any) -> None:
        """Set fields of one entry."""
        for name in fields.keys() & {"name", "by"}:
            fields[name] = checked_name(fields[name])
        if "note" in fields:
            fields["note"] = checked_text(fields["note"])
        if fields.get("name", "").isdecimal():
            raise InputError(
                f"The name {fields['name']} could be taken for a concept's number. Add a word."
            )
        entry = replace(self._groups[group].get(key, Entry()), **fields)
        self._groups[group][key] = entry if entry.judgement else replace(entry, by="")

    def update(self, subject: int | str, **fields: Any) -> None:
        """Set fields of a finding, or of the whole concept that a concept belongs to."""
        if isinstance(subject, str):
            self.set_fields("findings", subject, **fields)
            return
        members = self.review.members(subject)
        is_for_all = "judgement" in fields or fields.get("name") == ""
        for concept in members if is_for_all else members[:1]:
            self.set_fields("concepts", concept, **fields)

    def separate(self, concept: int) -> None:
        """Take a part out of its merge, or all parts out of the concept that they are in."""
        for part in (concept, *self.review.parts(concept)):
            self.set_fields("concepts", part, merged_into=None)

    def clear(self, subject: int | str) -> None:
        """Forget the name, judgement and note of a finding, or of a concept with its parts."""
        if isinstance(subject, str):
            self._groups["findings"].pop(subject, None)
        else:
            for concept in self.review.members(subject):
                self.set_fields("concepts", concept, name="", judgement="", note="")

    def merge(self, concepts: list[int]) -> None:
        """Merge concepts, with any that they are merged with, into the first of them."""
        review = self.review
        first, *others = dict.fromkeys(map(review.whole, concepts))
        for other in others:
            for concept in review.members(other):
                self.set_fields("concepts", concept, merged_into=first)

    def warn_of_overruled(self, reviewer: str) -> None:
        """Say which judgements of other people no longer hold."""
        before, after = self._before, self.review
        subjects: list[int | str] = [*before.concepts, *before.findings]
        for subject in subjects:
            old, new = before.entry(subject), after.entry(subject)
            if old.judgement not in ("", new.judgement) and old.by != reviewer:
                log.warning(
                    "%s had marked %s as %s, which no longer holds. --undo brings it back.",
                    old.by,
                    subject if isinstance(subject, str) else before.label(subject),
                    old.judgement,
                )


def checked_text(text: str) -> str:
    """Trim a text, and refuse one that no file could hold."""
    if not isinstance(text, str) or _LONE_SURROGATE.search(text):
        raise InputError(f"{text!r} is not text in UTF-8. Type it again.")
    return text.strip()


def checked_name(text: str) -> str:
    """Tidy a name, and refuse one that is too long for a table."""
    name = tidy_name(checked_text(text))
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(
            f"The name {name[:30]!r}... has over {MAX_NAME_LENGTH} characters. Shorten it, and put "
            "the rest into a note."
        )
    return name
