"""How a picture becomes a model's input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from eclad_rapids._lazy import torch
from eclad_rapids.errors import InputError, require_choice, require_range
from eclad_rapids.options.choices import INTERPOLATIONS
from eclad_rapids.sources.windows import Size, Window

MAX_INPUT_SIDE = 4096
FROM_DATASET = "a Dataset's"  # as `Preprocessing.transform`: its normalisation is unknown to us
STRETCH = 0.05  # the share of a side by which proportions may change, and still count as kept
_RARE_FIELDS = (
    "flip_channels",
    "fit",
    "fill",
    "masks_fill",
    "keeps_scale",
    "inner_size",
    "is_letterbox",
    "tile",
)
_SIXTEEN_BIT_RANGE = (0.0, 65535.0)


@dataclass(frozen=True)
class Preprocessing:
    """The settings that turn a picture into a model's input.

    The image, or its centre, is resized to `size`, scaled to 0–1, and normalised.
    """

    size: tuple[int, int] = (224, 224)  # height, width
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    intensity_range: tuple[float, float] | None = None  # black and white, for more than 8 bits
    crop: float | None = None  # as timm's crop_pct
    interpolation: str = "bilinear"
    transform: str | None = None  # describes the user's code, if that does the preprocessing
    flip_channels: bool = False  # for a model that takes blue first; mean and std are of RGB
    # For a model that keeps proportions: the shorter side to scale to, the most that the longer may
    # have, and the colour of what an image leaves empty, at the bottom and on the right.
    fit: tuple[int, int] | None = None
    fill: tuple[int, ...] | None = None
    masks_fill: bool = False  # whether the model is told which pixels those are
    keeps_scale: bool = False  # whether an image that fits is left at its own size
    inner_size: tuple[int, int] | None = None  # to which a detector's own resizing is held
    is_letterbox: bool = False  # whether it is centred in its padding, and shrunk with no smoothing
    tile: int | None = None  # the side of the tiles that each image is cut into first

    def checked(self) -> Preprocessing:
        """Return self, or refuse values that a new run may not have. Stored runs skip this."""
        require_range("--crop", self.crop, 0.1, 1)
        require_choice("--interpolation", self.interpolation, INTERPOLATIONS)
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
        return self

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Preprocessing:
        fields = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        return cls(**fields)

    def in_use(self) -> dict[str, Any]:
        """Return the fields by name. The rare ones are left out where they are off."""
        return {k: v for k, v in asdict(self).items() if k not in _RARE_FIELDS or v}

    @property
    def channels(self) -> int:
        return len(self.mean)

    def overridden(
        self,
        size: int | Sequence[int] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        intensity_range: Sequence[float] | None = None,
        crop: float | None = None,
        interpolation: str | None = None,
    ) -> Preprocessing:
        """Return a copy with the given values. One number stands for every side or channel."""

        def repeated(value: Any, length: int, kind: type) -> tuple[Any, ...]:
            values = np.atleast_1d(value).tolist()
            return tuple(map(kind, values * length if len(values) == 1 else values))

        changes: dict[str, Any] = {}
        is_reframed = crop is not None or (size is not None and repeated(size, 2, int) != self.size)
        if size is not None:
            changes["size"] = repeated(size, 2, int)
        if mean is not None:
            changes["mean"] = repeated(mean, self.channels, float)
        if std is not None:
            changes["std"] = repeated(std, self.channels, float)
        if intensity_range is not None:
            changes["intensity_range"] = repeated(intensity_range, 1, float)
        if crop is not None:
            changes["crop"] = float(crop)
        if interpolation:
            changes["interpolation"] = interpolation
        return replace(self.ignoring_proportions() if is_reframed else self, **changes).checked()

    def keeping_proportions(
        self, scaled: Sequence[Size], size: Size, fill: Sequence[float]
    ) -> Preprocessing:
        """Return a copy for a model whose library scales some images to the sizes in `scaled`.

        `size` must hold them all, and `fill` is the colour around them, from 0 to 1.
        """
        fit = (max(map(min, scaled)), max(map(max, scaled)))
        return replace(self, size=size, fit=fit, fill=tuple(round(255 * x) for x in fill))

    def ignoring_proportions(self) -> Preprocessing:
        """Return a copy that resizes every image to `size`, with no padding."""
        return replace(
            self, fit=None, fill=None, masks_fill=False, keeps_scale=False, is_letterbox=False
        )

    def framing(self, own: Size) -> tuple[Size, int, int]:
        """Return the size to resize an image to, and the top and left of the part to keep.

        `own` is the image's size. The rounding is that of torchvision's Resize and CenterCrop.
        """
        if self.fit is not None:
            zoom = min(np.divide((*self.fit, *self.size), (min(own), max(own), *own)))
            zoom = min(zoom, 1) if self.keeps_scale else zoom
            height, width = (max(1, round(side * zoom)) for side in own)
            if self.is_letterbox:
                return (
                    (height, width),
                    -((self.size[0] - height) // 2),
                    -((self.size[1] - width) // 2),
                )
            fills_it = min(np.divide((height, width), self.size)) >= 1 - STRETCH
            return self.size if fills_it else (height, width), 0, 0
        if self.crop is None:
            return self.size, 0, 0
        sides = zip(self.size, own, strict=True)
        wanted = [(math.floor(side / self.crop + 1e-6), old) for side, old in sides]
        new, old = max(wanted, key=lambda pair: pair[0] / pair[1])
        height, width = (side * new // old for side in own)
        return (
            (height, width),
            round((height - self.size[0]) / 2),
            round((width - self.size[1]) / 2),
        )

    def window(self, own: Size) -> Window:
        """Return the part that the model sees of an image of size `own`."""
        (height, width), top, left = self.framing(own)
        edges = np.array([top, left, top + self.size[0], left + self.size[1]])
        own_sides = (own[0], own[1], own[0], own[1])
        resized_sides = (height, width, height, width)
        return Window(*(edges * own_sides / resized_sides).tolist())

    def resize(self, picture: Image.Image) -> np.ndarray:
        """Resize and crop a picture to (y, x, channel) values from 0 to 255.

        They are uint8, or float32 to keep the levels of an image of more than 8 bits.
        """
        if picture.mode not in ("L", "RGB"):
            picture = Image.fromarray(self.deep_levels(picture))
        elif self.channels == 1:
            picture = picture.convert("L")
        size, top, left = self.framing((picture.height, picture.width))
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.is_letterbox and picture.size != size[::-1]:  # This samples as OpenCV does.
            area = (0, 0, *picture.size)
            picture = picture.transform(size[::-1], Image.Transform.EXTENT, area, resampling)
        elif picture.size != size[::-1]:
            picture = picture.resize(size[::-1], resampling)
        pixels = np.asarray(picture)[max(0, top) :, max(0, left) :][: self.size[0], : self.size[1]]
        if pixels.shape[:2] == self.size:
            return np.broadcast_to(np.atleast_3d(pixels), (*self.size, self.channels))
        padded = np.full((*self.size, self.channels), self.fill, pixels.dtype)
        padded[-top : size[0] - top, -left : size[1] - left] = np.atleast_3d(pixels)
        return padded

    def deep_levels(self, picture: Image.Image) -> np.ndarray:
        """Return a grey image of more than 8 bits as float32 from 0 to 255."""
        if self.intensity_range is None and not picture.mode.startswith("I;16"):
            raise InputError(
                "its 32-bit values have no fixed black and white; give --intensity-range LOW,HIGH"
            )
        low, high = self.intensity_range or _SIXTEEN_BIT_RANGE
        levels = (np.asarray(picture, dtype=np.float32) - low) * (255 / (high - low))
        return np.nan_to_num(levels, copy=False).clip(0, 255)  # NaN is black, as in a viewer.


def resize_tensors(preprocessing: Preprocessing, pictures: Sequence[torch.Tensor]) -> torch.Tensor:
    """Resize (channel, y, x) uint8 pictures as Pillow would, to (image, y, x, channel)."""
    framed = []
    for picture in pictures:
        size, top, left = preprocessing.framing((picture.shape[1], picture.shape[2]))
        if picture.shape[1:] != size:
            mode = preprocessing.interpolation
            planes = picture[None].float()
            smooths = not preprocessing.is_letterbox
            picture = torch.nn.functional.interpolate(planes, size, mode=mode, antialias=smooths)[0]
        if preprocessing.fill is not None and size != preprocessing.size:
            padded = picture.new_tensor(preprocessing.fill)[:, None, None].repeat(
                1, *preprocessing.size
            )
            padded[:, -top : size[0] - top, -left : size[1] - left] = picture
            picture, top, left = padded, 0, 0
        framed.append(
            picture[:, top : top + preprocessing.size[0], left : left + preprocessing.size[1]]
        )
    return torch.stack(framed).round_().clamp_(0, 255).byte().permute(0, 2, 3, 1)


def normalise(
    preprocessing: Preprocessing, pixels: torch.Tensor, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Turn (image, y, x, channel) values of 0 to 255 into the model's channels-first input."""
    dtype = dtype or torch.float32
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std], dtype=dtype).to(
        pixels.device, non_blocking=True
    )
    inputs = pixels.to(dtype, copy=True).div_(255).sub_(mean).div_(std)
    return (inputs.flip(3) if preprocessing.flip_channels else inputs).permute(0, 3, 1, 2)
