"""Finding, naming and testing the things that go with each class."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from eclad_rapids.audits.concept_outlines import concepts_as_things, union_in
from eclad_rapids.audits.naming import name_all
from eclad_rapids.audits.pictures import finding_pictures
from eclad_rapids.audits.session import Arrays, AuditSession, Measured
from eclad_rapids.audits.thing_roles import Named, opposite_sceneries, settled
from eclad_rapids.audits.thing_search import Found, search_for_things
from eclad_rapids.checks import parts, suspects
from eclad_rapids.checks.check import Measurements
from eclad_rapids.experiments.draw import Draw, Schedule, Sides
from eclad_rapids.experiments.edit import CONCEPT
from eclad_rapids.experiments.editors import with_outlines
from eclad_rapids.experiments.effects import Test
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.experiments.suspects import Suspect
from eclad_rapids.experiments.trials import ROLES
from eclad_rapids.runs.things import (
    FOREIGN,
    MARK,
    PART,
    SUBJECT,
    SUSPECT,
    UNKNOWN,
    WITHIN_FROM,
    Outlines,
    Thing,
    cause_id,
    thing_arrays,
)
from eclad_rapids.tasks.answers import UNCLEAR

_FEWEST = 3  # images with a thing. Pasting has as many independent pairs as it has donors.
_MAX_PAIRS = 128
_RIM, _REACH = 2, 5  # the cells by which a thing's outline, and a concept's, can fall short


class Inventory(NamedTuple):
    """Holds all that has a name."""

    things: list[Thing]
    concepts: list[Thing]
    same: list[tuple[str, str]]  # the ids of two that are one thing

    @property
    def subjects(self) -> Outlines:
        return Outlines.joined(each.outlines for each in self.things if each.role == SUBJECT)


def take_inventory(session: AuditSession, known: Inventory | None) -> tuple[Inventory, Measured]:
    """Name the concepts, and with the references find and name the things, unless `known`."""
    run, setup, nothing = session.run, session.setup, np.zeros(0, int)
    limits, task = setup.limits, run.plan.task
    can_search = setup.glossary is not None and (task.has_answers or not task.has_model)
    if can_search and known is not None:
        return _with_known_things(session, known)
    found = search_for_things(session) if can_search else Found([], nothing, nothing)
    sought = [t for t in found.things if t.kind != SUSPECT and len(t.outlines.images) >= _FEWEST]
    sought = [_as_subject(session, each) if each.role == SUBJECT else each for each in sought]
    everything = [*concepts_as_things(session), *sought]
    by_class = defaultdict(list)
    for each in map(Named, everything, name_all(session, everything)):
        by_class[each.thing.target].append(each)
    things = [_suspect(found, each) for each in setup.suspects.values()]
    same: list[tuple[str, str]] = []
    for named in by_class.values():
        subject = next((each for each in named if each.thing.role == SUBJECT), None)
        own, pairs = settled(run, [x for x in named if x is not subject], subject, limits)
        pieces = [each for each in own if each.role == SUBJECT and each.kind != CONCEPT]
        things += [each for each in own if each.role != SUBJECT or each.kind == CONCEPT]
        same += pairs
        if subject is not None:
            whole = Outlines.joined(each.outlines for each in (subject.thing, *pieces))
            things.append(replace(subject.thing, outlines=whole))
    if run.plan.task.are_opposites(run.plan.n_classes):
        same += opposite_sceneries(things, limits)
    for suspect in things[: len(setup.suspects)]:
        same += [(suspect.id, each.id) for each in things if _shows(each, suspect, limits)]
    concepts = [each for each in things if each.kind == CONCEPT]
    inventory = Inventory([each for each in things if each.kind != CONCEPT], concepts, same)
    return inventory, _as_measured(session, inventory, found)


def _with_known_things(session: AuditSession, known: Inventory) -> tuple[Inventory, Measured]:
    """Name only the concepts. Things belong to the images, and so are the same for any model."""
    setup, concepts = session.setup, concepts_as_things(session)
    things = [each for each in known.things if each.kind != SUSPECT]
    searched = np.unique(np.concatenate([np.zeros(0, int), *(t.searched for t in known.things)]))
    found = Found(
        known.things, searched, Outlines.joined(t.outlines for t in things if t.kind == MARK).images
    )
    things += [_suspect(found, each) for each in setup.suspects.values()]
    everything = [*concepts, *(t for t in things if t.role == SUBJECT and len(t.outlines.images))]
    named, same = list(map(Named, everything, name_all(session, everything))), list(known.same)
    subjects, concepts = {x.thing.target: x for x in named[len(concepts) :]}, []
    for target in dict.fromkeys(each.thing.target for each in named):
        own = [x for x in named if x.thing.kind == CONCEPT and x.thing.target == target]
        settled_concepts, pairs = settled(session.run, own, subjects.get(target), setup.limits)
        peers = [t for t in things if t.target in (target, None) and t.role != SUBJECT]
        same += pairs + [(c.id, t.id) for c in settled_concepts for t in peers if c.lies_like(t)]
        concepts += settled_concepts
    inventory = Inventory(things, concepts, same)
    return inventory, _as_measured(session, inventory, found)


def _as_subject(session: AuditSession, thing: Thing) -> Thing:
    glossary, target = session.setup.glossary, thing.target
    assert glossary is not None and target is not None
    noun = re.sub("^(an?|the) ", "", glossary.class_words[target])
    thing_id = cause_id(f"{PART}-{SUBJECT}", session.run.plan.class_names[target])
    return replace(thing, id=thing_id, name=f"the {noun}")


def _suspect(found: Found, suspect: Suspect) -> Thing:
    """Join what each group has found of a suspect. The user's own masks take precedence."""
    outlines = Outlines.joined(each.outlines for each in found.things if each.id == suspect.key)
    searched = found.searched
    if (given := suspect.outlines) is not None:
        is_new = ~np.isin(outlines.images, given.images)
        outlines = Outlines.joined([given, Outlines(*(each[is_new] for each in outlines))])
        searched = np.union1d(searched, given.images) if len(searched) else searched
    thing = Thing(kind=SUSPECT, target=None, role=FOREIGN, outlines=outlines, searched=searched)
    return replace(thing, id=suspect.key, name=suspect.name)


