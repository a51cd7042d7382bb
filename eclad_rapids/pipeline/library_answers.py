"""Comparing a segmenter's or detector's answers with those that its own library gets from it."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.ops import box_iou
from torchvision.transforms.functional import to_tensor

from eclad_rapids.models import detectors, hugging_face, image_processors
from eclad_rapids.models.spatial_outputs import read_detections, read_map
from eclad_rapids.models.tracing import Trace, model_input, run_once
from eclad_rapids.options.shared import DataOptions
from eclad_rapids.sources.decoding import flatten, for_display
from eclad_rapids.sources.selection import readable_sample
from eclad_rapids.sources.source import Decoded, Source
from eclad_rapids.sources.windows import Size, Window, labels_in_image, shrunk_to
from eclad_rapids.tasks.logit_location import MAP, LogitLocation

_IMAGES, _MAX_SIDE = 3, 128
_AGREEMENT = 0.75  # Resizing with another filter already changes some answers.
_LONG_LIST = 10
_SURE, _SCORE_SLACK, _SAME_BOX = 0.5, 0.25, 0.5


def library_warnings(
    module: nn.Module, traced: Trace, images: Source, options: DataOptions
) -> list[str]:
    """Warn if a few images get other answers here than from the model's own library.

    A size that the user has chosen is meant to differ, and so are colours for a processor.
    """
    location, processor = traced.logit_location, None
    if not location.is_spatial or options.size is not None or options.crop is not None:
        return []
    if not detectors.own_transform(module):
        has_processor = hugging_face.is_model(module) and not image_processors.is_missing(module)
        if not has_processor or options.sets_colours:
            return []
        processor = image_processors.processor_of(module)
        reader = "semantic_segmentation" if location.form == MAP else "object_detection"
        if not hasattr(processor, f"post_process_{reader}"):
            return []
    if location.form == MAP and (
        processor is None or not location.competes or traced.n_outputs == 1
    ):
        return []  # The library can only let several outputs compete.
    compare, used = _same_pixels if location.form == MAP else _same_boxes, images.preprocessing
    agrees: list[bool] = []
    for index, decoded in readable_sample(images, _IMAGES).items():
        if decoded.window.is_known and (picture := images.picture(index)) is not None:
            picture = Image.fromarray(for_display(flatten(picture), used))
            ours = run_once(module, model_input(module, used, decoded.pixels[None])[0])
            with detectors.resizing_freely(module, used):
                theirs = _library_answer(module, processor, location, picture, used.channels)
            agrees += compare(location, ours, theirs, decoded, used.size)
    if not agrees or np.mean(agrees) >= _AGREEMENT:
        return []
    remedy = "Give a --size or a transform with which the model does as well as in training."
    if options.mean is not None or options.std is not None or options.transform is not None:
        remedy = "It prepares its own input, so leave --mean, --std and transform out."
    return [
        f"On a few images, only {np.mean(agrees):.0%} of the model's "
        f"{'pixels' if location.form == MAP else 'detections'} are the same as "
        f"when its own library calls it. {remedy}"
    ]


def _library_answer(
    module: nn.Module, processor: Any, location: LogitLocation, picture: Image.Image, channels: int
) -> Any:
    like = next(module.parameters())
    if processor is None:
        return run_once(
            module,
            to_tensor(picture.convert("L") if channels == 1 else picture).to(like)
            * detectors.white_level(module),
        )[0]
    with torch.no_grad():
        output = module(**processor(picture, return_tensors="pt").to(like.device, like.dtype))
    size = (picture.height, picture.width)
    if location.form == MAP:
        return processor.post_process_semantic_segmentation(output, [shrunk_to(size, _MAX_SIDE)])[0]
    return processor.post_process_object_detection(output, _SURE - _SCORE_SLACK, [size])[0]


def _same_pixels(
    location: LogitLocation, ours: Any, theirs: torch.Tensor, decoded: Decoded, size: Size
) -> list[bool]:
    logits = nn.functional.interpolate(
        read_map(location, ours, 1), shrunk_to(size, 2 * _MAX_SIDE), mode="bilinear"
    )
    zoom = np.tile(np.divide(theirs.shape, decoded.size), 2)
    window = Window(*zoom * decoded.window)
    labels = labels_in_image(
        logits[0].argmax(dim=0).cpu().numpy(), window, (len(theirs), theirs.shape[1]), -1
    )
    return (labels == theirs.cpu().numpy()).ravel().tolist()


def _same_boxes(
    location: LogitLocation, ours: Any, theirs: Any, decoded: Decoded, size: Size
) -> list[bool]:
    """Say for each confident detection on either side whether the other side has it too."""
    rows, (top, left, bottom, right) = read_detections(location, ours, size)[0], decoded.window
    boxes = rows[:, :4] * rows.new_tensor([right - left, bottom - top] * 2) + rows.new_tensor(
        [left, top] * 2
    )
    own, other = rows[:, 5].sigmoid(), theirs["scores"].float()
    is_near = torch.cdist(boxes, theirs["boxes"].float(), torch.inf) < 0.01 * max(decoded.size)
    is_same = is_near | (box_iou(boxes, theirs["boxes"].float()) > _SAME_BOX)
    is_same &= rows[:, 4:5] == theirs["labels"]
    is_same &= (own[:, None] - other).abs() < _SCORE_SLACK
    matched = (
        is_same.any(dim=1)[own > _sure_beside(other)],
        is_same.any(dim=0)[other > _sure_beside(own[rows[:, 4] >= 0])],
    )
    return torch.cat(matched).tolist()


def _sure_beside(scores: torch.Tensor) -> float:
    """Return the score from which a detection must be in a list. A long one may be cut short."""
    return max(_SURE, scores.min().item() + _SCORE_SLACK / 2 if len(scores) >= _LONG_LIST else 0)
