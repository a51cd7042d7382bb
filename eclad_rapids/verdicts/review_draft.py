"""Changing a review, one decision at a time."""

import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property

from eclad_rapids.errors import InputError
from eclad_rapids.runs.review import Review, tidy_name
from eclad_rapids.store.review_entries import (
    CONCEPT,
    FINDING,
    JUDGEMENT,
    MERGED_INTO,
    NAME,
    NOTE,
    RUN,
    Entry,
    Subject,
)

MAX_NAME_LENGTH = 80
ANONYMOUS = "The reviewer"  # A login name would end up in pages that are sent to others.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class Draft:
    """A review to which one step's entries are being added."""

    def __init__(self, review: Review, reviewer: str = ANONYMOUS) -> None:
        self.before, self.reviewer = review, reviewer
        self.step = 1 + max((each.step for each in review.entries), default=0)
        self.added: list[Entry] = []

    @cached_property
    def review(self) -> Review:
        return Review((*self.before.entries, *self.added))

    def add(self, entry: Entry, replacing: Iterable[Entry] = ()) -> None:
        """Add an entry, and give it an id and a time if it lacks them."""
        entry = replace(
            entry,
            id=entry.id or secrets.token_hex(8),
            time=entry.time or datetime.now(UTC).isoformat(timespec="seconds"),
            replaces=(*entry.replaces, *(each.id for each in replacing)),
            step=self.step,
        )
        self.added.append(entry)
        vars(self).pop("review", None)

    def say(self, subject: Subject, field: str, value: str, *, for_all: bool = False) -> None:
        """Name, judge or annotate a finding, a concept with its parts, or for None the run.

        That leaves other people's judgements and notes alone, unless it is `for_all`. An empty
        value takes back what it would replace.
        """
        about = RUN if subject is None else FINDING if isinstance(subject, str) else CONCEPT
        members: Sequence[Subject] = [subject]
        parts: list[int] = []
        if isinstance(subject, int):
            members = subject, *parts = self.review.members(subject)
        covered = tuple(parts) if field == JUDGEMENT else ()
        new = Entry(about, subject, field, checked(field, value), self.reviewer, parts=covered)
        old = self.review.standing(about, members, field)
        old = [each for each in old if for_all or field == NAME or each.by == self.reviewer]
        if field == NOTE and new.value:  # Notes add up.
            old = [each for each in old if each.value == new.value]
        said = {(each.subject, each.value, each.by, each.parts) for each in old}
        if said != ({(subject, new.value, new.by, covered)} if new.value else set()):
            self.add(new, old)

    def clear(self, subject: Subject) -> None:
        """Take back everyone's names, judgements and notes on a subject."""
        for field in (NAME, JUDGEMENT, NOTE):
            self.say(subject, field, "", for_all=True)

    def separate(self, concept: int) -> None:
        """Take a part out of its merge, or all parts out of the concept that they are in."""
        leaving = {concept, *self.review.parts(concept)}
        for each in self.review.standing(CONCEPT, self.review.members(concept), MERGED_INTO):
            if leaving & {each.subject, each.value}:
                self.add(Entry(CONCEPT, each.subject, MERGED_INTO, None, self.reviewer), [each])

    def merge(self, concepts: list[int]) -> None:
        """Merge concepts, with any that they are merged with, into the first of them."""
        review = self.review
        first, *others = dict.fromkeys(map(review.whole, concepts))
        for part in (each for other in others for each in review.members(other)):
            old = review.standing(CONCEPT, [part], MERGED_INTO)
            self.add(Entry(CONCEPT, part, MERGED_INTO, first, self.reviewer), old)


def checked(field: str, text: str) -> str | None:
    """Return the value that a field has for some text, which is None if that is empty."""
    value = checked_name(text) if field == NAME else checked_text(text)
    if field == NAME and value.isdecimal():
        raise InputError(f"The name {value} could be taken for a concept's number. Add a word.")
    return value or None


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
