"""Opening whatever a user gives as data, as the `Source` that can read it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids._files import is_path
from eclad_rapids._lazy import torch
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.sources.datasets import DatasetImages
from eclad_rapids.sources.files import ImageFiles, LooseImages
from eclad_rapids.sources.folders import find_class_folders, find_images, list_images
from eclad_rapids.sources.manifests import is_manifest, read_manifest
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.sources.source import Source


def open_source(
    data: Any,
    pattern: str | None = None,
    *,
    labelled: bool = True,
    kind: str = "class",
    targets: Sequence[str] = (),
    **for_dataset: bool,
) -> Source:
    """List the images of a folder, a manifest or a Dataset. `ready_for` then prepares them.

    `labelled` refuses files without a label, which messages call a `kind`. `targets` names a
    manifest's columns of labels. `for_dataset` are fields of `DatasetImages`.
    """
    if not is_path(data):
        return _open_dataset(data, pattern, targets, for_dataset)
    if is_manifest(path := Path(data)):
        return read_manifest(path, pattern, labelled, targets)
    if targets:
        raise InputError(
            f"--targets names a manifest's columns, and {path} is no CSV file. Drop it."
        )
    return find_class_folders(path, pattern, kind) if labelled else find_images(path, pattern)


def _open_dataset(
    dataset: Any, pattern: str | None, targets: Sequence[str], fields: dict[str, Any]
) -> Source:
    if targets:
        raise InputError("`targets` names a manifest's columns, and has no meaning for a Dataset.")
    if pattern is not None:
        raise InputError("`pattern` chooses among files, and has no meaning for a Dataset.")
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise InputError(
            "The data must be a folder, or a Dataset that has a length and at least one item. "
            f"This {type(dataset).__name__} is neither. For a DataLoader, pass its .dataset."
        )
    names, nowhere = [str(i) for i in range(len(dataset))], np.zeros(len(dataset), int)
    return DatasetImages(names, ("",), nowhere, Preprocessing(), dataset, **fields)


def reopen_source(location: str | None, data: Any, **fields: Any) -> Source:
    """Return the source that a store describes, without reading any image.

    `data` is where the user says that the images are now, or None.
    """
    if location is None:
        if data is None or is_path(data):
            raise InputError("The run was made from a Dataset. In Python, pass it as data=...")
        if len(data) <= max(map(int, fields["names"])):
            raise InputError(f"This Dataset has only {len(data)} items. Pass the run's.")
        return DatasetImages(dataset=data, **fields)
    if not (data is None or is_path(data)):
        raise InputError("The run was made from files. As `data`, give their folder or manifest.")
    return ImageFiles(root=root_of(Path(location if data is None else data)).resolve(), **fields)


def root_of(path: Path, pattern: str | None = None) -> Path:
    """Return the folder that the names in a folder of images or in a manifest start at."""
    return read_manifest(path, pattern, False, ()).root if is_manifest(path) else path


def loose_images(images: Any, pattern: str | None = None) -> LooseImages:
    """List the files, folders, manifests and images in memory that `explain` takes.

    Files are named by their path below the folder that holds them all, other images by position.
    """
    is_batch = isinstance(images, torch.Tensor | np.ndarray) and images.ndim == 4
    is_collection = is_batch or isinstance(images, list | tuple | Iterator)
    found: list[Any] = []
    roots, is_listed = [], False
    for item in images if is_collection else [images]:
        if not is_path(item):
            found.append(item)
            continue
        path = Path(os.path.abspath(item))  # noqa: PTH100, since links should keep their names
        if not path.exists():
            raise InputError(f"{item} does not exist. Give image files, folders or a manifest.")
        root, names = path.parent, [path.name]
        if is_manifest(path):
            listed = read_manifest(path, pattern, False, ())
            root, names = listed.root, list(listed.names)
        elif path.is_dir():
            root, names = path, list_images(path, pattern)
        if not names:
            raise InputError(f"{item} holds no images. Give image files or folders of them.")
        is_listed = is_listed or is_manifest(path) or path.is_dir()
        found += [root / name for name in names]
        roots.append(root)
    if pattern is not None and not is_listed:
        log.warning("--pattern has no effect on images that are given one by one.")
    if not found:
        raise InputError("There are no images to explain. Give at least one.")
    root = Path(os.path.commonpath(roots) if roots else "")
    names = [
        item.relative_to(root).as_posix() if isinstance(item, Path) else str(position)
        for position, item in enumerate(found)
    ]
    in_memory = {str(i): item for i, item in enumerate(found) if not isinstance(item, Path)}
    return LooseImages(names, ("",), np.zeros(len(names), int), Preprocessing(), root, in_memory)
