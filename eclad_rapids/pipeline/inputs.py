"""Turning a user's model and data into checked inputs, before anything is written."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from eclad_rapids._files import StrPath
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.images.datasets import open_dataset
from eclad_rapids.images.manifests import find_files, refuse_fractional_labels
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.images.selection import (
    first_readable_picture,
    limited_per_class,
    transparent_example,
    without_unreadable,
)
from eclad_rapids.images.sources import ImageFiles, ImageSource
from eclad_rapids.images.transforms import OwnTransform, Transform
from eclad_rapids.models import hugging_face, image_processors
from eclad_rapids.models.behaviour import checked_trace, output_cautions
from eclad_rapids.models.classes import IMAGENET_CLASSES, match_outputs
from eclad_rapids.models.detectors import is_detector
from eclad_rapids.models.loading import ModelSource, preprocessing_of
from eclad_rapids.models.tracing import Trace
from eclad_rapids.models.weights import ModelCard
from eclad_rapids.pipeline.settings import MAX_CLASSES
from eclad_rapids.store.group import read_attributes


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
    crop: float | None = None
    interpolation: str | None = None
    transform: Transform | None = None
    seed: int = 0
    bilinear_store: Path | None = None  # not an option, but what `continuing` has found

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "DataOptions":
        names = (field.name for field in fields(cls) if field.name != "bilinear_store")
        given = {name: arguments[name] for name in names}
        if given["class_map"] is not None:  # Numbered classes have names too.
            given["class_map"] = {str(name): output for name, output in given["class_map"].items()}
        return cls(**given)

    def continuing(self, out: Path, *, overwrite: bool) -> "DataOptions":
        """Return the options for going on with the store at `out`, if there is one.

        The first release resized bilinearly whatever the model named. The command that began such
        a store must still be able to take it over.
        """
        attributes = {} if overwrite else read_attributes(out) or {}
        recorded = attributes.get("preprocessing") or attributes.get("settings", {})
        return replace(
            self, bilinear_store=out if recorded.get("interpolation") == "bilinear" else None
        )

    @property
    def sets_colours(self) -> bool:
        """Whether the user has said how pixel values become the model's input."""
        return self.transform is not None or (self.mean is not None and self.std is not None)

    def applied_to(self, usual: Preprocessing) -> tuple[Preprocessing, OwnTransform | None]:
        names = ("size", "mean", "std", "intensity_range", "crop", "interpolation")
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if self.transform is None:
            if self.bilinear_store and not self.interpolation and usual.interpolation != "bilinear":
                log.warning(
                    "Keeping the bilinear resizing of %s, though the model names %s. "
                    "Add --overwrite to use that.",
                    *(self.bilinear_store, usual.interpolation),
                )
                given["interpolation"] = "bilinear"
            return usual.overridden(**given), None
        if given:
            raise InputError(f"`transform` does all preprocessing. Leave {some_of(given, 6)} out.")
        own = OwnTransform(self.transform, usual.channels)
        return own.described(usual), own


@dataclass(frozen=True)
class Inputs:
    module: nn.Module  # a frozen copy
    card: ModelCard
    trace: Trace
    images: ImageSource
    class_outputs: tuple[int, ...]
    skipped: Sequence[str]
    cautions: Sequence[str] = ()  # about the model and what it is fed


def source_for(model: Any, weights: StrPath | None, out: Path, *, overwrite: bool) -> ModelSource:
    """Name a model. A command that goes on with a store of the first release keeps its weights."""
    attributes = None if overwrite else read_attributes(out)
    is_first_release = attributes is not None and not {"head", "label_outputs"} & set(attributes)
    return ModelSource(model, weights, prefers_ema=not is_first_release)


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def open_images(
    data: Any,
    files: ImageFiles | None,
    usual: Preprocessing,
    options: DataOptions,
    *,
    use_listed_labels: bool = False,
) -> ImageSource:
    """`usual` is the model's preprocessing, which the options may change."""
    if files is not None:
        used, own = options.applied_to(usual)
        if own is not None:  # which need not resize
            used = replace(used, size=own.output_size(first_readable_picture(files))).checked()
        return files.prepared_by(used, own)
    if options.pattern is not None:
        raise InputError("`pattern` chooses among files, and has no meaning for a Dataset.")
    is_told = options.mean is not None and options.std is not None
    return open_dataset(
        data,
        *options.applied_to(usual),
        knows_normalisation=is_told,
        use_listed_labels=use_listed_labels,
    )


def model_cautions(
    module: nn.Module, card: ModelCard, traced: Trace, images: ImageSource, options: DataOptions
) -> list[str]:
    """Say what had to be assumed about the model's output and its input."""
    usual_widths = (len(images.class_names), len(images.dataset_labels or ()), IMAGENET_CLASSES)
    is_explained = bool(options.class_map or card.class_names) or traced.n_outputs in usual_widths
    found = [*card.cautions, *output_cautions(traced, is_width_explained=is_explained)]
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


def open_inputs(
    source: ModelSource, data: Any, options: DataOptions, *, use_listed_labels: bool
) -> Inputs:
    # Files first, so that a typing error does not wait for a download.
    files = find_files(Path(data), options.pattern) if is_path(data) else None
    module, card = source.load()
    if is_detector(module):
        raise InputError(
            "Concepts are extracted from classifiers. For a detector there are "
            "`eclad consistency` and `eclad fairness`."
        )
    usual = preprocessing_of(module, sets_colours=options.sets_colours)
    images = open_images(data, files, usual, options, use_listed_labels=use_listed_labels)
    class_map = options.class_map
    is_named = set(images.class_names) <= set(card.class_names or ())
    if class_map is None and not is_named:
        refuse_fractional_labels(images)
    if class_map is None and images.numbered and not is_named:
        class_map = {label: int(label) for label in images.class_names}
    if len(images.class_names) > MAX_CLASSES:
        raise InputError(f"The limit is {MAX_CLASSES:,} classes. Run on a part of them.")
    n_classes = None if options.class_map else len(images.dataset_labels or images.class_names)
    traced = checked_trace(module, images.preprocessing, n_classes)
    cautions = model_cautions(module, card, traced, images, options)
    try:
        outputs = match_outputs(
            images.class_names, traced.n_outputs, card.class_names, class_map, images.dataset_labels
        )
    except InputError as error:
        if images.layout_doubt is None:
            raise
        raise InputError(f"{images.layout_doubt} {error}") from None
    images = limited_per_class(images, options.max_per_class, options.seed)
    skipped: Sequence[str] = ()
    if options.skip_unreadable:
        images, skipped = without_unreadable(images)
    used = images.preprocessing
    log.info(
        "%d images in %d classes, at %d × %d with mean %s and std %s",
        *(len(images), len(outputs), *used.size, used.mean, used.std),
    )
    return Inputs(module, card, traced, images, outputs, skipped, cautions)
