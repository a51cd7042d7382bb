"""Judging whether each thing belongs to its class, and noting which things lie in one place."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import stats

from eclad_rapids._formatting import listed
from eclad_rapids.audits.naming import Name
from eclad_rapids.experiments.edit import CONCEPT
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.references.names import Reading
from eclad_rapids.references.vocabulary import FLAWS, MARKS, PEOPLE, SCENERY
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import (
    FOREIGN,
    PART,
    SUBJECT,
    UNKNOWN,
    WITHIN_FROM,
    Outlines,
    Thing,
    cause_id,
    thing_key,
)
from eclad_rapids.sources.labels import is_in_class

_BELONGS_FROM, _FOREIGN_BELOW = 0.9, 0.6  # the class's fit, as a share of the best word's
_TOUCHES_FROM = 0.4  # of a piece's images. In others, it may stand in for the whole.
_SCENE_FROM = 0.3  # of an image
_ERROR_CHANCE = 0.01


def _fits_class(reading: Reading) -> bool:
    return reading.class_fit >= _FOREIGN_BELOW * reading.fit


class Named(NamedTuple):
    """Holds a thing or a concept with its name."""

    thing: Thing
    name: Name

    @property
    def group(self) -> str | None:
        return MARKS if self.name.looks_drawn else self.name.reading and self.name.reading.group

    @property
    def is_scenery(self) -> bool:
        return self.group == SCENERY

    @property
    def is_sure(self) -> bool:
        return not self.name.is_description

    def with_name_of_peer(self, others: Sequence["Named"]) -> "Named":
        """Exchange a mere description for the name of a mark in the same place."""
        peers = (
            x for x in others if x.name.looks_drawn and not self.is_sure and self.is_same_as(x)
        )
        if (peer := next(peers, None)) is None:
            return self
        return self._replace(name=self.name._replace(noun=peer.name.noun, looks_drawn=True))

    def is_piece_of(self, other: "Named") -> bool:
        if self.is_sure or {self.thing.kind, other.thing.kind} != {PART}:
            return False
        if self.thing.area > max(_SCENE_FROM, other.thing.area) and not other.is_scenery:
            return False  # A background touches whatever lies on it.
        own = self.thing.outlines
        apart = own.away_from(other.thing.outlines, 1).at(own.images)
        touches = (apart != own.rows).any(axis=1).mean()
        reading, others = self.name.reading, other.name.reading
        assert reading is not None and others is not None
        return touches >= _TOUCHES_FROM and _fits_class(reading) == _fits_class(others)

    def is_same_as(self, other: "Named") -> bool:
        """Say whether two outlines are of one thing. A tag on a wall is not the wall."""
        is_alike = self.name.noun == other.name.noun or (self.is_scenery and other.is_scenery)
        if not (is_alike or self.thing.has_size_of(other.thing)):
            return False
        shares = self.thing.overlaps(other.thing)
        if self.is_sure and other.is_sure and not is_alike:  # A union may have caught two things.
            return min(shares) >= WITHIN_FROM
        has_one_name = self.is_sure and self.name.noun == other.name.noun
        return has_one_name or self.name.text == other.name.text or max(shares) >= WITHIN_FROM


def settled(
    run: StoredRun, found: Sequence[Named], subject: Named | None, limits: Limits
) -> tuple[list[Thing], list[tuple[str, str]]]:
    """Give one class's things and concepts their ids, names and roles.

    Also return the pairs of ids that stand for the same thing.
    """
    found = [each.with_name_of_peer(found) for each in found]
    named = [each for each in found if each.thing.kind == CONCEPT]
    named += _merged(run, [each for each in found if each.thing.kind != CONCEPT])
    same = [(a, b) for a, b in combinations(named, 2) if a.is_same_as(b)]
    things = []
    for each in named:
        peers = [b.thing if a is each else a.thing for a, b in same if each is a or each is b]
        role = _role(each, subject)
        # A scratch can be named as a mark, so a concept needs a thing that agrees with it.
        is_seconded = any(x.kind != CONCEPT for x in (each.thing, *peers))
        if role == UNKNOWN and each.name.looks_drawn and is_seconded:
            role = UNKNOWN if _may_define_class(run, each.thing, peers, limits) else FOREIGN
        name = each.thing.name or each.name.text
        if role == SUBJECT and subject is not None:
            name = f"a part of {subject.thing.name}"
        things.append(replace(each.thing, role=role, name=name))
    pairs = [(a.thing.id, b.thing.id) for a, b in same]
    if len(foreign := [t for t in things if t.role == FOREIGN and t.kind == PART]) > 1:
        # One piece of a background flips few answers.
        whole = _union(run, foreign, "surroundings", listed([each.name for each in foreign]))
        things.append(replace(whole, members=tuple(each.id for each in foreign)))
    return things, pairs


def _merged(run: StoredRun, found: Sequence[Named]) -> Iterator[Named]:
    """Join the things that have one name, all the scenery, and all that belongs to a person.

    A part that has no sure name, and clings to one that has, is a piece of that.
    """
    alike = defaultdict(list)
    for each in sorted(
        found, key=lambda each: (not each.is_sure, -each.thing.outlines.areas.sum())
    ):
        whole = next((x for x in found if x.is_sure and each.is_piece_of(x)), each)
        is_family = whole.group in (SCENERY, PEOPLE) and whole.thing.kind == PART
        words = str(whole.group) if is_family and whole.is_sure else _words_for_id(whole.name)
        alike[thing_key(each.thing.kind, words)].append(each)
    for first, *others in alike.values():
        least = first.thing.outlines.areas.sum() / 2
        nouns = (x.name.noun for x in others if x.is_sure and x.thing.outlines.areas.sum() >= least)
        names = [first.name.text, *(noun for noun in nouns if noun != first.name.noun)]
        name, noun = listed(list(dict.fromkeys(names))[:2]), _words_for_id(first.name)
        if first.is_sure and first.group == PEOPLE and any(each.group == PEOPLE for each in others):
            name = noun = "a person"
        things = [each.thing for each in (first, *others)]
        yield Named(_union(run, things, noun, name), first.name)


def _words_for_id(name: Name) -> str:
    return name.text if name.is_description else name.noun


def _union(run: StoredRun, things: Sequence[Thing], noun: str, name: str) -> Thing:
    first, outlines = things[0], Outlines.joined(each.outlines for each in things)
    assert first.target is not None
    thing_id = cause_id(thing_key(first.kind, noun), run.plan.class_names[first.target])
    return replace(first, outlines=outlines, id=thing_id, name=name)


def _role(each: Named, subject: Named | None) -> str:
    """Compare how well the class's words fit a thing with how well the best word does."""
    reading = each.name.reading
    if reading is None or subject is None:
        return UNKNOWN
    if each.thing.area >= _SCENE_FROM and each.thing.overlaps(subject.thing)[0] >= WITHIN_FROM:
        return SUBJECT  # Its name can come from one striking thing within it.
    assert subject.name.reading is not None
    is_alike = reading.word == subject.name.reading.word
    if subject.is_scenery:  # A small subject's best word can be that of what lies around it.
        is_alike = each.is_scenery and subject.thing.area >= _SCENE_FROM
    if is_alike or reading.class_fit >= _BELONGS_FROM * reading.fit:
        return SUBJECT
    is_foreign = not _fits_class(reading) and reading.group != FLAWS
    # A part has shown already that it is not the subject. A concept has only its name to show it.
    return FOREIGN if is_foreign and (reading.is_sure or each.thing.kind != CONCEPT) else UNKNOWN


