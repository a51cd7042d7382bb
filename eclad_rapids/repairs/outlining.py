"""Outlining a run's causes in any images: from its store where that has them, or else anew."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import nn

from eclad_rapids._progress import track
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device, slices
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.batching import Batching
from eclad_rapids.experiments.filling import on_grid
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.methods.base.engine import Located
from eclad_rapids.methods.base.method import method_named
from eclad_rapids.methods.parts import finder
from eclad_rapids.pipeline.budget import default_batch_size
from eclad_rapids.references.files import ReferenceFiles
from eclad_rapids.references.networks import References, as_photographs
from eclad_rapids.repairs.causes import Cause, things_of
from eclad_rapids.repairs.masked_images import KEPT, SUBJECTS, MaskedImages
from eclad_rapids.runs.regions import merge_regions, union_of
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import GRID, OUTLINE_BYTES, SUBJECT, Outlines, packed, unpacked
from eclad_rapids.sources.source import Source

_EXAMPLES_WITH, _EXAMPLES_WITHOUT = 20, 12  # of the run's images, from which a finder learns
_ELSEWHERE = -1  # the position in the run of an image that it lacks


class Outliner:
    """Finds concepts with the run's model, and things with finders that learn from its outlines.

    The callables are called only if some image needs them. The model may be changed.
    """

    def __init__(
        self,
        run: StoredRun,
        causes: Sequence[Cause],
        device: Device,
        *,
        own_images: Callable[[], Source],
        load_model: Callable[[], nn.Module],
        references: Callable[[], ReferenceFiles | None],
    ) -> None:
        self._run, self._causes, self._device = run, causes, device
        self._own_images, self._load_model, self._files = own_images, load_model, references
        self._batching = Batching(device, default_batch_size(device.kind, run.plan.n_pixels))
        self._concepts = _concepts_by_mask(run, causes)
        things = {
            mask: things_of(run, cause.things)
            for mask, cause in enumerate(causes)
            if not cause.is_outlined_by_concepts
        }
        if any(cause.is_scenery for cause in causes):
            things[SUBJECTS] = [each for each in run.things if each.role == SUBJECT]
        outlines = {m: Outlines.joined(t.outlines for t in own) for m, own in things.items()}
        self._things = {mask: each for mask, each in outlines.items() if len(each.images)}
        self._searched = {
            mask: np.unique(np.concatenate([each.images, *(t.searched for t in things[mask])]))
            for mask, each in self._things.items()
        }

    def outlined(self, source: Source, positions: np.ndarray) -> MaskedImages:
        outlines = np.zeros((len(positions), len(self._causes) + 2, OUTLINE_BYTES), np.uint8)
        if self._concepts or self._things:
            digests = pd.Series(self._run.store.read("image_digest")).drop_duplicates()
            in_run = pd.Series(digests.index, digests.to_numpy())
            parts = slices(len(positions), self._batching.batch_size)
            for part in track(parts, "Outlining the causes", len(parts)):
                batch = source.read_many(positions[part].tolist(), self._device)
                known = in_run.reindex(batch.digests, fill_value=_ELSEWHERE).to_numpy()
                both = self._of_concepts(batch.pixels, known), self._of_things(batch.pixels, known)
                outlines[part] = packed(both[0] | both[1])
        return MaskedImages(source, positions, outlines)

    def _blank(self, count: int) -> np.ndarray:
        return np.zeros((count, len(self._causes) + 2, GRID, GRID), bool)

    def _of_concepts(self, pixels: torch.Tensor, known: np.ndarray) -> np.ndarray:
        masks, run, is_new = self._blank(len(known)), self._run, known == _ELSEWHERE
        if not self._concepts:
            return masks
        stored = dict(run.merged.regions_of(np.unique(known[~is_new])))
        regions = list(map(stored.get, known.tolist()))
        if is_new.any():
            found = merge_regions(self._locate(pixels[is_new], math.inf).regions, run.review.merges)
            for row, own in zip(np.flatnonzero(is_new), found, strict=True):
                regions[row] = own
        for mask, concepts in self._concepts.items():
            unions = np.stack([union_of(each, concepts) for each in regions if each is not None])
            masks[:, mask] = on_grid(torch.from_numpy(unions)).numpy()
        return masks

    def _of_things(self, pixels: torch.Tensor, known: np.ndarray) -> np.ndarray:
        masks, is_new = self._blank(len(known)), np.zeros(len(known), bool)
        for mask, outlines in self._things.items():
            masks[:, mask] = unpacked(outlines.at(known))
            is_new |= ~np.isin(known, self._searched[mask])
        if is_new.any():
            finders, tokens = self._finders, self._tokens(pixels[is_new])
            with self._device.computing():
                chances = {mask: finder.chances_of(tokens, each) for mask, each in finders.items()}
                found = {mask: finder.likely_masks(each) for mask, each in chances.items()}
            for mask, each in self._device.download(found).items():
                masks[is_new, mask] = each
        return masks

    @cached_property
    def _locate(self) -> Callable[[torch.Tensor, float], Located]:
        method = method_named(self._run.plan.settings.method)
        return method.locator(self._run, self._load_model(), self._batching)

    @cached_property
    def _references(self) -> References:
        if (files := self._files()) is None:
            labels = some_of(cause.label for cause in self._causes if cause.things)
            raise InputError(
                f"Finding {labels} in other images needs the reference networks. Drop "
                "--references none, or name only concepts and aspects with --remove."
            )
        return References(files, self._batching)

    def _tokens(self, pixels: torch.Tensor) -> torch.Tensor:
        with self._device.computing():
            return self._references.patch_tokens(as_photographs(self._device.send(pixels)))

    @cached_property
    def _finders(self) -> dict[int, torch.Tensor]:
        rng, examples = random_generator(self._run.plan.settings.seed, Stream.REPAIR_FINDERS), {}
        for mask, outlines in self._things.items():
            lacking = np.setdiff1d(self._searched[mask], outlines.images)
            sides = (outlines.images, _EXAMPLES_WITH), (lacking, _EXAMPLES_WITHOUT)
            examples[mask] = np.concatenate([rng.permutation(x)[:count] for x, count in sides])
        # Every image has a subject, so the others' examples will do.
        images = np.unique(np.concatenate([x for m, x in examples.items() if m != SUBJECTS]))
        tokens = self._tokens(self._own_images().read_many(images.tolist(), self._device).pixels)
        finders = {}
        for mask, outlines in self._things.items():
            is_used = np.isin(images, self._searched[mask]).tolist()
            is_large = mask == SUBJECTS or np.median(outlines.areas) > Limits.max_artefact_area
            with self._device.computing():
                masks = self._device.send(torch.from_numpy(unpacked(outlines.at(images[is_used]))))
                finders[mask] = finder.fit_finder(tokens[is_used], masks, is_large=bool(is_large))
        return finders


def _concepts_by_mask(run: StoredRun, causes: Sequence[Cause]) -> dict[int, np.ndarray]:
    """Return the concepts that make up each mask, or nothing if no edit needs them."""
    removed = {m: c.concepts for m, c in enumerate(causes) if c.is_region and not c.is_scenery}
    if not removed:
        return {}
    summary, gone = run.merged.summary, {each for cause in causes for each in cause.concepts}
    others = (concept for concept in summary.ranking.tolist() if concept not in gone)
    kept = tuple(concept for concept in others if summary.evidence_for(concept) is not None)
    return {mask: np.array(own) for mask, own in (removed | {KEPT: kept}).items() if own}
