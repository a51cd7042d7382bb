"""Small pictures of what the model was shown, in their true colours."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from PIL import Image

from eclad_rapids.errors import InputError
from eclad_rapids.sources.datasets import DatasetImages, innermost
from eclad_rapids.sources.preprocessing import FROM_DATASET, Preprocessing
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.transforms import UserTransform
from eclad_rapids.sources.windows import Size, Window, shrunk_to

_MAX_SIDE = 256
_COMMON_NORMALISATIONS = (  # mean and std
    (0.0, 1.0),
    (0.5, 0.5),
    (Preprocessing().mean, Preprocessing().std),
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP
    ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),  # CIFAR-10
    (0.1307, 0.3081),  # MNIST
    (0.0, 1 / 255),
)
_OVERSHOOT = 20  # levels, which bicubic resizing can add at an edge


def preview_size(size: Size) -> Size:
    return shrunk_to(size, _MAX_SIDE)


def preview(images: Source, index: int) -> np.ndarray:
    """Return the part of an image that the model gets, as (y, x, 3) uint8 that suits a page."""
    decoded = images.read_unchanged(index)
    levels = decoded.pixels
    if images.transform is not None:
        levels = _from_original(images.picture(index), decoded.window, levels)
    elif isinstance(images, DatasetImages) and images.preprocessing.transform == FROM_DATASET:
        levels = _from_tensor(images, levels)
    return preview_of_levels(levels)


def preview_of_levels(levels: np.ndarray) -> np.ndarray:
    """Return the (y, x, channel) pixels of a model's input as a small (y, x, 3) uint8 picture."""
    if levels.dtype != np.uint8:
        low, high = min(0.0, float(levels.min())), max(255.0, float(levels.max()))
        levels = ((levels - low) * (255 / (high - low))).round().astype(np.uint8)
    colour = Image.fromarray(np.broadcast_to(levels, (*levels.shape[:2], 3)))
    size = preview_size(levels.shape[:2])
    return np.asarray(colour.resize(size[::-1], Image.Resampling.BILINEAR))


def _from_original(picture: Image.Image | None, window: Window, levels: np.ndarray) -> np.ndarray:
    """Return the part of the original picture that a transform showed, or else `levels`."""
    if picture is None or picture.mode == "F" or picture.mode.startswith("I"):
        return levels
    picture = picture.convert("RGB")
    if window.is_known:
        picture = picture.crop((window.left, window.top, window.right, window.bottom))
    shown = np.asarray(picture.resize(levels.shape[1::-1], Image.Resampling.BILINEAR))
    return shown if window.is_known or _differ_only_in_colour(shown, levels) else levels


def _differ_only_in_colour(shown: np.ndarray, levels: np.ndarray) -> bool:
    """Say whether a linear map of one picture's colours explains most of the other picture."""
    first, second = (p.reshape(-1, p.shape[2]) - p.mean(axis=(0, 1)) for p in (shown, levels))
    residuals = second - first @ np.linalg.lstsq(first, second)[0]
    return bool((residuals**2).sum() <= 0.3 * (second**2).sum())


def _from_tensor(images: DatasetImages, levels: np.ndarray) -> np.ndarray:
    """Guess and undo the normalisation that a Dataset applied without telling us."""
    used = images.preprocessing
    inputs = (levels / 255 - used.mean) / used.std
    inputs = inputs[..., ::-1] if used.flip_channels else inputs
    own = getattr(innermost(images.dataset), "transform", None)
    if callable(own):
        with suppress(InputError, np.linalg.LinAlgError):  # It may not take PIL images.
            if _within_pixel_range(found := _undo_transform(own, inputs)):
                return found.clip(0, 255)
    candidates = [
        (inputs * std + mean) * 255
        for mean, std in _COMMON_NORMALISATIONS
        if np.size(mean) in (1, used.channels)
    ]
    # Only the right normalisation turns the values of an 8-bit image back into whole numbers.
    for found in candidates:
        if _within_pixel_range(found) and np.abs(found - found.round()).max() < 0.02:
            return found.clip(0, 255)
    for found in (candidates[0], levels):  # The first candidate assumes no normalisation.
        if _within_pixel_range(found, overshoot=1):
            return found.clip(0, 255)
    return levels


def _undo_transform(function: Callable[..., object], inputs: np.ndarray) -> np.ndarray:
    """Return `inputs` as values of 0 to 255, by inverting what a transform does to colours."""
    channels = inputs.shape[2]
    own = UserTransform(function, channels)  # type: ignore[arg-type]
    primaries = ("red", "lime", "blue") if channels == 3 else ("white",)
    black, *others = (own.response_to_colour(colour) for colour in ("black", *primaries))
    if black.shape != (channels,):
        raise np.linalg.LinAlgError
    return (inputs - black) @ np.linalg.inv(np.array(others) - black) * 255


def _within_pixel_range(values: np.ndarray, overshoot: float = _OVERSHOOT) -> bool:
    return bool(values.min() >= -overshoot and values.max() <= 255 + overshoot)