def _shows(thing: Thing, suspect: Thing, limits: Limits) -> bool:
    """Say whether a small thing holds most of a suspect, or lies mostly within it."""
    if thing.kind == SUSPECT or thing.role == SUBJECT or thing.area > limits.max_artefact_area:
        return False
    return max(thing.overlaps(suspect)) >= WITHIN_FROM


def _as_measured(session: AuditSession, inventory: Inventory, found: Found) -> Measured:
    labels = session.run.groups()
    counts = (labels[images].sum(axis=0).astype(int) for images in (found.marked, found.searched))
    details = {
        "things": [each.record() for each in inventory.things],
        "concept_names": {c.id: {"name": c.name, "role": c.role} for c in inventory.concepts},
        "same": inventory.same,
        "marks": dict(zip(("marked", "searched"), map(np.ndarray.tolist, counts), strict=True)),
    }
    axes = {"outlined_image": ("outline",), "outline": ("outline", "byte")}
    arrays: Arrays = {
        name: (values, axes.get(name, ("search",)))
        for name, values in thing_arrays(inventory.things).items()
    }
    return Measured(details, arrays)


def try_things(session: AuditSession, inventory: Inventory, details: dict[str, Any]) -> Measured:
    """Paste each thing in and take it out. A suspect is tried on every class."""
    experiments, limits = session.experiments, session.setup.limits
    spared = _spared(session, inventory)
    schedules: dict[Test, Schedule | None] = {}
    found_together = defaultdict(list)
    for thing in inventory.things:
        found_together[thing.searched.tobytes()].append(thing)
    for thing in _apart(session, inventory):
        suspect = session.setup.suspects.get(thing.id)
        kept = _with_smaller(spared, thing, found_together[thing.searched.tobytes()], limits)
        targets = range(session.run.plan.n_classes) if thing.target is None else [thing.target]
        for target in targets:
            if suspect is not None and suspect.outlines is None:
                schedules[thing.key, target] = _additions(experiments.draw, thing, target)
            else:
                schedules[thing.key, target] = _exchanges(experiments.draw, thing, target, kept)
    by_test = {(each.key, each.target): each for each in inventory.things}
    experiments.run(
        "Testing the things",
        {test: schedule for test, schedule in schedules.items() if schedule is not None},
        lambda effect: parts.is_open(effect, limits, by_test.get(effect.test)),
    )
    measured = Measurements(session.run, details, experiments.effects, things=inventory.things)
    findings = [*parts.thing_findings(measured, limits), *suspects.CHECK.judge(measured, limits)]
    return Measured({}, pictures=finding_pictures(session, findings))


