"""Finding the images that two runs share, and how their concepts overlap in them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from eclad_rapids.errors import InputError
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.windows import WHY_UNKNOWN, Size, Window, labels_in_window

_IMAGES, _MIN_PER_CLASS = 2000, 20  # that the overlap is measured on
_MAX_SIDE = 128
_AT_ONCE = 64
_INSIDE_FROM, _IOU_FROM = 0.5, 0.2  # for a match: of the smaller concept, and of their union


@dataclass(frozen=True)
class Overlap:
    """Holds where two runs' concepts lie, as they were found. The first run's are the rows."""

    shared: np.ndarray  # (concept, concept), in pixels
    areas: tuple[np.ndarray, np.ndarray]  # each run's (concept,), in pixels
    images: tuple[np.ndarray, np.ndarray]  # in how many images each concept is
    things: Sequence[tuple[str, str]] = ()  # the ids of two that are one thing

    @property
    def reversed(self) -> "Overlap":
        things = [(second, first) for first, second in self.things]
        return Overlap(self.shared.T, self.areas[::-1], self.images[::-1], things)

    @cached_property
    def iou(self) -> np.ndarray:
        return self.shared / (np.add.outer(*self.areas) - self.shared).clip(1)

    @cached_property
    def inside(self) -> np.ndarray:
        """The share of the smaller of two concepts that lies in the other."""
        return self.shared / np.minimum.outer(*self.areas).clip(1)

    def matches(self, concept: int) -> list[int]:
        """Return the other run's concepts that lie where one of the first does, the best first."""
        iou = self.iou[concept]
        found = np.flatnonzero((self.inside[concept] >= _INSIDE_FROM) & (iou >= _IOU_FROM))
        return found[np.argsort(-iou[found], kind="stable")].tolist()

    def ids_like(self, finding_id: str) -> list[str]:
        """Return the ids that the other run has for what one of the first's stands for."""
        if finding_id.isdecimal():
            return list(map(str, self.matches(int(finding_id))))
        return [finding_id, *(second for first, second in self.things if first == finding_id)]


def shared_images(first: StoredRun, second: StoredRun) -> tuple[np.ndarray, np.ndarray]:
    """Return each run's positions of the images with the same content, in the first's order."""
    digests = [run.store.read("image_digest") for run in (first, second)]
    _, ours, theirs = np.intersect1d(digests[0], digests[1], return_indices=True)
    if not len(ours):
        raise InputError(
            f"{first.path} and {second.path} have no image in common, and concepts are matched by "
            "where they lie. Make both runs on the same files, or on the same Dataset and --size."
        )
    order = np.argsort(ours)
    return ours[order], theirs[order]


def measure_overlap(first: StoredRun, second: StoredRun) -> Overlap:
    """Count pixels in a sample of the shared images, in the part of each that both models saw."""
    runs, positions = (first, second), shared_images(first, second)
    things = list(_same_things(first, second, positions))
    sample = evenly_spread(first.classes()[positions[0]])
    positions = (positions[0][sample], positions[1][sample])
    windows = _common_windows(runs, positions)
    shrink = max(1, max(first.plan.preprocessing.size) / _MAX_SIDE)
    height, width = (max(1, round(side / shrink)) for side in first.plan.preprocessing.size)
    shared = sparse.csr_array((first.n_concepts, second.n_concepts))
    areas, images = ([np.zeros(run.n_concepts, int) for run in runs] for _ in range(2))
    for start in range(0, len(sample), _AT_ONCE):
        part, matrices = slice(start, start + _AT_ONCE), []
        for side, run in enumerate(runs):
            masks = _sparse_masks(run, positions[side][part], windows[side][part], (height, width))
            counts = np.array([each.sum(axis=0) for each in masks], int)
            areas[side] += counts.sum(axis=0)
            images[side] += (counts > 0).sum(axis=0)
            matrices.append(sparse.vstack(masks))
        shared += matrices[0].T @ matrices[1]
    return Overlap(shared.toarray(), (areas[0], areas[1]), (images[0], images[1]), things)


def _same_things(
    first: StoredRun, second: StoredRun, positions: tuple[np.ndarray, np.ndarray]
) -> Iterator[tuple[str, str]]:
    """Pair the things of one class that lie in one place, although they have other names."""
    if first.plan.preprocessing.size != second.plan.preprocessing.size:
        return
    theirs = defaultdict(list)
    for thing in (each for each in second.things if each.target is not None):
        theirs[second.plan.class_names[thing.target or 0]].append(thing)
    for thing in (each for each in first.things if each.target is not None):
        is_searched = np.isin(positions[0], thing.searched)
        moved = thing.moved_to(positions[0][is_searched], positions[1][is_searched])
        others = theirs[first.plan.class_names[thing.target or 0]]
        yield from (
            (thing.id, each.id) for each in others if each.id != thing.id and moved.lies_like(each)
        )


def evenly_spread(classes: np.ndarray) -> np.ndarray:
    """Return the ascending positions of a bounded number of each class, spread over all of it."""
    members = pd.Series(classes).groupby(classes).indices.values()
    limit = max(_MIN_PER_CLASS, _IMAGES // len(members))
    return np.sort(np.concatenate([rows[:: math.ceil(len(rows) / limit)] for rows in members]))


def _common_windows(
    runs: tuple[StoredRun, StoredRun], positions: tuple[np.ndarray, np.ndarray]
) -> list[np.ndarray]:
    """Return the (image, edge) part that both models saw, in the pixels of each model's input."""
    own = [run.store.read("image_window")[rows] for run, rows in zip(runs, positions, strict=True)]
    if np.isnan(own).any():
        if runs[0].plan.preprocessing != runs[1].plan.preprocessing:
            raise InputError(f"{WHY_UNKNOWN} Make both runs with the same transform.")
        own = [np.tile([0.0, 0, 1, 1], (len(positions[0]), 1))] * 2
    common = np.hstack([np.maximum(*own)[:, :2], np.minimum(*own)[:, 2:]])
    windows = []
    for run, window in zip(runs, own, strict=True):
        start, sides = window[:, :2], window[:, 2:] - window[:, :2]
        scale = np.array(run.plan.preprocessing.size) / sides
        windows.append((common - np.tile(start, 2)) * np.tile(scale, 2))
    return windows


def _sparse_masks(
    run: StoredRun, positions: np.ndarray, windows: np.ndarray, size: Size
) -> list[sparse.csr_array]:
    """Return a (pixel, concept) matrix for each image, with a one where the concept is."""
    window_of, found = dict(zip(positions.tolist(), windows, strict=True)), {}
    for position, regions in run.regions_of(np.sort(positions)):
        small = labels_in_window(regions, Window(*window_of[position]), size)
        if small.ndim == 2:
            pixels = np.flatnonzero(small < run.n_concepts)
            concepts = small.ravel()[pixels]
        else:
            concepts, pixels = np.nonzero(small.reshape(len(small), -1))
        shape = (size[0] * size[1], run.n_concepts)
        found[position] = sparse.csr_array((np.ones(len(pixels)), (pixels, concepts)), shape)
    return [found[position] for position in positions.tolist()]
