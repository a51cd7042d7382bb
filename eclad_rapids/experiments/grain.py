"""Giving images the grain of others: the faint detail itself, such as the blocks of a JPEG file.

A spectrum cannot describe those, as the benchmark's JPEG cue, which this was designed on, shows.
The grain is copied in tiles of middling energy and laid out in
another order, so that no ghost of the other image's defects comes along.
"""

import math

import torch
from torch.nn import functional

from eclad_rapids.backend.constants import constant

_BLUR = 2  # pixels; the grain is what such a blur removes
_TILE = 16  # pixels, which keeps JPEG's grid in step
_MIDDLING = (0.3, 0.8)  # quantiles of the tiles' energy
# Detail is a thing, and no grain, if it is stronger than this or among the image's busiest.
_STRONGEST = 16  # grey levels; chosen with half of 400 Imagenette photographs in view
_BUSIEST = 0.95  # a quantile


def grain(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Replace the faint detail of (image, y, x, channel) images by that of the others."""
    own, theirs = (_detail(batch.permute(0, 3, 1, 2)) for batch in (images, others))
    size = own.shape[2:]
    side = min(_TILE, *size)
    energies = functional.avg_pool2d(theirs.square().mean(dim=1), side).flatten(1)
    first, last = (round(share * (energies.shape[1] - 1)) for share in _MIDDLING)
    middling = energies.argsort(dim=1, stable=True)[:, first : last + 1]
    rows, columns = (math.ceil(length / side) for length in size)
    turns = constant(_shuffled, images.device, rows * columns)
    chosen = middling[:, turns % middling.shape[1]]
    tiles = functional.unfold(_faint(theirs), side, stride=side).take_along_dim(chosen[:, None], 2)
    laid_out = functional.fold(tiles, (rows * side, columns * side), side, stride=side)
    return images + (laid_out[:, :, : size[0], : size[1]] - _faint(own)).permute(0, 2, 3, 1)


def _shuffled(count: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _blur_matrix(length: int) -> torch.Tensor:
    places = torch.arange(float(length))
    weights = (-(((places[:, None] - places) / _BLUR) ** 2) / 2).softmax(dim=1)
    return weights.where(weights > 1e-12, 0)  # A CPU computes very slowly with denormal numbers.


def _detail(planes: torch.Tensor) -> torch.Tensor:
    down, across = (constant(_blur_matrix, planes.device, n) for n in planes.shape[2:])
    planes = planes.contiguous()
    return planes - down @ (planes @ across.T)


def _faint(detail: torch.Tensor) -> torch.Tensor:
    """Clear the detail where it is strong or busiest. A photograph's edges must stay in place."""
    squares = detail.square().mean(dim=1, keepdim=True)
    energy = functional.avg_pool2d(squares, 5, 1, 2, count_include_pad=False)
    rank = math.ceil(_BUSIEST * energy[0].numel())
    limit = energy.flatten(1).kthvalue(rank, dim=1).values[:, None, None, None]
    is_busy = functional.max_pool2d((energy > limit).to(detail), 3, 1, 1)
    return detail * ((1 - is_busy) / (1 + (energy / _STRONGEST**2) ** 4))
