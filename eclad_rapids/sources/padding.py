"""Working on images without the padding that a run adds around them.

An *extent* is the height, width, top and left of the part of the model's input that an image
fills. Images are (..., y, x, channel), and their extents (..., 4).
"""

from collections.abc import Callable

import torch

from eclad_rapids.backend.constants import constant
from eclad_rapids.sources.preprocessing import Preprocessing


def extents_in(
    values: torch.Tensor, fill: torch.Tensor, tolerance: float, *, is_centred: bool = False
) -> torch.Tensor:
    """Return how far each image reaches, before only the colour `fill` follows."""
    differs = (values - fill).abs().amax(dim=-1) > tolerance
    lines = [differs.any(dim=axis) for axis in (-1, -2)]
    ends = torch.stack([(x.flip(-1).cumsum(dim=-1) > 0).sum(dim=-1) for x in lines], -1).clamp(
        min=1
    )
    starts = torch.stack([(x.cumsum(dim=-1) == 0).sum(dim=-1) for x in lines], dim=-1)
    starts = starts.minimum(ends - 1) * is_centred
    return torch.cat([ends - starts, starts], dim=-1)


def extents_of(pixels: torch.Tensor, used: Preprocessing) -> torch.Tensor:
    """Return the extents of padded images whose values go from 0 to 255."""
    fill = constant(torch.tensor, pixels.device, used.fill).float()
    return extents_in(pixels, fill, 0.5, is_centred=used.is_letterbox)


def is_padding(extents: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    """Return the (..., y, x) masks of what lies beyond the extents."""
    rows, columns = (
        (torch.arange(side, device=extents.device) - extents[..., 2 + axis, None]) % side
        >= extents[..., axis, None]
        for axis, side in enumerate(size)
    )
    return rows[..., None] | columns[..., None, :]


def stretched(images: torch.Tensor, extents: torch.Tensor) -> torch.Tensor:
    """Stretch each image over its padding, so that the edges of all images meet."""
    return _resampled(
        images, extents, lambda at, own, start, side: start + (2 * at + 1) * own // (2 * side)
    )


def shrunk(images: torch.Tensor, extents: torch.Tensor) -> torch.Tensor:
    """Undo `stretched` exactly. What lies beyond the extents is of no use."""
    return _resampled(
        images,
        extents,
        lambda at, own, start, side: ((2 * (at - start) + 1) * side // (2 * own)).clamp(
            0, side - 1
        ),
    )


def mirrored(images: torch.Tensor, extents: torch.Tensor) -> torch.Tensor:
    """Mirror each image into its padding, which keeps its scale and the place of all in it."""

    def sources(at: torch.Tensor, own: torch.Tensor, start: torch.Tensor, _: int) -> torch.Tensor:
        return start + torch.minimum((at - start) % (2 * own), (start - 1 - at) % (2 * own))

    return _resampled(images, extents, sources)


def _resampled(
    images: torch.Tensor,
    extents: torch.Tensor,
    sources: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, int], torch.Tensor],
) -> torch.Tensor:
    """Copy rows and then columns. `sources` says which, from their places, extents and number."""
    for k, (axis, across) in enumerate(((-3, -2), (-2, -3))):
        side, own, start = images.shape[axis], extents[..., k, None], extents[..., 2 + k, None]
        copied = sources(torch.arange(side, device=images.device), own, start, side)
        images = images.gather(axis, copied[..., None].unsqueeze(across).expand_as(images))
    return images
