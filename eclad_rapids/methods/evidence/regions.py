"""An image's regions, which are the connected parts of its outlined evidence, and their means."""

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


def weighted_means(
    weights: torch.Tensor, cells: torch.Tensor, upsampler: Upsampler
) -> torch.Tensor:
    """Return the means of a layer's upsampled cells, without upsampling them.

    `weights` is (image, region, y, x) and adds up to 1 in each region. `cells` is (image, y, x,
    channel) at the layer's resolution, and the result is (image, region, channel).
    """
    rows, columns = upsampler
    return (rows.T @ (weights @ columns)).flatten(2) @ cells.flatten(1, 2)
