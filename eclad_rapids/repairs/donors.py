"""Choosing each cause's donors, making its edit from them, and telling which images have it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.audits.knowledge import open_suspects
from eclad_rapids.backend.device import Device, slices
from eclad_rapids.checks.registry import own_edits
from eclad_rapids.errors import InputError
from eclad_rapids.experiments import patterns
from eclad_rapids.experiments.edit import PATTERN, Edit
from eclad_rapids.experiments.edits import EDITS
from eclad_rapids.experiments.filling import at_size
from eclad_rapids.experiments.suspects import Suspect
from eclad_rapids.options.checks import AuditChoices
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.repairs import edits
from eclad_rapids.repairs.causes import Cause, things_of
from eclad_rapids.repairs.looks import TRAINING_EDITS
from eclad_rapids.repairs.mask_growth import telltale_colours
from eclad_rapids.repairs.masked_images import MaskedImages, Scenes
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import HANDFUL
from eclad_rapids.runs.things import SUSPECT
from eclad_rapids.verdicts.policy import Policy
from eclad_rapids.verdicts.stored import SECTION

_MAX_DONORS = 96  # that have a cause, and as many that lack it
_MAX_PIXELS = 96 * 384**2  # of those, so that large images give fewer
_FEWEST = 2
_STRAY = 1 / 4  # of a region's usual area, below which an image does not have it
_COMPARED_WITH, _COMPARED_AT_ONCE = 7, 32  # donors of each side, and images


@dataclass(frozen=True)
class Donors:
    """Holds all that the edits are made from. It can be sent to a worker.

    A cause's donors come from the first of the `sets` with a handful of them, or else the last.
    Outlines show which images have a region. An aspect can have `aspect_sets`, known to have it.
    """

    plan: Plan
    causes: Sequence[Cause]
    sets: Sequence[MaskedImages]
    seed: int
    suspects: Mapping[str, Suspect] = field(default_factory=dict)  # overlays and functions, by id
    aspect_sets: Sequence[MaskedImages] = ()
    known_edits: Mapping[str, Edit] = field(default_factory=lambda: EDITS | own_edits())

    def make_edits(self, device: Device, *, for_proof: bool = False) -> list[edits.Steps]:
        """Read the donors onto a device, and return each cause's edit."""
        rng = random_generator(self.seed, Stream.REPAIR_DONORS)
        with device.computing():
            return [list(self._steps(m, device, rng, for_proof)) for m in range(len(self.causes))]

    def _steps(
        self, mask: int, device: Device, rng: np.random.Generator, for_proof: bool
    ) -> Iterator[edits.Step]:
        cause = self.causes[mask]
        suspects = [self.suspects[each] for each in cause.things if each in self.suspects]
        is_seen = max(self._has_region(each, mask).sum() for each in self.sets) >= _FEWEST
        if cause.is_region and (is_seen or not suspects):
            having, lacking = self._sides(mask, device, rng, of_region=True)
            if cause.is_scenery:
                yield (edits.SubjectMoved if for_proof else edits.SceneryByMosaic)(
                    having, lacking, mask
                )
            else:
                places, colours = at_size(having.masks[:, mask], having.pixels), None
                if cause.is_outlined_by_concepts:
                    colours = telltale_colours(having.pixels, places, lacking.pixels)
                kind = edits.RegionSmudged if for_proof else edits.RegionInPlace
                yield kind(having, lacking, mask, colours)
        yield from map(edits.SuspectAdded, suspects)
        sides = self._sides(mask, device, rng, of_region=False) if cause.aspects else []
        known = {**self.known_edits, **({} if for_proof else TRAINING_EDITS)}
        for edit in {known[key].key: known[key] for key in cause.aspects}.values():
            where = None
            if edit.key == PATTERN:
                where = patterns.of_length_one(patterns.difference(*(x.pixels for x in sides)))
            way = edits.AspectExchange if for_proof else edits.AspectGivenFirst
            yield way(sides[0], sides[1], edit, where)

    def _sides(
        self, mask: int, device: Device, rng: np.random.Generator, *, of_region: bool
    ) -> list[Scenes]:
        """Read the donors that have a cause, and those that lack it."""
        count, sides = max(HANDFUL, min(_MAX_DONORS, _MAX_PIXELS // self.plan.n_pixels)), []
        for side, verb in enumerate(("give", "replace")):
            for images in self.sets if of_region else self.aspect_sets or self.sets:
                rows = np.flatnonzero(self._suitable(images, mask, of_region=of_region)[side])
                if len(rows) >= HANDFUL:
                    break
            if len(rows) < _FEWEST:
                raise InputError(
                    f"Under {_FEWEST} of the images can {verb} {self.causes[mask].label}. Give "
                    "more images, of its class and of the others."
                )
            sides.append(images.read(np.sort(rng.permutation(rows)[:count]), device).on(device))
        return sides

    def _suitable(
        self, images: MaskedImages, mask: int, *, of_region: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        is_cued = images.are_of(self.plan.task, self.causes[mask].cued_class)
        if not of_region or is_cued.all():
            return is_cued, ~is_cued
        # An image of the cued class may have the thing, although no outline marks it there.
        areas = images.areas[:, mask]
        return self._has_region(images, mask), ~is_cued & (areas <= np.median(areas[~is_cued]))

    def _has_region(self, images: MaskedImages, mask: int) -> np.ndarray:
        areas = images.areas[:, mask]
        return areas > (_STRAY * np.quantile(areas[areas > 0], 0.75) if areas.any() else 0)

    def presence(
        self, images: MaskedImages, made: Sequence[edits.Steps], device: Device
    ) -> np.ndarray:
        """Return (image, cause) flags. One has an aspect if giving that changes it the less."""
        has = np.column_stack([self._has_region(images, m) for m in range(len(self.causes))])
        masks = [mask for mask, cause in enumerate(self.causes) if not cause.is_region]
        parts = slices(len(images), _COMPARED_AT_ONCE) if masks else []
        for part, scenes in zip(parts, images.read_ahead(parts, device), strict=True):
            with device.computing():
                here = scenes.on(device)
                found = {
                    mask: _change(made[mask], here, True) < _change(made[mask], here, False)
                    for mask in masks
                }
            for mask, flags in device.download(found).items():
                has[part, mask] = flags
        return has


def _change(steps: edits.Steps, scenes: Scenes, is_given: bool) -> torch.Tensor:
    """Return how much an edit changes each image, as a median over some donors."""
    changes = []
    for number in (np.arange(_COMPARED_WITH) + 0.5) / _COMPARED_WITH:
        draws = np.full((len(scenes.pixels), 1, len(edits.Draws._fields)), number)
        changed = edits.counterfactuals([steps], scenes, draws, is_given)
        changes.append((changed - scenes.pixels).square().mean(dim=(1, 2, 3)))
    return torch.stack(changes).sort(dim=0).values[_COMPARED_WITH // 2]


def suspects_to_add(
    run: StoredRun, causes: Sequence[Cause], options: AuditChoices, policy: Policy
) -> dict[str, Suspect]:
    """Open the overlays and functions of the suspects among some causes."""
    wanted = {
        t.id: t for cause in causes for t in things_of(run, cause.things) if t.kind == SUSPECT
    }
    if not wanted:
        return {}
    opened = {s.key: s for s in open_suspects(run, run.attributes[SECTION], options, policy)[0]}
    if missing := [thing.name for key, thing in wanted.items() if key not in opened]:
        raise InputError(
            f"The suspect {missing[0]} cannot be opened. Give it again with --suspect."
        )
    return {key: opened[key] for key in wanted if opened[key].outlines is None}
