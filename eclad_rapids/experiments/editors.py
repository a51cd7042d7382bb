"""Making the edited variants of one edit's pairs, whichever kind of edit that is."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from eclad_rapids.experiments.edit import AFTER, FRAME
from eclad_rapids.experiments.edits import edited, edited_variants, feathered
from eclad_rapids.experiments.filling import at_size, filled, grown, placed
from eclad_rapids.experiments.patterns import of_length_one
from eclad_rapids.experiments.suspects import Suspect
from eclad_rapids.experiments.trials import images_by_role
from eclad_rapids.runs.things import OUTLINE_BYTES, unpacked
from eclad_rapids.sources.padding import is_padding, mirrored, shrunk, stretched

if TYPE_CHECKING:
    from eclad_rapids.experiments.worker import ExperimentWorker

Editor = Callable[[torch.Tensor, slice], list[torch.Tensor]]
"""Takes the (role, pair, y, x, channel) images of some rows, and does as `edited_variants`."""
_Padded = Callable[[torch.Tensor, slice, np.ndarray], list[torch.Tensor]]
"""Is an `Editor` that also takes the images' (role, pair) positions, to learn their padding."""

_SURROUNDS_FROM = 0.25  # the share of an image from which a thing goes behind the subject
# Stretching would move the other edits' places, or change the scale of the detail in them.
_STRETCHED_FOR = (FRAME, "lighting", "histogram", "colour", "padding", "zoom")


def editor(worker: "ExperimentWorker", pairs: pd.DataFrame) -> Editor:
    """Prepare an edit. The images may have any size, so that previews can be edited too."""
    key, positions = pairs["edit"].iloc[0], images_by_role(pairs).T
    if AFTER in key:
        then, first = (
            _minding_padding(worker, each, _step(worker, pairs.assign(edit=each)))
            for each in key.split(AFTER)
        )
        make: _Padded = partial(_one_after_another, first, then)
    else:
        make = _minding_padding(worker, key, _single(worker, pairs))
    return lambda images, rows: make(images, rows, positions[:, rows])


def _minding_padding(worker: "ExperimentWorker", key: str, edit: Editor) -> _Padded:
    """Let an edit work on images that fill the input, and give each variant its padding back."""

    def variants(images: torch.Tensor, rows: slice, positions: np.ndarray) -> list[torch.Tensor]:
        if not worker.is_padded:
            return edit(images, rows)
        extents = worker.upload(worker.extents(positions, images.shape[2:4]))
        if key in _STRETCHED_FOR:
            made = edit(stretched(images, extents), rows)
            made = [shrunk(each, extents[k // 2]) for k, each in enumerate(made)]
        else:
            made = edit(mirrored(images, extents), rows)
        # Two variants are of the first role, and any others of the second.
        padding = is_padding(extents, images.shape[2:4])[..., None]
        return [images[k // 2].to(x).where(padding[k // 2], x) for k, x in enumerate(made)]

    return variants


def _single(worker: "ExperimentWorker", pairs: pd.DataFrame) -> Editor:
    if (key := pairs["edit"].iloc[0]) in worker.edits:
        place, is_contested = worker.places(pairs), pairs["is_contested"].to_numpy()
        return lambda images, rows: edited_variants(
            worker.edits[key],
            images,
            place and resized(place(rows), images.shape[2:4]),
            worker.upload(is_contested[rows]),
        )
    if (suspect := worker.setup.suspects.get(key)) and suspect.outlines is None:
        return partial(_with_suspect, worker, suspect, pairs)

    def exchanged(images: torch.Tensor, rows: slice) -> list[torch.Tensor]:
        outlines = outlines_of(worker, pairs[rows])
        if worker.is_padded:  # A thing must no more be pasted there than onto the subject.
            extents = worker.extents(images_by_role(pairs[rows]).T[1::2], outlines.shape[2:])
            outlines[1::2] |= is_padding(worker.upload(extents), outlines.shape[2:])
        return with_thing_exchanged(images, outlines)

    return exchanged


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


def _step(worker: "ExperimentWorker", pairs: pd.DataFrame) -> Editor:
    """Return what gives the first of two roles the other's aspect, or its outlined pixels."""
    edit = worker.edits.get(pairs["edit"].iloc[0])
    place = worker.places(pairs)

    def exchanged(images: torch.Tensor, rows: slice) -> list[torch.Tensor]:
        own, other = images
        if edit is not None:
            return [edited(edit, own, other, place and place(rows))]
        masks = grown(outlines_of(worker, pairs[rows]))[0]
        return [own.lerp(other, feathered(at_size(masks, own))[..., None])]

    return exchanged


def _one_after_another(
    first: _Padded, then: _Padded, images: torch.Tensor, rows: slice, positions: np.ndarray
) -> list[torch.Tensor]:
    """Make two edits. The first alone is the sham, so the effect is what the second adds."""
    both, variants = images[:2].float(), []
    for pixels, order in ((both, positions[:2]), (both.flip(0), positions[1::-1])):
        evened_out = first(pixels, rows, order)
        variants += [*then(torch.stack([*evened_out, pixels[1]]), rows, order), *evened_out]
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
