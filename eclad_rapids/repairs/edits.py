"""Making *counterfactuals*: images that keep their class, but are given a cause or are rid of it.

The pixels come from *donors*, a bounded number of the run's images that stay in memory. The edits
themselves are those of the experiments.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device
from eclad_rapids.checks.registry import own_edits
from eclad_rapids.errors import InputError
from eclad_rapids.experiments import patterns
from eclad_rapids.experiments.edit import CONCEPT, PATTERN, Edit
from eclad_rapids.experiments.edits import EDITS, edited
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.repairs.causes import Cause
from eclad_rapids.repairs.mask_growth import completed, grown, telltale_colours
from eclad_rapids.repairs.masked_images import KEPT, MaskedImages, Scenes
from eclad_rapids.runs.summary import HANDFUL, is_present

_CONTESTED_FROM = 0.25  # the share of a mask that other evidence covers
_MATCHED_SIDE = 96  # Larger images are thinned out to compare them.
_FAINTEST = 1e-3  # in grey levels: any less is no difference
_MAX_DONORS = 96  # that have a cause, and as many that lack it
_MAX_PIXELS = 96 * 384**2  # of those, so that large images give fewer
_FEWEST = 2


def _either(is_given: np.ndarray, having: Scenes, lacking: Scenes) -> Scenes:
    flags = torch.from_numpy(is_given).to(having.pixels.device)[:, None, None, None]
    return Scenes(*(own.where(flags, other) for own, other in zip(having, lacking, strict=True)))


def _drawn(donors: Scenes, count: int, rng: np.random.Generator) -> Scenes:
    drawn = donors.at(rng.integers(len(donors.pixels), size=count))
    return Scenes(drawn.pixels.float(), drawn.masks)


@dataclass(frozen=True)
class ConceptDonors:
    """Takes a concept out of every image, and pastes it back into some.

    Both steps leave a seam in every image, so that no seam tells the class. An image without the
    concept is filled in where a donor has it, and a paste without it brings other pixels instead.
    """

    having: Scenes
    lacking: Scenes
    mask: int  # the concept's position among the masks
    is_telltale: torch.Tensor  # from `telltale_colours`

    def apply(self, scenes: Scenes, is_given: np.ndarray, rng: np.random.Generator) -> torch.Tensor:
        lenders, carriers = (_drawn(self.having, len(is_given), rng) for _ in range(2))
        own = scenes.masks[:, self.mask]
        place = own.where(own.any(dim=(1, 2), keepdim=True), lenders.masks[:, self.mask])
        place = completed(place, scenes.pixels, self.is_telltale)
        emptied = self._overwritten(scenes, place, carriers, np.zeros_like(is_given))
        return self._overwritten(emptied, carriers.masks[:, self.mask], carriers, is_given).pixels

    def _overwritten(
        self, scenes: Scenes, places: torch.Tensor, carriers: Scenes, is_given: np.ndarray
    ) -> Scenes:
        """Blend a carrier into each image's place where `is_given`, and else a filler."""
        weights = grown(places)
        donors = _either(is_given, carriers, self._fillers(scenes.pixels, weights))
        weights = weights * _clear(places, scenes) * _clear(places, donors)
        pixels = EDITS[CONCEPT].apply(scenes.pixels.float(), donors.pixels, weights)
        return scenes._replace(pixels=pixels)

    def _fillers(self, pixels: torch.Tensor, weights: torch.Tensor) -> Scenes:
        """Return the donor without the concept that fits each image best along the seam."""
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
        return Scenes(self.lacking.pixels[best].float(), self.lacking.masks[best])


def concept_edit(mask: int, having: Scenes, lacking: Scenes) -> ConceptDonors:
    """Return the edit of the concept at some position among the masks."""
    is_telltale = telltale_colours(having.pixels, having.masks[:, mask], lacking.pixels)
    masks = having.masks.clone()
    masks[:, mask] = completed(masks[:, mask], having.pixels, is_telltale)
    return ConceptDonors(having._replace(masks=masks), lacking, mask, is_telltale)


