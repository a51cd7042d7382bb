"""Filling a region of one image with pixels from an allowed region of another.

The allowed region is shifted to where it covers most, again and again, which gives a mosaic of a
few large pieces. Masks are boolean (image, GRID, GRID), whatever the size of the images.
"""

import torch
from torch.nn import functional

from eclad_rapids.backend.constants import constant
from eclad_rapids.experiments.edits import feathered
from eclad_rapids.runs.things import GRID

_PIECES = 8
_HOME_BONUS = 0.3  # the share of a thing that may cover the subject before it is moved


def _shifts() -> torch.Tensor:
    """Return the shift that each position of a padded correlation stands for."""
    return torch.fft.fftfreq(2 * GRID, 1 / (2 * GRID)).round().long()


def _nearness() -> torch.Tensor:
    """Return a bonus of under one cell, which lets the shortest of equally good shifts win."""
    squares = _shifts() ** 2
    return 0.5 / (1 + squares[:, None] + squares).float().sqrt().flatten()


def best_shifts(moving: torch.Tensor, wanted: torch.Tensor, home: float = 0) -> torch.Tensor:
    """Return the (image, 2) shifts by which masks cover most of others. None gets a bonus."""
    size = (2 * GRID, 2 * GRID)
    first, second = (torch.fft.rfft2(each.float(), size) for each in (wanted, moving))
    covered = torch.fft.irfft2(first * second.conj_physical(), size).round().flatten(1)
    covered[:, 0] += home * moving.sum(dim=(1, 2))
    best = (covered + constant(_nearness, moving.device)).argmax(dim=1)
    places = torch.stack([best // size[1], best % size[1]], dim=1)
    return constant(_shifts, moving.device)[places]


def shifted(masks: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    """Move each mask. What passes an edge is lost."""
    y, x = (torch.arange(GRID, device=masks.device) - shifts[..., None]).unbind(1)
    images = torch.arange(len(masks), device=masks.device)[:, None, None]
    padded = functional.pad(masks, (1, 1, 1, 1))
    return padded[images, y.clamp(-1, GRID)[..., None] + 1, x.clamp(-1, GRID)[:, None] + 1]


def grown(masks: torch.Tensor, cells: int = 1) -> torch.Tensor:
    return functional.max_pool2d(masks.float(), 2 * cells + 1, 1, cells) > 0


def placed(masks: torch.Tensor, free: torch.Tensor) -> torch.Tensor:
    """Move each mask into the free part of an image, unless it lies mostly there already."""
    return shifted(masks, best_shifts(masks, free, _HOME_BONUS))


def at_size(maps: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    """Enlarge (image, GRID, GRID) maps to the size of (image, y, x, channel) images."""
    size = images.shape[1:3]
    return functional.interpolate(maps[None].float(), size, mode="nearest-exact")[0].to(maps.dtype)


def on_grid(masks: torch.Tensor) -> torch.Tensor:
    """Flag each cell that boolean (image, y, x) masks touch."""
    return functional.adaptive_max_pool2d(masks.float(), GRID) > 0


def filled(
    images: torch.Tensor, region: torch.Tensor, sources: torch.Tensor, allowed: torch.Tensor
) -> torch.Tensor:
    """Fill a region of each image from what is allowed in its source, as far as that reaches."""
    left, moves = region, None
    for _ in range(_PIECES):
        shifts = best_shifts(allowed, left)
        piece, move = shifted(allowed, shifts) & left, shifts.T[..., None, None]
        moves = move.where(piece, move if moves is None else moves)
        left = left & ~piece
    assert moves is not None
    y, x = (
        torch.arange(side, device=images.device)
        .view(shape)
        .sub((at_size(move, images) * (side / GRID)).round().long())
        .clamp(0, side - 1)
        for move, side, shape in zip(moves, images.shape[1:3], ((-1, 1), (-1,)), strict=True)
    )
    mosaic = sources[torch.arange(len(images), device=images.device)[:, None, None], y, x]
    return images.lerp(mosaic, feathered(at_size(region & ~left, images))[..., None])
