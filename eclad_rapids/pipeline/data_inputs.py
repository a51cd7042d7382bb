"""Opening images and their labels with no model, for `check-data`."""

from dataclasses import replace

import numpy as np

from eclad_rapids.errors import InputError
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.models.no_model import NoModel
from eclad_rapids.models.tracing import trace
from eclad_rapids.options.choices import MAX_CLASSES
from eclad_rapids.options.extraction import RunOptions
from eclad_rapids.pipeline.inputs import Inputs, list_images
from eclad_rapids.sources.folders import find_split_folders
from eclad_rapids.sources.label_tables import label_table, with_label_table, with_means_of
from eclad_rapids.sources.labels import are_measurements, lists_several_names
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.sources.source import Source
from eclad_rapids.tasks.logit_location import LogitLocation
from eclad_rapids.tasks.regression import regression_classes
from eclad_rapids.tasks.task import task_named


def open_data(options: RunOptions, *, use_listed_labels: bool) -> Inputs:
    """List the images, and take their task from what kind of labels they have."""
    images: Source | None = find_split_folders(options.data, options.pattern)
    unlabelled = ""
    if images is None:
        images, unlabelled = list_images(options.data, options, options, use_listed_labels)
    images = images.ready_for(Preprocessing().overridden(**options.preprocessing_given), None)
    name = options.task or _task_of_labels(images)
    task = task_named(name)(name=name, has_model=False, label_columns=options.target_columns)
    if not images.is_labelled:
        images = replace(images, class_names=("all images",))
    elif unlabelled and not task.allows_no_label:
        raise InputError(f"{unlabelled} If a blank means no label, add --task multilabel.")
    if not task.is_exclusive:
        table = label_table(images, task, options.target_columns, n_outputs=1)
        task = with_means_of(task, table) if task.gives == "values" else task
        names = regression_classes(task.targets) or tuple(table)
        images = with_label_table(images, task, names, table)
    elif images.labels is not None:
        raise InputError("These labels are no single class for each image. Drop --task.")
    if len(images.class_names) > MAX_CLASSES:
        raise InputError(f"The limit is {MAX_CLASSES:,} classes. Run on a part of them.")
    module, card = (source := ModelSource(NoModel())).load()
    traced = trace(module, images.preprocessing, location=LogitLocation())
    outputs, warnings = (
        tuple(range(len(images.class_names))),
        [*filter(None, [images.layout_warning])],
    )
    about = {"task": task, "targets": options.target_columns}
    return Inputs(source, module, card, traced, images, outputs, warnings, **about)  # type: ignore[arg-type]


def _task_of_labels(images: Source) -> str:
    if images.labels is not None:
        are_flags = np.isin(np.nan_to_num(images.labels), (0, 1)).all()
        return "multilabel" if are_flags else "regression"
    if are_measurements(images):
        return "regression"
    return "multilabel" if lists_several_names(images) else "classification"
