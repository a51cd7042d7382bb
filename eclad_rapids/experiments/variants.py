"""Making a pair's edited `VARIANTS`: each edit, and beside it its sham."""

import torch
from torch.nn import functional

from eclad_rapids.experiments.edit import REGION_EDITS, Edit, own_sham
from eclad_rapids.experiments.edits import edited

_GROWTH = 2  # pixels, so that a thing's own edge goes with it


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
