"""Getting a model's logits, wherever in its output they are and whatever it does to them last."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from eclad_rapids.errors import InputError
from eclad_rapids.models.output_parts import part_of
from eclad_rapids.models.spatial_outputs import is_map, read_detections, read_map
from eclad_rapids.tasks.head import Head
from eclad_rapids.tasks.logit_location import CLASSES, DETECTIONS, MAP, ROWS, LogitLocation

_SQUASHING_FUNCTIONS = {"softmax", "log_softmax", "sigmoid", "log_sigmoid", "expit"}


class SquashingRecorder(TorchFunctionMode):
    """Notes the softmaxes and sigmoids of rows of scores, however the model's code calls them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[torch.Tensor] = []  # the argument of each

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").removeprefix("special_")
        name = name.partition(".")[0].lstrip("_")  # An exported graph calls `_softmax.default`.
        if name in _SQUASHING_FUNCTIONS and args and args[0].shape[2:].numel() == 1:
            self.calls.append(args[0])
        return func(*args, **(kwargs or {}))


def logits_for(head: Head, model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """Run the model, and return what a head's methods read."""
    if (location := head.location).form == MAP:
        output = undo_ending(
            location.ending, read_map(location, model(inputs), len(inputs)).to(inputs.dtype)
        )
    elif location.form == DETECTIONS:
        output = read_detections(location, model(inputs), inputs.shape[2:])
    else:
        output = run_for_logits(location, model, inputs).to(inputs.dtype)
    return head.as_logits(output)


def run_for_logits(
    location: LogitLocation, model: Callable[[torch.Tensor], Any], inputs: torch.Tensor
) -> torch.Tensor:
    """Run the model and return its logits, as (image, output)."""
    recorder = SquashingRecorder()
    with nullcontext() if location.call is None else recorder:
        output = model(inputs)
    return read_logits(location, output, recorder.calls, len(inputs))


def read_logits(
    location: LogitLocation, output: Any, calls: list[torch.Tensor], batch: int
) -> torch.Tensor:
    """Take the logits from a pass. A single logit z becomes −z/2 and z/2, which keeps the odds.

    A map or a list of detections is summed up in a row, by which a trial run knows the model.
    """
    if location.form == MAP:
        return read_map(location, output, batch).mean(dim=(2, 3))
    if location.form == DETECTIONS:
        return read_detections(location, output, (1, 1))[..., 5].amax(dim=1, keepdim=True).sigmoid()
    if location.call is not None:
        logits = calls[location.call]  # A fixed batch may have been filled up with other images.
        logits = as_rows(logits[:batch] if logits.ndim > 1 else logits, batch)
    else:
        parts = (part_of(output, keys) for keys in (location.part, *location.further_parts))
        rows = [_rows_of(location, part, batch) for part in parts]
        logits = undo_ending(location.ending, torch.cat(rows, dim=1) if rows[1:] else rows[0])
    is_one_for_two = logits.shape[1] == 1 and location.form == CLASSES
    return torch.cat([-logits, logits], dim=1) / 2 if is_one_for_two else logits


def _rows_of(location: LogitLocation, value: Any, batch: int) -> torch.Tensor:
    if location.pooling is not None:
        return value[:, 0] if location.pooling == "first" else value.mean(dim=1)
    return value.reshape(batch, -1) if location.form == ROWS else as_rows(value, batch)


def undo_ending(ending: str | None, scores: torch.Tensor) -> torch.Tensor:
    """Turn probabilities back into logits. Other scores are returned as they are."""
    limits = torch.finfo(scores.dtype)
    if ending == "softmax":
        logs = scores.clamp(min=limits.tiny).log()
        return logs - logs.mean(dim=1, keepdim=True)
    if ending in ("sigmoid", "sigmoids"):
        return scores.clamp(min=limits.tiny).log() - (1 - scores).clamp(min=limits.eps).log()
    return scores


def is_rows(value: Any, batch: int) -> bool:
    """Say whether a value has one row of real numbers per image."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return False
    is_squeezed = batch == 1 and value.ndim < 2
    return is_squeezed or (value.shape[:1] == (batch,) and value.shape[2:].numel() == 1)


def as_rows(value: Any, batch: int) -> torch.Tensor:
    """Reshape a value to (image, output), or refuse it if it is not one row per image."""
    if not is_rows(value, batch):
        is_tensor = isinstance(value, torch.Tensor)
        kind = type(value).__name__
        found = f"shape {tuple(value.shape)} of {value.dtype}" if is_tensor else f"a {kind}"
        hint = " If those are class scores for each pixel, add --task segmentation."
        hint = hint if is_map(value) else " If it is a segmenter or a detector, say so with --task."
        raise InputError(
            f"For {batch} images the model returned {found}, not one row of class scores per "
            f"image. Wrap it in a module that returns its logits.{hint}"
        )
    return value.reshape(batch, -1)
