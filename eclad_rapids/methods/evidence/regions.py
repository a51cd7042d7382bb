"""An image's regions, which are the connected parts of its outlined evidence, and their means."""

from collections.abc import Sequence

import torch

from eclad_rapids.backend.device import Device
from eclad_rapids.methods.evidence.maps import Upsampler
from eclad_rapids.methods.evidence.traits import MAX_REGIONS

_GAP = 4  # Parts that are no more than this many pixels apart are one region.
_WEAKEST = 0.02  # the least evidence that a region may hold, as a share of the strongest one's


def strongest_regions(masks: torch.Tensor, evidence: torch.Tensor, device: Device) -> torch.Tensor:
    """Return boolean (image, region, y, x) masks, the region with the most evidence first.

    On a CPU, the second axis is only as long as the image with the most regions needs.
    """
    parts = device.to_torch(device.connected_parts(device.from_torch(_grown(masks))))
    parts = (parts * masks).flatten(1)
    # Each image's numbers are consecutive, and its grown parts take over four pixels each.
    first = parts.where(parts > 0, torch.iinfo(parts.dtype).max).amin(dim=1, keepdim=True)
    parts = (parts - first + 1).clamp_(min=0).long()
    totals = evidence.new_zeros((len(parts), parts.shape[1] // 4 + MAX_REGIONS + 1))
    totals.scatter_add_(1, parts, (evidence * masks).flatten(1))
    strongest, numbers = totals.topk(MAX_REGIONS)
    numbers = numbers.where(strongest > _WEAKEST * strongest[:, :1], -1)
    if not device.is_asynchronous:
        numbers = numbers[:, : max(1, int((numbers > 0).sum(dim=1).max()))]
    return (parts[:, None] == numbers[..., None]).unflatten(2, masks.shape[1:])


def _grown(masks: torch.Tensor) -> torch.Tensor:
    """Grow (image, y, x) masks by half of `_GAP` on every side."""
    for _ in range(_GAP // 2):
        for axis in (1, 2):
            grown, inner = masks.clone(), masks.shape[axis] - 1
            grown.narrow(axis, 1, inner).logical_or_(masks.narrow(axis, 0, inner))
            grown.narrow(axis, 0, inner).logical_or_(masks.narrow(axis, 1, inner))
            masks = grown
    return masks


def on_cells(
    weights: torch.Tensor, upsamplers: Sequence[Upsampler], device: Device
) -> list[torch.Tensor]:
    """Turn (image, region, y, x) weights into (image, region, cell) weights for each layer.

    Their product with a layer's cells is the weighted sum of those cells upsampled.
    """
    maps = weights.flatten(0, 1)
    # Most images have fewer regions than the one with the most.
    used = None if device.is_asynchronous else maps.amax(dim=(1, 2)).nonzero()[:, 0]
    some, found = maps if used is None else maps.index_select(0, used), []
    for rows, columns in upsamplers:
        cells = (rows.T @ (some @ columns)).flatten(1)
        if used is not None:
            cells = cells.new_zeros((len(maps), cells.shape[1])).index_copy_(0, used, cells)
        found.append(cells.unflatten(0, weights.shape[:2]))
    return found