def _may_define_class(run: StoredRun, thing: Thing, peers: Sequence[Thing], limits: Limits) -> bool:
    """Say whether a mark could be what makes an image one of its class, as a blot on a print is.

    It is not, if many of the class lack it, or if the model errs where it and the label disagree.
    """
    assert thing.target is not None
    every = [thing, *peers]
    searched = next((each.searched for each in every if each.kind != CONCEPT), None)
    images = np.arange(run.plan.n_images) if searched is None else searched
    has = np.any([_has(run, each)[images] for each in every], axis=0)
    is_own = is_in_class(run.groups()[images], thing.target)
    is_wrong, differs = run.is_wrong()[images], has != is_own
    errors = int((is_wrong & differs).sum())
    chance = stats.hypergeom.sf(errors - 1, len(images), is_wrong.sum(), differs.sum())
    return has[is_own].sum() >= limits.defines_from * is_own.sum() and chance >= _ERROR_CHANCE


def _has(run: StoredRun, thing: Thing) -> np.ndarray:
    if thing.kind == CONCEPT:
        return run.holds(int(thing.id))
    return np.isin(np.arange(run.plan.n_images), thing.outlines.images)


def opposite_sceneries(things: Sequence[Thing], limits: Limits) -> list[tuple[str, str]]:
    """Pair the sceneries of two opposite classes, since taking one out puts in the other."""
    large = [
        each
        for each in things
        if each.role == FOREIGN and each.kind == PART and each.area > limits.max_artefact_area
    ]
    return [(a.id, b.id) for a, b in combinations(large, 2) if a.target != b.target]
