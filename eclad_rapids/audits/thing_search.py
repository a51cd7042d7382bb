"""Searching a sample of the images for parts, burnt-in marks and the user's suspects."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from eclad_rapids.audits.image_group import AT_ONCE, ImageGroup
from eclad_rapids.audits.mark_search import drawn_kind, find_suspect, kinds_of_mark
from eclad_rapids.audits.session import AuditSession
from eclad_rapids.execution.journal import Record
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.methods.parts.clusters import centres_of, nearest_centres
from eclad_rapids.methods.parts.hypotheses import (
    Parts,
    leaning_marks,
    leaning_things,
    subject_parts,
)
from eclad_rapids.references.networks import means_within
from eclad_rapids.runs.things import (
    MARK,
    PART,
    SUBJECT,
    Outlines,
    Thing,
    thing_arrays,
    things_from,
    unpacked,
)
from eclad_rapids.tasks.answers import auc

_CLASSES_PER_GROUP, _IMAGES, _MIN_PER_CLASS, _MAX_PER_GROUP = 10, 200, 40, 1024
_BASE_PARTS, _PARTS_PER_CLASS = 32, 8
_READ, _MIN_READ_PER_CLASS, _VIEWS_PER_PART = 24, 6, 3  # images, for the costlier reference
_COMMON_FROM, _KNOWN_AUC = 0.25, 0.75


class Found(NamedTuple):
    """Holds what a search has found. Parts and marks have no names yet."""

    things: list[Thing]
    searched: np.ndarray  # the positions of the images
    marked: np.ndarray  # those of them that have a mark of any kind


def search_for_things(session: AuditSession) -> Found:
    """Search a bounded sample of each class. Many classes are searched in groups."""
    groups = list(_groups(session))
    records = session.experiments.map("Finding parts and marks", search_group, groups)
    things = []
    for record in records:
        found = zip(
            things_from(json.loads(str(record["things"])), record), record["meanings"], strict=True
        )
        things += [
            replace(each, meaning=meaning if meaning.any() else None) for each, meaning in found
        ]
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


def search_group(worker: ExperimentWorker, table: pd.DataFrame) -> Record:
    """Return the records and arrays of one group's things, and the images that are `marked`."""
    group, device = ImageGroup(worker, table), worker.device
    count = _BASE_PARTS + _PARTS_PER_CLASS * len(group.targets)
    with device.computing():
        centres = centres_of(group.tokens.flatten(0, 1), count, group.seed, device)
        labels = nearest_centres(group.tokens, centres).masked_fill(group.is_padding, count)
    parts = Parts(worker.download(labels), count)
    marks, likeness, like_drawn = kinds_of_mark(group)
    reader = _Reader(group, parts)
    word_fits, is_subject = reader.read_parts()
    things = [find_suspect(group, suspect) for suspect in worker.setup.suspects.values()]
    for row, target in enumerate(group.targets):
        sides = np.stack([group.labels[row], group.answers[row]])
        if is_subject[row].any():
            masks = parts.masks(np.flatnonzero(is_subject[row]))
            things.append(group.thing(PART, target, masks, SUBJECT))
        leaning = leaning_things(parts, word_fits, sides, is_subject[row])
        things += [group.thing(PART, target, masks) for masks in leaning]
        for masks in leaning_marks(marks, likeness, sides):
            name = drawn_kind(like_drawn[marks.labels[masks]])
            things.append(replace(group.thing(MARK, target, masks), name=name))
    records = json.dumps([thing.record() for thing in things])
    marked = group.images[marks.areas.any(axis=1)]
    meanings = np.array([reader.meaning_of(thing.outlines) for thing in things])
    found = {"things": np.array(records), "marked": marked, "meanings": meanings}
    return found | thing_arrays(things)


class _Reader:
    """Holds the meaning of each patch of a few of a group's images."""

    def __init__(self, group: ImageGroup, parts: Parts) -> None:
        self._group, self._parts, self._rows = group, parts, _rows_to_read(group, parts)
        references = group.worker.references
        with group.worker.device.computing():
            tokens = references.word_tokens(group.photographs[group.worker.upload(self._rows)])
            # A plain ground's tokens hold a summary of the image, which would dominate their mean.
            self._local = torch.cat(list(map(references.local_meanings, tokens.split(AT_ONCE))))

    def _within(self, masks: np.ndarray) -> np.ndarray:
        """Return the (image, region, feature) meanings of (image, region, y, x) masks."""
        worker = self._group.worker
        with worker.device.computing():
            batches = (each.split(AT_ONCE) for each in (self._local, worker.upload(masks)))
            found = torch.cat(list(map(means_within, *batches)))
        return worker.download(found)

    def meaning_of(self, outlines: Outlines) -> np.ndarray:
        """Return a thing's meaning, less some of its surroundings'. It is 0 if none was read."""
        masks = unpacked(outlines.at(self._group.images[self._rows]))
        found = self._within(np.stack([masks, ~masks], axis=1))[masks.any(axis=(1, 2))]
        return (found[:, 0] - found[:, 1] / 2).sum(axis=0) / max(1, len(found))

    def read_parts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (part, word) fits, and the (class, part) flags of the classes' subjects.

        A class has a subject only if the reference knows it, and can tell it from the others.
        """
        group, parts, lexicon = self._group, self._parts, self._group.worker.lexicon
        labels, has = parts.labels[self._rows, None], parts.has[self._rows, :, None]
        meanings = self._within(labels == np.arange(parts.count)[:, None, None])
        word_fits, class_fits = lexicon.fits((meanings * has).sum(0) / has.sum(0).clip(1))
        shares = group.labels @ parts.has.astype(int) / group.labels.sum(axis=1)[:, None]
        by_class = zip(class_fits.T[group.targets], shares >= _COMMON_FROM, strict=True)
        is_subject = np.array([subject_parts(fits, word_fits, common) for fits, common in by_class])
        is_subject = is_subject.reshape(len(group.targets), parts.count)

        # Only the subjects are shown to it, since a companion would sway it too.
        subjects = np.isin(labels, np.flatnonzero(is_subject.any(axis=0)))
        fits = self._within(subjects)[:, 0] @ lexicon.classes[group.targets].T
        if group.worker.plan.task.is_exclusive and len(group.targets) > 1:
            fits -= fits.mean(axis=1, keepdims=True)
        for row, is_own in enumerate(group.labels[:, self._rows]):
            is_subject[row] &= auc(fits[is_own, row], fits[~is_own, row]) >= _KNOWN_AUC
        return word_fits, is_subject


def _rows_to_read(group: ImageGroup, parts: Parts) -> np.ndarray:
    """Choose the first images, and then those that show the most of the parts that those lack."""
    is_read = np.arange(len(group.images)) < max(_READ, _MIN_READ_PER_CLASS * len(group.targets))
    has = parts.has.astype(int)
    while (gains := has @ (has[is_read].sum(axis=0) < _VIEWS_PER_PART) * ~is_read).any():
        is_read[gains.argmax()] = True
    return np.flatnonzero(is_read)
