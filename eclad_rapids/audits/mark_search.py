"""Fitting finders of burnt-in marks and of suspects, and applying them to a group of images."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.audits.image_group import ImageGroup
from eclad_rapids.experiments.suspects import Suspect
from eclad_rapids.methods.parts import finder
from eclad_rapids.methods.parts.clusters import centres_of, nearest_centres
from eclad_rapids.methods.parts.hypotheses import (
    Parts,
)
from eclad_rapids.methods.parts.marks import KINDS, drawn_marks
from eclad_rapids.references.networks import SIDE, means_within
from eclad_rapids.runs.things import (
    SUSPECT,
    Thing,
    unpacked,
)

_KINDS_OF_MARK = 6
_DRAWN_ON = 48  # images, from which a finder learns
_LIKEST_BY = 0.05  # the lead in cosine by which one kind of drawn mark stands out
_LEAST_CHANGE = 16 / 255  # of a pixel that counts as part of a suspect


def _found_by(
    group: ImageGroup, tokens: torch.Tensor, masks: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Fit a finder to some marked images. Return its chances and masks in the group's."""
    chances = finder.chances_of(group.tokens, finder.fit_finder(tokens, masks))
    return chances, finder.found_masks(chances, group.photographs) & ~group.is_padding


def kinds_of_mark(group: ImageGroup) -> tuple[Parts, np.ndarray, np.ndarray]:
    """Find the burnt-in marks, and sort them into kinds as parts are sorted.

    Also return how like each of those kinds is to the others, and to each kind that was drawn.
    """
    worker, rng = group.worker, random_generator(group.seed, Stream.DRAWN_MARKS)
    detail = min(worker.plan.preprocessing.size)
    drawn = [drawn_marks(SIDE, detail, rng) for _ in range(_DRAWN_ON)]
    with worker.device.computing():
        layers, masks = (worker.upload(np.stack(each)) for each in zip(*drawn, strict=True))
        colours, opacity = (layers.permute(0, 3, 1, 2) / 255).split(3, dim=1)
        if worker.plan.preprocessing.channels == 1:
            colours = colours.mean(dim=1, keepdim=True)
        plain = group.photographs[worker.upload(np.arange(_DRAWN_ON) % len(group.images))]
        tokens = worker.references.patch_tokens(plain.lerp(colours, opacity))
        chances, found = _found_by(group, tokens, masks.any(dim=1))
        typical = functional.normalize(means_within(tokens, masks).sum(dim=0), dim=1)
    marked = np.flatnonzero(worker.download(chances) >= finder.FOUND_FROM)
    with worker.device.computing():
        kinds, centres = torch.full_like(found, _KINDS_OF_MARK, dtype=torch.uint8), 0 * typical
        if len(marked):
            tokens = group.tokens.flatten(0, 1)[worker.upload(marked)]
            centres = centres_of(tokens, _KINDS_OF_MARK, group.seed, worker.device)
            kinds = nearest_centres(group.tokens, centres).where(found, kinds)
        likeness = centres @ centres.T, centres @ typical.T
    among_them, to_drawn = map(worker.download, likeness)
    return Parts(worker.download(kinds), _KINDS_OF_MARK), among_them, to_drawn


def drawn_kind(likeness: np.ndarray) -> str:
    """Return the kind of drawn mark that some (cell, kind) cosines point to, if one stands out."""
    means = likeness.sum(axis=0) / max(1, len(likeness))
    second, first = np.sort(means)[-2:]
    return list(KINDS)[means.argmax()] if first - second >= _LIKEST_BY else ""


def find_suspect(group: ImageGroup, suspect: Suspect) -> Thing:
    worker, outlines = group.worker, suspect.outlines
    images = group.images[:_DRAWN_ON] if outlines is None else outlines.images
    examples = group.photographs_of(images, suspect if outlines is None else None)
    with worker.device.computing():
        if outlines is None:
            changes = (examples - group.photographs[: len(images)]).abs().amax(dim=1)
            masks = changes >= _LEAST_CHANGE
        else:
            masks = worker.upload(unpacked(outlines.rows))
        found = _found_by(group, worker.references.patch_tokens(examples), masks)[1]
    return replace(group.thing(SUSPECT, None, worker.download(found)), id=suspect.key)
