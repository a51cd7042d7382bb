"""Turning an image in memory into the pixels that the model gets."""

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from eclad_rapids.errors import InputError
from eclad_rapids.images.decoding import flatten, reading
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.images.transforms import UserTransform
from eclad_rapids.images.windows import Size, Window


class Prepared(NamedTuple):
    """An image's pixels at the model's input size, and the part of the image that they show."""

    pixels: np.ndarray  # as `Preprocessing.resize` gives them
    size: Size  # of the upright image, before resizing
    window: Window


def as_picture(image: Any) -> Image.Image | None:
    """Return a raw image as a picture, or None for a float tensor, which is the model's input."""
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, torch.Tensor) and image.ndim == 3 and len(image) in (1, 3):
        if image.is_floating_point():
            return None
        image = image.permute(1, 2, 0).squeeze(2).cpu().numpy()
    is_raw = isinstance(image, np.ndarray) and image.dtype == np.uint8
    if is_raw and (image.ndim == 2 or image.shape[2:] in ((3,), (4,))):
        return Image.fromarray(image)
    shape = f" {tuple(image.shape)} {image.dtype}" if hasattr(image, "shape") else ""
    raise InputError(
        f"Cannot use a {type(image).__name__}{shape} as an image. Give a PIL image, a uint8 "
        "(y, x, channel) array, or a (channel, y, x) tensor with 1 or 3 channels."
    )


def prepare(
    image: Any, preprocessing: Preprocessing, transform: UserTransform | None, name: object
) -> Prepared:
    """Bring an image to the model's input size. `name` is what error messages call it."""
    picture = as_picture(image)
    if picture is None:
        size = preprocessing.size
        return Prepared(_as_pixels(image, preprocessing, name), size, Window.whole(size))
    size = (picture.height, picture.width)
    with reading(name):
        if transform is None:
            picture = flatten(picture)
            return Prepared(preprocessing.resize(picture), size, preprocessing.window(size))
        inputs, window = transform(picture), transform.window(size)
    return Prepared(_as_pixels(inputs, preprocessing, name), size, window)


def _as_pixels(inputs: torch.Tensor, preprocessing: Preprocessing, name: object) -> np.ndarray:
    """Turn a normalised (channel, y, x) tensor back into (y, x, channel) values of 0 to 255.

    That lets every source share one path to the model and the report.
    """
    expected = (preprocessing.channels, *preprocessing.size)
    if tuple(inputs.shape) != expected:
        raise InputError(
            f"The tensor of {name} has shape {tuple(inputs.shape)}, but the run's input is "
            f"{expected}. Resize every image to that in your transform."
        )
    values = inputs.detach().cpu().permute(1, 2, 0).double().numpy()
    values = values[..., ::-1] if preprocessing.flip_channels else values
    return ((values * preprocessing.std + preprocessing.mean) * 255).astype(np.float32)
