"""The user's own transform. What it does is learnt by showing it test pictures."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from eclad_rapids.errors import InputError, first_line
from eclad_rapids.images.decoding import flatten
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.images.windows import UNKNOWN_WINDOW, Size, Window

Transform = Callable[[Image.Image], torch.Tensor]

_PROBE_SIZE = (480, 640)
_RAMP_TOLERANCE = 0.01  # of the image's side


class OwnTransform:
    def __init__(self, function: Transform, channels: int) -> None:
        self._function = function
        self._mode = "L" if channels == 1 else "RGB"
        self._windows: dict[Size, Window] = {}

    def __call__(self, picture: Image.Image) -> torch.Tensor:
        """Drop any transparency, as ImageFolder does. Deep pictures are passed on as they are."""
        picture = flatten(picture, over_white=False)
        is_shallow = picture.mode in ("L", "RGB")
        try:
            inputs = self._function(picture.convert(self._mode) if is_shallow else picture)
        except Exception as error:
            raise InputError(
                f"The transform raised {type(error).__name__}: {first_line(error)}. "
                "It must take a PIL image"
            ) from error
        if not (torch.is_tensor(inputs) and inputs.ndim == 3 and inputs.is_floating_point()):
            raise InputError("The transform must return a float (channel, y, x) tensor")
        return inputs

    def _response(self, levels: np.ndarray | int, size: Size) -> np.ndarray:
        grey = np.broadcast_to(np.round(levels), size).astype(np.uint8)
        return self(Image.fromarray(grey)).detach().cpu().double().numpy()

    def response_to_colour(self, colour: str) -> np.ndarray:
        """Return the values at the centre of the input that a plain picture becomes."""
        inputs = self(Image.new("RGB", _PROBE_SIZE[::-1], colour)).detach().cpu().double().numpy()
        return inputs[:, inputs.shape[1] // 2, inputs.shape[2] // 2]

    def output_size(self, picture: Image.Image) -> Size:
        _, height, width = self(picture).shape
        return height, width

    def described(self, default: Preprocessing) -> Preprocessing:
        """Its size, any fixed mean and std, and a signature that notices a change."""
        y, x = np.indices(_PROBE_SIZE)
        pattern = 127 + 127 * np.sin((x + 2 * y) ** 1.5 / 700)
        first, *others = (self._response(pattern, _PROBE_SIZE) for _ in range(8))
        if not all(np.array_equal(first, other, equal_nan=True) for other in others):
            raise InputError(
                "The transform gives another result each time. "
                "Use the evaluation transform, without random augmentation."
            )
        # Rounded sums, since the last bits of a hash would differ between processors.
        sums = [first.mean(), first.std(), first[0, ::16, ::16].mean(), first[-1, 1::9, ::7].mean()]
        # Each channel gets another pattern, which a swap, a flip or a mixture of them changes.
        channels = np.stack([pattern, 255 * x / x.max(), 40 + 120 * y / y.max()], axis=2)
        coloured = self(Image.fromarray(channels.astype(np.uint8))).detach().cpu().double().numpy()
        corner = coloured[:, : coloured.shape[1] // 3 + 1, : coloured.shape[2] // 3 + 1]
        sums += [*coloured.mean(axis=(1, 2)), *corner.mean(axis=(1, 2))]
        signature = "own " + " ".join(f"{value + 0:.4f}" for value in np.round(sums, 4))
        described = Preprocessing(first.shape[1:], default.mean, default.std, transform=signature)
        black, white = map(self.response_to_colour, ("black", "white"))
        # These are undone again on the way to the model, so its own will do if none fit.
        with suppress(InputError), np.errstate(all="ignore"):
            mean, std = np.round([-black / (white - black), 1 / (white - black)], 4).tolist()
            described = replace(described, mean=tuple(mean), std=tuple(std)).checked()
        return described.checked()

    def window(self, size: Size) -> Window:
        """What it shows of an image of this size, read off two ramps from black to white."""
        if size not in self._windows:
            black, white = (self._response(level, size).sum(axis=0) for level in (0, 255))
            y, x = ((np.arange(side) + 0.5) * 255 / side for side in size)
            rising = (self._response(ramp, size).sum(axis=0) - black for ramp in (y[:, None], x))
            spans = [
                _span(response, white - black, axis, side)
                for axis, (response, side) in enumerate(zip(rising, size, strict=True))
            ]
            edges = np.array(spans).T.ravel()
            self._windows[size] = UNKNOWN_WINDOW if np.isnan(edges).any() else Window(*edges)
        return self._windows[size]


def is_same_transform(recorded: str | None, now: str | None) -> bool:
    """Compare signatures. The first release's ended before the numbers for colour."""
    return recorded == now or f"{now}".startswith(f"{recorded} ")


def _span(response: np.ndarray, contrast: np.ndarray, axis: int, side: int) -> np.ndarray:
    """Where the output starts and stops along one axis of the image. NaN if no line fits."""
    shows_image = np.abs(contrast) > 0.99 * np.abs(contrast).max()  # Padding never changes.
    if not shows_image.any():
        return np.full(2, np.nan)
    length = response.shape[axis]
    places = (np.nonzero(shows_image)[axis] + 0.5) / length
    levels = response[shows_image] / contrast[shows_image]
    slope, start = np.polyfit(places, levels, 1)
    if slope <= 0 or np.quantile(abs(start + slope * places - levels), 0.95) > _RAMP_TOLERANCE:
        return np.full(2, np.nan)
    span, whole = np.array([start, start + slope]), np.array([0, 1])
    return side * np.where(abs(span - whole) < slope / length / 2, whole, span)
