"""Opening whatever a user gives as data, as the `Source` that can read it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids._files import StrPath, is_path
from eclad_rapids._lazy import torch
from eclad_rapids._progress import log
from eclad_rapids._remote import RemotePath, as_path
from eclad_rapids.errors import InputError
from eclad_rapids.sources.archives import Archive, ArchivedImages
from eclad_rapids.sources.boxes.formats import annotated_images, annotations_at
from eclad_rapids.sources.datasets import DatasetImages
from eclad_rapids.sources.file_names import files_below, is_image_name
from eclad_rapids.sources.files import ImageFiles, LooseImages
from eclad_rapids.sources.folders import find_class_folders, find_images, list_images
from eclad_rapids.sources.manifests import archived_images, is_manifest, read_manifest
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.sources.shards import Shards
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.tiles import Tiles, image_names


def open_source(
    data: Any,
    pattern: str | None = None,
    *,
    labelled: bool = True,
    kind: str = "class",
    targets: Sequence[str] = (),
    **for_dataset: bool,
) -> Source:
    """List the images of any data that is a path, a URL or a Dataset.

    `ready_for` then prepares them. `labelled` refuses files without a label, which messages call a
    `kind`. `targets` names a table's columns of labels. `for_dataset` are fields of
    `DatasetImages`.
    """
    if not is_path(data):
        return _open_dataset(data, pattern, targets, for_dataset)
    if is_manifest(path := _freshly_listed(data)):
        return read_manifest(path, pattern, labelled, targets)
    if (archive := _archive_at(path)) is not None:
        return archived_images(archive, pattern, labelled, targets)
    if targets:
        raise InputError(
            f"--targets names a manifest's columns, and {path} is no CSV file. Drop it."
        )
    if (annotations := annotations_at(path)) is not None:
        return annotated_images(annotations, pattern)
    return find_class_folders(path, pattern, kind) if labelled else find_images(path, pattern)


def _freshly_listed(data: StrPath) -> Path:
    if isinstance(path := as_path(data), RemotePath):
        path.forget_listings()
    return path


def _archive_at(path: Path) -> Archive | None:
    """Return the shards or tables that a path names, or that a folder without images holds."""
    if path.is_dir():
        suffixes = set()
        for name in files_below(path):
            if is_image_name(name):
                return None
            suffixes.add(name.rpartition(".")[2])
        kinds = [kind for kind in ("tar", "parquet") if kind in suffixes]
        return _archive_at(path / f"**.{kinds[0]}") if kinds else None
    if path.name.lower().endswith((".tar.gz", ".tgz")):
        raise InputError(f"{path} is compressed, so no image can be read alone. Run gunzip on it.")
    if path.suffix.lower() == ".parquet":
        from eclad_rapids.sources.parquet import Tables  # It needs an extra.

        return Tables(path.resolve())
    return Shards(path.resolve()) if path.suffix.lower() == ".tar" else None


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
    path, used = _freshly_listed(location if data is None else data), fields["preprocessing"]
    own = fields
    if used.tile:
        names = list(dict.fromkeys(image_names(fields["names"], used)))
        own = {"names": names, "class_names": ("",), "classes": np.zeros(len(names), int)}
        own["preprocessing"] = used
    # A folder that the store names is one of images, and need not be listed to learn that.
    archive = None if data is None and path.is_dir() else _archive_at(path)
    if archive is None:
        images = ImageFiles(root=(path if data is None else root_of(path)).resolve(), **own)
    else:
        images = ArchivedImages(root=archive.location, archive=archive, **own)
    return Tiles(images=images, **fields) if used.tile else images


def root_of(path: Path, pattern: str | None = None) -> Path:
    """Return the folder that the names in a folder, a manifest or annotations start at."""
    if (annotations := annotations_at(path)) is not None:
        return annotated_images(annotations, pattern).root
    return read_manifest(path, pattern, False, ()).root if is_manifest(path) else path


def _is_dataset(path: Path) -> bool:
    """Say whether a path is a URL, an archive or a file of annotations."""
    is_file = not path.is_dir()
    return isinstance(path, RemotePath) or bool(
        _archive_at(path) or (is_file and annotations_at(path))
    )


def loose_images(images: Any, pattern: str | None = None) -> ImageFiles:
    """List the files, folders, manifests and images in memory that `explain` takes.

    Files are named by their path below the folder that holds them all, other images by position.
    """
    only = images[0] if isinstance(images, list | tuple) and len(images) == 1 else images
    if is_path(only) and _is_dataset(as_path(only)):
        listed = open_source(only, pattern, labelled=False)
        assert isinstance(listed, ImageFiles)
        return listed
    is_batch = isinstance(images, torch.Tensor | np.ndarray) and images.ndim == 4
    is_collection = is_batch or isinstance(images, list | tuple | Iterator)
    found: list[Any] = []
    roots, is_listed = [], False
    for item in images if is_collection else [images]:
        if not is_path(item):
            found.append(item)
            continue
        if _is_dataset(as_path(item)):
            raise InputError(
                f"{as_path(item)} cannot be explained along with others. Give it alone."
            )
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
