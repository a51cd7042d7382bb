"""Telling which format of annotations a path has, and listing its images with their labels."""

import os
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from eclad_rapids._progress import log
from eclad_rapids._remote import as_path
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.boxes import coco, voc, yolo
from eclad_rapids.sources.boxes.annotations import Annotations
from eclad_rapids.sources.file_names import files_below, matches, report_pattern
from eclad_rapids.sources.files import ImageFiles, image_files

_FIRST_FILES = 20  # by which a folder is known, since a few may be caches
_READERS = {".yaml": yolo.read, ".yml": yolo.read, ".json": coco.read, ".xml": voc.read}


def annotations_at(path: Path) -> Path | None:
    """Return what `read_annotations` takes, if a path is such a file or has such a layout."""

    def holds(name: str, suffix: str) -> bool:
        folder = path / name
        return folder.is_dir() and any(
            x.endswith(suffix) for x in islice(files_below(folder), _FIRST_FILES)
        )

    if not path.is_dir():
        return path if path.suffix.lower() in _READERS else None
    if holds("labels", ".txt") and (path / "images").is_dir():
        return path / "data.yaml" if (path / "data.yaml").is_file() else path
    if (path / "data.yaml").is_file() and holds("train/labels", ".txt"):
        return path / "data.yaml"
    return next(
        (path / x / "*.xml" for x in ("Annotations", "annotations") if holds(x, ".xml")), None
    )


def read_annotations(path: Path) -> Annotations:
    found = (yolo.read if path.is_dir() else _READERS[path.suffix.lower()])(path.resolve())
    if not any(len(each.boxes) for each in found.images.values()):
        raise InputError(f"{path} has no box for any image. Check that its labels are in place.")
    return found


def annotated_images(path: Path, pattern: str | None) -> ImageFiles:
    """List a dataset's images. An image has the label of each class that it has a box of."""
    annotations = read_annotations(path)
    assert annotations.locate is not None
    listed = zip(
        annotations.locate([*annotations.images]), annotations.images.values(), strict=True
    )
    by_file = {as_path(os.path.normpath(f)): x for f, x in listed if matches(f.as_posix(), pattern)}
    report_pattern(pattern, len(by_file), len(annotations.images))
    if not by_file:
        raise InputError(f"{path} lists no images that match --pattern {pattern!r}. Change that.")
    if missing := [file for file in by_file if not file.is_file()]:
        raise InputError(f"{path} lists {some_of(missing, 3)}, which do not exist. Add them.")
    root = as_path(os.path.commonpath({file.parent for file in by_file}))
    by_name = {file.relative_to(root).as_posix(): each for file, each in by_file.items()}
    images = image_files(root, list(by_name), [""] * len(by_name))
    scored = [by_name[name].boxes[by_name[name].boxes[:, 5] == 0, 4] for name in images.names]
    used = set(np.concatenate(scored).tolist())
    numbers = {name: k for k, name in annotations.class_names.items() if k in used}
    if unused := [name for name in annotations.class_names.values() if name not in numbers]:
        log.warning("No image has a box of %s, so those classes are left out.", some_of(unused))
    columns = pd.DataFrame({"split": {name: "".join(x.splits[:1]) for name, x in by_name.items()}})
    warning = None
    if repeated := [name for name, each in by_name.items() if each.splits[1:]]:
        warning = (
            f"{len(repeated):,} images, such as {repeated[0]}, are listed in several splits, and "
            "are counted in the first. That is a leak, so list each once."
        )
    return replace(
        images,
        labels=np.array([np.isin(list(numbers.values()), own) for own in scored], float),
        layout_warning=warning,
        label_names=tuple(numbers),
        dataset_labels=numbers if annotations.are_outputs else None,
        columns=columns if columns["split"].any() else columns[[]],
        annotations=replace(annotations, images=by_name, locate=None),
    )
