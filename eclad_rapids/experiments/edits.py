"""The edits that checks and repairs make, and their shams, on (image, y, x, channel) batches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from eclad_rapids.experiments import aspects
from eclad_rapids.experiments.edit import (
    CONCEPT,
    MASKS,
    PATTERN,
    REGION_EDITS,
    SURROUNDINGS,
    Edit,
    own_sham,
)
from eclad_rapids.experiments.grain import grain
from eclad_rapids.experiments.texture import texture

_MARGIN = 0.05  # what padding adds to each edge and zooming cuts from it, as a share of the side
_GROWTH = 2  # pixels, so that a thing's own edge goes with it


@dataclass(frozen=True)
class Aspect:
    """Gives each image one aspect of its donor, such as the lighting."""

    key: str
    give: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

    def apply(
        self, images: torch.Tensor, donors: torch.Tensor, where: torch.Tensor | None
    ) -> torch.Tensor:
        return self.give(images, donors)


@dataclass(frozen=True)
class Pattern:
    """Gives each image as much of a pattern as its donor has. `where` is that, of length 1."""

    key: str = PATTERN

    def apply(
        self, images: torch.Tensor, donors: torch.Tensor, where: torch.Tensor | None
    ) -> torch.Tensor:
        assert where is not None
        where = where.expand_as(images) * (where.shape[-1] / images.shape[-1]) ** 0.5
        return images + ((donors - images) * where).sum(dim=(1, 2, 3), keepdim=True) * where


@dataclass(frozen=True)
class Blend:
    """Puts the donor's pixels into a region. `where` has (image, y, x) weights from 0 to 1.

    A flat colour in their place would make an image unlike any that the model knows.
    """

    key: str

    def apply(
        self, images: torch.Tensor, donors: torch.Tensor, where: torch.Tensor | None
    ) -> torch.Tensor:
        assert where is not None
        return images.lerp(donors, where[..., None])


@dataclass(frozen=True)
class Surroundings:
    """Gives each image all of its donor but some boxes. `where` has (image, 1, y, x) masks."""

    key: str = SURROUNDINGS

    def apply(
        self, images: torch.Tensor, donors: torch.Tensor, where: torch.Tensor | None
    ) -> torch.Tensor:
        assert where is not None
        return donors.lerp(images, feathered(where[:, 0])[..., None])


@dataclass(frozen=True)
class Framing:
    """Moves the image's edges a little. It takes no donor, so it has a `sham` of its own."""

    key: str
    sham: Edit | None = None

    def apply(
        self, images: torch.Tensor, donors: torch.Tensor, where: torch.Tensor | None
    ) -> torch.Tensor:
        planes = images.permute(0, 3, 1, 2)
        size = height, width = planes.shape[2:]
        top, left = (max(1, round(_MARGIN * side)) for side in size)
        if self.key == "zoom":
            return _resized(planes[..., top:-top, left:-left], *size).permute(0, 2, 3, 1)
        shrunk = _resized(planes, height - 2 * top, width - 2 * left)
        if self.key == "padding":
            return functional.pad(shrunk, (left, left, top, top)).permute(0, 2, 3, 1)
        return _resized(shrunk, *size).permute(0, 2, 3, 1)


def _resized(planes: torch.Tensor, *size: int) -> torch.Tensor:
    return functional.interpolate(planes, size, mode="bilinear", antialias=True)


_RESIZING = Framing("resizing")
_ALL: tuple[Edit, ...] = (
    Aspect("frame", aspects.frame),
    Aspect("lighting", aspects.lighting),
    Aspect("histogram", aspects.histogram),
    Aspect("colour", aspects.colour),
    Aspect("texture", texture),
    Aspect("grain", grain),
    Pattern(),
    Blend(CONCEPT),
    Blend(MASKS),
    Surroundings(),
    Framing("padding", _RESIZING),
    Framing("zoom", _RESIZING),
)
EDITS = {edit.key: edit for edit in _ALL}


def edited(
    edit: Edit, images: torch.Tensor, donors: torch.Tensor, where: torch.Tensor | None = None
) -> torch.Tensor:
    """Apply an edit, and clip the result to 0–255, or to the wider range that a transform gave."""
    low = torch.minimum(*(x.amin(dim=(1, 2, 3), keepdim=True) for x in (images, donors)))
    high = torch.maximum(*(x.amax(dim=(1, 2, 3), keepdim=True) for x in (images, donors)))
    return edit.apply(images, donors, where).clamp(low.clamp(max=0), high.clamp(min=255))


def edited_variants(
    edit: Edit, images: torch.Tensor, where: torch.Tensor | None, is_contested: torch.Tensor
) -> list[torch.Tensor]:
    """Return the take-out and its sham, and for an edit with a donor the paste and its sham.

    `images` is (role, pair, y, x, channel), in the order of `ROLES`. `where` is what the worker's
    `places` gives.
    """
    image, donor, image_sham, donor_sham = images.float()
    if (sham := own_sham(edit)) is not None:
        return [edited(each, image, image) for each in (edit, sham)]
    if edit.key in REGION_EDITS:
        assert where is not None
        return _with_region_exchanged(edit, image, donor, donor_sham, where, is_contested)
    steps = ((image, donor), (image, image_sham), (donor, image), (donor, donor_sham))
    return [edited(edit, *step, where) for step in steps]


def feathered(masks: torch.Tensor) -> torch.Tensor:
    """Turn boolean (image, y, x) masks into weights that reach a little further, and fade out."""
    planes = masks[None].to(torch.float32, memory_format=torch.channels_last)  # Quicker on a CPU.
    grown = functional.max_pool2d(planes, 2 * _GROWTH + 1, 1, _GROWTH)
    return functional.avg_pool2d(grown, 3, 1, 1, count_include_pad=False)[0]


def _with_region_exchanged(
    edit: Edit,
    image: torch.Tensor,
    donor: torch.Tensor,
    lender: torch.Tensor,
    masks: torch.Tensor,
    is_contested: torch.Tensor,
) -> list[torch.Tensor]:
    """Exchange a region. A sham makes the same seam, but neither brings it nor takes it away.

    `masks` has three for each pair: the region, its shape moved at random, and what must stay.

    In a contested pair, the donor's own evidence is in the region's place. Its pixels from half an
    image away then fill in, so that taking out brings no evidence and the sham covers it too.
    """
    shifted = donor.roll([side // 2 for side in donor.shape[1:3]], (1, 2))
    filler, lender = (shifted.where(is_contested[:, None, None, None], x) for x in (donor, lender))
    mask, moved, stays = masks.unbind(1)
    here = feathered(mask) * ~stays
    elsewhere = feathered(moved) * ~stays * (1 - here)
    steps = ((image, filler, here), (image, filler, elsewhere), (donor, image, here))
    return [edit.apply(*step) for step in (*steps, (donor, lender, here))]
