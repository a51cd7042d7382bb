"""Giving images one aspect of other images, such as their lighting.

Each function takes two float batches of shape (image, y, x, channel), and returns the first with
that aspect of the second. All but the frame go by medians or averages over the whole image, so a
small thing such as a defect neither moves across nor vanishes.
"""

from collections.abc import Callable

import torch
from torch.nn import functional

from eclad_rapids.audits.frame import frame_mask
from eclad_rapids.audits.grain import grain
from eclad_rapids.audits.texture import texture

_QUANTILES = (0.02, 0.98, 33)  # from, to, how many
_MAX_GAIN = 8
_LEVEL = 1.0  # One grey level, which keeps a ratio of two near-zeros at 1.


def _grey(images: torch.Tensor) -> torch.Tensor:
    return images.mean(dim=3, keepdim=True)


def within_range_of(images: torch.Tensor, edited: torch.Tensor) -> torch.Tensor:
    """Clip each pair's edited pixels to 0–255, or to the wider range that a transform gave it."""
    low, high = (limit[:, None, None, None, None] for limit in images.flatten(1).aminmax(dim=1))
    return edited.clamp(low.clamp(max=0), high.clamp(min=255))


def frame(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Exchange the pixels near the edges."""
    mask = torch.from_numpy(frame_mask(*images.shape[1:3])).to(images)
    weights = functional.avg_pool2d(mask[None], 3, 1, 1, count_include_pad=False)
    return images.lerp(others, weights[..., None])


def lighting(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Exchange the overall level, its slope and its curvature, as of a vignette."""

    def onto_parabolas(length: int) -> torch.Tensor:
        basis = torch.linalg.qr(torch.vander(torch.linspace(-1, 1, length), 3)).Q
        return (basis @ basis.T).to(images)

    down, across = map(onto_parabolas, images.shape[1:3])
    return images + (down @ _grey(others - images)[..., 0] @ across)[..., None]


def histogram(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Exchange the distribution of grey levels, which holds brightness, contrast and gamma."""
    grey = _grey(images).flatten(1)
    places = (torch.linspace(*_QUANTILES) * (grey.shape[1] - 1)).long().to(images.device)
    own, wanted = (x.sort(dim=1).values[:, places] for x in (grey, _grey(others).flatten(1)))
    above = torch.searchsorted(own, grey).clamp(1, len(places) - 1)
    low, high = own.gather(1, above - 1), own.gather(1, above)
    between = ((grey - low) / (high - low).clamp(min=1e-3)).clamp(0, 1)
    shifts = wanted - own
    change = shifts.gather(1, above - 1).lerp(shifts.gather(1, above), between)
    return images + change.view_as(_grey(images))


def _cast(images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the median colours of the darker and the brighter half, without their grey."""
    grey = _grey(images).flatten(1, 2)
    by_level = (images.flatten(1, 2) - grey).take_along_dim(grey.argsort(dim=1, stable=True), dim=1)
    dark, bright = (half.median(dim=1).values[:, None, None] for half in by_level.chunk(2, dim=1))
    return dark, bright


def colour(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Exchange the colour cast and the saturation."""

    def parts(batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return how bright each pixel is, its own colour beyond the cast, and the saturation."""
        grey = _grey(batch)
        low, high = grey.flatten(1).quantile(torch.tensor([0.25, 0.75]).to(grey), dim=1)
        low, high = low[:, None, None, None], high[:, None, None, None]
        place = ((grey - low) / (high - low + _LEVEL)).clamp(-0.5, 1.5)
        rest = batch - grey - torch.lerp(*_cast(batch), place)
        saturation = (batch - grey).norm(dim=3).flatten(1).median(dim=1).values
        return place, rest, rest.norm(dim=3).flatten(1).median(dim=1).values.minimum(saturation)

    (place, rest, own), (_, _, wanted) = parts(images), parts(others)
    gain = ((wanted + _LEVEL) / (own + _LEVEL)).clamp(max=_MAX_GAIN)[:, None, None, None]
    return _grey(images) + torch.lerp(*_cast(others), place) + gain * rest


ASPECTS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "frame": frame,
    "lighting": lighting,
    "histogram": histogram,
    "colour": colour,
    "texture": texture,
    "grain": grain,
}
