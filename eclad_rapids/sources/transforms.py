"""The user's own transform. What it does is learnt by showing it test pictures."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import Image

from eclad_rapids._lazy import torch
from eclad_rapids.errors import InputError, first_line
from eclad_rapids.sources.decoding import flatten
from eclad_rapids.sources.preprocessing import FROM_DATASET, Preprocessing
from eclad_rapids.sources.windows import UNKNOWN_WINDOW, Size, Window

Transform = Callable[[Image.Image], "torch.Tensor"]

_PROBE_SIZE = (480, 640)
_RAMP_TOLERANCE = 0.01  # of the image's side


class UserTransform:
    """A wrapper that checks a user's transform, and probes it with test pictures."""

    def __init__(self, function: Transform, channels: int) -> None:
        self._function = function
        self._mode = "L" if channels == 1 else "RGB"
        self._windows: dict[Size, Window] = {}

    def __call__(self, picture: Image.Image) -> torch.Tensor:
        """Apply the transform, after dropping any transparency as ImageFolder does.

        Pictures of more than 8 bits are passed on as they are.
        """
        picture = flatten(picture, over_white=False)
        is_8_bit = picture.mode in ("L", "RGB")
        try:
            inputs = self._function(picture.convert(self._mode) if is_8_bit else picture)
        except Exception as error:
            raise InputError(
                f"The transform raised {type(error).__name__}: {first_line(error)}. "
                "It must take a PIL image"
            ) from error
        if not (torch.is_tensor(inputs) and inputs.ndim == 3 and inputs.is_floating_point()):
            raise InputError("The transform must return a float (channel, y, x) tensor")
        return inputs

    def _response(self, levels: np.ndarray | int, size: Size) -> np.ndarray:
        """Return the transform's (channel, y, x) output for a grey picture of these levels."""
        grey = np.broadcast_to(np.round(levels), size).astype(np.uint8)
        return self(Image.fromarray(grey)).detach().cpu().double().numpy()

    def response_to_colour(self, colour: str) -> np.ndarray:
        """Return the centre pixel of the transform's output for a picture of one colour."""
        inputs = self(Image.new("RGB", _PROBE_SIZE[::-1], colour)).detach().cpu().double().numpy()
        return inputs[:, inputs.shape[1] // 2, inputs.shape[2] // 2]

    def output_size(self, picture: Image.Image) -> Size:
        _, height, width = self(picture).shape
        return height, width

    def described(self, default: Preprocessing) -> Preprocessing:
        """Return the transform's size, any fixed mean and std, and a signature of its output.

        The signature changes if the transform does.
        """
        y, x = np.indices(_PROBE_SIZE)
        pattern = 127 + 127 * np.sin((x + 2 * y) ** 1.5 / 700)
        first, *others = (self._response(pattern, _PROBE_SIZE) for _ in range(8))
        if not all(np.array_equal(first, other, equal_nan=True) for other in others):
            raise InputError(
                "The transform gives another result each time. "
                "Use the evaluation transform, without random augmentation."
            )
        # The signature is made of rounded statistics, since a hash of the exact values would
        # differ between processors.
        stats = [
            first.mean(),
            first.std(),
            first[0, ::16, ::16].mean(),
            first[-1, 1::9, ::7].mean(),
        ]
        # Each channel gets its own pattern, so that swapping, flipping or mixing them shows.
        channels = np.stack([pattern, 255 * x / x.max(), 40 + 120 * y / y.max()], axis=2)
        coloured = self(Image.fromarray(channels.astype(np.uint8))).detach().cpu().double().numpy()
        corner = coloured[:, : coloured.shape[1] // 3 + 1, : coloured.shape[2] // 3 + 1]
        stats += [*coloured.mean(axis=(1, 2)), *corner.mean(axis=(1, 2))]
        # Adding 0 turns -0.0 into 0.0.
        signature = "own " + " ".join(f"{value + 0:.4f}" for value in np.round(stats, 4))
        described = Preprocessing(first.shape[1:], default.mean, default.std, transform=signature)
        black, white = map(self.response_to_colour, ("black", "white"))
        # The mean and std are undone and then applied again, so the default will do if none fit.
        with suppress(InputError), np.errstate(all="ignore"):
            mean, std = np.round([-black / (white - black), 1 / (white - black)], 4).tolist()
            described = replace(described, mean=tuple(mean), std=tuple(std)).checked()
        return described.checked()

    def window(self, size: Size) -> Window:
        """Return the part that the transform keeps of an image of this size.

        It is read off the output for two ramps from black to white, one along each axis.
        """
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
    """Say whether two signatures match. The first release's lack the numbers for colour."""
    return recorded == now or f"{now}".startswith(f"{recorded} ")


def _span(response: np.ndarray, contrast: np.ndarray, axis: int, side: int) -> np.ndarray:
    """Return where the output starts and stops along an image's axis, or NaN if no line fits."""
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


def transform_of_run(
    used: Preprocessing, function: Transform | None, *, is_preprocessed: bool
) -> UserTransform | None:
    """Wrap the user's transform, and refuse one that is missing or differs from the run's.

    `is_preprocessed` says that the images are model inputs already, and so need no transform.
    """
    if function is None:
        if used.transform is not None and not is_preprocessed:
            raise InputError(
                "The run's images were prepared by your own code, which a store cannot hold. "
                "In Python, pass it as transform=..."
            )
        return None
    own = UserTransform(function, used.channels)
    is_recorded = used.transform not in (None, FROM_DATASET)
    if is_recorded and not is_same_transform(used.transform, own.described(used).transform):
        raise InputError("This transform gives other results than the run's. Pass the same one.")
    return own
