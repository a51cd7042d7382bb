"""Choosing the images that give their pixels to the counterfactuals."""

from collections.abc import Sequence

import numpy as np

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device
from eclad_rapids.errors import InputError
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.repairs.causes import Cause
from eclad_rapids.repairs.edits import Donors, aspect_edit, concept_edit
from eclad_rapids.repairs.masked_images import MaskedImages, Scenes
from eclad_rapids.runs.summary import HANDFUL, is_present

_MAX_DONORS = 96  # that have a cause, and as many that lack it
_MAX_PIXELS = 96 * 384**2  # of those, so that large images give fewer
_FEWEST = 2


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
