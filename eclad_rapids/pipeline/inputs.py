"""Turning a user's model and data into checked inputs, before anything is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
from torch import nn

from eclad_rapids._files import StrPath
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.execution.kept_images import KeptImages
from eclad_rapids.execution.pools import InProcess, Pool
from eclad_rapids.models import hugging_face, image_processors
from eclad_rapids.models.behaviour import checked_trace, output_warnings
from eclad_rapids.models.classes import IMAGENET_CLASSES
from eclad_rapids.models.files.yolo import SURE_FROM, Yolo
from eclad_rapids.models.loading import ModelSource, SharedModel
from eclad_rapids.models.tracing import Trace
from eclad_rapids.models.weights import ModelCard
from eclad_rapids.options.checks import CheckOptions
from eclad_rapids.options.shared import DataOptions, TaskOptions
from eclad_rapids.pipeline.library_answers import library_warnings
from eclad_rapids.pipeline.preprocessing_choice import assumed_preprocessing, prepared_for
from eclad_rapids.pipeline.provenance import ModelRecord
from eclad_rapids.pipeline.task_choice import (
    count_classes,
    described_task,
    task_and_trace,
    warnings_of_lists,
    without_folder_labels,
)
from eclad_rapids.pipeline.task_classes import classes_of
from eclad_rapids.sources.factory import open_source
from eclad_rapids.sources.folders import UnlabelledError
from eclad_rapids.sources.label_tables import with_means_of
from eclad_rapids.sources.selection import limited_per_class, with_digests
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.tiles import tiled
from eclad_rapids.sources.unused_preprocessing import warn_of_unused_preprocessing
from eclad_rapids.tasks.classification import CLASSIFIER
from eclad_rapids.tasks.logit_location import DETECTIONS
from eclad_rapids.tasks.task import Task, task_named


@dataclass(frozen=True)
class Inputs:
    """Holds a model that has passed its trial run, and the images to give it."""

    source: ModelSource
    module: nn.Module  # a frozen copy
    card: ModelCard
    trace: Trace
    images: Source
    class_outputs: tuple[int, ...] = ()  # the model's output for each class, if labels are used
    warnings: Sequence[str] = ()  # about the model and what it is fed
    skipped: Sequence[str] = ()  # the names of unreadable images
    assumed: str | None = None  # the preprocessing that neither the model nor the user has named
    task: Task = CLASSIFIER
    targets: tuple[str, ...] = ()  # the manifest's columns of labels, if the user has named them
    kept: KeptImages | None = None  # some of the images, which an extraction leaves for an audit

    def model_record(self) -> ModelRecord:
        return ModelRecord.of(self.module, self.card, self.trace)

    def model_for(self, pool: Pool) -> SharedModel:
        """Return the model in the form in which it is sent to a pool's workers."""
        return self.source.for_workers(self.module, same_process=isinstance(pool, InProcess))


def open_inputs(
    model: nn.Module | str | None,
    weights: StrPath | None,
    data: Any,
    options: DataOptions,
    *,
    asked: TaskOptions | None = None,
    masks: CheckOptions | None = None,
    use_listed_labels: bool = False,
) -> Inputs:
    """Load the model, list all the images, and give the model a trial run.

    With `asked`, the task is settled and its classes are matched to the model's outputs. Without,
    the model is taken for a classifier and no labels are needed. `masks` help to read a segmenter.
    """
    # List the images first, so that a mistyped path fails before a model is downloaded.
    listed, unlabelled = list_images(data, options, asked, use_listed_labels)
    if asked is not None and asked.tile and options.size is None and options.transform is None:
        options = replace(options, size=asked.tile)
    source = ModelSource(model, weights)
    module, card = source.load()
    images = prepared_for(module, card, listed, options, is_explained=asked is not None)
    warn_of_unused_preprocessing(options, images)
    if asked is None:
        trace = checked_trace(module, images.preprocessing, count_classes(images))
        warnings = _model_warnings(module, card, trace, images, options)
        return Inputs(source, module, card, trace, images, (), warnings)
    if images.location is None and not images.is_labelled:
        unlabelled = "The Dataset's items have no labels that are numbers."
    name, trace, images = task_and_trace(module, card, images, options, asked, unlabelled, masks)
    if task_named(name).is_spatial:
        has_folders, images = len(images.class_names) > 1, without_folder_labels(images)
        if has_folders and not images.is_labelled:
            log.info("The folders are not taken for labels. A manifest can give those.")
    task = described_task(name, images, options, asked, unlabelled)
    if isinstance(module, Yolo) and task.form == DETECTIONS and asked.min_confidence is None:
        task = replace(task, min_confidence=SURE_FROM)
    warnings = _model_warnings(module, card, trace, images, options)
    task, images, outputs = classes_of(task, images, card, trace, options, asked)
    warnings += library_warnings(module, trace, images, options)
    if task.has_accuracy and asked.task is None and not options.class_map:
        warnings += warnings_of_lists(images, card)
    if images.layout_warning is not None:
        warnings.append(images.layout_warning)
    assumed = assumed_preprocessing(module, card, images, options)
    if asked.tile:
        task, images = _as_tiles(task, images, asked.tile, options)
    about: dict[str, Any] = {"assumed": assumed, "task": task, "targets": asked.target_columns}
    return Inputs(source, module, card, trace, images, outputs, warnings, **about)


