"""Giving images one aspect of other images, such as their lighting.

Each function takes two float batches of shape (image, y, x, channel), and returns the first with
that aspect of the second. All but the frame go by medians or averages over the whole image, so a
small thing such as a defect neither moves across nor vanishes.
"""

import torch
from torch.nn import functional

from eclad_rapids.backend.constants import constant
from eclad_rapids.experiments.edit import frame_mask

_QUANTILES = (0.02, 0.98, 33)  # from, to, how many
_MAX_GAIN = 8
_LEVEL = 1.0  # One grey level, which keeps a ratio of two near-zeros at 1.


def _grey(images: torch.Tensor) -> torch.Tensor:
    return images.mean(dim=3, keepdim=True)


def _frame_weights(height: int, width: int) -> torch.Tensor:
    mask = torch.from_numpy(frame_mask(height, width)).float()
    return functional.avg_pool2d(mask[None], 3, 1, 1, count_include_pad=False)[..., None]


def frame(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Exchange the pixels near the edges."""
    return images.lerp(others, constant(_frame_weights, images.device, *images.shape[1:3]))


def _onto_parabolas(length: int) -> torch.Tensor:
    basis = torch.linalg.qr(torch.vander(torch.linspace(-1, 1, length), 3)).Q
    return basis @ basis.T


def lighting(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Exchange the overall level, its slope and its curvature, as of a vignette."""
    down, across = (constant(_onto_parabolas, images.device, n) for n in images.shape[1:3])
    return images + (down @ _grey(others - images)[..., 0] @ across)[..., None]


def _quantile_places(n_pixels: int) -> torch.Tensor:
    return (torch.linspace(*_QUANTILES) * (n_pixels - 1)).long()


def histogram(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Exchange the distribution of grey levels, which holds brightness, contrast and gamma."""
    grey = _grey(images).flatten(1)
    places = constant(_quantile_places, images.device, grey.shape[1])
    own, wanted = (x.sort(dim=1).values[:, places] for x in (grey, _grey(others).flatten(1)))
    above = torch.searchsorted(own, grey).clamp(1, len(places) - 1)
    low, high = own.gather(1, above - 1), own.gather(1, above)
    between = ((grey - low) / (high - low).clamp(min=1e-3)).clamp(0, 1)
    shifts = wanted - own
    change = shifts.gather(1, above - 1).lerp(shifts.gather(1, above), between)
    return images + change.view_as(_grey(images))


def _colour_parts(images: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return each pixel's brightness from dark to bright, the cast at those two, and the rest.

    The cast is the median colour of the darker and of the brighter half, without its grey. The
    last value is the saturation of the rest.
    """
    grey = _grey(images)
    chroma = images - grey
    levels, order = grey.flatten(1).sort(dim=1, stable=True)
    by_level = chroma.flatten(1, 2).mT.gather(2, order[:, None].expand(-1, images.shape[3], -1))
    dark, bright = (half.median(dim=2).values[:, None, None] for half in by_level.chunk(2, dim=2))
    low, high = (levels[:, n * (levels.shape[1] - 1) // 4, None, None, None] for n in (1, 3))
    place = ((grey - low) / (high - low + _LEVEL)).clamp(-0.5, 1.5)
    rest = chroma - torch.lerp(dark, bright, place)
    squares = (x.square().sum(dim=3).flatten(1).median(dim=1).values for x in (chroma, rest))
    return place, dark, bright, rest, torch.minimum(*squares).sqrt()


def colour(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Exchange the colour cast and the saturation."""
    (place, _, _, rest, own), (_, dark, bright, _, wanted) = map(_colour_parts, (images, others))
    gain = ((wanted + _LEVEL) / (own + _LEVEL)).clamp(max=_MAX_GAIN)[:, None, None, None]
    return _grey(images) + torch.lerp(dark, bright, place) + gain * rest
