"""Turning a user's model and data into checked inputs, before anything is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from eclad_rapids._files import StrPath, is_path
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.pools import InProcess, Pool
from eclad_rapids.images.datasets import open_dataset
from eclad_rapids.images.manifests import find_files, refuse_fractional_labels
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.images.selection import (
    first_readable_picture,
    limited_per_class,
    transparent_example,
    with_digests,
)
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.images.transforms import UserTransform
from eclad_rapids.models import hugging_face, image_processors
from eclad_rapids.models.behaviour import checked_trace, output_warnings
from eclad_rapids.models.classes import IMAGENET_CLASSES, match_outputs
from eclad_rapids.models.detectors import detector_preprocessing, is_detector
from eclad_rapids.models.loading import ModelSource, SharedModel, preprocessing_of
from eclad_rapids.models.tracing import Trace
from eclad_rapids.models.weights import ModelCard
from eclad_rapids.options.choices import MAX_CLASSES
from eclad_rapids.options.shared import DataOptions
from eclad_rapids.pipeline.output import Output
from eclad_rapids.pipeline.provenance import ModelRecord
from eclad_rapids.pipeline.unused_preprocessing import warn_of_unused_preprocessing


@dataclass(frozen=True)
class Inputs:
    """Holds a model that has passed its trial run, and the images to give it."""

    source: ModelSource
    module: nn.Module  # a frozen copy
    card: ModelCard
    trace: Trace
    images: ImageSource
    class_outputs: tuple[int, ...] = ()  # the model's output for each class, if labels are used
    warnings: Sequence[str] = ()  # about the model and what it is fed
    skipped: Sequence[str] = ()  # the names of unreadable images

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
    output: Output,
    *,
    labelled: bool = True,
    use_listed_labels: bool = False,
) -> Inputs:
    """Load the model, list all the images, and give the model a trial run.

    If the data is `labelled`, each of its classes is matched to one of the model's outputs.
    """
    # List the files first, so that a mistyped path fails before a model is downloaded.
    files = find_files(Path(data), options.pattern, labelled=labelled) if is_path(data) else None
    source = ModelSource(model, weights, prefers_ema=not output.keeps_plain_weights)
    module, card = source.load()
    if labelled and is_detector(module):
        raise InputError(
            "Concepts are extracted from classifiers. For a detector there are "
            "`eclad consistency` and `eclad fairness`."
        )

    def images_for(default: Preprocessing) -> ImageSource:
        used, transform = _preprocessing(default, options, output)
        if files is None:
            return _dataset_images(data, used, transform, options, use_listed_labels)
        if transform is not None:  # It might not resize, so measure its output on a real picture.
            size = transform.output_size(first_readable_picture(files))
            used = replace(used, size=size).checked()
        return files.prepared_by(used, transform)

    default = preprocessing_of(module, sets_colours=options.sets_colours)
    if is_detector(module):  # The first image sets the proportions.
        default = detector_preprocessing(module, images_for(Preprocessing((4, 4))).read(0).size)
    images = images_for(default)
    warn_of_unused_preprocessing(options, images)
    class_map = _class_map(images, card, options) if labelled else None
    n_classes = len(images.dataset_labels or images.class_names)
    trace = checked_trace(
        module, images.preprocessing, None if labelled and options.class_map else n_classes
    )
    warnings = _model_warnings(module, card, trace, images, options)
    outputs = _class_outputs(images, card, trace, class_map) if labelled else ()
    return Inputs(source, module, card, trace, images, outputs, warnings)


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
    used = images.preprocessing
    classes = f" in {len(inputs.class_outputs)} classes" if inputs.class_outputs else ""
    log.info(
        "%d images%s, at %d × %d with mean %s and std %s",
        len(images),
        classes,
        *used.size,
        used.mean,
        used.std,
    )
    return replace(inputs, images=images, skipped=skipped)


def _preprocessing(
    default: Preprocessing, options: DataOptions, output: Output
) -> tuple[Preprocessing, UserTransform | None]:
    """Apply the options to the model's own preprocessing."""
    given = options.preprocessing_given
    if options.transform is not None:
        if given:
            raise InputError(f"`transform` does all preprocessing. Leave {some_of(given, 6)} out.")
        transform = UserTransform(options.transform, default.channels)
        return transform.described(default), transform
    if output.keeps_bilinear and not options.interpolation and default.interpolation != "bilinear":
        log.warning(
            "Keeping the bilinear resizing of %s, though the model names %s. "
            "Add --overwrite to use that.",
            output.path,
            default.interpolation,
        )
        given["interpolation"] = "bilinear"
    return default.overridden(**given), None


def _dataset_images(
    dataset: Any,
    preprocessing: Preprocessing,
    transform: UserTransform | None,
    options: DataOptions,
    use_listed_labels: bool,
) -> ImageSource:
    if options.pattern is not None:
        raise InputError("`pattern` chooses among files, and has no meaning for a Dataset.")
    return open_dataset(
        dataset,
        preprocessing,
        transform,
        knows_normalisation=options.mean is not None and options.std is not None,
        use_listed_labels=use_listed_labels,
    )


def _class_map(images: ImageSource, card: ModelCard, options: DataOptions) -> dict[str, int] | None:
    """Return the user's class map, or the one that numbered labels imply."""
    class_map = options.outputs_by_class
    if class_map is None and not set(images.class_names) <= set(card.class_names or ()):
        refuse_fractional_labels(images)
        if images.numbered:
            class_map = {label: int(label) for label in images.class_names}
    if len(images.class_names) > MAX_CLASSES:
        raise InputError(f"The limit is {MAX_CLASSES:,} classes. Run on a part of them.")
    return class_map


def _class_outputs(
    images: ImageSource, card: ModelCard, trace: Trace, class_map: dict[str, int] | None
) -> tuple[int, ...]:
    """Return the model's output for each class."""
    try:
        return match_outputs(
            images.class_names, trace.n_outputs, card.class_names, class_map, images.dataset_labels
        )
    except InputError as error:
        if images.layout_warning is None:
            raise
        raise InputError(f"{images.layout_warning} {error}") from None


def _model_warnings(
    module: nn.Module, card: ModelCard, traced: Trace, images: ImageSource, options: DataOptions
) -> list[str]:
    """Say what had to be assumed about the model's output and its input."""
    default_widths = (len(images.class_names), len(images.dataset_labels or ()), IMAGENET_CLASSES)
    is_explained = bool(options.class_map or card.class_names) or traced.n_outputs in default_widths
    found = [*card.warnings, *output_warnings(traced, is_width_explained=is_explained)]
    is_trained_here = card.preprocessing is not None and card.class_names is not None
    if images.preprocessing.transform is not None or is_trained_here:
        return found
    lacks_processor = hugging_face.is_model(module) and image_processors.is_missing(module)
    if lacks_processor and not options.sets_colours:
        found.append(
            "The model was saved without its image processor, so ImageNet's mean and std are a "
            "guess. Save the processor in the same folder, or give --mean and --std."
        )
    if (name := transparent_example(images)) is not None:
        found.append(
            f"Images such as {name} have transparent parts, which the model is shown as white. If "
            "its training dropped the transparency, as ImageFolder does, pass its transform=..."
        )
    return found
