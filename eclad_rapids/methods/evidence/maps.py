"""The evidence map: where an image is unusual for the other classes, and pushes towards its own."""

from collections.abc import Sequence

import torch
from torch.nn import functional

Upsampler = tuple[torch.Tensor, torch.Tensor]
"""One layer's matrices, of shape (image height, layer height) and (image width, layer width)."""


def surprise(deviations: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
    """Return each cell's mean squared deviation in units of the spread. Near 1 is ordinary."""
    return torch.linalg.vector_norm(deviations / spread, dim=-1) ** 2 / deviations.shape[-1]


def push(deviations: torch.Tensor, gradients: torch.Tensor) -> torch.Tensor:
    """Return how far each cell's deviations raise the score. Those that lower it count as 0."""
    return (deviations * gradients).clamp_(min=0).sum(dim=-1)


def presence(activations: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
    """Say for each cell whether it is unusual for what it holds (near 1) or lacks (near 0).

    A cell that lacks something is far from its own place's `mean`, but like the average place.
    """
    from_average = (activations - mean.mean(dim=(1, 2), keepdim=True)).square().sum(dim=-1)
    from_own_place = (activations - mean).square().sum(dim=-1)
    return (from_average / from_own_place).nan_to_num(1).clamp(max=1)


def evidence_map(
    surprises: Sequence[torch.Tensor],
    pushes: Sequence[torch.Tensor],
    upsamplers: Sequence[Upsampler],
    *,
    may_skip_layers: bool,
) -> torch.Tensor:
    """Combine the layers' (image, y, x) maps into one at the input's size.

    It is their geometric mean, so it is high only where every scale agrees. A detector may find a
    small thing without its deep layers. If the model `may_skip_layers`, those have no say.
    """
    exponents = None
    if may_skip_layers:
        is_used = torch.stack([peaks(pushing) > 0 for pushing in pushes])
        exponents = (is_used / is_used.sum(dim=0)).nan_to_num(1)  # With none, the map is 0.
    logarithms: list[torch.Tensor] = []  # They are several times quicker than powers.
    for unusual, pushing, (rows, columns) in zip(surprises, pushes, upsamplers, strict=True):
        cells = unusual.sqrt() * pushing
        if 1 < len(rows) / cells.shape[1] < 3:
            # The stride that follows a stem leaves a checkerboard in its gradients.
            cells = functional.avg_pool2d(cells, 3, 1, 1, count_include_pad=False)
        exponent = 1 / len(upsamplers) if exponents is None else exponents[len(logarithms)]
        logarithm = (rows @ cells @ columns.T).log_().clamp_(min=torch.finfo(cells.dtype).min / 8)
        logarithms.append(logarithm.mul_(exponent))
    return sum(logarithms[1:], logarithms[0]).exp_()


def peaks(maps: torch.Tensor) -> torch.Tensor:
    """Return the largest value of each (image, y, x) map, as (image, 1, 1)."""
    return maps.amax(dim=(1, 2), keepdim=True)


def unit_peak(maps: torch.Tensor) -> torch.Tensor:
    """Scale each (image, y, x) map to a peak of 1. A map of zeros stays as it is."""
    return maps / peaks(maps).clamp(min=torch.finfo(maps.dtype).tiny)
