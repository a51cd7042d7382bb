"""The entries of a review, as a store keeps them.

An entry is never changed. A later one names those that it `replaces`, which are only ones that its
author has seen. So any two lists of entries can be added up, in any order and any number of times.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

CONCEPT, FINDING, IMAGE, RUN = "concept", "finding", "image", "run"
NAME, MERGED_INTO, JUDGEMENT, NOTE = "name", "merged_into", "judgement", "note"
WITHDRAWS = "withdraws"  # Its value is the id of an entry, which then counts as never made.
FIELDS = {
    CONCEPT: (NAME, MERGED_INTO, JUDGEMENT, NOTE),
    FINDING: (JUDGEMENT, NOTE),
    IMAGE: (NOTE,),
    RUN: (NOTE,),
}
GROUPS = {"concepts": CONCEPT, "findings": FINDING, "images": IMAGE}
"""The keys under which a review of version 1 holds its subjects."""

Subject = int | str | None  # a concept's number, a finding's id, an image's name, or the run


@dataclass(frozen=True)
class Entry:
    """Holds one thing that one person has said."""

    about: str
    subject: Subject
    field: str
    value: int | str | None  # None only takes back what it replaces
    by: str
    time: str = ""
    id: str = ""
    replaces: tuple[str, ...] = ()
    parts: tuple[int, ...] = ()  # the concepts that were merged into the subject at the time
    step: int = 0  # shared by the entries that came into the store together

    @property
    def place(self) -> tuple[str, Subject, str]:
        return self.about, self.subject, self.field

    @property
    def content_id(self) -> str:
        """An id for an entry from version 1, which had none."""
        content = json.dumps([*self.place, self.value, self.by])
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value != ()}


def read_entries(stored: Sequence[Mapping[str, Any]]) -> tuple[Entry, ...]:
    """Read a store's attribute, whichever release has written it."""
    if stored and "format" in stored[0]:
        return tuple(_from_states(stored))
    return tuple(
        Entry(**{**each, **{name: tuple(each.get(name, ())) for name in ("replaces", "parts")}})
        for each in stored
    )


def unused_id(wanted: str, used: Collection[str], step: int) -> str:
    return f"{wanted}-{step}" if wanted in used else wanted


def _from_states(states: Sequence[Mapping[str, Any]]) -> Iterator[Entry]:
    """Turn the whole review after each step, as version 1 kept it, into what each step changed."""
    before: dict[tuple[str, Subject, str], tuple[Any, str | None]] = {}
    last_ids: dict[tuple[str, Subject, str], tuple[str]] = {}
    used: set[str] = set()
    for step, state in enumerate(states, 1):
        after = dict(_values_in(state))
        for place in before | after:
            value, by = after.get(place, (None, None))
            if (value, by) != before.get(place):
                about, subject, field = place
                said = Entry(about, subject, field, value, by or state["reviewer"], state["time"])
                used.add(own_id := unused_id(said.content_id, used, step))
                yield replace(said, id=own_id, replaces=last_ids.get(place, ()), step=step)
                last_ids[place] = (own_id,)
        before = after


def _values_in(state: Mapping[str, Any]) -> Iterator[tuple[Any, tuple[Any, str | None]]]:
    """Yield each filled place with its value, and with its author if that was recorded."""
    if state[NOTE]:
        yield (RUN, None, NOTE), (state[NOTE], None)
    for group, about in GROUPS.items():
        for key, fields in state[group].items():
            for field in (name for name in FIELDS[about] if name in fields):
                by = fields["by"] if field == JUDGEMENT else None
                yield (about, int(key) if about == CONCEPT else key, field), (fields[field], by)
