"""Choosing how the images are prepared: as the user says, or else as the model expects."""

from dataclasses import replace

from torch import nn

from eclad_rapids.errors import InputError, some_of
from eclad_rapids.models import detectors, hugging_face, image_processors
from eclad_rapids.models.files.graph_network import GraphNetwork
from eclad_rapids.models.files.yolo import Yolo
from eclad_rapids.models.loading import architecture_of, hugging_face_model_in, preprocessing_of
from eclad_rapids.models.weights import ModelCard
from eclad_rapids.options.shared import DataOptions
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.sources.selection import readable_sample
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.transforms import UserTransform
from eclad_rapids.sources.windows import Size

_IMAGES_TO_MEASURE = 32


def prepared_for(
    module: nn.Module, card: ModelCard, listed: Source, options: DataOptions, *, is_explained: bool
) -> Source:
    """Give the listed images their preprocessing.

    If the model `is_explained` by its layers, those must lie on the input with no padding.
    """

    def prepared(default: Preprocessing) -> Source:
        given = options.preprocessing_given
        if options.transform is None:
            return listed.ready_for(default.overridden(**given), None)
        if given:
            raise InputError(f"`transform` does all preprocessing. Leave {some_of(given, 6)} out.")
        transform = UserTransform(options.transform, default.channels)
        return listed.ready_for(transform.described(default.ignoring_proportions()), transform)

    def sizes() -> list[Size]:
        sample = readable_sample(prepared(Preprocessing((4, 4))), _IMAGES_TO_MEASURE)
        return [each.size for each in sample.values()]

    is_ours = is_explained and options.transform is None
    if isinstance(module, Yolo):
        size = Preprocessing().overridden(options.size).size if options.size else None
        default = module.preprocessing(size, None if size or not is_ours else sizes)
        options = replace(options, size=None) if options.transform is None else options
        return prepared(default)
    if own := detectors.own_transform(module):
        white = detectors.white_level(module)
        images = prepared(
            detectors.detector_preprocessing(own, sizes(), white, unpadded=is_explained)
        )
        used = detectors.with_inner_size(own, images.preprocessing)
        is_held = is_explained and used.inner_size is not None
        return images.prepared_by(used, images.transform) if is_held else images
    default = preprocessing_of(module, sets_colours=options.sets_colours)
    inner = hugging_face_model_in(module)
    has_processor = inner is not None and not image_processors.is_missing(inner)
    if is_ours and has_processor and card.preprocessing is None:
        default = image_processors.with_proportions(inner, default, sizes)
    return prepared(default)


def assumed_preprocessing(
    module: nn.Module, card: ModelCard, images: Source, options: DataOptions
) -> str | None:
    """Name the defaults that stood in for what the user's own model or weights do not say."""
    is_from_library, used = (
        bool(card.preprocessing or architecture_of(module)),
        images.preprocessing,
    )
    is_pretrained = is_from_library and card.weights is None
    is_described = card.is_trained_here or is_pretrained or hugging_face.is_model(module)
    if (
        is_described
        or used.transform
        or detectors.own_transform(module)
        or isinstance(module, Yolo)
    ):
        return None
    is_sized = options.size is not None or (isinstance(module, GraphNetwork) and module.size)
    parts = [] if is_sized else [f"a size of {' × '.join(map(str, used.size))}"]
    if not options.sets_colours and (is_from_library or any(used.mean)):
        is_own = is_from_library or hugging_face_model_in(module) is not None
        parts.append(f"{'its architecture' if is_own else 'ImageNet'}'s mean and std")
    return " and ".join(parts) or None
