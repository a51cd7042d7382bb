"""Images from a torch Dataset."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from eclad_rapids._progress import track
from eclad_rapids.errors import InputError
from eclad_rapids.images.decoding import digest
from eclad_rapids.images.preparing import as_picture, prepare
from eclad_rapids.images.preprocessing import FROM_DATASET, Preprocessing
from eclad_rapids.images.sources import Decoded, ImageSource
from eclad_rapids.images.transforms import OwnTransform

# Datasets are written for processes. In threads, one with a file handle would mix its items up.
_ONE_READER = threading.Lock()


@dataclass(frozen=True)
class DatasetImages(ImageSource):
    """Items of (image, label). An image's name is its index in the dataset."""

    dataset: Any

    def read(self, index: int) -> Decoded:
        name = self.names[index]
        with _ONE_READER:
            image = self.dataset[int(name)][0]
        prepared = prepare(image, self.preprocessing, self.transform, f"item {name}")
        return Decoded(*prepared, digest(prepared.pixels.tobytes()))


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


def open_dataset(
    dataset: Any,
    preprocessing: Preprocessing,
    transform: OwnTransform | None,
    *,
    knows_normalisation: bool,
) -> DatasetImages:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise InputError(
            "The data must be a folder, or a Dataset that has a length and at least one item. "
            f"This {type(dataset).__name__} is neither. For a DataLoader, pass its .dataset."
        )
    first, _ = _item(dataset, 0)
    if as_picture(first) is None:
        if transform is not None:
            raise InputError("The dataset already gives float tensors. Leave `transform` out.")
        note = None if knows_normalisation else FROM_DATASET
        preprocessing = replace(preprocessing, size=tuple(first.shape[1:]), transform=note)
    pixels, *again = (
        prepare(_item(dataset, 0)[0], preprocessing, transform, "item 0").pixels for _ in range(9)
    )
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
    names = [str(i) for i in order]
    return DatasetImages(
        names,
        class_names,
        classes,
        preprocessing,
        dataset,
        transform=transform,
        numbered=known is None,
    )
