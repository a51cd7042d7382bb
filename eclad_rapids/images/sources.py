"""A run's images, read by position."""

import io
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from PIL import Image

from eclad_rapids.backend.device import Device
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.images.decoding import (
    decode_pixels,
    decoding_bytes,
    digest,
    open_header,
    read_picture,
    reading,
)
from eclad_rapids.images.decoding_memory import DECODING_LIMIT, room_to_decode
from eclad_rapids.images.model_input import prepare
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.images.transforms import UserTransform
from eclad_rapids.images.windows import Size, Window

NO_STAMP = 0
_CLOCK_TICK_SECONDS = 2  # of the coarsest file systems
_MAX_HEADERS = 2000  # With more files, `decoding_bytes` reads no headers and assumes the worst.


class Decoded(NamedTuple):
    """One image at the model's input size, with the digest that tells if it has changed."""

    pixels: np.ndarray  # as `Preprocessing.resize` gives them
    size: Size  # of the upright image, before resizing
    window: Window
    digest: int  # of the file's bytes, or of the pixels of a Dataset's item


class Batch(NamedTuple):
    """Several decoded images, with each field stacked along its first axis."""

    pixels: torch.Tensor  # (image, y, x, channel)
    digests: np.ndarray
    sizes: np.ndarray
    windows: np.ndarray
    stamps: np.ndarray | None = None  # from `ImageSource.stamp`, taken before reading

    @classmethod
    def of(cls, pixels: torch.Tensor, images: Sequence[tuple[Any, Size, Window, int]]) -> "Batch":
        """Make a batch of pixels that are already stacked and the images' other fields."""
        _, sizes, windows, digests = zip(*images, strict=True)
        return cls(pixels, np.array(digests, np.uint64), np.array(sizes), np.array(windows, float))


@dataclass(frozen=True)
class ImageSource(ABC):
    """A run's images, ordered by name, and first by class if each has exactly one."""

    names: Sequence[str]
    class_names: tuple[str, ...]
    classes: np.ndarray  # each image's position in `class_names`; see also `main_classes`
    preprocessing: Preprocessing
    _: KW_ONLY
    transform: UserTransform | None = None
    numbered: bool = False  # whether the classes' names are the model's outputs
    dataset_labels: Mapping[str, int] | None = None  # of all classes that a Dataset names
    layout_warning: str | None = None  # a warning that the class folders may be a dataset's splits
    digests: np.ndarray | None = None  # if set, an image with another digest is refused
    columns: pd.DataFrame | None = None  # a manifest's, by the images' names
    labels: np.ndarray | None = None  # (image, target), if an image has more than one class
    label_names: tuple[str, ...] = ()  # of those targets, as the data calls them

    def __len__(self) -> int:
        return len(self.names)

    @property
    def is_labelled(self) -> bool:
        return self.labels is not None or any(self.class_names)

    def groups(self, images: slice | Sequence[int]) -> np.ndarray:
        """Say which groups some images belong to, as a boolean (image, target) matrix."""
        return self.classes[images, None] == np.arange(len(self.class_names))

    def manifest_columns(self) -> pd.DataFrame:
        """Return the manifest's other columns, with a row for each image in order."""
        if self.columns is None:
            return pd.DataFrame()
        return self.columns.loc[list(self.names)].reset_index(drop=True)

    @abstractmethod
    def read(self, index: int) -> Decoded: ...

    @abstractmethod
    def picture(self, index: int) -> Image.Image | None:
        """Return an image before any preprocessing, or None if there is only the model's input."""

    def digest(self, index: int) -> int:
        return self.read(index).digest

    def require_unchanged(
        self, indices: Sequence[int], found: np.ndarray, digests: np.ndarray
    ) -> None:
        """Refuse images whose digests, as `found` now, are not those that the run began with."""
        if changed := np.compress(found != digests[list(indices)], indices).tolist():
            raise InputError(
                f"{some_of(self.names[index] for index in changed)} changed during the run. Put "
                "the old content back and run the same command again."
            )

    def read_unchanged(self, index: int) -> Decoded:
        """Read an image, and refuse it if it no longer has its entry in `digests`."""
        decoded = self.read(index)
        if self.digests is not None:
            self.require_unchanged([index], np.array([decoded.digest], np.uint64), self.digests)
        return decoded

    def file_format(self, index: int) -> str:
        """Return how an image was saved, such as "JPEG RGB", or "" if it comes from no file."""
        return ""

    def stamp(self, index: int) -> int:
        """Return a number that is quick to get and changes if the image does, or `NO_STAMP`."""
        return NO_STAMP

    def decoding_bytes(self, threads: int) -> int:
        """Estimate the memory that `threads` threads take to decode, or 0 if it is unknown."""
        return 0

    def subset(self, indices: Sequence[int]) -> Self:
        names = [self.names[index] for index in indices]
        labels = None if self.labels is None else self.labels[list(indices)]
        return replace(self, names=names, classes=self.classes[list(indices)], labels=labels)

    def prepared_by(self, preprocessing: Preprocessing, transform: UserTransform | None) -> Self:
        return replace(self, preprocessing=preprocessing, transform=transform)

    def read_many(self, indices: Sequence[int], device: Device) -> Batch:
        images = list(device.threads.map(self.read, indices))
        batch = Batch.of(stack_pixels([image.pixels for image in images], device), images)
        if self.digests is not None:
            self.require_unchanged(indices, batch.digests, self.digests)
        return batch


