"""Working on images without the padding that a run adds at the bottom and on the right.

An *extent* is the height and width of the part of the model's input that an image fills. Images
are (..., y, x, channel), and their extents (..., 2).
"""

from collections.abc import Callable

import torch

from eclad_rapids.backend.constants import constant


def extents_in(values: torch.Tensor, fill: torch.Tensor, tolerance: float) -> torch.Tensor:
    """Return how far each image reaches, before only the colour `fill` follows."""
    differs = (values - fill).abs().amax(dim=-1) > tolerance
    lengths = [(differs.any(dim=axis).flip(-1).cumsum(dim=-1) > 0).sum(dim=-1) for axis in (-1, -2)]
    return torch.stack(lengths, dim=-1).clamp(min=1)


def extents_of(pixels: torch.Tensor, fill: tuple[int, ...]) -> torch.Tensor:
    """Return the extents of images whose values go from 0 to 255."""
    return extents_in(pixels, constant(torch.tensor, pixels.device, fill).float(), 0.5)


def is_padding(extents: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    """Return the (..., y, x) masks of what lies beyond the extents."""
    rows, columns = (
        torch.arange(side, device=extents.device) >= extents[..., axis, None]
        for axis, side in enumerate(size)
    )
    return rows[..., None] | columns[..., None, :]


def stretched(images: torch.Tensor, extents: torch.Tensor) -> torch.Tensor:
    """Stretch each image over its padding, so that the edges of all images meet."""
    return _resampled(images, extents, lambda at, own, side: (2 * at + 1) * own // (2 * side))


def shrunk(images: torch.Tensor, extents: torch.Tensor) -> torch.Tensor:
    """Undo `stretched` exactly. What lies beyond the extents is of no use."""
    return _resampled(
        images,
        extents,
        lambda at, own, side: ((2 * at + 1) * side // (2 * own)).clamp(max=side - 1),
    )


def mirrored(images: torch.Tensor, extents: torch.Tensor) -> torch.Tensor:
    """Mirror each image into its padding, which keeps its scale and the place of all in it."""
    return _resampled(
        images, extents, lambda at, own, _: torch.minimum(at % (2 * own), (-1 - at) % (2 * own))
    )


def _resampled(
    images: torch.Tensor,
    extents: torch.Tensor,
    sources: Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor],
) -> torch.Tensor:
    """Copy rows and then columns. `sources` says which, from their places, extents and number."""
    for axis, across, own in zip((-3, -2), (-2, -3), extents[..., None].unbind(-2), strict=True):
        side = images.shape[axis]
        copied = sources(torch.arange(side, device=images.device), own, side)
        images = images.gather(axis, copied[..., None].unsqueeze(across).expand_as(images))
    return images
