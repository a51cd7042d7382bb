"""Recognising and reading the outputs of segmenters and detectors."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert

from eclad_rapids.errors import InputError
from eclad_rapids.models import graph, hugging_face
from eclad_rapids.models.grids import main_tensor
from eclad_rapids.models.output_parts import (
    Keys,
    feeds_no_other,
    is_named_as_features,
    is_original,
    narrowed,
    part_name,
    part_of,
    parts_of,
)
from eclad_rapids.tasks.detection import NOTHING
from eclad_rapids.tasks.logit_location import DETECTIONS, MAP, LogitLocation

_FIELDS = {"boxes", "labels", "scores"}


def task_of_output(output: Any) -> str | None:
    """Name the task of a library's detector or segmenter, by the form of its output."""
    if _is_query_output(output) or _is_detection_list(output):
        return "detection"
    is_named = isinstance(output, Mapping) and ("out" in output or "logits" in output)
    has_map = _has_mask_queries(output) or (is_named and is_map(_main_map(output)))
    return "segmentation" if has_map else None


def _has_mask_queries(output: Any) -> bool:
    return isinstance(output, Mapping) and {"class_queries_logits", "masks_queries_logits"} <= set(
        output
    )


def _is_query_output(output: Any) -> bool:
    return isinstance(output, Mapping) and "logits" in output and "pred_boxes" in output


def _is_detection_list(output: Any) -> bool:
    if not isinstance(output, list | tuple) or not output:
        return False
    return all(isinstance(each, Mapping) and set(each) >= _FIELDS for each in output)


def _main_map(output: Any) -> Any:
    return output["out"] if isinstance(output, Mapping) and "out" in output else main_tensor(output)


def is_map(value: Any) -> bool:
    is_real = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_real and value.ndim == 4 and min(value.shape[2:]) > 1


def read_map(location: LogitLocation, output: Any, batch: int) -> torch.Tensor:
    """Return a segmenter's scores as (image, output, y, x)."""
    if _has_mask_queries(output):
        # As MaskFormer does (Cheng et al., 2021). The logarithm is 0 at a probability of a half.
        classes = output["class_queries_logits"].float().softmax(dim=2)[..., :-1]
        masks = output["masks_queries_logits"].float().sigmoid()
        scores = torch.einsum("iqc,iqyx->icyx", classes, masks)
        return (2 * scores).clamp(min=torch.finfo(torch.float32).tiny).log()
    values = _main_map(output) if location.part is None else part_of(output, location.part)
    if location.is_channels_last:
        return values.movedim(-1, -3).reshape(batch, -1, *values.shape[-3:-1])
    return values if values.ndim == 4 else values.reshape(batch, -1, *values.shape[-2:])


class FoundMap(NamedTuple):
    """Describes a part of a segmenter's output that may be its answer."""

    location: LogitLocation
    name: str = ""  # as `--output` takes it
    cells: int = 0  # at which its last weights work, before any enlarging
    depth: int = 0  # the number of layers with weights that it depends on
    has_queries: bool = False  # whether it is put together from a mask for each thing


def locate_maps(output: Any, chosen: str | None, inputs: torch.Size) -> list[FoundMap]:
    """List the maps in a trial run's output that may be a segmenter's answer, the deepest first."""
    if _has_mask_queries(output):
        return [FoundMap(LogitLocation(form=MAP), has_queries=True)]
    parts = {
        keys: part
        for keys, part in parts_of(output, chosen).items()
        if part.ndim in (3, 4)
        and len(part) == inputs[0]
        and min(part.shape[-3:-1] if _is_channels_last(part, inputs) else part.shape[-2:]) > 1
    }
    if not parts:
        raise InputError(
            "--task segmentation needs a model that returns scores as (image, class, y, x), or "
            "as (image, y, x) for one class. Wrap it in a module that returns those, before any "
            "argmax or threshold."
        )
    parts = narrowed(
        parts,
        lambda keys, _: keys[-1:] in (("out",), ("logits",)),
        lambda keys, _: not (is_named_as_features(keys) or "aux" in part_name(keys)),
        is_original,
        feeds_no_other,
    )
    found = [_described(output, keys, part, inputs) for keys, part in parts.items()]
    return sorted(found, key=lambda each: (-each.cells, -each.depth))


def _is_channels_last(values: torch.Tensor, inputs: torch.Size) -> bool:
    """Say whether a map has the input's proportions only if its last axis is the classes."""
    first, last = (
        abs(math.log(height * inputs[3] / (width * inputs[2])))
        for height, width in (values.shape[-2:], values.shape[-3:-1])
    )
    return values.ndim == 4 and last < 0.1 and first > 0.5


def _described(output: Any, keys: Keys, values: torch.Tensor, inputs: torch.Size) -> FoundMap:
    last_steps = graph.after_last_weights(values)
    names = {step.name().rstrip("0123456789") for step in last_steps}
    ending = None
    if bool(((values >= 0) & (values <= 1)).all()):
        endings = {"SoftmaxBackward": "softmax", "SigmoidBackward": "sigmoids"}
        ending = next((ending for step, ending in endings.items() if step in names), None)
    location = LogitLocation(
        None if values is _main_map(output) else keys,
        ending,
        form=MAP,
        is_channels_last=_is_channels_last(values, inputs),
    )
    sizes = [graph.shape_of(step)[2:] for step in last_steps if graph.applies_weights(step)]
    depth = sum(map(graph.applies_weights, graph.walk_back([values.grad_fn], lambda _: False)))
    return FoundMap(location, part_name(keys), max(map(math.prod, sizes), default=0), depth)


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
