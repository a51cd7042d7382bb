"""Making the edited variants of one edit's pairs, whichever kind of edit that is."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from eclad_rapids.experiments.edit import AFTER
from eclad_rapids.experiments.edits import edited, edited_variants, feathered
from eclad_rapids.experiments.filling import at_size, filled, grown, placed
from eclad_rapids.experiments.patterns import of_length_one
from eclad_rapids.experiments.suspects import Suspect
from eclad_rapids.runs.things import OUTLINE_BYTES, unpacked

if TYPE_CHECKING:
    from eclad_rapids.experiments.worker import ExperimentWorker

Editor = Callable[[torch.Tensor, slice], list[torch.Tensor]]
"""Takes the (role, pair, y, x, channel) images of some rows, and does as `edited_variants`."""
_Step = Callable[[torch.Tensor, torch.Tensor, slice], torch.Tensor]

_SURROUNDS_FROM = 0.25  # the share of an image from which a thing goes behind the subject


def editor(worker: "ExperimentWorker", pairs: pd.DataFrame) -> Editor:
    """Prepare an edit. The images may have any size, so that previews can be edited too."""
    key = pairs["edit"].iloc[0]
    if AFTER in key:
        then, first = (_step(worker, pairs.assign(edit=each)) for each in key.split(AFTER))
        return partial(_one_after_another, first, then)
    if key in worker.edits:
        place, is_contested = worker.places(pairs), pairs["is_contested"].to_numpy()
        return lambda images, rows: edited_variants(
            worker.edits[key],
            images,
            place and resized(place(rows), images.shape[2:4]),
            worker.upload(is_contested[rows]),
        )
    if (suspect := worker.setup.suspects.get(key)) and suspect.outlines is None:
        return partial(_with_suspect, worker, suspect, pairs)
    return lambda images, rows: with_thing_exchanged(images, outlines_of(worker, pairs[rows]))


def with_outlines(pairs: pd.DataFrame, *planes: np.ndarray) -> pd.DataFrame:
    """Put rows of `Outlines` into a table, so that they reach the workers and count in its hash."""
    return pairs.assign(outlines=[row.tobytes() for row in np.concatenate(planes, axis=1)])


def outlines_of(worker: "ExperimentWorker", pairs: pd.DataFrame) -> torch.Tensor:
    """Return a table's outlines on the device, as boolean (plane, pair, GRID, GRID) masks."""
    rows = np.frombuffer(b"".join(pairs["outlines"]), np.uint8)
    return worker.upload(unpacked(rows.reshape(len(pairs), -1, OUTLINE_BYTES))).transpose(0, 1)


def with_thing_exchanged(images: torch.Tensor, outlines: torch.Tensor) -> list[torch.Tensor]:
    """Take a thing out and paste it in, with a sham of each, and leave both subjects as they are.

    `outlines` has a plane for each role: the thing in the image and in its sham, and the subject
    in the donor and in its sham. The shams put in the same kind of pixels that they take away.
    """
    image, donor, image_sham, donor_sham = images.float()
    thing, thing_in_sham = outlines[::2]
    free, free_in_sham = ~grown(outlines[1::2])
    surrounds = thing.float().mean(dim=(1, 2), keepdim=True) >= _SURROUNDS_FROM
    place = (thing & free).where(surrounds, placed(thing, free))
    return [
        filled(image, thing, donor, free),
        filled(image, thing, image_sham, thing_in_sham),
        filled(donor, place, image, thing),
        filled(donor, place, donor_sham, free_in_sham),
    ]


def _with_suspect(
    worker: "ExperimentWorker",
    suspect: Suspect,
    pairs: pd.DataFrame,
    images: torch.Tensor,
    rows: slice,
) -> list[torch.Tensor]:
    """Apply a suspect to both images. Its sham changes the same pixels as much."""
    variants, turns = [], pairs["turn"].to_numpy()[rows]
    for role, pixels in zip(("image", "donor"), images[:2].float(), strict=True):
        changed = suspect.added(pixels, worker.placements(pairs[role].to_numpy()[rows], turns))
        others = pixels.roll([side // 8 for side in pixels.shape[1:3]], (1, 2))
        reach = (changed - pixels).abs().amax(dim=3, keepdim=True)
        variants += [changed, others.clamp(pixels - reach, pixels + reach)]
    return variants


def _step(worker: "ExperimentWorker", pairs: pd.DataFrame) -> _Step:
    """Return what gives images their donors' aspect, or else their pixels within the outlines."""
    if (edit := worker.edits.get(pairs["edit"].iloc[0])) is not None:
        place = worker.places(pairs)
        return lambda images, donors, rows: edited(edit, images, donors, place and place(rows))

    def exchanged(images: torch.Tensor, donors: torch.Tensor, rows: slice) -> torch.Tensor:
        masks = grown(outlines_of(worker, pairs[rows]))[0]
        return images.lerp(donors, feathered(at_size(masks, images))[..., None])

    return exchanged


def _one_after_another(
    first: _Step, then: _Step, images: torch.Tensor, rows: slice
) -> list[torch.Tensor]:
    """Make two edits. The first alone is the sham, so the effect is what the second adds."""
    image, donor = images[:2].float()
    variants = []
    for own, other in ((image, donor), (donor, image)):
        evened_out = first(own, other, rows)
        variants += [then(evened_out, other, rows), evened_out]
    return variants


def resized(where: torch.Tensor, size: torch.Size) -> torch.Tensor:
    """Resize pairs' three masks, or their patterns."""
    is_mask = where.dtype == torch.bool
    if size == (where.shape[2:] if is_mask else where.shape[1:3]):
        return where
    if is_mask:
        return functional.interpolate(where.float(), size, mode="nearest-exact") > 0
    planes = functional.interpolate(where.permute(0, 3, 1, 2), size, mode="nearest-exact")
    return of_length_one(planes.permute(0, 2, 3, 1))
