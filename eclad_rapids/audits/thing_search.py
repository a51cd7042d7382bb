"""Searching a sample of the images for parts, burnt-in marks and the user's suspects."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.audits.session import AuditSession
from eclad_rapids.backend.device import slices
from eclad_rapids.execution.journal import Record
from eclad_rapids.experiments.suspects import Suspect
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.methods.parts import finder
from eclad_rapids.methods.parts.clusters import centres_of, nearest_centres
from eclad_rapids.methods.parts.hypotheses import (
    Parts,
    leaning_marks,
    leaning_things,
    subject_parts,
)
from eclad_rapids.methods.parts.marks import drawn_marks
from eclad_rapids.references.networks import SIDE, as_photographs
from eclad_rapids.runs.things import (
    MARK,
    PART,
    SUBJECT,
    SUSPECT,
    UNKNOWN,
    Outlines,
    Thing,
    thing_arrays,
    things_from,
    unpacked,
)
from eclad_rapids.tasks.answers import auc

_CLASSES_PER_GROUP, _IMAGES, _MIN_PER_CLASS, _MAX_PER_GROUP = 10, 256, 40, 1024
_BASE_PARTS, _PARTS_PER_CLASS, _KINDS_OF_MARK = 32, 8, 6
_DRAWN_ON = 48  # images, from which a finder learns
_READ, _MIN_READ_PER_CLASS, _VIEWS_PER_PART = 24, 6, 3  # images, for the costlier reference
_COMMON_FROM, _KNOWN_AUC = 0.25, 0.75
_AT_ONCE = 16  # images
_LEAST_CHANGE = 16 / 255


class Found(NamedTuple):
    """Holds what a search has found. Parts and marks have no names yet."""

    things: list[Thing]
    searched: np.ndarray  # the positions of the images
    marked: np.ndarray  # those of them that have a mark of any kind


def search_for_things(session: AuditSession) -> Found:
    """Search a bounded sample of each class. Many classes are searched in groups."""
    groups = list(_groups(session))
    records = session.experiments.map("Finding parts and marks", search_group, groups)
    things = [each for r in records for each in things_from(json.loads(str(r["things"])), r)]
    searched, marked = (
        np.unique(np.concatenate([np.zeros(0, int), *arrays]))
        for arrays in ((group["image"] for group in groups), (r["marked"] for r in records))
    )
    return Found(things, searched, marked)


def _groups(session: AuditSession) -> Iterator[pd.DataFrame]:
    """Yield tables with the first images of some classes, and the `target` that each is drawn for.

    A class's opposite may be no class, as for one label among several. Those images have −1.
    """
    order, n_classes = session.experiments.draw.order, session.run.plan.n_classes
    labels = session.run.groups()[order].tocsc()
    labels.sort_indices()
    rows = np.split(labels.indices, labels.indptr[1:-1])
    for targets in np.array_split(np.arange(n_classes), -(-n_classes // _CLASSES_PER_GROUP)):
        drawn = {target: order[rows[target]] for target in targets.tolist()}
        if not session.run.plan.task.is_exclusive:
            drawn[-1] = np.setdiff1d(order, np.concatenate(list(drawn.values())), True)
        count = max(_MIN_PER_CLASS, _IMAGES // len(drawn))
        if session.setup.only_audited:  # The user has said how many.
            count = _MAX_PER_GROUP // len(drawn)
        tables = (pd.DataFrame({"image": x[:count], "target": k}) for k, x in drawn.items())
        if len(table := pd.concat(tables, ignore_index=True)):
            yield table


class _Group:
    """Holds the images of some classes with their tokens, on a worker's device."""

    def __init__(self, worker: ExperimentWorker, table: pd.DataFrame) -> None:
        self.worker, self.seed = worker, worker.plan.settings.seed
        turns = table.groupby("target").cumcount().to_numpy()
        # With the classes in turn, any first few images are a fair sample.
        self.images = pd.unique(table["image"].to_numpy()[np.argsort(turns, kind="stable")])
        self.targets = [target for target in table["target"].unique().tolist() if target >= 0]
        self.labels = worker.run.groups()[self.images][:, self.targets].toarray().T > 0
        self.answers = worker.given[self.images][:, self.targets].toarray().T > 0
        self.photographs = self.photographs_of(self.images)
        self.tokens = worker.references.patch_tokens(self.photographs)

    def photographs_of(self, images: np.ndarray, suspect: Suspect | None = None) -> torch.Tensor:
        found = []
        for some in (images[rows] for rows in slices(len(images), _AT_ONCE)):
            pixels = self.worker.pixels(some)
            with self.worker.device.computing():
                pixels = suspect.added(self.worker, pixels, some) if suspect else pixels
                found.append(as_photographs(pixels))
        with self.worker.device.computing():
            return torch.cat(found)

    def thing(self, kind: str, target: int | None, masks: np.ndarray, role: str = UNKNOWN) -> Thing:
        outlines = Outlines.of(self.images, masks)
        return Thing(
            kind=kind, target=target, role=role, outlines=outlines, searched=np.sort(self.images)
        )


