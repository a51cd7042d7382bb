"""Images from a torch Dataset."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from eclad_rapids._formatting import counted
from eclad_rapids._progress import track
from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.images.decoding import digest
from eclad_rapids.images.model_input import as_picture, prepare
from eclad_rapids.images.preprocessing import FROM_DATASET, Preprocessing
from eclad_rapids.images.sources import Decoded, ImageSource
from eclad_rapids.images.spool import Spool
from eclad_rapids.images.transforms import UserTransform

# Datasets are seldom thread-safe: one that keeps a file open would mix up its items.
_ONE_READER = threading.Lock()
_NO_PAIR = (
    "Item {} of the dataset is not a pair of an image and a label, or an image alone. Wrap the "
    "dataset so that it returns those."
)


class ListedLabelError(InputError):
    """The labels that a Dataset lists cannot be relied on, so its items must be read for them."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause  # the message alone, since callers may append advice to the error


class StoredLabelsDifferError(ListedLabelError):
    """The listed labels differ from an existing store's, which may have come from the items."""


@dataclass(frozen=True)
class DatasetImages(ImageSource):
    """The images of a Dataset, with or without labels. Each is named by its index there."""

    dataset: Any
    listed_labels: np.ndarray | None = None  # by the dataset's own index, and yet to be checked
    spool: Spool | None = None  # of the items that were read for their labels

    def read(self, index: int) -> Decoded:
        name = self.names[index]
        if self.spool is not None and (prepared := self.spool.get(int(name))) is not None:
            return Decoded(*prepared, digest(prepared[0].tobytes()))
        with _ONE_READER:
            image, label = _item(self.dataset, int(name))
        if self.listed_labels is not None and not _is_label(label, self.listed_labels[int(name)]):
            raise ListedLabelError(f"Item {name} has another label than the dataset lists for it.")
        fresh = prepare(image, self.preprocessing, self.transform, f"item {name}")
        return Decoded(*fresh, digest(fresh.pixels.tobytes()))

    def prepared_by(self, preprocessing: Preprocessing, transform: UserTransform | None) -> Self:
        return replace(super().prepared_by(preprocessing, transform), spool=None)

    def picture(self, index: int) -> Image.Image | None:
        with _ONE_READER:
            return as_picture(_item(self.dataset, int(self.names[index]))[0])


def _item(dataset: Any, index: int) -> tuple[Any, Any]:
    """Return an item's image, and its label or None."""
    try:
        item = dataset[index]
    except OSError as error:
        raise InputError(
            f"Cannot read item {index} of the dataset: {first_line(error)}. Repair or remove it."
        ) from error
    except (TypeError, KeyError) as error:
        raise InputError(_NO_PAIR.format(index)) from error
    if isinstance(item, Mapping):
        raise InputError(_NO_PAIR.format(index))
    image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
    return image, label


def _numbers_in(label: Any) -> np.ndarray | None:
    """Return a label that is a number or a row of them as a row, and None for any other."""
    if label is None or isinstance(label, Mapping | Image.Image):
        return None
    try:
        values = np.array(label.tolist() if hasattr(label, "tolist") else label, float)
    except (TypeError, ValueError):
        return None
    return values.ravel() if values.size and values.squeeze().ndim < 2 else None


def _is_label(label: Any, number: int) -> bool:
    return np.array_equal(_numbers_in(label), [number])  # type: ignore[arg-type]


def _read_labels(images: DatasetImages, width: int) -> np.ndarray:
    """Read every item's label, as (item, number). The images go into the spool, if there is one."""
    dataset, spool = images.dataset, images.spool
    labels = np.empty((len(dataset), width))
    for index in track(range(len(dataset)), "Reading labels", len(dataset)):
        image, label = _item(dataset, index)
        if spool is not None and not spool.is_full:
            with suppress(InputError):  # The run reads that item again, and reports or skips it.
                spool.put(index, prepare(image, images.preprocessing, images.transform, ""))
        numbers = _numbers_in(label)
        if numbers is None or len(numbers) != width or not np.isfinite(numbers).all():
            raise InputError(
                f"Item {index} of the dataset does not have a label of {counted(width, 'number')}, "
                "all finite, as the first has. Correct it, or leave it out."
            )
        labels[index] = numbers
    return labels


def _label_names(dataset: Any, width: int) -> tuple[str, ...]:
    """Name the numbers of a label as the dataset's `classes` do, or else by their outputs."""
    named = _named_labels(dataset) or {}
    if sorted(named.values()) == list(range(width)):
        return tuple(sorted(named, key=named.__getitem__))
    return ("output",) if width == 1 else tuple(f"output {k}" for k in range(width))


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
    return labels if all(_is_label(_item(dataset, i)[1], labels[i]) for i in firsts) else None


def open_dataset(
    dataset: Any,
    preprocessing: Preprocessing,
    transform: UserTransform | None,
    *,
    knows_normalisation: bool,
    use_listed_labels: bool,
    reads_all: bool = False,
) -> DatasetImages:
    """Check a Dataset, find its labels, and return its images.

    Whole numbers are classes, by which the images are ordered. Other numbers become the `labels`.
    Items with no label, or with one such as a mask or boxes, are in a class with an empty name.
    `reads_all` says that this process will read every image, so those that it meets are kept.
    """
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise InputError(
            "The data must be a folder, or a Dataset that has a length and at least one item. "
            f"This {type(dataset).__name__} is neither. For a DataLoader, pass its .dataset."
        )
    first, first_label = _item(dataset, 0)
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
    indices, nowhere = [str(i) for i in range(len(dataset))], np.zeros(len(dataset), int)
    unlabelled = DatasetImages(indices, ("",), nowhere, preprocessing, dataset, transform=transform)
    if (numbers := _numbers_in(first_label)) is None:
        if isinstance(first_label, str):
            raise InputError(f"The dataset's label {first_label!r} is text. Give a number for it.")
        return unlabelled
    listed = _spot_checked_labels(dataset) if use_listed_labels else None
    labels = listed
    if labels is None:
        unlabelled = replace(unlabelled, spool=Spool() if reads_all else None)
        rows = _read_labels(unlabelled, len(numbers))
        if len(numbers) > 1 or (rows % 1).any():
            return replace(unlabelled, labels=rows, label_names=_label_names(dataset, len(numbers)))
        labels = rows[:, 0].astype(int)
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
        unlabelled.spool,
        transform=transform,
        numbered=known is None,
        dataset_labels=dataset_labels,
    )
