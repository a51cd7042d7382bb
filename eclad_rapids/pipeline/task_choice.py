"""Inferring the task, where the model and the labels leave no doubt."""

from dataclasses import replace
from functools import partial

import numpy as np
from torch import nn

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.models import hugging_face
from eclad_rapids.models.behaviour import checked_trace
from eclad_rapids.models.classes import IMAGENET_CLASSES
from eclad_rapids.models.detectors import is_torchvision_detector
from eclad_rapids.models.tracing import Trace
from eclad_rapids.models.weights import ModelCard
from eclad_rapids.options.checks import CheckOptions
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.shared import DataOptions, TaskOptions
from eclad_rapids.pipeline.segmenter_choice import Segmenter, with_settled_map
from eclad_rapids.sources.labels import (
    are_measurements,
    are_mostly_numbers,
    lists_several_names,
    with_lists_understood,
)
from eclad_rapids.sources.source import Source
from eclad_rapids.tasks.logit_location import DETECTIONS, MAP
from eclad_rapids.tasks.task import Task, task_named


def task_and_trace(
    module: nn.Module,
    card: ModelCard,
    images: Source,
    options: DataOptions,
    asked: TaskOptions,
    unlabelled: str,
    masks: CheckOptions | None,
) -> tuple[str, Trace, Source]:
    """Return the task that was asked for or that is beyond doubt, and the trial run for it.

    The images come back with their labels read as the model's outputs show them to be meant.
    """
    known = {*(options.outputs_by_class or ()), *(card.class_names or ())}
    name = asked.task or _task_of_model(module, is_labelled=images.is_labelled)
    if name is None and _are_measured(images, known):
        name = "regression"
    if name == "classification" and is_torchvision_detector(module):
        raise InputError("The model is a detector. Drop --task, or give --task detection.")
    n_classes = None if options.class_map else count_classes(images)
    targets = images.label_names or asked.target_columns[: name == "regression"]

    def traced_as(task: str | None, part: object = asked.output) -> Trace:
        wanted = {"targets": targets, "part": None if part is None else str(part)}
        return checked_trace(module, images.preprocessing, n_classes, task, **wanted)

    trace = traced_as(name)
    if (name := trace.found.task) is None or task_named(name).allows_no_label:
        images = with_lists_understood(images, known, trace.n_outputs)
    if name is None:
        name = _task_of_scores(images, trace, card, known, unlabelled)
        trace = trace if name == "classification" else traced_as(name)
    if asked.task is None and name != "classification":
        log.info("Taking the task to be %s", name)
    if trace.logit_location.form != MAP:
        for option in ("activation", "map_margin"):
            warn_if_given(asked, option, "on a model that is no segmenter")
        return name, trace, images
    is_from_library = type(module).__module__.startswith(("torchvision.", "transformers."))
    model = Segmenter(
        module,
        card.class_names,
        is_usually_softmax=is_from_library and not trace.found.maps[0].has_queries,
        needs_background=options.class_map is None
        and not without_folder_labels(images).is_labelled,
        retrace=partial(traced_as, name),
    )
    return name, with_settled_map(model, trace, images, asked, masks), images


def _task_of_model(module: nn.Module, *, is_labelled: bool) -> str | None:
    """Return the task that a library's model declares, if it is not classification."""
    if is_torchvision_detector(module):
        return "detection"
    # Training with mixed labels also makes that library call a classifier multi-label.
    is_declared = hugging_face.is_model(module) and not is_labelled
    return hugging_face.declared_task(module) if is_declared else None


def _are_measured(images: Source, known_names: set[str]) -> bool:
    """Say whether the labels can only be measurements. `known_names` are those with an output."""
    if images.labels is None:
        return are_measurements(images) and not set(images.class_names) <= known_names
    return not np.isin(np.nan_to_num(images.labels), (-1, 0, 1)).all()


def _task_of_flags(labels: np.ndarray) -> str:
    """Return the task that (image, target) labels of −1, 0 and 1 imply."""
    if (labels < 0).any():
        raise InputError(
            "The labels are −1, 0 and 1. If they are measurements, add --task regression. If −1 "
            "stands for an uncertain or absent label, replace it with 0 or 1."
        )
    if (np.nansum(labels, axis=1) == 1).all():
        raise InputError(
            "Every image has exactly one of the labels, so the model may or may not give several. "
            "Add --task classification or --task multilabel."
        )
    return "multilabel"


def _task_of_scores(
    images: Source, traced: Trace, card: ModelCard, known_names: set[str], unlabelled: str
) -> str:
    """Return the task of a model that gives a row of numbers for each image.

    `unlabelled` says why some or all of the images have no label, if that is so.
    """
    if images.labels is not None:
        return _task_of_flags(images.labels)
    names, ending = images.class_names, traced.logit_location.ending
    if lists_several_names(images) and not set(names) <= known_names:
        # With an output for each combination, the model may well have been trained on those.
        is_combined = traced.n_outputs == len(names) and not (known_names or traced.found.is_single)
        return "classification" if is_combined and not unlabelled else "multilabel"
    if not unlabelled:
        is_measured = traced.found.is_single and len(names) > 2 and are_mostly_numbers(names)
        return "regression" if is_measured else "classification"
    if ending == "sigmoids":
        return "multilabel"
    if any(names):
        raise InputError(f"{unlabelled} If the model gives several labels, add --task multilabel.")
    is_known = card.class_names is not None or traced.n_outputs == IMAGENET_CLASSES
    if is_known or ending in ("softmax", "log-softmax"):
        return "classification"
    raise InputError(
        f"{unlabelled} To go on without labels, say what the model's outputs are, with --task "
        "classification, multilabel, regression or embedding."
    )


def without_folder_labels(images: Source) -> Source:
    """Drop labels that come from folders, whose names say nothing of what is where in an image."""
    if images.location is None or images.columns is not None:
        return images
    return replace(images, class_names=("",), classes=0 * images.classes)


def described_task(
    name: str, images: Source, options: DataOptions, asked: TaskOptions, unlabelled: str
) -> Task:
    """Describe a task, and refuse labels or options that do not suit it."""
    kind, is_labelled = task_named(name), images.is_labelled
    if is_labelled and unlabelled and not kind.allows_no_label:
        raise InputError(unlabelled)
    if kind.gives == "features" and images.labels is None and len(images.class_names) < 2:
        is_labelled = False
    if not is_labelled and (images.columns is not None or asked.task is None):
        hint = "" if images.columns is None else " --targets names a manifest's columns of labels."
        log.warning("No labels were found, so the model's own answers group the images.%s", hint)
    has_boxes = kind.form == DETECTIONS and images.annotations is not None
    task = kind(name=name, is_labelled=is_labelled, has_boxes=has_boxes)
    if kind.gives != "logits" and options.class_map:
        raise InputError(f"--class-map has no meaning for {task.title}. Drop it.")
    if task.takes_min_confidence:
        return replace(task, min_confidence=float(asked.min_confidence or task.min_confidence))
    warn_if_given(asked, "min_confidence", f"on {task.title}")
    return task


def warnings_of_lists(images: Source, card: ModelCard) -> list[str]:
    """Warn of labels such as "Effusion|Mass" that have been taken for single classes."""
    if card.class_names is not None or not lists_several_names(images):
        return []
    return [
        "Some labels look like lists of names, but the model has an output for each list, so each "
        "is taken as one class. If that is right, add --task classification. If it is not, add "
        "--task multilabel and --overwrite."
    ]


def count_classes(images: Source) -> int:
    return len(images.label_names or images.dataset_labels or images.class_names)
