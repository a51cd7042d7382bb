"""A finished run's model and images, opened again."""

from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids.errors import InputError, some_of
from eclad_rapids.images.datasets import DatasetImages
from eclad_rapids.images.manifests import find_files, is_manifest
from eclad_rapids.images.preprocessing import FROM_DATASET
from eclad_rapids.images.sources import ImageFiles, ImageSource
from eclad_rapids.images.transforms import Transform
from eclad_rapids.models.loading import ModelSource, card_of
from eclad_rapids.models.tracing import trace
from eclad_rapids.pipeline.inputs import Inputs, is_path
from eclad_rapids.pipeline.original_inputs import model_of_run, source_of_run, transform_of_run
from eclad_rapids.runs.run import Run
from eclad_rapids.runs.summary import class_positions


def reopen(
    run: Run, source: ModelSource, data: Any, transform: Transform | None, positions: np.ndarray
) -> tuple[ModelSource, Inputs]:
    """With the images at `positions` alone."""
    plan = run._plan
    images = _images(run, data, transform, positions)
    module = model_of_run(run._store, plan, source)
    traced = trace(module, plan.preprocessing, location=plan.logit_location)
    inputs = Inputs(module, card_of(module), traced, images, plan.class_outputs, ())
    return source_of_run(run._store, source), inputs


def _images(run: Run, data: Any, transform: Transform | None, positions: np.ndarray) -> ImageSource:
    plan, root = run._plan, run.attributes["data"]["root"]
    used, names = plan.preprocessing, run.read("image_name")[positions].tolist()
    same = (names, plan.class_names, class_positions(run._store, plan)[positions], used)
    own = transform_of_run(used, transform, are_inputs=used.transform == FROM_DATASET)
    if root is None:
        if data is None or is_path(data):
            raise InputError(
                "The run was made from a Dataset. In Python, pass it as audit(run, data=...)."
            )
        return DatasetImages(*same, data, transform=own)
    if data is not None and not is_path(data):
        raise InputError("The run was made from files. As `data`, give their folder or manifest.")
    folder = Path(root if data is None else data)
    folder = find_files(folder, None).root if is_manifest(folder) else folder
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise InputError(
            f"{folder} lacks {some_of(missing, 3)}. Give the run's images with --data."
        )
    return ImageFiles(*same, folder.resolve(), transform=own)