def _apart(session: AuditSession, inventory: Inventory) -> Iterator[Thing]:
    """Trim each thing, so that its test carries no other cause along.

    A large one leaves out the small ones that lie on it. Where a class has no subject, what is
    foreign leaves out the concepts that may be the real cause, since a flaw can pass for a mark.
    """
    most, things = session.setup.limits.max_artefact_area, inventory.things
    small = Outlines.joined(t.outlines for t in things if t.area <= most and t.role != SUBJECT)
    known = {each.target for each in things if each.role == SUBJECT}
    unknown = defaultdict(list)
    for concept in inventory.concepts:
        if concept.role == UNKNOWN and concept.area <= most and concept.target not in known:
            unknown[concept.target].append(int(concept.id))
    for thing in things:
        outlines = thing.outlines
        if thing.area > most and thing.kind == PART and not thing.members:
            outlines = outlines.away_from(small, _RIM)
        if thing.role == FOREIGN and thing.target in unknown:
            evidence = union_in(session, unknown[thing.target], outlines.images)
            outlines = outlines.away_from(evidence, _REACH)
        yield replace(thing, outlines=outlines)


def _spared(session: AuditSession, inventory: Inventory) -> Outlines:
    """Outline what may be a real cause. An edit that covered or copied that would flip answers."""
    if not inventory.things:
        return Outlines.joined([])
    most = session.setup.limits.max_artefact_area
    things, concepts = (
        [each for each in found if each.role != FOREIGN and each.area <= most]
        for found in (inventory.things, inventory.concepts)
    )
    images = np.unique(np.concatenate([each.searched for each in inventory.things]))
    evidence = union_in(session, [int(each.id) for each in concepts], images)
    return Outlines.joined([inventory.subjects, evidence, *(each.outlines for each in things)])


def _with_smaller(spared: Outlines, thing: Thing, others: list[Thing], limits: Limits) -> Outlines:
    """Also spare what a thing would bury. One of its own size may be its like, and gives way."""
    most = min(thing.area / 2, limits.max_artefact_area)
    nearby = Outlines(thing.searched, spared.at(thing.searched)) if len(thing.searched) else spared
    return Outlines.joined([nearby, *(each.outlines for each in others if each.area <= most)])


def _sides(draw: Draw, target: int, own: np.ndarray, others: np.ndarray) -> Sides | None:
    """Keep the images that can be paired, in the order of the draw, unless they are too few."""
    output = draw.run.plan.class_outputs[target]
    kinds = draw.run.answers.sides(output)
    own, others = (x[np.argsort(draw.rank[x], kind="stable")] for x in (own, others))
    own, others = own[kinds[own] == output], others[~np.isin(kinds[others], (output, UNCLEAR))]
    others = others[pd.Series(kinds[others]).duplicated(keep=False)]  # A sham needs a second.
    is_enough = len(own) >= _FEWEST and len(others) >= draw.limits.min_units
    return Sides(own, others) if is_enough else None


def _longer(draw: Draw, schedule: Schedule, sides: Sides) -> Schedule:
    """Let a rare thing meet as many donors as a common one does."""
    length = min(_MAX_PAIRS, draw.limits.max_pairs, len(sides.own) * len(sides.others))
    return schedule._replace(per_lap=min(length, len(sides.others)), length=length)


def _additions(draw: Draw, suspect: Thing, target: int) -> Schedule | None:
    own, others = draw.sides(target)
    lacking = others[~np.isin(others, suspect.outlines.images)]
    sides = _sides(draw, target, own, lacking) or _sides(draw, target, own, others)
    return sides and _longer(draw, draw.exchanges(suspect.key, target, sides), sides)


def _exchanges(draw: Draw, thing: Thing, target: int, spared: Outlines) -> Schedule | None:
    """Pair the images that have a thing with those that lack it. A subject may cover another."""
    others = thing.searched if len(thing.searched) else draw.sides(target).others
    if thing.role == SUBJECT:
        spared = Outlines.joined([])
    else:
        others = np.setdiff1d(others, thing.outlines.images)
    if (sides := _sides(draw, target, thing.outlines.images, others)) is None:
        return None
    schedule = draw.exchanges(thing.key, target, sides)

    def pairs(turns: np.ndarray) -> pd.DataFrame:
        table = schedule.pairs(turns)
        planes = zip(ROLES, (thing.outlines, spared) * 2, strict=True)
        return with_outlines(table, *(each.at(table[role]) for role, each in planes))

    return _longer(draw, schedule._replace(pairs=pairs), sides)
