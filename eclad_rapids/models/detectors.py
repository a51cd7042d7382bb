"""torchvision's detectors, and its Faster R-CNN as a classifier of boxes for the two scores."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from eclad_rapids.models.inner_models import first_reached, flat_pictures
from eclad_rapids.sources.preprocessing import STRETCH, Preprocessing
from eclad_rapids.sources.windows import Size


def is_faster_rcnn(module: nn.Module) -> bool:
    return isinstance(module, FasterRCNN)


def is_torchvision_detector(module: nn.Module) -> bool:
    return isinstance(getattr(module, "transform", None), GeneralizedRCNNTransform)


def _transforms(module: nn.Module) -> list[Any]:
    return [part for part in module.modules() if isinstance(part, GeneralizedRCNNTransform)]


def own_transform(module: nn.Module) -> Any:
    """Return the step in which a detector resizes and normalises, if a module runs one."""
    if is_torchvision_detector(module):
        return module.transform
    reached = first_reached(module, _transforms(module), flat_pictures())
    return reached and reached[0]


def white_level(module: nn.Module) -> float:
    """Return the input that reaches a detector as 1: that is 255 if a wrapper divides by it."""
    _, given = first_reached(module, _transforms(module), flat_pictures()) or (None, None)
    return 255 if given is not None and abs(255 * given[-1].max() - 1) < 1e-3 else 1


def _scaled(transform: Any, size: Size) -> Size:
    """Return the size to which a detector resizes an image."""
    if transform.fixed_size is not None:
        return transform.fixed_size[::-1]
    zoom = min(transform.min_size[-1] / min(size), transform.max_size / max(size))
    return int(size[0] * zoom + 1e-6), int(size[1] * zoom + 1e-6)


def _unpadded(transform: Any, size: Size) -> Size:
    """Round a size to one that a detector does not pad: down if that is close, and else up."""
    step = transform.size_divisible
    height, width = (
        side - side % step if side % step <= STRETCH * side else side + -side % step
        for side in size
    )
    return height, width


def detector_preprocessing(
    transform: Any, sizes: Sequence[Size], white: float, *, unpadded: bool
) -> Preprocessing:
    """Return a preprocessing that only resizes, since a detector normalises its own input.

    It scales images of these `sizes` as the detector would. An input that stays `unpadded` has
    the layers' cells on the image.
    """
    scaled, channels = [_scaled(transform, size) for size in sizes], len(transform.image_mean)
    plain = Preprocessing(scaled[0], (0.0,) * channels, (1 / white,) * channels)
    if transform.fixed_size is not None or not unpadded:
        return plain
    size = _unpadded(transform, np.max(scaled, axis=0).tolist())
    return plain.keeping_proportions(scaled, size, transform.image_mean)


def with_inner_size(transform: Any, preprocessing: Preprocessing) -> Preprocessing:
    """Record a size to hold a detector to, if it would scale the input twice, or pad it."""
    own = _scaled(transform, preprocessing.size)
    wanted = (
        preprocessing.size
        if preprocessing.fit and not preprocessing.transform
        else _unpadded(transform, own)
    )
    is_right = own == wanted or transform.fixed_size is not None
    return preprocessing if is_right else replace(preprocessing, inner_size=wanted)


def hold_inner_size(module: nn.Module, preprocessing: Preprocessing) -> None:
    if preprocessing.inner_size is not None:
        for transform in _transforms(module):
            transform.fixed_size = preprocessing.inner_size[::-1]


@contextmanager
def resizing_freely(module: nn.Module, preprocessing: Preprocessing) -> Iterator[None]:
    """Undo `hold_inner_size` for a block."""
    for transform in _transforms(module) if preprocessing.inner_size else ():
        transform.fixed_size = None
    try:
        yield
    finally:
        hold_inner_size(module, preprocessing)


def box_logits(
    detector: Any, images: torch.Tensor, boxes: torch.Tensor | None = None
) -> torch.Tensor:
    """Return the box head's scores for one fixed box per image, by default the whole image.

    Proposals are left out, since along Integrated Gradients' path there may be none.
    """
    height, width = images.shape[2:]
    if boxes is None:
        boxes = images.new_tensor([0, 0, width, height]).expand(len(images), 4)
    resized, _ = detector.transform(list(images))
    features = detector.backbone(resized.tensors)
    features = {"0": features} if isinstance(features, torch.Tensor) else features
    new_height, new_width = resized.image_sizes[0]
    boxes = boxes * boxes.new_tensor([new_width / width, new_height / height] * 2)
    heads = detector.roi_heads
    pooled = heads.box_roi_pool(features, list(boxes[:, None]), resized.image_sizes)
    return heads.box_predictor(heads.box_head(pooled))[0]