def _clear(mask: torch.Tensor, scenes: Scenes) -> torch.Tensor:
    """Return where an edit neither covers nor moves the images' other evidence.

    Evidence that takes up much of the mask itself only marks the concept's place, as a corner
    without a tag does. That must give way.
    """
    kept = scenes.masks[:, KEPT]
    share = (mask & kept).sum(dim=(1, 2)) / mask.sum(dim=(1, 2))
    return ~kept | (share >= _CONTESTED_FROM)[:, None, None]


@dataclass(frozen=True)
class AspectDonors:
    """Gives every image an aspect of a donor: of the cued class, or of another."""

    having: Scenes
    lacking: Scenes
    edit: Edit
    where: torch.Tensor | None

    def apply(self, scenes: Scenes, is_given: np.ndarray, rng: np.random.Generator) -> torch.Tensor:
        drawn = (_drawn(each, len(is_given), rng) for each in (self.having, self.lacking))
        donors = _either(is_given, *drawn).pixels
        return edited(self.edit, scenes.pixels.float(), donors, self.where)


def aspect_edit(key: str, having: Scenes, lacking: Scenes) -> AspectDonors:
    """Return the donors for an edit of the whole image. A fixed pattern is taken from them."""
    pattern = None
    if key == PATTERN:
        pattern = patterns.of_length_one(patterns.difference(having.pixels, lacking.pixels))
    return AspectDonors(having, lacking, (EDITS | own_edits())[key], pattern)


Donors = ConceptDonors | AspectDonors
"""One cause's donors. `apply` gives pixels that have it where `is_given`, and lack it elsewhere."""


def counterfactuals(
    edits: Sequence[Donors], scenes: Scenes, rng: np.random.Generator, is_given: bool | None = None
) -> torch.Tensor:
    """Apply each edit in turn. By default, a coin decides for each image and cause."""
    for edit in edits:
        coins = rng.random(len(scenes.pixels)) < 0.5
        flags = coins if is_given is None else np.full_like(coins, is_given)
        scenes = scenes._replace(pixels=edit.apply(scenes, flags, rng))
    return scenes.pixels.float()


def edits_for(
    plan: Plan, causes: Sequence[Cause], sets: Sequence[MaskedImages], device: Device, seed: int
) -> list[Donors]:
    """Read each cause's donors onto the device.

    They come from the first of the `sets` that has a handful of them, or else from the last.
    """
    rng = random_generator(seed, Stream.REPAIR_DONORS)
    count = max(HANDFUL, min(_MAX_DONORS, _MAX_PIXELS // plan.n_pixels))

    def read(position: int, *, having: bool) -> Scenes:
        for images in sets:
            suitable = images.positions[_are_suitable(plan, causes, position, images, having)]
            if len(suitable) >= HANDFUL:
                break
        if len(suitable) < _FEWEST:
            raise InputError(
                f"Under {_FEWEST} of the images to train on can {'give' if having else 'replace'} "
                f"{causes[position].label}. Give more images, of its class and of the others."
            )
        scenes = images.read(np.sort(rng.permutation(suitable)[:count]), device)
        with device.computing():
            return scenes.on(device)

    edits: list[Donors] = []
    for position, cause in enumerate(causes):
        donors = read(position, having=True), read(position, having=False)
        with device.computing():
            if cause.exchanged is not None:
                edits.append(aspect_edit(cause.exchanged, *donors))
            else:
                edits.append(concept_edit(position, *donors))  # The concepts come first.
    return edits


def _are_suitable(
    plan: Plan, causes: Sequence[Cause], position: int, images: MaskedImages, having: bool
) -> np.ndarray:
    """Say which images can give the cause at some position, or else fill in for it."""
    is_cued = images.are_of(plan.task, causes[position].cued_class)
    if not causes[position].is_concept:
        return is_cued == having
    areas = images.areas[images.positions, position]
    if having:
        has = is_present(areas, plan)
        return has if has.sum() >= _FEWEST else areas > 0
    # An image of the cued class may have the thing, although the concept does not mark it there.
    return ~is_cued & (areas <= np.median(areas[~is_cued]))
