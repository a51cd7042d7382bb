"""Turning a user's model and data into checked inputs, before anything is written."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.images.datasets import class_names_of, open_dataset
from eclad_rapids.images.folders import find_class_folders
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.images.selection import at_most_per_class, without_unreadable
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.methods.settings import MAX_CLASSES
from eclad_rapids.models.classes import match_outputs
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


def open_inputs(source: ModelSource, data: Any, options: DataOptions) -> Inputs:
    # The folder comes first, so that a typing error is not reported after a download.
    found = (
        find_class_folders(Path(data), Preprocessing(), options.pattern) if is_path(data) else None
    )
    module, card = source.load()
    preprocessing = preprocessing_of(module).overridden(
        options.size, options.mean, options.std, options.intensity_range
    )
    class_map = options.class_map
    if found is not None:
        images: ImageSource = found.prepared_by(preprocessing)
    else:
        if options.pattern is not None:
            raise InputError("`pattern` chooses among files, and has no meaning for a Dataset.")
        images = open_dataset(data, preprocessing)
        if class_map is None and class_names_of(data) is None:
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
