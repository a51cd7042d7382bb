"""Testing which findings have one cause: does an aspect still matter once a thing is evened out?"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from eclad_rapids.audits.concept_outlines import union_in
from eclad_rapids.audits.session import AuditSession, Measured
from eclad_rapids.audits.thing_tests import Inventory
from eclad_rapids.checks import parts
from eclad_rapids.checks.finding import Finding
from eclad_rapids.experiments.draw import Schedule
from eclad_rapids.experiments.edit import CONCEPT, PATTERN, after
from eclad_rapids.experiments.editors import with_outlines
from eclad_rapids.experiments.effects import Effect, Test
from eclad_rapids.runs.things import SUBJECT, UNKNOWN, Outlines

_MAX_REGIONS, _MAX_ASPECTS = 3, 2  # that are tried as the explanation of one finding


class _Region(NamedTuple):
    """Holds something that could explain a finding on the whole image."""

    ids: list[str]
    targets: set[int]
    effect: float
    outlines: Callable[[np.ndarray], Outlines]  # in some images
    searched: np.ndarray | None = None  # None if it is known for all images


def try_joins(session: AuditSession, inventory: Inventory, findings: Sequence[Finding]) -> Measured:
    """Try the subject, the strongest regions and the stronger aspects on each aspect's alarm."""
    experiments, names = session.experiments, session.run.plan.class_names
    regions = sorted(_regions(session, inventory), key=lambda each: -each.effect)
    alarms = [each for each in findings if each.is_concern and each.test is not None]
    alarms.sort(key=lambda each: (not each.is_alarm, -each.weight))
    schedules: dict[Test, Schedule] = {}
    joins: list[dict[str, Any]] = []
    for rank, finding in enumerate(alarms):
        assert finding.test is not None
        targets, test = {names.index(name) for name in finding.classes}, finding.test.test
        drawn = experiments.trials.of([test]).pairs
        own = [each for each in regions if each.targets & targets]
        subjects = [each for each in own if each.ids == [SUBJECT]]
        tried = {
            "+".join(region.ids): (region.ids, _within(session, region, drawn))
            for region in subjects[:1] + [x for x in own if x.ids != [SUBJECT]][:_MAX_REGIONS]
        }
        for other in [each for each in alarms[:rank] if each.classes == finding.classes][
            :_MAX_ASPECTS
        ]:
            assert other.test is not None
            # A pattern must not come from the pair's own images, which only its own pairs ensure.
            is_pattern = other.test.edit == PATTERN
            pairs = experiments.trials.of([other.test.test]).pairs if is_pattern else drawn
            tried[other.test.edit] = [other.id], pairs.head(session.setup.limits.first_pairs)
        for first, (ids, pairs) in tried.items():
            if len(pairs) >= session.setup.limits.min_units:
                key = after(test[0], first)
                table = pairs.assign(edit=key).reset_index(drop=True)
                schedules[key, test[1]] = Schedule(len(table), len(table), table.take)
                joins.append({"edit": test[0], "target": test[1], "after": first, "ids": ids})
    experiments.run("Joining the causes", schedules, lambda _effect: False)
    return Measured({"joins": joins})


def _within(session: AuditSession, region: _Region, pairs: pd.DataFrame) -> pd.DataFrame:
    """Return a test's first pairs in which a region is known, with its outline in either image."""
    if region.searched is not None:
        pairs = pairs[np.isin(pairs[["image", "donor"]], region.searched).all(axis=1)]
    pairs = pairs.head(session.setup.limits.first_pairs)
    outlines = region.outlines(np.unique(pairs[["image", "donor"]]))
    return with_outlines(pairs, outlines.at(pairs["image"]) | outlines.at(pairs["donor"]))


def _strength(effect: Effect | None) -> float:
    return 0 if effect is None or not parts.is_used(effect) else parts.size_of(effect)


def _regions(session: AuditSession, inventory: Inventory) -> Iterator[_Region]:
    """Yield the subjects, and the things and concepts in use. Concepts of one name are one.

    Evening out much of an image takes any effect away, so of large ones only the foreign count.
    """
    effects, everything = session.experiments.effects, range(session.run.plan.n_classes)
    subjects, most = inventory.subjects, session.setup.limits.max_artefact_area
    things, concepts = (
        [each for each in found if each.role != UNKNOWN or each.area <= most]
        for found in (inventory.things, inventory.concepts)
    )
    searched = np.concatenate([subjects.images, *(each.searched for each in things)])
    for thing in things:
        targets = set(everything if thing.target is None else [thing.target])
        if thing.role == SUBJECT:
            yield _Region([SUBJECT], targets, 0, partial(_same, subjects), searched)
        elif size := max(_strength(effects.get((thing.key, target))) for target in targets):
            yield _Region([thing.id], targets, size, partial(_same, thing.outlines), thing.searched)
    alike = defaultdict(list)
    for concept in concepts:
        if concept.role != SUBJECT and (size := _strength(effects.get((CONCEPT, int(concept.id))))):
            alike[concept.target, concept.name].append((size, int(concept.id)))
    for (target, _), found in alike.items():
        sizes, numbers = zip(*sorted(found, reverse=True), strict=True)
        outlines = partial(union_in, session, numbers)
        yield _Region(list(map(str, numbers)), {target or 0}, sizes[0], outlines)


def _same(outlines: Outlines, _images: np.ndarray) -> Outlines:
    return outlines
