"""The model and the transform that a finished run was made with, refusing any other."""

from torch import nn

from eclad_rapids.errors import InputError
from eclad_rapids.images.preprocessing import FROM_DATASET, Preprocessing
from eclad_rapids.images.transforms import OwnTransform, Transform, is_same_transform
from eclad_rapids.models.architectures import library_of
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.models.tracing import trace
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.provenance import ModelRecord
from eclad_rapids.store.group import Store


def source_of_run(store: Store, given: ModelSource) -> ModelSource:
    """The store's record fills in what was not given."""
    recorded = ModelRecord(**store.attributes["model"])
    if isinstance(given.model, nn.Module):
        return given
    if given.model is None and library_of(recorded.name) is None:
        raise InputError(
            f"The run's model is {recorded.name}, and a store is never allowed to run code. "
            "Name it yourself with --model."
        )
    is_first_release = recorded.colour_scores is None
    weights = given.weights or recorded.weights
    return ModelSource(given.model or recorded.name, weights, prefers_ema=not is_first_release)


def model_of_run(store: Store, plan: Plan, given: ModelSource) -> nn.Module:
    """A frozen copy."""
    module, card = source_of_run(store, given).load()
    record = ModelRecord.of(
        module, card, trace(module, plan.preprocessing, location=plan.logit_location)
    )
    if changed := record.changes_from(ModelRecord(**store.attributes["model"])):
        raise InputError(
            f"Concepts hold only for the model that they came from, but {changed[0]}. "
            "Give the run's --model and --weights."
        )
    return module


def transform_of_run(
    used: Preprocessing, function: Transform | None, *, are_inputs: bool
) -> OwnTransform | None:
    """None is needed for images that `are_inputs` of the model already."""
    if function is None:
        if used.transform is not None and not are_inputs:
            raise InputError(
                "The run's images were prepared by your own code, which a store cannot hold. "
                "In Python, pass it as transform=..."
            )
        return None
    own = OwnTransform(function, used.channels)
    is_recorded = used.transform not in (None, FROM_DATASET)
    if is_recorded and not is_same_transform(used.transform, own.described(used).transform):
        raise InputError("This transform gives other results than the run's. Pass the same one.")
    return own
