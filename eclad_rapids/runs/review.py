"""A person's review of a run: names, merges, judgements and notes."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, did_you_mean, some_of
from eclad_rapids.store.group import REVIEW, Store

EXPECTED, UNEXPECTED = JUDGEMENTS = ("expected", "unexpected")


def tidy_name(text: str) -> str:
    """Put a name on one line, with its accents in one encoding, so that it can be typed again."""
    return " ".join(unicodedata.normalize("NFC", text).split())


@dataclass(frozen=True)
class Entry:
    """Holds what a review says about one concept, finding or image."""

    name: str = ""
    merged_into: int | None = None
    judgement: str = ""
    by: str = ""  # who made the judgement
    note: str = ""


@dataclass(frozen=True)
class Review:
    """Holds a whole review. A concept that is merged into another is a *part* of that one.

    A part has no parts itself. It keeps its own entry, and so has that again when it is separated.
    """

    concepts: Mapping[int, Entry] = field(default_factory=dict)
    findings: Mapping[str, Entry] = field(default_factory=dict)
    images: Mapping[str, Entry] = field(default_factory=dict)
    note: str = ""

    def __bool__(self) -> bool:
        return bool(self.concepts or self.findings or self.images or self.note)

    @classmethod
    def of(cls, store: Store) -> "Review":
        """Read the latest review in a store, which is empty if there is none."""
        if not (history := store.attributes.get(REVIEW)):
            return cls()
        with store.parsing_attributes():
            latest = history[-1]
            return cls(
                {int(key): Entry(**entry) for key, entry in latest["concepts"].items()},
                {key: Entry(**entry) for key, entry in latest["findings"].items()},
                {key: Entry(**entry) for key, entry in latest["images"].items()},
                latest["note"],
            )

    @property
    def groups(self) -> dict[str, Mapping[Any, Entry]]:
        return {"concepts": self.concepts, "findings": self.findings, "images": self.images}

    def as_json(self) -> dict[str, Any]:
        """Return the review as a store and a review file hold it, without the empty fields."""
        return {"note": self.note} | {
            title: {str(key): _filled_fields(entry) for key, entry in entries.items()}
            for title, entries in self.groups.items()
        }

    @cached_property
    def merges(self) -> dict[int, int]:
        """For each part, the concept that it is merged into."""
        entries = self.concepts.items()
        return {part: each.merged_into for part, each in entries if each.merged_into is not None}

    def whole(self, concept: int) -> int:
        """Return the concept that a concept is merged into, or else that concept itself."""
        merged_into = self.concepts.get(concept, Entry()).merged_into
        return concept if merged_into is None else merged_into

    def parts(self, concept: int) -> list[int]:
        """Return the concepts that are merged into a concept."""
        return sorted(part for part, whole in self.merges.items() if whole == concept)

    def members(self, concept: int) -> list[int]:
        """Return the whole concept that a concept belongs to, followed by its parts."""
        return [self.whole(concept), *self.parts(self.whole(concept))]

    def entry(self, subject: int | str) -> Entry:
        """Return what holds for a finding's kind, or for a concept with all that it is merged with.

        Those are unexpected if one of them is, and expected only if all are, so that a merge alone
        never clears an alarm.
        """
        if isinstance(subject, str):
            return self.findings.get(subject, Entry())
        entries = [self.concepts.get(concept, Entry()) for concept in self.members(subject)]
        name = next((each.name for each in entries if each.name), "")
        deciding = next((each for each in entries if each.judgement == UNEXPECTED), Entry())
        if all(each.judgement == EXPECTED for each in entries):
            deciding = entries[0]
        return Entry(name, None, deciding.judgement, deciding.by, entries[0].note)

    @property
    def named(self) -> dict[int, str]:
        """The name of each whole concept that has one."""
        wholes = sorted(set(map(self.whole, self.concepts)))
        return {whole: name for whole in wholes if (name := self.name(whole))}

    def name(self, concept: int) -> str | None:
        return self.entry(concept).name or None

    def label(self, concept: int) -> str:
        """Return what a sentence calls a concept, such as `concept 3 (“tag”)`."""
        name, whole = self.name(concept), self.whole(concept)
        remarks = [] if whole == concept else [f"part of concept {whole}"]
        if name:
            remarks.append(f"“{name}”")
        return f"concept {concept} ({', '.join(remarks)})" if remarks else f"concept {concept}"

    def title(self, concept: int) -> str:
        """Return the label with a capital."""
        return f"C{self.label(concept)[1:]}"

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
        groups: dict[str, Mapping[Any, Entry]] = {
            "concept": dict(sorted(self.concepts.items())),
            "finding": self.findings,
            "image": self.images,
            "run": {None: Entry(note=self.note)} if self.note else {},
        }
        rows = [
            {"about": about, "subject": subject} | _filled_fields(entry)
            for about, entries in groups.items()
            for subject, entry in entries.items()
        ]
        titles = ["about", "subject", *asdict(Entry())]
        return pd.DataFrame([[row.get(t) for t in titles] for row in rows], None, titles, object)


def _filled_fields(entry: Entry) -> dict[str, Any]:
    return {name: value for name, value in asdict(entry).items() if value not in ("", None)}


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
