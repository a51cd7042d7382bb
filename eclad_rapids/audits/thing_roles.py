"""Judging whether each thing belongs to its class, and noting which things lie in one place."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import stats

from eclad_rapids._formatting import listed
from eclad_rapids.audits.naming import Name
from eclad_rapids.experiments.edit import CONCEPT
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.references.vocabulary import FLAWS, SCENERY
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import (
    FOREIGN,
    PART,
    SUBJECT,
    UNKNOWN,
    Outlines,
    Thing,
    cause_id,
    thing_key,
)

_BELONGS_FROM, _FOREIGN_BELOW = 0.9, 0.6  # the class's fit, as a share of the best word's
_WITHIN_FROM, _ALIKE_SIZES = 0.5, 6
_ERROR_CHANCE = 0.01


class Named(NamedTuple):
    """Holds a thing or a concept with its name."""

    thing: Thing
    name: Name

    @property
    def is_scenery(self) -> bool:
        return self.name.reading is not None and self.name.reading.group == SCENERY

    def is_same_as(self, other: "Named") -> bool:
        """Say whether two outlines are of one thing. A tag on a wall is not the wall."""
        small, large = sorted((self.thing, other.thing), key=lambda each: each.area)
        is_alike = self.name.noun == other.name.noun or (self.is_scenery and other.is_scenery)
        if not (is_alike or small.area * _ALIKE_SIZES >= large.area):
            return False
        shares = (
            a.outlines.share_within(b.outlines, b.searched)
            for a, b in ((small, large), (large, small))
        )
        return self.name.text == other.name.text or max(shares) >= _WITHIN_FROM


def settled(
    run: StoredRun, found: Sequence[Named], subject: Named | None, limits: Limits
) -> tuple[list[Thing], list[tuple[str, str]]]:
    """Give one class's things and concepts their ids, names and roles.

    Also return the pairs of ids that stand for the same thing.
    """
    named = [each for each in found if each.thing.kind == CONCEPT]
    named += _merged(run, [each for each in found if each.thing.kind != CONCEPT])
    same = [(a, b) for a, b in combinations(named, 2) if a.is_same_as(b)]
    things = []
    for each in named:
        peers = [b.thing if a is each else a.thing for a, b in same if each is a or each is b]
        role = _role(each, subject)
        if role == UNKNOWN and each.name.looks_drawn:
            role = UNKNOWN if _may_define_class(run, each.thing, peers, limits) else FOREIGN
        things.append(replace(each.thing, role=role, name=each.thing.name or each.name.text))
    pairs = [(a.thing.id, b.thing.id) for a, b in same]
    if len(foreign := [t for t in things if t.role == FOREIGN and t.kind == PART]) > 1:
        # One piece of a background flips few answers.
        whole = _union(run, foreign, "surroundings", listed([each.name for each in foreign]))
        things.append(replace(whole, members=tuple(each.id for each in foreign)))
    return things, pairs


def _merged(run: StoredRun, found: Sequence[Named]) -> Iterator[Named]:
    """Join the things that have one name, and all the scenery. The most widespread names them."""
    alike = defaultdict(list)
    for each in sorted(found, key=lambda each: -each.thing.outlines.areas.sum()):
        words = SCENERY if each.is_scenery and each.thing.kind == PART else each.name.noun
        alike[thing_key(each.thing.kind, words)].append(each)
    for first, *others in alike.values():
        name = listed(list(dict.fromkeys(each.name.text for each in (first, *others)))[:2])
        things = [each.thing for each in (first, *others)]
        yield Named(_union(run, things, first.name.noun, name), first.name)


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
    is_alike = each.name.noun == subject.name.noun or (subject.is_scenery and each.is_scenery)
    if is_alike or reading.class_fit >= _BELONGS_FROM * reading.fit:
        return SUBJECT
    is_foreign = reading.class_fit < _FOREIGN_BELOW * reading.fit and reading.group != FLAWS
    # A part has shown already that it is not the subject. A concept has only its name to show it.
    return FOREIGN if is_foreign and (reading.is_sure or each.thing.kind != CONCEPT) else UNKNOWN


def _may_define_class(run: StoredRun, thing: Thing, peers: Sequence[Thing], limits: Limits) -> bool:
    """Say whether a mark could be what makes an image one of its class, as a blot on a print is.

    It is not, if many of the class lack it, or if the model errs where it and the label disagree.
    """
    every = [thing, *peers]
    searched = next((each.searched for each in every if each.kind != CONCEPT), None)
    images = np.arange(run.plan.n_images) if searched is None else searched
    has = np.any([_has(run, each)[images] for each in every], axis=0)
    is_own = run.groups()[images][:, [thing.target]].toarray()[:, 0] > 0
    is_wrong, differs = run.is_wrong()[images], has != is_own
    errors = int((is_wrong & differs).sum())
    chance = stats.hypergeom.sf(errors - 1, len(images), is_wrong.sum(), differs.sum())
    return has[is_own].sum() >= limits.defines_from * is_own.sum() and chance >= _ERROR_CHANCE


def _has(run: StoredRun, thing: Thing) -> np.ndarray:
    if thing.kind == CONCEPT:
        return run.holds(int(thing.id))
    return np.isin(np.arange(run.plan.n_images), thing.outlines.images)


def opposite_sceneries(things: Mapping[str, Thing], limits: Limits) -> list[tuple[str, str]]:
    """Pair the sceneries of two opposite classes, since taking one out puts in the other."""
    large = [
        each
        for each in things.values()
        if each.role == FOREIGN and each.kind == PART and each.area > limits.max_artefact_area
    ]
    return [(a.id, b.id) for a, b in combinations(large, 2) if a.target != b.target]
