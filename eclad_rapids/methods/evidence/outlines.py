"""From an evidence map to the pixels of the things that it points at.

The map is blurred by the coarse layers, so no threshold on it fits both a crack and a person. The
image's own colours sharpen it: a colour counts as much as the mean evidence of the pixels that have
it, as in the histogram back-projection of Swain and Ballard (1991). Where colour says nothing, that
leaves the map as it was. Lengths are in cells of the coarsest layer.
"""

import math

import torch

from eclad_rapids.backend.device import Device
from eclad_rapids.methods.evidence.maps import peaks, unit_peak

_SMOOTHING, _SURROUNDINGS, _GRAIN = 3 / 16, 1 / 2, 1 / 16  # widths of Gaussian blurs
_CORE_FROM, _TIGHT_FROM = 0.5, 0.6  # of a sharpened map's peak
_THICK_FROM = 0.6  # the share of some pixel's surroundings that a large thing fills
_BINS, _BINNED_DEVIATIONS = 12, 5  # per colour channel, and the range that they span
_PRIOR = 0.005  # the share of all pixels below which a colour says little
_ISODATA_STEPS = 8
_TILE = 32  # rows of a matrix


class _Band:
    """Applies a matrix along one axis of maps. A CPU skips the zeros beside its diagonal."""

    def __init__(self, matrix: torch.Tensor, device: Device) -> None:
        is_whole = device.is_asynchronous or matrix.shape[0] != matrix.shape[1]
        self._tiles = []
        for tile in matrix.split(len(matrix) if is_whole else _TILE):
            used = tile.any(dim=0).nonzero()
            span = slice(int(used[0]), int(used[-1]) + 1)
            self._tiles.append((span, device.send(tile[:, span].contiguous())))

    def across(self, maps: torch.Tensor) -> torch.Tensor:
        parts = [maps[..., span] @ tile.T for span, tile in self._tiles]
        return torch.cat(parts, dim=-1) if parts[1:] else parts[0]

    def down(self, maps: torch.Tensor) -> torch.Tensor:
        parts = [tile @ maps[..., span, :] for span, tile in self._tiles]
        return torch.cat(parts, dim=-2) if parts[1:] else parts[0]


class Outliner:
    """Outlines the evidence in images of one size. `cell` is the coarsest layer's stride."""

    def __init__(self, size: tuple[int, int], cell: float, device: Device) -> None:
        self._may_wait = not device.is_asynchronous
        self._blurs = {
            width: [
                [_Band(matrix, device) for matrix in _gaussian_steps(side, width * cell)]
                for side in size
            ]
            for width in (_SMOOTHING, _SURROUNDINGS, _GRAIN)
        }

    def _blur(self, maps: torch.Tensor, width: float) -> torch.Tensor:
        for rows, columns in zip(*self._blurs[width], strict=True):
            maps = rows.down(columns.across(maps))
        return maps

    def outline(self, evidence: torch.Tensor, pixels: torch.Tensor) -> torch.Tensor:
        """Return boolean (image, y, x) masks, for float32 maps with a peak of 1.

        A small or thin thing gets a tight outline. One whose core is thick gets a wide outline.
        """
        colours = pixels.permute(0, 3, 1, 2).to(
            torch.float32, memory_format=torch.contiguous_format
        )
        smooth = unit_peak(self._blur(evidence, _SMOOTHING))
        likeness = self._likeness(evidence, colours)
        core = unit_peak(smooth.sqrt() * likeness) > _CORE_FROM
        is_thick = peaks(self._blur(core.float(), _SURROUNDINGS)) > _THICK_FROM
        masks = unit_peak(smooth.sqrt().sqrt() * likeness) > _TIGHT_FROM
        if not self._may_wait:
            return self._wide(smooth, colours).where(is_thick, masks)
        if len(thick := is_thick.flatten().nonzero()[:, 0]):
            masks[thick] = self._wide(smooth[thick], colours[thick])
        return masks

    def _likeness(self, evidence: torch.Tensor, colours: torch.Tensor) -> torch.Tensor:
        """Say how far each pixel's colour and contrast are those of the evidence's peak."""
        nearby = self._blur(evidence**2, _SURROUNDINGS)
        contrasts = colours - self._blur(colours, _SURROUNDINGS)
        by_colour = evidence_by_colour(colours, evidence, nearby)
        return (by_colour * evidence_by_colour(contrasts, evidence, nearby)).sqrt()

    def _wide(self, smooth: torch.Tensor, colours: torch.Tensor) -> torch.Tensor:
        """Split the whole image in two. The evidence on a large thing is uneven, so flatten it."""
        flat, everywhere = smooth.log().div_(3).exp_(), torch.ones_like(smooth)
        first = self._split(flat * evidence_by_colour(colours, flat, everywhere)).float()
        # That first guess says which colours are the thing's more clearly than the evidence does.
        likeness = self._blur(first, _SMOOTHING) * evidence_by_colour(colours, first, everywhere)
        return self._split(flat * likeness.sqrt())

    def _split(self, maps: torch.Tensor) -> torch.Tensor:
        maps = self._blur(maps, _GRAIN)
        return maps > _isodata_threshold(maps)


