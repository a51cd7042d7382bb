"""Growing a concept's mask over the whole of a thing, of which it may mark only an edge.

Any trace of a tag that an edit leaves behind would become the model's next shortcut.
"""

import numpy as np
import torch
from torch.nn import functional

# As shares of the image's side:
_MARGIN = 1 / 24  # what every mask grows by, and one step through telltale colours
_GAP = 1 / 12  # half of the widest gap that is bridged
_NEARBY = 1 / 8
_STEPS = 6
_LEVELS = 16  # per channel
_TELLTALE_RATIO = 10


def telltale_colours(
    carriers: torch.Tensor, masks: torch.Tensor, others: torch.Tensor
) -> torch.Tensor:
    """Say for each colour whether it is common near a concept, and rare there in other images.

    The images are (image, y, x, channel), and `masks` has the concept in the `carriers`.
    """
    near = _dilated(masks.float(), _NEARBY) > 0
    sides = (carriers, others[np.arange(len(carriers)) % len(others)])
    n_colours = _LEVELS ** carriers.shape[3]
    own, theirs = (_colours(images)[near].bincount(minlength=n_colours) for images in sides)
    return own > _TELLTALE_RATIO * theirs + len(carriers)


def completed(masks: torch.Tensor, images: torch.Tensor, is_telltale: torch.Tensor) -> torch.Tensor:
    """Add the pixels of telltale colours that adjoin boolean (image, y, x) masks."""
    may_join = is_telltale[_colours(images)]
    for _ in range(_STEPS):
        masks = masks | (may_join & (_dilated(masks.float(), _MARGIN) > 0))
    return masks


def grown(masks: torch.Tensor) -> torch.Tensor:
    """Turn boolean (image, y, x) masks into weights that bridge gaps, reach further and fade."""
    closed = -_dilated(-_dilated(masks.float(), _GAP + _MARGIN), _GAP)
    return functional.avg_pool2d(closed, 3, 1, 1, count_include_pad=False)


def _colours(images: torch.Tensor) -> torch.Tensor:
    levels = (images.float() * (_LEVELS / 256)).long().clamp(0, _LEVELS - 1)
    return (levels * _LEVELS ** torch.arange(images.shape[3], device=images.device)).sum(dim=3)


def _dilated(values: torch.Tensor, share: float) -> torch.Tensor:
    reach = max(1, round(share * max(values.shape[1:])))
    planes = values[None].contiguous(memory_format=torch.channels_last)  # A CPU pools that faster.
    rows = functional.max_pool2d(planes, (2 * reach + 1, 1), 1, (reach, 0))
    return functional.max_pool2d(rows, (1, 2 * reach + 1), 1, (0, reach))[0]
