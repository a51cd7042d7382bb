"""Finding a class's *fixed pattern*: the detail that most of its images have in the same place.

A faint watermark is such a pattern. No single image shows which of its detail belongs to it, so it
is taken from many.
"""

import torch
from torch.nn import functional

from eclad_rapids.backend.constants import blurred

_DETAIL = 1 / 24  # the width of the blur whose residue is the detail, as a share of the side
_CHANCE = 2.5  # A difference fades out below this many times its variance.
_VALUES_AT_ONCE = 2**24
_FAINTEST = 1e-3  # in grey levels: any less is no pattern


def difference(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the (y, x, channel) detail that one batch of images has beyond another.

    It fades out wherever chance could explain it, since noise alone would sway many models.
    """
    sigma = _DETAIL * max(first.shape[1:3])
    means, variances = [], []
    for images in (first, second):
        parts = images.split(max(1, _VALUES_AT_ONCE // images[0].numel()))
        total = squares = images.new_zeros((), dtype=torch.float32)
        for part in parts:
            planes = part.permute(0, 3, 1, 2).to(
                torch.float32, memory_format=torch.contiguous_format
            )
            detail = planes - blurred(planes, sigma)
            total, squares = total + detail.sum(dim=0), squares + detail.square_().sum(dim=0)
        means.append(total / len(images))
        variances.append((squares / len(images) - means[-1] ** 2).clamp(min=0) / (len(images) - 1))
    change = means[0] - means[1]
    both = torch.stack([change**2, variances[0] + variances[1]]).mean(dim=1)
    signal, noise = functional.avg_pool2d(functional.pad(both, (1, 1, 1, 1), "replicate"), 3, 1)
    kept = (1 - (_CHANCE * noise / signal.clamp(min=1e-6)) ** 2).clamp(min=0)
    return (change * kept).permute(1, 2, 0)


def of_length_one(pattern: torch.Tensor) -> torch.Tensor:
    """Scale (..., y, x, channel) patterns as the edit takes them. A pattern of zeros stays so."""
    length = torch.linalg.vector_norm(pattern, dim=(-3, -2, -1), keepdim=True)
    return pattern / length.clamp(min=_FAINTEST)