def _gaussian_steps(length: int, deviation: float) -> list[torch.Tensor]:
    """Return the matrices that blur along one axis, one after the other.

    A wide blur is two narrower ones with a coarse grid between them, which takes far less work.
    """
    pixels = torch.arange(length, dtype=torch.float32)
    if deviation < 4:
        return [_gaussian_weights(pixels, pixels, deviation)]
    half = deviation / math.sqrt(2)
    grid = torch.linspace(0, length - 1, math.ceil(length / half) + 1)
    return [_gaussian_weights(grid, pixels, half), _gaussian_weights(pixels, grid, half)]


def _gaussian_weights(to: torch.Tensor, of: torch.Tensor, deviation: float) -> torch.Tensor:
    distances = (to[:, None] - of).abs() / deviation
    # Far weights would be denormal numbers, with which a CPU computes very slowly.
    weights = torch.exp(-0.5 * distances**2).where(distances < 5, 0)
    return weights / weights.sum(dim=1, keepdim=True)


def evidence_by_colour(
    colours: torch.Tensor, evidence: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Give each pixel the weighted mean evidence of its image's pixels of a similar colour.

    `colours` is (image, channel, y, x). The others and the result are (image, y, x).
    """
    values, weights = colours.flatten(2), weights.flatten(1)
    weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=1e-30)
    values = values - (weights[:, None] @ values.mT).mT
    deviation = (weights[:, None] @ values.square().mT).mean(dim=2, keepdim=True).sqrt()
    scale = _BINS / _BINNED_DEVIATIONS / deviation.clamp(min=1e-3)
    levels = values.mul_(scale).add_(_BINS / 2).clamp_(0, _BINS - 1).floor_()
    place_values = _BINS ** torch.arange(colours.shape[1], device=colours.device)
    bins = (place_values.float() @ levels).long()

    empty = weights.new_zeros(len(weights), _BINS ** colours.shape[1])
    totals = empty.scatter_add(1, bins, weights * evidence.flatten(1))
    shares = empty.scatter_add(1, bins, weights)
    means = (totals + _PRIOR * totals.sum(dim=1, keepdim=True)) / (shares + _PRIOR)
    return means.gather(1, bins).view_as(evidence)


def _isodata_threshold(maps: torch.Tensor) -> torch.Tensor:
    """Return the level midway between the means above and below it (Ridler and Calvard, 1978)."""
    values = maps.flatten(1)
    total, threshold = values.sum(dim=1), values.mean(dim=1)
    for _ in range(_ISODATA_STEPS):
        is_above = (values - threshold[:, None]).sign_().clamp_(min=0)
        count, above = is_above.sum(dim=1), torch.linalg.vecdot(values, is_above)
        below = (total - above) / (values.shape[1] - count).clamp(min=1)
        threshold = (above / count.clamp(min=1) + below) / 2
    return threshold[:, None, None]
