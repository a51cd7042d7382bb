"""Images from a torch Dataset."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from eclad_rapids._progress import track
from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.images.decoding import digest
from eclad_rapids.images.model_input import as_picture, prepare
from eclad_rapids.images.preprocessing import FROM_DATASET, Preprocessing
from eclad_rapids.images.sources import Decoded, ImageSource
from eclad_rapids.images.transforms import UserTransform

# Datasets are seldom thread-safe: one that keeps a file open would mix up its items.
_ONE_READER = threading.Lock()


class ListedLabelError(InputError):
    """The labels that a Dataset lists cannot be relied on, so its items must be read for them."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause  # the message alone, since callers may append advice to the error


class StoredLabelsDifferError(ListedLabelError):
    """The listed labels differ from an existing store's, which may have come from the items."""


@dataclass(frozen=True)
class DatasetImages(ImageSource):
    """The images of a Dataset of (image, label) pairs. Each is named by its index there."""

    dataset: Any
    listed_labels: np.ndarray | None = None  # by the dataset's own index, and yet to be checked

    def read(self, index: int) -> Decoded:
        name = self.names[index]
        with _ONE_READER:
            image, label = _item(self.dataset, int(name))
        if self.listed_labels is not None and label != self.listed_labels[int(name)]:
            raise ListedLabelError(f"Item {name} has another label than the dataset lists for it.")
        prepared = prepare(image, self.preprocessing, self.transform, f"item {name}")
        return Decoded(*prepared, digest(prepared.pixels.tobytes()))

    def picture(self, index: int) -> Image.Image | None:
        with _ONE_READER:
            return as_picture(_item(self.dataset, int(self.names[index]))[0])


def _item(dataset: Any, index: int) -> tuple[Any, int]:
    """Return an item's image and its label, which must be a whole number."""
    try:
        item = dataset[index]
    except OSError as error:
        raise InputError(
            f"Cannot read item {index} of the dataset: {first_line(error)}. Repair or remove it."
        ) from error
    try:
        image, label = item[0], float(item[1].item() if hasattr(item[1], "item") else item[1])
    except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
        raise InputError(
            f"Item {index} of the dataset is not a pair of an image and an integer label. "
            "Wrap the dataset so that it returns such pairs."
        ) from error
    if not label.is_integer():
        raise InputError(
            f"Item {index} of the dataset has the label {label:g}, and only a whole number can be "
            "a class. Regression targets and soft labels cannot be explained. Give each image "
            "its class."
        )
    return image, int(label)


