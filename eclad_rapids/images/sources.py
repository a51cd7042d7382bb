"""A run's images, read by position."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from eclad_rapids.backend.device import Device
from eclad_rapids.images.decoding import decode, digest, reading
from eclad_rapids.images.preparing import prepare
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.images.transforms import OwnTransform
from eclad_rapids.images.windows import Size, Window


class Decoded(NamedTuple):
    pixels: np.ndarray  # as `Preprocessing.resize` gives them
    size: Size  # the upright image's own
    window: Window
    digest: int  # of the source


class Batch(NamedTuple):
    pixels: torch.Tensor  # (image, y, x, channel)
    digests: np.ndarray
    sizes: np.ndarray
    windows: np.ndarray

    @classmethod
    def of(cls, pixels: torch.Tensor, images: Sequence[tuple[Any, Size, Window, int]]) -> "Batch":
        _, sizes, windows, digests = zip(*images, strict=True)
        return cls(pixels, np.array(digests, np.uint64), np.array(sizes), np.array(windows, float))


@dataclass(frozen=True)
class ImageSource(ABC):
    """Images ordered by class, then by name."""

    names: Sequence[str]
    class_names: tuple[str, ...]
    classes: np.ndarray  # each image's position in `class_names`
    preprocessing: Preprocessing
    _: KW_ONLY
    transform: OwnTransform | None = None
    numbered: bool = False  # whether the classes' names are the model's outputs
    columns: pd.DataFrame | None = None  # a manifest's, by the images' names

    def __len__(self) -> int:
        return len(self.names)

    @abstractmethod
    def read(self, index: int) -> Decoded: ...

    def digest(self, index: int) -> int:
        return self.read(index).digest

    def subset(self, indices: Sequence[int]) -> Self:
        names = [self.names[index] for index in indices]
        return replace(self, names=names, classes=self.classes[list(indices)])

    def prepared_by(self, preprocessing: Preprocessing, transform: OwnTransform | None) -> Self:
        return replace(self, preprocessing=preprocessing, transform=transform)

    def read_many(self, indices: Sequence[int], device: Device) -> Batch:
        images = list(device.threads.map(self.read, indices))
        return Batch.of(stack_pixels([image.pixels for image in images], device), images)


def stack_pixels(pixels: Sequence[np.ndarray], device: Device) -> torch.Tensor:
    shallow = all(image.dtype == np.uint8 for image in pixels)
    shape = (len(pixels), *pixels[0].shape)
    stacked = device.host_buffer(shape, torch.uint8 if shallow else torch.float32)
    np.stack(pixels, out=stacked.numpy())
    return stacked


@dataclass(frozen=True)
class ImageFiles(ImageSource):
    """Files whose names are paths below `root`."""

    root: Path

    def read(self, index: int) -> Decoded:
        path = self.root / self.names[index]
        with reading(path):
            content = path.read_bytes()
            picture = decode(content, keep_depth=self.preprocessing.intensity_range is not None)
        return Decoded(*prepare(picture, self.preprocessing, self.transform, path), digest(content))

    def digest(self, index: int) -> int:
        path = self.root / self.names[index]
        with reading(path):
            return digest(path.read_bytes())
