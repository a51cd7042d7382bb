"""What every source of images offers, and how an image in memory becomes the model's pixels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from PIL import Image

from eclad_rapids._lazy import torch
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.decoding import (
    flatten,
    reading,
)
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.sources.transforms import UserTransform
from eclad_rapids.sources.windows import Size, Window

if TYPE_CHECKING:
    from eclad_rapids.backend.device import Device
    from eclad_rapids.sources.boxes.annotations import Annotations

NO_STAMP = 0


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
    stamps: np.ndarray | None = None  # from `Source.stamp`, taken before reading

    @classmethod
    def of(cls, pixels: torch.Tensor, images: Sequence[tuple[Any, Size, Window, int]]) -> Batch:
        """Make a batch of pixels that are already stacked and the images' other fields."""
        _, sizes, windows, digests = zip(*images, strict=True)
        return cls(pixels, np.array(digests, np.uint64), np.array(sizes), np.array(windows, float))


@dataclass(frozen=True)
class Source(ABC):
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
    listed_labels: np.ndarray | None = None  # a Dataset's, by its own index and yet to be checked
    annotations: Annotations | None = None  # the boxes, if the labels come from those

    def __len__(self) -> int:
        return len(self.names)

    @property
    def is_labelled(self) -> bool:
        return self.labels is not None or any(self.class_names)

    @property
    def location(self) -> str | None:
        """Where the names start, as a store records it. None if only Python holds the images."""
        return None

    @property
    def are_model_inputs(self) -> bool:
        """Whether all are float tensors that were given one by one, and need no preprocessing."""
        return False

    def alone(self, index: int) -> Source | None:
        """Return an image as a source that can read it again later, or None if none can."""
        return self.subset([index])

    def address(self, index: int) -> str:
        """Return what another program would open an image by."""
        return f"item {self.names[index]}"

    def exists(self, index: int) -> bool:
        return True

    def require_all(self, indices: Iterable[int]) -> None:
        """Refuse data that lacks some of a run's images."""
        if missing := [self.names[index] for index in indices if not self.exists(index)]:
            raise InputError(
                f"{self.location} lacks {some_of(missing, 3)}. Give the run's images with --data."
            )

    @abstractmethod
    def ready_for(self, preprocessing: Preprocessing, transform: UserTransform | None) -> Source:
        """Return a newly opened source with its preprocessing, whose size a transform may set."""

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

    @abstractmethod
    def whole(self, index: int, side: int = 0) -> np.ndarray | None:
        """Return all of an image for a page, as (y, x, 3) uint8, or None as `picture` does.

        Given a `side`, it may come smaller, down to that. One that has changed is refused.
        """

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

    def transparent_example(self) -> str | None:
        """Name an image with transparent parts, if a quick look at a few finds one."""
        return None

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
