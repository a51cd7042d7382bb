"""Images from a torch Dataset."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from eclad_rapids._progress import track
from eclad_rapids.errors import InputError
from eclad_rapids.images.decoding import digest, flatten, reading
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.images.sources import Decoded, ImageSource

# Datasets are written for processes. In threads, one with a file handle would mix its items up.
_ONE_READER = threading.Lock()


def as_picture(image: Any) -> Image.Image | None:
    """Raw images as a picture; None for a float tensor, which is taken as the model's input."""
    if isinstance(image, Image.Image):
        return flatten(image)
    if isinstance(image, torch.Tensor) and image.ndim == 3 and len(image) in (1, 3):
        if image.is_floating_point():
            return None
        image = image.permute(1, 2, 0).squeeze(2).cpu().numpy()
    is_raw = isinstance(image, np.ndarray) and image.dtype == np.uint8
    if is_raw and (image.ndim == 2 or image.shape[2:] in ((3,), (4,))):
        return flatten(Image.fromarray(image))
    shape = f" {tuple(image.shape)} {image.dtype}" if hasattr(image, "shape") else ""
    raise InputError(
        f"Cannot use a {type(image).__name__}{shape} as an image. Give a PIL image, a uint8 "
        "(y, x, channel) array, or a (channel, y, x) tensor with 1 or 3 channels."
    )


def prepare(
    image: Any, preprocessing: Preprocessing, name: str
) -> tuple[np.ndarray, tuple[int, int]]:
    """What `Preprocessing.resize` gives for an image in memory, and the image's own size."""
    if (picture := as_picture(image)) is not None:
        with reading(name):
            return preprocessing.resize(picture), picture.size[::-1]
    expected = (preprocessing.channels, *preprocessing.size)
    if tuple(image.shape) != expected:
        raise InputError(
            f"The tensor of {name} has shape {tuple(image.shape)}, but the run's input is "
            f"{expected}. Resize every image to that in your transform."
        )
    # Undoing the normalisation lets every source share one path to the model and the report.
    inputs = image.detach().cpu().permute(1, 2, 0).double().numpy()
    pixels = (inputs * preprocessing.std + preprocessing.mean) * 255
    return pixels.astype(np.float32), preprocessing.size


@dataclass(frozen=True)
class DatasetImages(ImageSource):
    """Items of (image, label). An image's name is its index in the dataset."""

    dataset: Any

    def read(self, index: int) -> Decoded:
        name = self.names[index]
        with _ONE_READER:
            image = self.dataset[int(name)][0]
        pixels, size = prepare(image, self.preprocessing, f"item {name}")
        return Decoded(pixels, digest(pixels.tobytes()), size)


def _item(dataset: Any, index: int) -> tuple[Any, int]:
    item = dataset[index]
    try:
        return item[0], int(item[1])
    except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
        raise InputError(
            f"Item {index} of the dataset is not a pair of an image and an integer label. "
            "Wrap the dataset so that it returns such pairs."
        ) from error


def class_names_of(dataset: Any) -> Sequence[str] | None:
    """The names that torchvision's convention gives to the labels, if the dataset follows it."""
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    if getattr(dataset, "target_transform", None) is not None:
        return None
    return getattr(dataset, "classes", None)


def open_dataset(dataset: Any, preprocessing: Preprocessing) -> DatasetImages:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise InputError(
            "The data must be a folder, or a Dataset that has a length and at least one item. "
            f"This {type(dataset).__name__} is neither. For a DataLoader, pass its .dataset."
        )
    first, _ = _item(dataset, 0)
    if as_picture(first) is None:
        preprocessing = replace(preprocessing, size=tuple(first.shape[1:]))
    again = (prepare(_item(dataset, 0)[0], preprocessing, "item 0")[0] for _ in range(8))
    pixels, _ = prepare(first, preprocessing, "item 0")
    if not all(np.array_equal(pixels, other, equal_nan=True) for other in again):
        raise InputError(
            "The dataset gives another image each time item 0 is read. "
            "Use the evaluation transform, without random augmentation."
        )
    indices = track(range(len(dataset)), "Reading labels", len(dataset))
    labels = np.array([_item(dataset, index)[1] for index in indices])
    order = np.argsort(labels, kind="stable")
    present, classes = np.unique(labels[order], return_inverse=True)
    known = class_names_of(dataset)
    class_names = tuple(str(label if known is None else known[label]) for label in present)
    return DatasetImages([str(i) for i in order], class_names, classes, preprocessing, dataset)