def innermost(dataset: Any) -> Any:
    """Return the dataset inside any Subset wrappers."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def _named_labels(dataset: Any) -> dict[str, int] | None:
    """Return each class's label, if the dataset names them as torchvision's do."""
    dataset = innermost(dataset)
    if getattr(dataset, "target_transform", None) is not None:
        return None
    if isinstance(dataset, ConcatDataset):
        _refuse_conflicting_parts(dataset)
    classes, mapping = (getattr(dataset, name, None) for name in ("classes", "class_to_idx"))
    if isinstance(classes, Mapping):
        is_by_name = all(isinstance(key, str) for key in classes)
        mapping = classes if is_by_name else {name: label for label, name in classes.items()}
    listed = list(classes) if isinstance(classes, Iterable) else []
    # ImageNet's `classes` are tuples of synonyms, and its mapping has an entry for each synonym.
    if isinstance(mapping, Mapping) and not any(isinstance(name, tuple) for name in listed):
        return {str(name): int(label) for name, label in mapping.items()}
    uses = Counter(map(str, listed))
    # With repeats and one entry per item, `classes` holds the items' labels and not class names.
    if not listed or len(uses) < len(listed) == len(dataset):
        return None
    return {
        str(name) if uses[str(name)] == 1 else f"{name} ({label})": label
        for label, name in enumerate(listed)
    }


def _refuse_conflicting_parts(dataset: ConcatDataset[Any]) -> None:
    """Refuse a ConcatDataset whose parts give one class different labels."""
    labels: dict[str, int] = {}
    for part in dataset.datasets:
        for name, label in (_named_labels(part) or {}).items():
            if labels.setdefault(name, label) != label:
                raise InputError(
                    f"The parts of the ConcatDataset number their classes differently: {name} is "
                    f"{labels[name]} in one and {label} in another. Give each part the same class "
                    "folders, or list all images in a manifest."
                )


def _class_names(present: Sequence[int], named: Mapping[str, int] | None) -> tuple[str, ...]:
    """Return the name of each label in `present`, or its number if the classes have no names."""
    if named is None:
        return tuple(map(str, present))
    names: dict[int, str] = {}
    for name, label in named.items():  # Several folders may be merged into one class.
        names[label] = f"{names[label]}+{name}" if label in names else name
    if unnamed := [label for label in present if label not in names]:
        raise InputError(
            f"The dataset gives the labels {some_of(unnamed)}, which its classes or class_to_idx "
            "do not name. Make them agree, or leave those items out."
        )
    return tuple(names[label] for label in present)


def _listed_labels(dataset: Any) -> np.ndarray | None:
    """Return the labels that the dataset holds beside its items, as torchvision's do."""
    if isinstance(dataset, Subset):
        whole = _listed_labels(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        parts = [part for part in map(_listed_labels, dataset.datasets) if part is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    listed = getattr(dataset, "targets", getattr(dataset, "labels", None))
    if listed is None or getattr(dataset, "target_transform", None) is not None:
        return None
    try:
        labels = np.asarray(listed)
    except (TypeError, ValueError):  # The attribute holds something other than labels.
        return None
    return labels if labels.shape == (len(dataset),) and labels.dtype.kind in "iu" else None


def _spot_checked_labels(dataset: Any) -> np.ndarray | None:
    """Return the listed labels if each class's first item agrees. `read` checks the rest."""
    labels = _listed_labels(dataset)
    if labels is None:
        return None
    firsts = np.unique(labels, return_index=True)[1].tolist()
    return labels if all(_item(dataset, i)[1] == labels[i] for i in firsts) else None


def open_dataset(
    dataset: Any,
    preprocessing: Preprocessing,
    transform: UserTransform | None,
    *,
    knows_normalisation: bool,
    use_listed_labels: bool,
) -> DatasetImages:
    """Check a Dataset, find its labels, and return its images ordered by class."""
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise InputError(
            "The data must be a folder, or a Dataset that has a length and at least one item. "
            f"This {type(dataset).__name__} is neither. For a DataLoader, pass its .dataset."
        )
    first, _ = _item(dataset, 0)
    if (picture := as_picture(first)) is None:
        if transform is not None:
            raise InputError("The dataset already gives float tensors. Leave `transform` out.")
        note = None if knows_normalisation else FROM_DATASET
        preprocessing = replace(preprocessing, size=tuple(first.shape[1:]), transform=note)
    elif transform is not None:
        preprocessing = replace(preprocessing, size=transform.output_size(picture))
    preprocessing = preprocessing.checked()
    # Random augmentation may leave an image as it is, so one repeat would not be enough.
    pixels, *again = (
        prepare(_item(dataset, 0)[0], preprocessing, transform, "item 0").pixels for _ in range(9)
    )
    if not all(np.array_equal(pixels, other, equal_nan=True) for other in again):
        raise InputError(
            "The dataset gives another image each time item 0 is read. "
            "Use the evaluation transform, without random augmentation."
        )
    listed = _spot_checked_labels(dataset) if use_listed_labels else None
    labels = listed
    if labels is None:
        indices = track(range(len(dataset)), "Reading labels", len(dataset))
        labels = np.array([_item(dataset, index)[1] for index in indices])
    order = np.argsort(labels, kind="stable")
    present, classes = np.unique(labels[order], return_inverse=True)
    known = _named_labels(dataset)
    class_names = _class_names(present.tolist(), known)
    dataset_labels = known
    if known:
        dataset_labels = known | dict(zip(class_names, present.tolist(), strict=True))
    names = [str(i) for i in order]
    return DatasetImages(
        names,
        class_names,
        classes,
        preprocessing,
        dataset,
        listed,
        transform=transform,
        numbered=known is None,
        dataset_labels=dataset_labels,
    )
