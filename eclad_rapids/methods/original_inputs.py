"""Opening the model, the transform and the images that a finished run was made with."""

import numpy as np
from torch import nn

from eclad_rapids.errors import InputError
from eclad_rapids.models.architectures import library_of
from eclad_rapids.models.files.formats import is_only_data
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.models.no_model import NoModel
from eclad_rapids.models.tracing import Trace, trace
from eclad_rapids.models.weights import ModelCard
from eclad_rapids.options.shared import OriginOptions
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.provenance import ModelRecord
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.preprocessing import FROM_DATASET
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.transforms import transform_of_run


def _model_source(run: StoredRun, given: ModelSource) -> ModelSource:
    """Return where to load a run's model from. The store's record fills in what is not given."""
    recorded = ModelRecord(**run.attributes["model"])
    if not run.plan.task.has_model:
        return ModelSource(NoModel())
    if isinstance(given.model, nn.Module):
        return given
    if (
        given.model is None
        and library_of(recorded.name) is None
        and not is_only_data(recorded.name)
    ):
        raise InputError(
            f"The run's model is {recorded.name}, and a store is never allowed to run code. "
            "Name it yourself with --model."
        )
    return ModelSource(given.model or recorded.name, given.weights or recorded.weights)


def model_of_run(run: StoredRun, given: ModelSource) -> tuple[nn.Module, ModelCard, Trace]:
    """Load a frozen copy of a run's model, and refuse any other model."""
    module, card = _model_source(run, given).load()
    traced = trace(module, run.plan.preprocessing, location=run.plan.logit_location)
    record = ModelRecord.of(module, card, traced)
    if changed := record.changes_from(ModelRecord(**run.attributes["model"])):
        raise InputError(
            f"Concepts hold only for the model that they came from, but {changed[0]}. "
            "Give the run's --model and --weights. For a checkpoint's plain weights in place of "
            "their moving average, give --weights FILE:state_dict."
        )
    return module, card, traced


def images_of_run(run: StoredRun, options: OriginOptions, sample: np.ndarray) -> Source:
    """Open a run's images again. Only those of the `sample` are looked for now."""
    used = run.plan.preprocessing
    own = transform_of_run(used, options.transform, is_preprocessed=used.transform == FROM_DATASET)
    images = run.source(options.data).prepared_by(used, own)
    images.require_all(sample)
    return images


def inputs_of_run(run: StoredRun, options: OriginOptions, sample: np.ndarray) -> Inputs:
    """Open a run's model, and its `images_of_run`."""
    images, given = images_of_run(run, options, sample), ModelSource(options.model, options.weights)
    source, plan = _model_source(run, given), run.plan
    return Inputs(source, *model_of_run(run, given), images, plan.class_outputs, task=plan.task)
