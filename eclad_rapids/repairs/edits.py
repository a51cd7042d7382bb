"""Making *counterfactuals*: images that keep their class, but are given a cause or are rid of it.

The pixels come from *donors*, a bounded number of images that stay on the device. The training and
the proof edit in different ways, so that a model cannot pass by a trace that one of them leaves.
Every image gets the same seams with the cause as without it, so no seam tells the class.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from eclad_rapids.backend.constants import blurred
from eclad_rapids.experiments import filling
from eclad_rapids.experiments.edit import CONCEPT, Edit
from eclad_rapids.experiments.edits import EDITS, edited, feathered
from eclad_rapids.experiments.filling import at_size, filled, placed
from eclad_rapids.experiments.suspects import Suspect
from eclad_rapids.repairs.mask_growth import completed, grown
from eclad_rapids.repairs.masked_images import KEPT, SUBJECTS, Scenes
from eclad_rapids.sources.windows import Window

_CONTESTED_FROM = 0.25  # the share of a mask that other evidence covers
_MATCHED_SIDE = 96  # Larger images are thinned out to compare them.
_FAINTEST = 1e-3  # in grey levels: any less is no difference
_RIM = 2  # cells, by which an outline can fall short
_SMUDGE_WIDTHS = (1 / 64, 1 / 16, 1 / 4)  # as shares of the side
_BLEND = EDITS[CONCEPT]


class Draws(NamedTuple):
    """Holds the chance in the edit of some images. Each has its own, whatever its batch."""

    is_given: np.ndarray
    first: np.ndarray  # from 0 to 1, for choosing a donor
    second: np.ndarray


def draws_for(rng: np.random.Generator, n_images: int, n_causes: int) -> np.ndarray:
    """Return the (image, cause, draw) numbers that `counterfactuals` takes."""
    return rng.random((n_images, n_causes, len(Draws._fields)))


def _where(flags: np.ndarray, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    chosen = torch.from_numpy(flags).to(first.device, non_blocking=True)
    return first.where(chosen.view(-1, *[1] * (first.ndim - 1)), second)


def _either(flags: np.ndarray, first: Scenes, second: Scenes) -> Scenes:
    pixels = _where(flags, first.pixels, second.pixels)
    return first._replace(pixels=pixels, masks=_where(flags, first.masks, second.masks))


def _drawn(donors: Scenes, numbers: np.ndarray) -> Scenes:
    drawn = donors.at((numbers * len(donors.pixels)).astype(int))
    return drawn._replace(pixels=drawn.pixels.float())


class Step(ABC):
    """One step in the edit of a cause."""

    @abstractmethod
    def apply(self, scenes: Scenes, draws: Draws) -> torch.Tensor:
        """Return float pixels that have the cause where it `is_given`, and lack it elsewhere."""


@dataclass(frozen=True)
class _WithDonors(Step):
    having: Scenes
    lacking: Scenes

    def _donors(self, draws: Draws) -> Scenes:
        drawn = (_drawn(each, draws.first) for each in (self.having, self.lacking))
        return _either(draws.is_given, *drawn)


@dataclass(frozen=True)
class AspectExchange(_WithDonors):
    """Gives every image an aspect of a donor: of the cued class, or of another."""

    edit: Edit
    where: torch.Tensor | None

    def apply(self, scenes: Scenes, draws: Draws) -> torch.Tensor:
        return edited(self.edit, scenes.pixels, self._donors(draws).pixels, self.where)


class AspectGivenFirst(AspectExchange):
    """Gives the aspect to all images, before it exchanges it. This is for the training.

    Noise or overexposure cannot be undone cleanly. In this way, all classes bear the scars.
    """

    def apply(self, scenes: Scenes, draws: Draws) -> torch.Tensor:
        given = super().apply(
            scenes, Draws(np.ones_like(draws.is_given), draws.second, draws.first)
        )
        return super().apply(scenes._replace(pixels=given), draws)


@dataclass(frozen=True)
class _OfRegion(_WithDonors):
    mask: int  # the cause's position among the masks
    is_telltale: torch.Tensor | None  # from `telltale_colours`, if only concepts outline it

    def _place(self, scenes: Scenes) -> torch.Tensor:
        """Return (image, y, x) weights that cover all of the cause."""
        cells = scenes.masks[:, self.mask]
        if self.is_telltale is None:
            return feathered(at_size(cells, scenes.pixels))
        return grown(completed(at_size(cells, scenes.pixels), scenes.pixels, self.is_telltale))


class RegionInPlace(_OfRegion):
    """Takes a region out of every image, and pastes it into some. This is for the training.

    An image without it is filled in where a donor has it. A paste without it brings other pixels.
    """

    def apply(self, scenes: Scenes, draws: Draws) -> torch.Tensor:
        carriers, own = _drawn(self.having, draws.first), self._place(scenes)
        taken = own.where(_marks_any(own), self._place(_drawn(self.having, draws.second)))
        emptied = self._overwritten(scenes, taken, carriers, np.zeros_like(draws.is_given))
        return self._overwritten(emptied, self._place(carriers), carriers, draws.is_given).pixels

    def _overwritten(
        self, scenes: Scenes, weights: torch.Tensor, carriers: Scenes, is_given: np.ndarray
    ) -> Scenes:
        """Blend a carrier into each image's place where `is_given`, and else a filler."""
        donors = _either(is_given, carriers, self._fillers(scenes.pixels, weights))
        weights = weights * _clear(weights, scenes) * _clear(weights, donors)
        return scenes._replace(pixels=_BLEND.apply(scenes.pixels, donors.pixels, weights))

    def _fillers(self, pixels: torch.Tensor, weights: torch.Tensor) -> Scenes:
        """Return the donor without the region that fits each image best along the seam."""
        step = max(1, max(weights.shape[1:]) // _MATCHED_SIDE)
        seams = (weights * (1 - weights))[..., None].expand_as(pixels)
        seams, own, theirs = (
            each[:, ::step, ::step].double().flatten(1)  # TF32 would round the difference away.
            for each in (seams, pixels, self.lacking.pixels)
        )
        errors = seams @ theirs.square().T - 2 * (seams * own) @ theirs.T
        errors += (seams * own.square()).sum(dim=1, keepdim=True)
        # A donor would be its own best fit, and would be left without a seam.
        best = errors.masked_fill(errors < _FAINTEST, torch.inf).argmin(dim=1)
        found = self.lacking.pixels[best].float()
        return self.lacking._replace(pixels=found, masks=self.lacking.masks[best])


def _marks_any(masks: torch.Tensor) -> torch.Tensor:
    return masks.amax(dim=(1, 2), keepdim=True) > 0


def _clear(weights: torch.Tensor, scenes: Scenes) -> torch.Tensor:
    """Return where an edit neither covers nor moves the images' other evidence.

    Evidence that takes up much of the place itself only marks that place, as a corner without a
    tag does. That must give way.
    """
    kept = at_size(scenes.masks[:, KEPT], scenes.pixels)
    share = (weights * kept).sum(dim=(1, 2)) / weights.sum(dim=(1, 2))
    return ~kept | (share >= _CONTESTED_FROM)[:, None, None]


class RegionSmudged(_OfRegion):
    """Smudges a region out, or pastes it in where it is lacking. This is for the proof.

    An image that is to stay as it is gets a smudge in a donor's place, as the sham.
    """

    def apply(self, scenes: Scenes, draws: Draws) -> torch.Tensor:
        carriers, own = _drawn(self.having, draws.first), self._place(scenes)
        theirs, has = self._place(carriers), _marks_any(own)
        own, theirs = own * _clear(own, scenes), theirs * _clear(theirs, scenes)
        is_given = _where(draws.is_given, torch.ones_like(has), torch.zeros_like(has))
        smudge = (theirs * (1 - own) * has).where(is_given, own.where(has, theirs))
        paste = theirs * _clear(theirs, carriers) * (is_given & ~has)
        return _BLEND.apply(_smudged(scenes.pixels, smudge), carriers.pixels, paste)


def _smudged(pixels: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Let the surroundings' colours run into some places, the nearest most strongly."""
    known = (1 - weights)[:, None]
    planes = torch.cat([pixels.permute(0, 3, 1, 2) * known, known], dim=1)
    side = max(pixels.shape[1:3])
    near, wide, whole = (blurred(planes, share * side) for share in _SMUDGE_WIDTHS)
    sums = (near + (wide + whole / 30) / 30).permute(0, 2, 3, 1)
    return _BLEND.apply(pixels, sums[..., :-1] / sums[..., -1:].clamp(min=1e-9), weights)


@dataclass(frozen=True)
class _OfScenery(_WithDonors):
    mask: int

    def _subjects(self, scenes: Scenes) -> torch.Tensor:
        """Return the subjects' cells. Where none was found, all but the scenery may be one."""
        found, scenery = scenes.masks[:, SUBJECTS], scenes.masks[:, self.mask]
        return found.where(_marks_any(found), ~scenery)


class SceneryByMosaic(_OfScenery):
    """Puts a mosaic of a donor's scenery behind the subject. This is for the training."""

    def apply(self, scenes: Scenes, draws: Draws) -> torch.Tensor:
        donors = self._donors(draws)
        allowed = ~filling.grown(self._subjects(donors), _RIM)
        return filled(scenes.pixels, ~self._subjects(scenes), donors.pixels, allowed)


class SubjectMoved(_OfScenery):
    """Cuts the subject out, and puts it in the place of a donor's. This is for the proof."""

    def apply(self, scenes: Scenes, draws: Draws) -> torch.Tensor:
        donors, own = self._donors(draws), self._subjects(scenes)
        theirs = filling.grown(self._subjects(donors), _RIM)
        ground = filled(donors.pixels, theirs, donors.pixels, ~filling.grown(theirs))
        return filled(ground, placed(own, theirs), scenes.pixels, own)


@dataclass(frozen=True)
class SuspectAdded(Step):
    """Applies the user's overlay or function."""

    suspect: Suspect

    def apply(self, scenes: Scenes, draws: Draws) -> torch.Tensor:
        placements = (
            (row[:2], Window(*row[2:]), np.random.default_rng(int(number * 2**52)))
            for row, number in zip(scenes.geometry, draws.second, strict=True)
        )
        return _where(draws.is_given, self.suspect.added(scenes.pixels, placements), scenes.pixels)


Steps = Sequence[Step]
"""One cause's edit."""


def counterfactuals(
    edits: Sequence[Steps], scenes: Scenes, draws: np.ndarray, is_given: bool | None = None
) -> torch.Tensor:
    """Apply each cause's edit in turn. By default, a coin decides for each image and cause."""
    scenes = scenes._replace(pixels=scenes.pixels.float())
    for steps, (coins, *numbers) in zip(edits, draws.transpose(1, 2, 0), strict=True):
        flags = coins < 0.5 if is_given is None else np.full(len(coins), is_given)
        for step in steps:
            scenes = scenes._replace(pixels=step.apply(scenes, Draws(flags, *numbers)))
    return scenes.pixels
