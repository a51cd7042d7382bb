"""torchvision's detectors, and its Faster R-CNN as a classifier of boxes for the two scores."""

from typing import Any

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from eclad_rapids.sources.preprocessing import Preprocessing


def is_faster_rcnn(module: nn.Module) -> bool:
    return isinstance(module, FasterRCNN)


def is_torchvision_detector(module: nn.Module) -> bool:
    return isinstance(getattr(module, "transform", None), GeneralizedRCNNTransform)


def detector_preprocessing(
    detector: Any, image_size: tuple[int, int], *, unpadded: bool
) -> Preprocessing:
    """Return a preprocessing that only resizes, since a detector normalises its own input.

    The size is the one to which the detector would resize an image of `image_size`. If it is to
    stay `unpadded`, so that the layers' cells lie on the image, each side is rounded down.
    """
    transform = detector.transform
    zoom = min(transform.min_size[-1] / min(image_size), transform.max_size / max(image_size))
    height, width = (round(side * zoom) for side in image_size)
    if transform.fixed_size is not None:
        width, height = transform.fixed_size
    elif unpadded:
        step = transform.size_divisible
        height, width = (max(step, side // step * step) for side in (height, width))
    return Preprocessing((height, width), (0.0,) * 3, (1.0,) * 3)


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