def _as_tiles(task: Task, images: Source, side: int, options: DataOptions) -> tuple[Task, Source]:
    if task.gives == "features":
        raise InputError("--tile needs a model that gives answers, and no embedding. Drop it.")
    if task.is_labelled and images.annotations is None:
        log.info("An image's label need not hold for each tile, so the model's answers group those")
        task = replace(task, is_labelled=False)
    images = images.prepared_by(replace(images.preprocessing, tile=side), images.transform)
    return task, tiled(images, skip_unreadable=options.skip_unreadable)


def list_images(
    data: Any, options: DataOptions, asked: TaskOptions | None, use_listed_labels: bool
) -> tuple[Source, str]:
    """Find the images and any labels. Also say why some or all have no label, if that is so."""
    opened = partial(
        open_source,
        data,
        options.pattern,
        targets=() if asked is None else asked.target_columns,
        knows_normalisation=options.mean is not None and options.std is not None,
        use_listed_labels=use_listed_labels,
        reads_all=options.max_per_class is None,
    )
    if asked is None or (asked.task and task_named(asked.task).is_spatial):
        return opened(labelled=False), ""
    try:
        return opened(), ""
    except UnlabelledError as error:
        return opened(labelled=False), str(error)


def select_images(inputs: Inputs, options: DataOptions, *, pin: bool = False) -> Inputs:
    """Apply `--max-per-class` and `--skip-unreadable`.

    With `pin`, every image is decoded once now, and its digest is kept to notice later changes.
    """
    images = limited_per_class(inputs.images, options.max_per_class, options.seed)
    skipped: Sequence[str] = ()
    if pin:
        images, skipped = with_digests(images, skip_unreadable=options.skip_unreadable)
    elif options.skip_unreadable:
        images, skipped = with_digests(images, skip_unreadable=True)
        images = replace(images, digests=None)  # The run records them as it reads each block.
    if skipped and images.labels is not None and inputs.task.targets:
        labels = pd.DataFrame(images.labels, columns=inputs.task.targets)
        inputs = replace(inputs, task=with_means_of(inputs.task, labels))
    used = images.preprocessing
    has_classes = inputs.class_outputs and inputs.task.has_one_label
    classes = f" in {len(inputs.class_outputs)} classes" if has_classes else ""
    log.info(
        "%d images%s, at %d × %d with mean %s and std %s",
        len(images),
        classes,
        *used.size,
        used.mean,
        used.std,
    )
    return replace(inputs, images=images, skipped=skipped)


def _model_warnings(
    module: nn.Module, card: ModelCard, traced: Trace, images: Source, options: DataOptions
) -> list[str]:
    """Say what had to be assumed about the model's output and its input."""
    default_widths = (len(images.class_names), count_classes(images), IMAGENET_CLASSES)
    is_explained = bool(options.class_map or card.class_names) or traced.n_outputs in default_widths
    found = [*card.warnings, *output_warnings(traced, is_width_explained=is_explained)]
    if images.preprocessing.transform is not None or card.is_trained_here:
        return found
    lacks_processor = hugging_face.is_model(module) and image_processors.is_missing(module)
    if lacks_processor and not options.sets_colours:
        found.append(
            "The model was saved without its image processor, so ImageNet's mean and std are a "
            "guess. Save the processor in the same folder, or give --mean and --std."
        )
    if (name := images.transparent_example()) is not None:
        found.append(
            f"Images such as {name} have transparent parts, which the model is shown as white. If "
            "its training dropped the transparency, as ImageFolder does, pass its transform=..."
        )
    return found
