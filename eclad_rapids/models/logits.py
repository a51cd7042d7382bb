"""Getting a model's logits, wherever in its output they are and whatever it does to them last."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from eclad_rapids.errors import InputError
from eclad_rapids.models.grids import main_tensor

Key = str | int

_SQUASHING_FUNCTIONS = {"softmax", "log_softmax", "sigmoid", "log_sigmoid", "expit"}


class Squashing(NamedTuple):
    """One call of a softmax or a sigmoid."""

    before: torch.Tensor
    after: torch.Tensor


class SquashingRecorder(TorchFunctionMode):
    """Notes the softmaxes and sigmoids of rows of scores, however the model's code calls them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Squashing] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").removeprefix("special_")
        if name in _SQUASHING_FUNCTIONS and args and args[0].shape[2:].numel() == 1:
            self.calls.append(Squashing(args[0], result))
        return result


@dataclass(frozen=True)
class Head:
    """Where a model's logits are. By default they are its output, or the first part of that."""

    part: tuple[Key, ...] | None = None  # the keys that lead to them in a tuple or a dict
    ending: str | None = None  # softmax, log-softmax, sigmoid, or sigmoids for one per class
    # The squashing call that takes the logits, counted from the end. Without one, the ending is
    # undone by its inverse function.
    call: int | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Head":
        part = fields.get("part")
        return cls(None if part is None else tuple(part), fields.get("ending"), fields.get("call"))

    def logits(self, model: Callable[[torch.Tensor], Any], inputs: torch.Tensor) -> torch.Tensor:
        """Run the model and return its logits, as (image, output)."""
        recorder = SquashingRecorder()
        if self.call is None:
            output = model(inputs)
        else:
            with recorder:
                output = model(inputs)
        return self.read(output, recorder.calls, len(inputs))

    def read(self, output: Any, calls: list[Squashing], batch: int) -> torch.Tensor:
        """Take the logits from a pass. One logit z counts as −z/2 and z/2, at the same odds."""
        if self.call is not None:
            logits = as_rows(calls[self.call].before, batch)
        else:
            logits = self._inverted(as_rows(part_of(output, self.part), batch))
        return torch.cat([-logits, logits], dim=1) / 2 if logits.shape[1] == 1 else logits

    def _inverted(self, scores: torch.Tensor) -> torch.Tensor:
        limits = torch.finfo(scores.dtype)
        if self.ending == "softmax":
            logs = scores.clamp(min=limits.tiny).log()
            return logs - logs.mean(dim=1, keepdim=True)
        if self.ending in ("sigmoid", "sigmoids"):
            return scores.clamp(min=limits.tiny).log() - (1 - scores).clamp(min=limits.eps).log()
        return scores

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.sigmoid() if self.ending == "sigmoids" else logits.softmax(dim=1)

    def cautions(self) -> list[str]:
        if self.ending is not None and self.call is None:
            return [
                f"The model gives probabilities that no single {self.ending.removesuffix('s')} "
                "call made, so they are turned back into logits. Where they saturate at 0 or 1, "
                "an image adds nothing to the importances. Return the logits instead."
            ]
        if self.ending == "softmax":
            return [
                "The model ends in a softmax, whose gradients saturate where it is sure, so the "
                "logits that go into it are explained in its place."
            ]
        return []


def part_of(output: Any, keys: tuple[Key, ...] | None) -> Any:
    if keys is None:
        main = main_tensor(output)
        return output if main is None else main
    for key in keys:
        is_attribute = isinstance(key, str) and not isinstance(output, Mapping)
        output = getattr(output, str(key)) if is_attribute else output[key]
    return output


def is_rows(value: Any, batch: int) -> bool:
    """Say whether a value has one row of real numbers per image."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return False
    is_squeezed = batch == 1 and value.ndim < 2
    return is_squeezed or (value.shape[:1] == (batch,) and value.shape[2:].numel() == 1)


def as_rows(value: Any, batch: int) -> torch.Tensor:
    if not is_rows(value, batch):
        is_tensor = isinstance(value, torch.Tensor)
        kind = type(value).__name__
        found = f"shape {tuple(value.shape)} of {value.dtype}" if is_tensor else f"a {kind}"
        raise InputError(
            f"For {batch} images the model returned {found}, not one row of class scores per "
            "image. Wrap it in a module that returns its logits."
        )
    return value.reshape(batch, -1)