def stack_pixels(pixels: Sequence[np.ndarray], device: Device) -> torch.Tensor:
    """Stack images in a host buffer of the device: as uint8 if all are, else as float32."""
    all_uint8 = all(image.dtype == np.uint8 for image in pixels)
    shape = (len(pixels), *pixels[0].shape)
    stacked = device.host_buffer(shape, torch.uint8 if all_uint8 else torch.float32)
    np.stack(pixels, out=stacked.numpy())
    return stacked


@dataclass(frozen=True)
class ImageFiles(ImageSource):
    """Images that are read from files. Their names are paths below `root`."""

    root: Path

    def read(self, index: int) -> Decoded:
        path = self.root / self.names[index]
        with reading(path):
            content = path.read_bytes()
            header = open_header(io.BytesIO(content))
            size = decoding_bytes(header)
        with room_to_decode(size):
            with reading(path):
                picture = decode_pixels(header, self.preprocessing.intensity_range)
            prepared = prepare(picture, self.preprocessing, self.transform, path)
        return Decoded(*prepared, digest(content))

    def picture(self, index: int) -> Image.Image:
        return read_picture(self.root / self.names[index], self.preprocessing.intensity_range)

    def file_format(self, index: int) -> str:
        path = self.root / self.names[index]
        with reading(path), path.open("rb") as file:
            header = open_header(file)
            return f"{header.format} {header.mode}"

    def stamp(self, index: int) -> int:
        path = self.root / self.names[index]
        with reading(path):
            status = path.stat()
        if time.time() - max(status.st_mtime, status.st_ctime) < _CLOCK_TICK_SECONDS:
            return NO_STAMP  # A second change within the same tick would leave no trace.
        facts = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return digest(repr(facts).encode())

    def decoding_bytes(self, threads: int) -> int:
        if len(self) > _MAX_HEADERS:
            return DECODING_LIMIT
        sizes = []
        for name in self.names:
            # A bad file is for `read` to report, which keeps the work done before it.
            with suppress(InputError), reading(name), (self.root / name).open("rb") as file:
                sizes.append(decoding_bytes(open_header(file)))
        return min(sum(sorted(sizes)[-threads:]), DECODING_LIMIT)

    def digest(self, index: int) -> int:
        path = self.root / self.names[index]
        with reading(path):
            return digest(path.read_bytes())
