"""Turning a user's model and data into checked inputs, before anything is written."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from torch import nn

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.images.datasets import class_names_of, open_dataset
from eclad_rapids.images.folders import find_class_folders
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.images.selection import at_most_per_class, without_unreadable
from eclad_rapids.images.sources import ImageFiles, ImageSource
from eclad_rapids.methods.settings import MAX_CLASSES
from eclad_rapids.models.classes import match_outputs
from eclad_rapids.models.detectors import is_detector
from eclad_rapids.models.layers import Trace, trace
from eclad_rapids.models.loading import ModelSource, preprocessing_of
from eclad_rapids.models.weights import ModelCard


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How to read the data. Each field is the option of `extract` with the same name."""

    class_map: Mapping[str, int] | None = None
    pattern: str | None = None
    skip_unreadable: bool = False
    max_per_class: int | None = None
    size: int | Sequence[int] | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    intensity_range: Sequence[float] | None = None
    seed: int = 0

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "DataOptions":
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def applied_to(self, usual: Preprocessing) -> Preprocessing:
        return usual.overridden(self.size, self.mean, self.std, self.intensity_range)


@dataclass(frozen=True)
class Inputs:
    module: nn.Module  # a frozen copy
    card: ModelCard
    trace: Trace
    images: ImageSource
    class_outputs: tuple[int, ...]
    skipped: Sequence[str]


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def find_files(
    path: Path, pattern: str | None, find: Callable[..., ImageFiles] = find_class_folders
) -> ImageFiles:
    """Call this before loading the model, so that a typing error does not wait for a download."""
    return find(path, Preprocessing(), pattern)


def open_images(
    data: Any, files: ImageFiles | None, preprocessing: Preprocessing, options: DataOptions
) -> ImageSource:
    if files is not None:
        return files.prepared_by(preprocessing)
    if options.pattern is not None:
        raise InputError("`pattern` chooses among files, and has no meaning for a Dataset.")
    return open_dataset(data, preprocessing)


def open_inputs(source: ModelSource, data: Any, options: DataOptions) -> Inputs:
    files = find_files(Path(data), options.pattern) if is_path(data) else None
    module, card = source.load()
    if is_detector(module):
        raise InputError(
            "Concepts are extracted from classifiers. For a detector there are "
            "`eclad consistency` and `eclad fairness`."
        )
    images = open_images(data, files, options.applied_to(preprocessing_of(module)), options)
    class_map = options.class_map
    if files is None and class_map is None and class_names_of(data) is None:
        class_map = {label: int(label) for label in images.class_names}
    if len(images.class_names) > MAX_CLASSES:
        raise InputError(f"The limit is {MAX_CLASSES:,} classes. Run on a part of them.")
    traced = trace(module, images.preprocessing)
    outputs = match_outputs(images.class_names, traced.n_outputs, card.class_names, class_map)
    if options.max_per_class is not None:
        images = images.subset(
            at_most_per_class(images.classes, options.max_per_class, options.seed)
        )
    skipped: Sequence[str] = ()
    if options.skip_unreadable:
        images, skipped = without_unreadable(images)
    used = images.preprocessing
    log.info(
        "%d images in %d classes, at %d × %d with mean %s and std %s",
        *(len(images), len(outputs), *used.size, used.mean, used.std),
    )
    return Inputs(module, card, traced, images, outputs, skipped)
