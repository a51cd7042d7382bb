"""How a picture becomes a model's input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from eclad_rapids.errors import InputError, require_range

MAX_INPUT_SIDE = 4096
_SIXTEEN_BIT_RANGE = (0.0, 65535.0)


@dataclass(frozen=True)
class Preprocessing:
    """The whole image is resized to `size`, scaled to 0–1, and normalised per channel."""

    size: tuple[int, int] = (224, 224)  # height, width
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    intensity_range: tuple[float, float] | None = None  # black and white, for more than 8 bits

    def __post_init__(self) -> None:
        if len(self.size) != 2:
            raise InputError(f"--size takes a side or a height and a width, not {self.size}.")
        for side in self.size:
            require_range("--size", side, 4, MAX_INPUT_SIDE)
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean):
            raise InputError(
                "--mean and --std need one value per channel of the model's input, 1 or 3 each, "
                f"not {len(self.mean)} and {len(self.std)}."
            )
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std) <= 0:
            raise InputError(
                f"--mean must be finite and --std above 0, not {self.mean} and {self.std}."
            )
        if max(self.mean) > 1:
            raise InputError(
                f"--mean is on a scale of 0 to 1: divide {self.mean} and --std by 255."
            )
        limits = self.intensity_range
        if limits is not None and not (len(limits) == 2 and limits[0] < limits[1]):
            raise InputError(f"--intensity-range takes LOW,HIGH with LOW below HIGH, not {limits}.")

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Preprocessing":
        return cls(**{name: tuple(value) for name, value in fields.items() if value is not None})

    @property
    def channels(self) -> int:
        return len(self.mean)

    def overridden(
        self,
        size: int | Sequence[int] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        intensity_range: Sequence[float] | None = None,
    ) -> "Preprocessing":
        """A copy with the given values. A single number stands for every side or channel."""

        def repeated(value: Any, length: int, kind: type) -> tuple[Any, ...]:
            values = np.atleast_1d(value).tolist()
            return tuple(map(kind, values * length if len(values) == 1 else values))

        given = {
            "size": (size, 2, int),
            "mean": (mean, self.channels, float),
            "std": (std, self.channels, float),
            "intensity_range": (intensity_range, 1, float),
        }
        changes: dict[str, Any] = {
            name: repeated(*how) for name, how in given.items() if how[0] is not None
        }
        return replace(self, **changes)

    def resize(self, picture: Image.Image) -> np.ndarray:
        """(y, x, channel) values from 0 to 255: uint8, or float32 to keep a deep image's levels."""
        size = self.size[::-1]
        if picture.mode not in ("L", "RGB"):
            levels = Image.fromarray(self.deep_levels(picture))
            pixels = np.asarray(levels.resize(size, Image.Resampling.BILINEAR))
        else:
            if self.channels == 1:
                picture = picture.convert("L")
            pixels = np.asarray(picture.resize(size, Image.Resampling.BILINEAR))
        return np.broadcast_to(np.atleast_3d(pixels), (*self.size, self.channels))

    def deep_levels(self, picture: Image.Image) -> np.ndarray:
        """A grey image of more than 8 bits, as float32 from 0 to 255."""
        if self.intensity_range is None and not picture.mode.startswith("I;16"):
            raise InputError(
                "its 32-bit values have no fixed black and white; give --intensity-range LOW,HIGH"
            )
        low, high = self.intensity_range or _SIXTEEN_BIT_RANGE
        levels = (np.asarray(picture, dtype=np.float32) - low) * (255 / (high - low))
        return levels.clip(0, 255)

    def normalise(self, pixels: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """From (image, y, x, channel) values of 0 to 255 to the model's channels-first input."""
        mean, std = torch.tensor([self.mean, self.std], dtype=dtype).to(
            pixels.device, non_blocking=True
        )
        return pixels.to(dtype, copy=True).div_(255).sub_(mean).div_(std).permute(0, 3, 1, 2)
