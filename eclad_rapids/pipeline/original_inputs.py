"""Opening the model, the transform and the images that a finished run was made with."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from eclad_rapids._files import is_path
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.images.datasets import DatasetImages
from eclad_rapids.images.decoding import flatten, for_display
from eclad_rapids.images.groups import main_classes
from eclad_rapids.images.manifests import find_files, is_manifest
from eclad_rapids.images.preprocessing import FROM_DATASET, Preprocessing
from eclad_rapids.images.previews import preview
from eclad_rapids.images.sources import ImageFiles, ImageSource
from eclad_rapids.images.transforms import Transform, UserTransform, is_same_transform
from eclad_rapids.models.architectures import library_of
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.models.tracing import Trace, trace
from eclad_rapids.models.weights import ModelCard
from eclad_rapids.options.shared import OriginOptions
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.provenance import ModelRecord
from eclad_rapids.store.columns import read_columns
from eclad_rapids.store.group import Store, is_from_first_release


def source_of_run(store: Store, given: ModelSource) -> ModelSource:
    """Return where to load a run's model from. The store's record fills in what is not given."""
    recorded = ModelRecord(**store.attributes["model"])
    if isinstance(given.model, nn.Module):
        return given
    if given.model is None and library_of(recorded.name) is None:
        raise InputError(
            f"The run's model is {recorded.name}, and a store is never allowed to run code. "
            "Name it yourself with --model."
        )
    is_first_release = is_from_first_release(store.attributes)
    weights = given.weights or recorded.weights
    return ModelSource(given.model or recorded.name, weights, prefers_ema=not is_first_release)


def model_of_run(
    store: Store, plan: Plan, given: ModelSource
) -> tuple[nn.Module, ModelCard, Trace]:
    """Load a frozen copy of a run's model, and refuse any other model."""
    module, card = source_of_run(store, given).load()
    traced = trace(module, plan.preprocessing, location=plan.logit_location)
    record = ModelRecord.of(module, card, traced)
    if changed := record.changes_from(ModelRecord(**store.attributes["model"])):
        raise InputError(
            f"Concepts hold only for the model that they came from, but {changed[0]}. "
            "Give the run's --model and --weights."
        )
    return module, card, traced


def transform_of_run(
    used: Preprocessing, function: Transform | None, *, is_preprocessed: bool
) -> UserTransform | None:
    """Wrap the user's transform, and refuse one that is missing or differs from the run's.

    `is_preprocessed` says that the images are model inputs already, and so need no transform.
    """
    if function is None:
        if used.transform is not None and not is_preprocessed:
            raise InputError(
                "The run's images were prepared by your own code, which a store cannot hold. "
                "In Python, pass it as transform=..."
            )
        return None
    own = UserTransform(function, used.channels)
    is_recorded = used.transform not in (None, FROM_DATASET)
    if is_recorded and not is_same_transform(used.transform, own.described(used).transform):
        raise InputError("This transform gives other results than the run's. Pass the same one.")
    return own


def inputs_of_run(store: Store, plan: Plan, options: OriginOptions, sample: np.ndarray) -> Inputs:
    """Open a run's model, and its `images_of_run`."""
    images = images_of_run(store, plan, options, sample)
    given = ModelSource(options.model, options.weights)
    module, card, traced = model_of_run(store, plan, given)
    source = source_of_run(store, given)
    return Inputs(source, module, card, traced, images, plan.class_outputs, task=plan.task)


def _labels_of_run(store: Store, plan: Plan) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the `classes` and the `labels` of a run's images."""
    if plan.task.has_one_label:
        return plan.class_positions(store.read("image_class")), None
    if not plan.task.is_labelled:
        return np.zeros(plan.n_images, int), None
    labels = store.read("image_label")
    return main_classes(plan.task.label_odds(labels) > 0), labels


def dataset_reader(store: Store, plan: Plan, data: Any) -> Callable[[int], tuple[np.ndarray, bool]]:
    """Return a function that reads an image of the Dataset that a run was made from.

    The function gives (y, x, 3) uint8 pixels, and whether they are the whole image and not only
    the model's input.
    """
    if is_path(data):
        raise InputError("The run was made from a Dataset. In Python, pass that as `data`.")
    used, digests = plan.preprocessing, store.read("image_digest")
    if used.transform not in (None, FROM_DATASET):
        raise InputError(
            "The run's images went through your own transform, so the report cannot tell whether "
            "this Dataset is the same. Leave `data` out, or extract from the images' files."
        )
    names = store.read("image_name").tolist()
    if len(data) <= max(map(int, names)):
        raise InputError(f"This Dataset has only {len(data)} items. Pass the run's.")
    images = DatasetImages(names, plan.class_names, _labels_of_run(store, plan)[0], used, data)

    def read(index: int) -> tuple[np.ndarray, bool]:
        if images.digest(index) != digests[index]:
            raise InputError(f"Item {names[index]} has changed since the run. Pass the same data.")
        if (picture := images.picture(index)) is None:
            return preview(images, index), False
        return for_display(flatten(picture), used), True

    return read


def folder_of(data: Any) -> Path:
    """Return the folder that the names in a folder of images or in a manifest start at."""
    if not is_path(data):
        raise InputError("The run was made from files. As `data`, give their folder or manifest.")
    return find_files(Path(data), None).root if is_manifest(Path(data)) else Path(data)


def images_of_run(
    store: Store, plan: Plan, options: OriginOptions, sample: np.ndarray
) -> ImageSource:
    """Open a run's images again. Only the files of the `sample` are looked for now."""
    data = options.data
    root = store.attributes["data"]["root"]
    used = plan.preprocessing
    names = store.read("image_name").tolist()
    classes, labels = _labels_of_run(store, plan)
    own = transform_of_run(used, options.transform, is_preprocessed=used.transform == FROM_DATASET)
    if root is None:
        if data is None or is_path(data):
            raise InputError("The run was made from a Dataset. In Python, pass it as data=...")
        return DatasetImages(
            names, plan.class_names, classes, used, data, transform=own, labels=labels
        )
    folder = folder_of(root if data is None else data)
    if missing := [names[i] for i in sample if not (folder / names[i]).is_file()]:
        raise InputError(
            f"{folder} lacks {some_of(missing, 3)}. Give the run's images with --data."
        )
    columns = None if (table := read_columns(store)).empty else table.set_axis(names)
    return ImageFiles(
        names,
        plan.class_names,
        classes,
        used,
        folder.resolve(),
        transform=own,
        columns=columns,
        labels=labels,
    )