def search_group(worker: ExperimentWorker, table: pd.DataFrame) -> Record:
    """Return the records and arrays of one group's things, and the images that are `marked`."""
    group, device = _Group(worker, table), worker.device
    count = _BASE_PARTS + _PARTS_PER_CLASS * len(group.targets)
    with device.computing():
        centres = centres_of(group.tokens.flatten(0, 1), count, group.seed, device)
        labels = nearest_centres(group.tokens, centres)
    parts, marks = Parts(worker.download(labels), count), _kinds_of_mark(group)
    word_fits, is_subject = _read_parts(group, parts, labels)
    things = [_find_suspect(group, suspect) for suspect in worker.setup.suspects.values()]
    for row, target in enumerate(group.targets):
        sides = np.stack([group.labels[row], group.answers[row]])
        if is_subject[row].any():
            masks = parts.masks(np.flatnonzero(is_subject[row]))
            things.append(group.thing(PART, target, masks, SUBJECT))
        leaning = leaning_things(parts, word_fits, sides, is_subject[row])
        things += [group.thing(PART, target, masks) for masks in leaning]
        things.append(group.thing(MARK, target, leaning_marks(marks, sides)))
    records = json.dumps([thing.record() for thing in things])
    marked = group.images[marks.areas.any(axis=1)]
    return {"things": np.array(records), "marked": marked} | thing_arrays(things)


def _read_parts(group: _Group, parts: Parts, labels: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the (part, word) fits, and the (class, part) flags of the classes' subjects.

    A class has a subject only if the reference knows it, and can tell it from the other classes.
    """
    worker, rows = group.worker, _rows_to_read(group, parts)
    references, lexicon = worker.references, worker.lexicon
    with worker.device.computing():
        chosen, has = worker.upload(rows), worker.upload(parts.has[rows])
        tokens = references.word_tokens(group.photographs[chosen])
        masks = labels[chosen, None] == torch.arange(parts.count, device=has.device)[:, None, None]
        each = zip(tokens.split(_AT_ONCE), masks.split(_AT_ONCE), strict=True)
        meanings = torch.cat([references.meanings_within(*batch) for batch in each])
        means = (meanings * has[..., None]).sum(dim=0) / has.sum(dim=0).clamp(min=1)[:, None]
    word_fits, class_fits = lexicon.fits(worker.download(means))
    is_common = group.labels @ parts.has.astype(int) >= _COMMON_FROM * group.labels.sum(1)[:, None]
    by_class = zip(class_fits.T[group.targets], is_common, strict=True)
    is_subject = np.array([subject_parts(fits, word_fits, common) for fits, common in by_class])
    is_subject = is_subject.reshape(len(group.targets), parts.count)

    # Only the subjects are shown to it, since a companion would sway it too.
    subjects = np.isin(parts.labels[rows], np.flatnonzero(is_subject.any(axis=0)))
    with worker.device.computing():
        meanings = references.meanings_within(tokens, worker.upload(subjects)[:, None])[:, 0]
    fits = worker.download(meanings) @ lexicon.classes[group.targets].T
    if worker.plan.task.is_exclusive and len(group.targets) > 1:
        fits -= fits.mean(axis=1, keepdims=True)
    for row, is_own in enumerate(group.labels[:, rows]):
        is_subject[row] &= auc(fits[is_own, row], fits[~is_own, row]) >= _KNOWN_AUC
    return word_fits, is_subject


def _rows_to_read(group: _Group, parts: Parts) -> np.ndarray:
    """Choose the first images, and then those that show the most of the parts that those lack."""
    is_read = np.arange(len(group.images)) < max(_READ, _MIN_READ_PER_CLASS * len(group.targets))
    while (
        gains := parts.has
        @ (parts.has[is_read].sum(axis=0) < _VIEWS_PER_PART).astype(int)
        * ~is_read
    ).any():
        is_read[gains.argmax()] = True
    return np.flatnonzero(is_read)


def _found_by(
    group: _Group, photographs: torch.Tensor, masks: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Fit a finder to some marked photographs. Return its chances and masks in the group's."""
    tokens = group.worker.references.patch_tokens(photographs)
    chances = finder.chances_of(group.tokens, finder.fit_finder(tokens, masks))
    return chances, finder.found_masks(chances, group.photographs)


def _kinds_of_mark(group: _Group) -> Parts:
    """Find the burnt-in marks, and sort them into kinds as parts are sorted."""
    worker, rng = group.worker, random_generator(group.seed, Stream.DRAWN_MARKS)
    layers, masks = map(
        np.stack, zip(*(drawn_marks(SIDE, rng) for _ in range(_DRAWN_ON)), strict=True)
    )
    with worker.device.computing():
        colours, opacity = (worker.upload(layers).permute(0, 3, 1, 2) / 255).split(3, dim=1)
        if worker.plan.preprocessing.channels == 1:
            colours = colours.mean(dim=1, keepdim=True)
        plain = group.photographs[worker.upload(np.arange(_DRAWN_ON) % len(group.images))]
        chances, found = _found_by(group, plain.lerp(colours, opacity), worker.upload(masks))
    marked = np.flatnonzero(worker.download(chances) >= finder.FOUND_FROM)
    with worker.device.computing():
        kinds = torch.full_like(found, _KINDS_OF_MARK, dtype=torch.uint8)
        if len(marked):
            tokens = group.tokens.flatten(0, 1)[worker.upload(marked)]
            centres = centres_of(tokens, _KINDS_OF_MARK, group.seed, worker.device)
            kinds = nearest_centres(group.tokens, centres).where(found, kinds)
    return Parts(worker.download(kinds), _KINDS_OF_MARK)


def _find_suspect(group: _Group, suspect: Suspect) -> Thing:
    worker, outlines = group.worker, suspect.outlines
    images = group.images[:_DRAWN_ON] if outlines is None else outlines.images
    examples = group.photographs_of(images, suspect if outlines is None else None)
    with worker.device.computing():
        if outlines is None:
            changes = (examples - group.photographs[: len(images)]).abs().amax(dim=1)
            masks = changes >= _LEAST_CHANGE
        else:
            masks = worker.upload(unpacked(outlines.rows))
        found = _found_by(group, examples, masks)[1]
    return replace(group.thing(SUSPECT, None, worker.download(found)), id=suspect.key)
