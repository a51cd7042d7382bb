"""Recognising and reading the outputs of segmenters and detectors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert

from eclad_rapids.errors import InputError
from eclad_rapids.models import graph, hugging_face
from eclad_rapids.models.grids import main_tensor
from eclad_rapids.tasks.detection import NOTHING
from eclad_rapids.tasks.logit_location import DETECTIONS, MAP, LogitLocation

_FIELDS = {"boxes", "labels", "scores"}


def task_of_output(output: Any) -> str | None:
    """Name the task of a library's detector or segmenter, by the form of its output."""
    if _is_query_output(output) or _is_detection_list(output):
        return "detection"
    is_named = isinstance(output, Mapping) and ("out" in output or "logits" in output)
    return "segmentation" if is_named and is_map(main_map(output)) else None


def _is_query_output(output: Any) -> bool:
    return isinstance(output, Mapping) and "logits" in output and "pred_boxes" in output


def _is_detection_list(output: Any) -> bool:
    if not isinstance(output, list | tuple) or not output:
        return False
    return all(isinstance(each, Mapping) and set(each) >= _FIELDS for each in output)


def main_map(output: Any) -> Any:
    return output["out"] if isinstance(output, Mapping) and "out" in output else main_tensor(output)


def is_map(value: Any) -> bool:
    is_real = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_real and value.ndim == 4 and min(value.shape[2:]) > 1


def locate_map(output: Any) -> LogitLocation:
    """Work out from a trial run whether a segmenter gives logits or probabilities."""
    if not is_map(values := main_map(output)):
        raise InputError(
            "--task segmentation needs a model that returns (image, class, y, x) scores, alone or "
            "under the key 'out' or 'logits'. Wrap it in a module that does."
        )
    steps = {step.name().rstrip("0123456789") for step in graph.after_last_weights(values)}
    ending = None
    if bool(((values >= 0) & (values <= 1)).all()):
        endings = {"SoftmaxBackward": "softmax", "SigmoidBackward": "sigmoids"}
        ending = next((ending for step, ending in endings.items() if step in steps), None)
    return LogitLocation(ending=ending, form=MAP)


def locate_detections(module: nn.Module, output: Any) -> LogitLocation:
    """Work out from a trial run how a detector scores its boxes."""
    if _is_detection_list(output):
        return LogitLocation(form=DETECTIONS)
    inner: Any = next(filter(hugging_face.is_model, module.modules()), None)
    if inner is None or not _is_query_output(output):
        raise InputError(
            "--task detection needs a model that returns a dict for each image, with its 'boxes', "
            "'labels' and 'scores', as torchvision's detectors do. Wrap it in a module that does."
        )
    # DETR has one more output, for "no object". Its successors score each class alone.
    has_no_object = output["logits"].shape[2] == inner.config.num_labels + 1
    return LogitLocation(ending="softmax" if has_no_object else "sigmoids", form=DETECTIONS)


def read_detections(location: LogitLocation, output: Any, size: tuple[int, ...]) -> torch.Tensor:
    """Return (image, detection, 6): x0, y0, x1 and y1 as shares of `size`, label and log-odds.

    Only the log-odds have a gradient, so each box is held fixed. Short lists are padded.
    """
    if location.ending is None:
        return pad_sequence([_rows(each, size) for each in output], True, NOTHING)
    logits = output["logits"].float()
    odds, labels = (logits[..., :-1] if location.ending == "softmax" else logits).max(dim=2)
    if location.ending == "softmax":
        odds = odds - logits.scatter(2, labels[..., None], -torch.inf).logsumexp(dim=2)
    boxes = box_convert(output["pred_boxes"].detach().float(), "cxcywh", "xyxy")
    return torch.cat([boxes, labels[..., None], odds[..., None]], dim=2)


def _rows(found: Mapping[str, torch.Tensor], size: tuple[int, ...]) -> torch.Tensor:
    """Return one image's rows. One of padding is added, so that no list is empty."""
    boxes = found["boxes"].detach().float().reshape(-1, 4)
    boxes = boxes / boxes.new_tensor([size[1], size[0]] * 2)
    odds = found["scores"].float().logit(eps=torch.finfo(torch.float32).eps)
    rows = torch.cat([boxes, found["labels"].detach()[:, None].to(boxes), odds[:, None]], dim=1)
    return nn.functional.pad(rows, (0, 0, 0, 1), value=NOTHING)
