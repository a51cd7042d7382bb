"""Images from a torch Dataset."""

from __future__ import annotations

import shutil
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from eclad_rapids._formatting import counted
from eclad_rapids._lazy import torch
from eclad_rapids._progress import log, track
from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.sources.decoding import digest, flatten, for_display
from eclad_rapids.sources.preprocessing import FROM_DATASET, Preprocessing
from eclad_rapids.sources.source import Decoded, Prepared, Source, as_picture, prepare
from eclad_rapids.sources.transforms import UserTransform
from eclad_rapids.sources.windows import Size, Window

_SHARE_OF_DISK = 0.25  # of what is free in the folder for temporary files

# Datasets are seldom thread-safe: one that keeps a file open would mix up its items.
_ONE_READER = threading.Lock()
_NO_PAIR = (
    "Item {} of the dataset is not a pair of an image and a label, or an image alone. Wrap the "
    "dataset so that it returns those."
)


class Spool:
    """A temporary file of decoded items, so that those read for their labels are read once.

    It keeps the first that fit. The file has no name, and goes when this object does.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._room = _SHARE_OF_DISK * shutil.disk_usage(tempfile.gettempdir()).free
        self._entries: dict[int, tuple[int, Size, Window]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A worker in another process reads the Dataset itself.

    @property
    def is_full(self) -> bool:
        return self._room < 0

    def put(self, index: int, item: Prepared) -> None:
        """Add an item. All are added before any is read."""
        pixels, size, window = item
        self._entries[index] = self._file.tell(), size, window
        np.save(self._file, pixels)
        self._room -= pixels.nbytes
        if self.is_full:
            log.info("The items after %d are read twice, for lack of room in TMPDIR", index)

    def get(self, index: int) -> Prepared | None:
        if (entry := self._entries.get(index)) is None:
            return None
        with self._lock:
            self._file.seek(entry[0])
            return Prepared(np.load(self._file), *entry[1:])


class ListedLabelError(InputError):
    """The labels that a Dataset lists cannot be relied on, so its items must be read for them."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause  # the message alone, since callers may append advice to the error


class StoredLabelsDifferError(ListedLabelError):
    """The listed labels differ from an existing store's, which may have come from the items."""


@dataclass(frozen=True)
class DatasetImages(Source):
    """The images of a Dataset, with or without labels. Each is named by its index there."""

    dataset: Any
    knows_normalisation: bool = True  # whether the user has said how its tensors were normalised
    use_listed_labels: bool = False  # whether those that it lists may spare reading every item
    reads_all: bool = False  # whether this process reads every image, and so keeps those it meets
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

    def whole(self, index: int, side: int = 0) -> np.ndarray | None:
        if self.digests is not None and self.digest(index) != self.digests[index]:
            name = self.names[index]
            raise InputError(f"Item {name} has changed since the run. Pass the same data.")
        picture = self.picture(index)
        return None if picture is None else for_display(flatten(picture), self.preprocessing)

    def ready_for(self, preprocessing: Preprocessing, transform: UserTransform | None) -> Source:
        """Check the items, and find their labels."""
        dataset = self.dataset
        first, first_label = _item(dataset, 0)
        if (picture := as_picture(first)) is None:
            if transform is not None:
                raise InputError("The dataset already gives float tensors. Leave `transform` out.")
            note = None if self.knows_normalisation else FROM_DATASET
            preprocessing = replace(preprocessing, size=tuple(first.shape[1:]), transform=note)
        elif transform is not None:
            preprocessing = replace(preprocessing, size=transform.output_size(picture))
        preprocessing = preprocessing.checked()
        # Random augmentation may leave an image as it is, so one repeat would not be enough.
        pixels, *again = (
            prepare(_item(dataset, 0)[0], preprocessing, transform, "item 0").pixels
            for _ in range(9)
        )
        if not all(np.array_equal(pixels, other, equal_nan=True) for other in again):
            raise InputError(
                "The dataset gives another image each time item 0 is read. "
                "Use the evaluation transform, without random augmentation."
            )
        return _with_labels(self.prepared_by(preprocessing, transform), first_label)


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
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    return dataset


def _named_labels(dataset: Any) -> dict[str, int] | None:
    """Return each class's label, if the dataset names them as torchvision's do."""
    dataset = innermost(dataset)
    if getattr(dataset, "target_transform", None) is not None:
        return None
    if isinstance(dataset, torch.utils.data.ConcatDataset):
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


def _refuse_conflicting_parts(dataset: torch.utils.data.ConcatDataset[Any]) -> None:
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
    if isinstance(dataset, torch.utils.data.Subset):
        whole = _listed_labels(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    if isinstance(dataset, torch.utils.data.ConcatDataset):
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


def _with_labels(images: DatasetImages, first_label: Any) -> DatasetImages:
    """Return a Dataset's images with their labels.

    Whole numbers are classes, by which the images are ordered. Other numbers become the `labels`.
    Items with no label, or with one such as a mask or boxes, stay in a class with an empty name.
    """
    if (numbers := _numbers_in(first_label)) is None:
        if isinstance(first_label, str):
            raise InputError(f"The dataset's label {first_label!r} is text. Give a number for it.")
        return images
    dataset = images.dataset
    labels = listed = _spot_checked_labels(dataset) if images.use_listed_labels else None
    if labels is None:
        images = replace(images, spool=Spool() if images.reads_all else None)
        rows = _read_labels(images, len(numbers))
        if len(numbers) > 1 or (rows % 1).any():
            return replace(images, labels=rows, label_names=_label_names(dataset, len(numbers)))
        labels = rows[:, 0].astype(int)
    present, classes = np.unique(labels, return_inverse=True)
    known = _named_labels(dataset)
    class_names = _class_names(present.tolist(), known)
    return replace(
        images,
        class_names=class_names,
        classes=classes,
        listed_labels=listed,
        numbered=known is None,
        dataset_labels=known and known | dict(zip(class_names, present.tolist(), strict=True)),
    ).subset(np.argsort(labels, kind="stable").tolist())
