"""The edits of the whole image that a repair trains on, where they differ from the check's.

The check's edits need only sway a model. These must leave no trace that could become its next
shortcut, so each first divides the image's own look out, and then puts the donor's in.
"""

import torch

from eclad_rapids.backend.constants import blurred
from eclad_rapids.experiments.edit import Edit
from eclad_rapids.experiments.edits import Aspect

_REACH = 1 / 12  # the width of the blur that takes a local average, as a share of the side
_LEVEL = 2.0  # in grey levels, which keeps a ratio of two near-zeros at 1
_MAX_GAIN = 8
_STIFFNESS = 1e-4  # keeps the parabola of an image with few grey levels flat


def _level_and_contrast(images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the local mean and standard deviation of the grey, as (image, y, x, 1)."""
    grey, sigma = images.mean(dim=3), _REACH * max(images.shape[1:3])
    level = blurred(grey, sigma)
    return level[..., None], blurred((grey - level).square(), sigma).sqrt()[..., None]


def shading(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Exchange the local brightness and contrast. Light multiplies, so it changes both."""
    (level, contrast), (wanted, wanted_contrast) = map(_level_and_contrast, (images, others))
    gain = ((wanted_contrast + _LEVEL) / (contrast + _LEVEL)).clamp(1 / _MAX_GAIN, _MAX_GAIN)
    return wanted + (images - level) * gain


def _cast(images: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Fit each channel's lead over the grey as a parabola in the grey.

    Return the (image, pixel, power) greys, the (image, power, channel) fit, and what it leaves.
    """
    grey = images.mean(dim=3, keepdim=True).flatten(1, 2)
    leads, level = images.flatten(1, 2) - grey, grey / 128 - 1
    powers = torch.cat([torch.ones_like(level), level, level.square()], dim=2)
    ridge = _STIFFNESS * torch.eye(3, device=images.device)
    moments = powers.mT @ torch.cat([powers, leads], dim=2) / grey.shape[1]
    fit = torch.linalg.solve_ex(moments[..., :3] + ridge, moments[..., 3:]).result
    return powers, fit, leads - powers @ fit


def tinting(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Exchange the colour cast of each grey level, and the saturation of the rest."""
    (powers, _, rest), (_, fit, their_rest) = map(_cast, (images, others))
    own, wanted = (x.square().sum(dim=2).median(dim=1).values.sqrt() for x in (rest, their_rest))
    gain = ((wanted + _LEVEL) / (own + _LEVEL)).clamp(max=_MAX_GAIN)[:, None, None]
    return images.mean(dim=3, keepdim=True) + (powers @ fit + gain * rest).view_as(images)


_SHADING = Aspect("shading", shading)
TRAINING_EDITS: dict[str, Edit] = {
    "lighting": _SHADING,
    "histogram": _SHADING,
    "colour": Aspect("tinting", tinting),
}
"""What takes the place of some of the check's edits in training."""
