"""Networks with the outputs of Ultralytics' YOLO, as a classifier, a detector or a segmenter."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision.ops import batched_nms, box_convert

from eclad_rapids.errors import InputError
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.sources.windows import Size
from eclad_rapids.tasks.box_answers import MAX_DETECTIONS
from eclad_rapids.tasks.detection import NOTHING

# The settings with which Ultralytics measures a model's mAP.
_LEAST_SCORE, _SAME_BOX, _MAX_CANDIDATES = 0.001, 0.7, 30_000
_GREY = 114
SURE_FROM = 0.25  # the score from which the library reports a detection
_DRAWN_FROM = 0.02  # the score from which its mask is worked out


class Yolo(nn.Module):
    """Holds a network with its classes' names and the size that it was trained at.

    This one is a classifier, and returns the network's last output.
    """

    def __init__(
        self, network: Any, names: Sequence[str], size: Size, stride: int, is_decoded: bool
    ) -> None:
        super().__init__()
        if "backbone" in getattr(network, "yaml", {}):  # Its layers are then known by that name.
            self.backbone = nn.Sequential(*network.model[: len(network.yaml["backbone"])])
        self.network = network
        self.class_names, self.size = tuple(names), size
        self._stride, self._is_decoded = stride, is_decoded
        first = next(part for part in network.modules() if isinstance(part, nn.Conv2d))
        self._plain = Preprocessing(size, (0.0,) * first.in_channels, (1.0,) * first.in_channels)

    def forward(self, images: torch.Tensor) -> Any:
        return tree_leaves(self.network(images))[-1]

    def preprocessing(
        self, size: Size | None = None, sizes: Callable[[], list[Size]] | None = None
    ) -> Preprocessing:
        """Return the library's preprocessing for a `size`, and for images of some `sizes`."""
        return replace(self._plain, size=size or self.size, crop=1.0)


class YoloDetector(Yolo):
    _keeps_every_class = True  # of a candidate, as the library does when it measures the mAP

    def preprocessing(
        self, size: Size | None = None, sizes: Callable[[], list[Size]] | None = None
    ) -> Preprocessing:
        size = size or self.size
        fit, sides = (max(size), max(size)), np.array(size)
        if sizes and not getattr(self.network, "size", None):  # The least padding that will do.
            own = np.array(sizes())
            sides = (own * (sides / own).min(axis=1, keepdims=True)).round().max(axis=0)
        height, width = (math.ceil(side / self._stride) * self._stride for side in sides)
        fill = (_GREY,) * self._plain.channels
        return replace(self._plain, size=(height, width), fit=fit, fill=fill, is_letterbox=True)

    def forward(self, images: torch.Tensor) -> Any:
        return list(map(self._detections, tree_leaves(self.network(images))[0].float()))

    def _detections(self, output: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return one image's detections, with the numbers that follow each as its `extra`."""
        if self._is_decoded:
            rows = output[output[:, 4] > _LEAST_SCORE]
            boxes, scores, labels, extra = rows[:, :4], rows[:, 4], rows[:, 5].long(), rows[:, 6:]
            return {"boxes": boxes, "scores": scores, "labels": labels, "extra": extra}
        n_classes = len(self.class_names)
        boxes, scores, extra = output.T.tensor_split([4, 4 + n_classes], dim=1)
        if not self._keeps_every_class:
            scores = scores.where(scores == scores.amax(dim=1, keepdim=True), 0)
        scores, places = scores.flatten().topk(min(_MAX_CANDIDATES, scores.numel()))
        places = places[scores > _LEAST_SCORE]
        cells, labels = places // n_classes, places % n_classes
        boxes = box_convert(boxes[cells].detach(), "cxcywh", "xyxy")
        kept = batched_nms(boxes, scores[: len(places)].detach(), labels, _SAME_BOX)[
            :MAX_DETECTIONS
        ]
        found = {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}
        return found | {"extra": extra[cells[kept]]}


class YoloSegmenter(YoloDetector):
    """Gives each class a map of logits, in which its masks are above 0."""

    _keeps_every_class = False

    def forward(self, images: torch.Tensor) -> Any:
        outputs, prototypes, *_ = tree_leaves(self.network(images))
        found = map(self._detections, outputs.float())
        scale = prototypes.shape[-1] / images.shape[-1]
        pairs = zip(found, prototypes.float(), strict=True)
        return {"out": torch.stack([self._maps(*pair, scale) for pair in pairs])}

    def _maps(self, found: Mapping[str, Any], prototypes: torch.Tensor, scale: float) -> Any:
        found = {name: values[found["scores"] > _DRAWN_FROM] for name, values in found.items()}
        masks = torch.einsum("dk,kyx->dyx", found["extra"], prototypes)
        left, top, right, bottom = (found["boxes"].detach() * scale)[..., None, None].unbind(1)
        y, x = (torch.arange(side, device=masks.device) + 0.5 for side in masks.shape[1:])
        inside = (x >= left) & (x < right) & (y[:, None] >= top) & (y[:, None] < bottom)
        # A mask counts only if its detection does.
        odds = found["scores"].logit(1e-6) - math.log(SURE_FROM / (1 - SURE_FROM))
        masks = masks.minimum(odds[:, None, None]).where(inside, NOTHING)
        empty = (0 * prototypes[:1] + NOTHING).expand(len(self.class_names), -1, -1)
        return empty.scatter_reduce(
            0, found["labels"][:, None, None].expand_as(masks), masks, "amax"
        )


def wrapped(
    network: nn.Module,
    task: str,
    names: Mapping[int, str],
    size: Any,
    stride: int,
    is_decoded: bool,
) -> Yolo:
    """Wrap a network for its task. One that `is_decoded` gives final boxes, and no candidates."""
    kinds = {"classify": Yolo, "detect": YoloDetector, "segment": YoloSegmenter}
    if task not in kinds:
        raise InputError(f"The model's task is {task}. Give one to classify, detect or segment.")
    height, width = np.broadcast_to(size, 2).tolist()
    listed = [str(names[output]) for output in range(len(names))]
    return kinds[task](network, listed, (height, width), stride, is_decoded)
