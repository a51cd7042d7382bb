"""Keeping edits to the images, where a run pads them at the bottom and on the right.

An *extent* is the height and width of the part of the model's input that an image fills.
"""

from collections.abc import Callable

import torch

from eclad_rapids.experiments.edit import PATTERN, REGION_EDITS
from eclad_rapids.experiments.edits import EDITS

_Sources = Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]
"""Takes the pixels along an axis, the images' extents and the side. Gives the pixels to copy."""

# Stretching would move these edits' places, or change the scale of the detail that they exchange.
_AT_OWN_SCALE = (*REGION_EDITS, PATTERN, "texture", "grain")


def _stretching(pixels: torch.Tensor, extents: torch.Tensor, side: int) -> torch.Tensor:
    return (2 * pixels + 1) * extents // (2 * side)


def _shrinking(pixels: torch.Tensor, extents: torch.Tensor, side: int) -> torch.Tensor:
    """Undo `_stretching` exactly, so that what an edit leaves alone stays as it was."""
    return ((2 * pixels + 1) * side // (2 * extents)).clamp(max=side - 1)


def _mirroring(pixels: torch.Tensor, extents: torch.Tensor, side: int) -> torch.Tensor:
    folded = pixels % (2 * extents)
    return folded.minimum(2 * extents - 1 - folded)


def _resampled(images: torch.Tensor, extents: torch.Tensor, sources: _Sources) -> torch.Tensor:
    """Copy pixels within (..., y, x, channel) images, whose extents are (..., 2)."""
    for axis, extent in zip((-3, -2), extents[..., None].unbind(-2), strict=True):
        side = images.shape[axis]
        copied = sources(torch.arange(side, device=images.device), extent, side)
        images = images.gather(axis, copied[..., None].unsqueeze(-5 - axis).expand_as(images))
    return images


def is_padding(extents: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    """Return the (..., y, x) masks of what lies beyond (..., 2) extents."""
    rows, columns = (
        torch.arange(side, device=extents.device) >= extents[..., axis, None]
        for axis, side in enumerate(size)
    )
    return rows[..., None] | columns[..., None, :]


def edited_without_padding(
    key: str,
    variants_of: Callable[[torch.Tensor], list[torch.Tensor]],
    images: torch.Tensor,
    extents: torch.Tensor,
) -> list[torch.Tensor]:
    """Edit (role, pair, y, x, channel) images that are made to fill the input, and pad them again.

    The first two variants are of the first role, and any others of the second. They are stretched
    for an aspect such as the frame, so that their edges meet, and are otherwise mirrored.
    """
    if key in EDITS and key not in _AT_OWN_SCALE:
        made = variants_of(_resampled(images, extents, _stretching))
        made = [_resampled(each, extents[k // 2], _shrinking) for k, each in enumerate(made)]
    else:
        made = variants_of(_resampled(images, extents, _mirroring))
    padding = is_padding(extents, images.shape[2:4])[..., None]
    return [images[k // 2].to(each).where(padding[k // 2], each) for k, each in enumerate(made)]
