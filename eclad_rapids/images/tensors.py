"""Preprocessing that runs in PyTorch, on any device."""

from collections.abc import Sequence

import torch
from torch.nn.functional import interpolate

from eclad_rapids.images.preprocessing import Preprocessing


def resize_tensors(preprocessing: Preprocessing, pictures: Sequence[torch.Tensor]) -> torch.Tensor:
    """Resize (channel, y, x) uint8 pictures as Pillow would, to (image, y, x, channel)."""
    framed = []
    for picture in pictures:
        size, top, left = preprocessing.framing((picture.shape[1], picture.shape[2]))
        if picture.shape[1:] != size:
            mode = preprocessing.interpolation
            picture = interpolate(picture[None].float(), size, mode=mode, antialias=True)[0]
        framed.append(
            picture[:, top : top + preprocessing.size[0], left : left + preprocessing.size[1]]
        )
    return torch.stack(framed).round_().clamp_(0, 255).byte().permute(0, 2, 3, 1)


def normalise(
    preprocessing: Preprocessing, pixels: torch.Tensor, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Turn (image, y, x, channel) values of 0 to 255 into the model's channels-first input."""
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std], dtype=dtype).to(
        pixels.device, non_blocking=True
    )
    inputs = pixels.to(dtype, copy=True).div_(255).sub_(mean).div_(std)
    return (inputs.flip(3) if preprocessing.flip_channels else inputs).permute(0, 3, 1, 2)
