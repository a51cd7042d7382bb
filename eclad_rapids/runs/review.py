"""A person's review of a run: names, merges, judgements and notes."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._formatting import capitalised, listed
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, did_you_mean, some_of
from eclad_rapids.store.group import REVIEW, Store
from eclad_rapids.store.review_entries import (
    CONCEPT,
    FIELDS,
    FINDING,
    IMAGE,
    JUDGEMENT,
    MERGED_INTO,
    NAME,
    NOTE,
    WITHDRAWS,
    Entry,
    Subject,
    read_entries,
)

EXPECTED, UNEXPECTED = JUDGEMENTS = ("expected", "unexpected")


def tidy_name(text: str) -> str:
    """Put a name on one line, with its accents in one encoding, so that it can be typed again."""
    return " ".join(unicodedata.normalize("NFC", text).split())


@dataclass(frozen=True)
class Stance:
    """Holds what follows from all the entries on one concept, finding or image."""

    name: str = ""
    judgement: str = ""  # the stricter one, if people disagree
    by: str = ""  # who made that judgement
    note: str = ""  # all of them
    disputed_by: str = ""  # who made the other judgement
    entries: tuple[Entry, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, entries: Sequence[Entry], members: Collection[Subject]) -> "Stance":
        """Sum up the standing entries on one subject, or on the members of a merged concept.

        Those are expected only if all of them are, so that a merge alone never clears an alarm.
        """
        names, judged, notes = (
            [each for each in entries if each.field == name] for name in (NAME, JUDGEMENT, NOTE)
        )
        strict = [each.by for each in judged if each.value == UNEXPECTED]
        objections = {(each.by, each.subject) for each in judged if each.value == UNEXPECTED}
        # One person may judge two parts differently, which is no dispute.
        mild = [
            each.by
            for each in judged
            if each.value == EXPECTED
            and (each.by not in strict or (each.by, each.subject) in objections)
        ]
        covered = {member for each in judged for member in (each.subject, *each.parts)}
        judgement = UNEXPECTED if strict else EXPECTED if covered.issuperset(members) else ""
        own_names = [each.value for each in names if each.subject == names[0].subject]
        texts = list(dict.fromkeys((each.by, each.value) for each in notes))
        return cls(
            name=str(own_names[-1]) if names else "",
            judgement=judgement,
            by=_people(strict or mild) if judgement else "",
            note="\n".join(f"{by}: {text}" if texts[1:] else str(text) for by, text in texts),
            disputed_by=_people(mild) if strict else "",
            entries=tuple(entries),
        )


def _people(names: Sequence[str]) -> str:
    return listed(list(dict.fromkeys(names))) if names else ""


@dataclass(frozen=True)
class Review:
    """Holds a review's entries. A concept that is merged into another is a *part* of that one.

    A part has no parts itself. report/scripts/entries.js follows the same rules.
    """

    entries: tuple[Entry, ...] = ()

    def __bool__(self) -> bool:
        return bool(self._standing)

    @classmethod
    def of(cls, store: Store) -> "Review":
        """Read the review in a store, which is empty if there is none."""
        with store.parsing_attributes():
            return cls(read_entries(store.attributes.get(REVIEW) or ()))

    @cached_property
    def _live(self) -> list[Entry]:
        withdrawn = {each.value for each in self.entries if each.field == WITHDRAWS}
        return [e for e in self.entries if e.field != WITHDRAWS and e.id not in withdrawn]

    @cached_property
    def merges(self) -> dict[int, int]:
        """For each part, the concept that it is merged into."""
        entries = [each for each in self._live if each.field == MERGED_INTO]
        replaced = {old for each in entries for old in each.replaces}
        wholes: dict[Any, Any] = {}
        for each in entries:
            part, whole = (wholes.get(concept, concept) for concept in (each.subject, each.value))
            if each.id not in replaced and whole not in (None, part):
                wholes = {p: whole if w == part else w for p, w in wholes.items()} | {part: whole}
        return wholes

    @cached_property
    def _standing(self) -> dict[tuple[str, Subject], list[Entry]]:
        """The entries that say something and are not replaced, by what they are about."""
        by_id = {each.id: each for each in self._live}
        merges: Mapping[Any, int] = self.merges
        replaced = {
            old.id
            for new in self._live
            for old in filter(None, map(by_id.get, new.replaces))
            # What was said of a merged concept hides a part's own entry only while it is a part.
            if old.field == MERGED_INTO
            or merges.get(old.subject, old.subject) == merges.get(new.subject, new.subject)
        }
        found: dict[tuple[str, Subject], list[Entry]] = {}
        for each in self._live:
            if each.value is not None and each.id not in replaced:
                found.setdefault((each.about, each.subject), []).append(each)
        return found

    def standing(self, about: str, subjects: Sequence[Subject], *fields: str) -> list[Entry]:
        """Return the entries that stand on some subjects, in the given fields or else in all."""
        entries = (each for one in subjects for each in self._standing.get((about, one), ()))
        return [each for each in entries if each.field in fields or not fields]

    def _stances(self, about: str) -> dict[Any, Stance]:
        subjects = (subject for kind, subject in self._standing if kind == about)
        return {each: Stance.of(self._standing[about, each], [each]) for each in subjects}

    @cached_property
    def concepts(self) -> dict[int, Stance]:
        """What holds for each concept on its own, whatever it is merged with."""
        return dict(sorted(self._stances(CONCEPT).items()))

    @cached_property
    def findings(self) -> dict[str, Stance]:
        return self._stances(FINDING)

    @cached_property
    def images(self) -> dict[str, Stance]:
        return self._stances(IMAGE)

    def whole(self, concept: int) -> int:
        """Return the concept that a concept is merged into, or else that concept itself."""
        return self.merges.get(concept, concept)

    def parts(self, concept: int) -> list[int]:
        """Return the concepts that are merged into a concept."""
        return sorted(part for part, whole in self.merges.items() if whole == concept)

    def members(self, concept: int) -> list[int]:
        """Return the whole concept that a concept belongs to, followed by its parts."""
        return [self.whole(concept), *self.parts(self.whole(concept))]

    def stance(self, subject: int | str) -> Stance:
        """Return what holds for a finding, or for a concept with all that it is merged with."""
        if isinstance(subject, str):
            return self.findings.get(subject, Stance())
        entries = self.standing(CONCEPT, members := self.members(subject))
        return Stance.of(entries, members) if entries else Stance()

    @property
    def subjects(self) -> list[int | str]:
        """The whole concepts and the findings of which something is said."""
        return [*dict.fromkeys(map(self.whole, self.concepts)), *self.findings]

    @property
    def named(self) -> dict[int, str]:
        """The name of each whole concept that has one."""
        wholes = sorted(set(map(self.whole, self.concepts)))
        return {whole: name for whole in wholes if (name := self.name(whole))}

    def name(self, concept: int) -> str | None:
        return self.stance(concept).name or None

    def label(self, concept: int) -> str:
        """Return what a sentence calls a concept, such as `concept 3 (“tag”)`."""
        name, whole = self.name(concept), self.whole(concept)
        remarks = [] if whole == concept else [f"part of concept {whole}"]
        if name:
            remarks.append(f"“{name}”")
        return f"concept {concept} ({', '.join(remarks)})" if remarks else f"concept {concept}"

    def title(self, concept: int) -> str:
        """Return the label with a capital."""
        return capitalised(self.label(concept))

    def number_of(self, concept: int | str, n_concepts: int) -> int:
        """Return the number of a concept that the user gave by its number or by its name."""
        text = tidy_name(str(concept))
        if text.isdecimal() and int(text) < n_concepts:
            return int(text)
        named = [number for number, name in self.named.items() if name == text]
        if len(named) > 1:
            raise InputError(f"Concepts {some_of(named)} are all named {text!r}. Give the number.")
        if not named:
            known = f"Its concepts are 0 to {n_concepts - 1}" if n_concepts else "It has none"
            hint = did_you_mean(text, self.named.values())
            raise InputError(f"The run has no concept {text!r}. {known}.{hint}")
        return named[0]

    def with_names(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add `name` and `merged_into` to a table of measurements, if there is a review.

        The concepts' numbers are the table's column `concept`, or else its index.
        """
        if not self:
            return table
        concepts = table.get("concept", table.index).tolist()
        merged_into = pd.array([self.merges.get(concept) for concept in concepts], "Int64")
        return table.assign(name=self.names(concepts), merged_into=merged_into)

    def names(self, concepts: list[int]) -> np.ndarray:
        """Return a column of the concepts' names, with None where there is none."""
        return np.array([self.name(concept) for concept in concepts], object)

    def table(self) -> pd.DataFrame:
        """Return the table that `Run.review` describes."""
        titles = ["about", "subject", NAME, MERGED_INTO, JUDGEMENT, "by", NOTE, "disputed_by"]
        rows = []
        for about in FIELDS:
            for subject, each in (
                self.concepts if about == CONCEPT else self._stances(about)
            ).items():
                texts = (each.name, each.judgement, each.by, each.note, each.disputed_by)
                name, *others = (text or None for text in texts)
                rows.append([about, subject, name, self.merges.get(subject), *others])
        return pd.DataFrame(rows, None, titles, object)


def subject_named(given: Any, review: Review, n_concepts: int, kinds: Sequence[str]) -> int | str:
    """Return the concept's number that the user means, or one of the `kinds` of finding."""
    if given in kinds:
        if given in review.named.values():
            log.warning(
                "%r means the finding. For the concept of that name, give its number.", given
            )
        return str(given)
    try:
        return review.number_of(given, n_concepts)
    except InputError as error:
        hint = (
            did_you_mean(str(given), kinds)
            or f" The findings are {', '.join(k for k in kinds if ':' not in k)}."
        )
        raise InputError(f"{error}{hint}") from None


def as_list(given: Any) -> list[Any]:
    """Return the items of an argument, which may also be a single one or None."""
    if given is None:
        return []
    return [given] if is_single(given) else list(given)


def is_single(given: Any) -> bool:
    return isinstance(given, str) or not hasattr(given, "__iter__")
