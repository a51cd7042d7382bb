"""Recording and replaying the part of a network after a layer, without cutting the model in two.

One forward pass is watched, and each operation that depends on the layer is noted with its other
operands, such as a shortcut's values. Replaying those runs nothing that precedes the layer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that depends on the layer, and so is computed again in each replay."""

    number: int


@dataclass(frozen=True)
class _Step:
    """Holds one recorded operation."""

    function: Callable[..., Any]
    arguments: Any  # (args, kwargs), with slots for the values that depend on the layer
    results: list[int]  # the slots that it fills
    changes_first: bool  # whether it changes its first argument in place


def _tensors_in(result: Any) -> list[torch.Tensor]:
    items = result if isinstance(result, tuple | list) else [result]
    return [item for item in items if isinstance(item, torch.Tensor)]


class Tape(TorchFunctionMode):
    """Records the operations that follow a layer, and replays them when it is called.

    Use it as a context around one forward pass, calling `start` at the layer and `stop` after.
    """

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[_Step] = []
        self._slots: dict[int, int] = {}
        self._alive: list[torch.Tensor] = []  # Holding a tensor keeps its id from being reused.
        self._result_slot: int | None = None

    def start(self, source: torch.Tensor) -> None:
        self._register(source)

    def stop(self, result: torch.Tensor) -> None:
        self._result_slot = self._slots.get(id(result))
        self._slots, self._alive = {}, []

    @property
    def is_connected(self) -> bool:
        """Whether the recorded operations lead from the layer to the result."""
        return self._result_slot is not None

    def _register(self, tensor: torch.Tensor) -> int:
        self._slots[id(tensor)] = len(self._alive)
        self._alive.append(tensor)
        return len(self._alive) - 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = (args, kwargs or {})
        seen: list[Any] = []
        map_aggregate(arguments, seen.append)
        if not any(id(value) in self._slots for value in seen):
            return func(*args, **arguments[1])
        noted = map_aggregate(arguments, self._recorded_argument)
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        version = None if first is None else first._version
        result = func(*args, **arguments[1])
        changed = [first] if first is not None and first._version != version else []
        if results := [self._register(tensor) for tensor in (*changed, *_tensors_in(result))]:
            self._steps.append(_Step(func, noted, results, bool(changed)))
        return result

    def _recorded_argument(self, value: Any) -> Any:
        """Return a slot for a value that depends on the layer, and else the value to reuse."""
        if id(value) in self._slots:
            return _Slot(self._slots[id(value)])
        # The pass may go on to change an activation in place, but never a weight.
        is_activation = isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)
        return value.clone() if is_activation else value

    def __call__(self, source: torch.Tensor) -> torch.Tensor:
        """Replay the pass with `source` as the layer's output. The result is differentiable."""
        values: dict[int | None, torch.Tensor] = {0: source}
        for step in self._steps:
            args, kwargs = map_aggregate(
                step.arguments, lambda v: values[v.number] if isinstance(v, _Slot) else v
            )
            if step.changes_first and not isinstance(step.arguments[0][0], _Slot):
                args = (args[0].clone(), *args[1:])
            result = step.function(*args, **kwargs)
            outputs = _tensors_in(result)
            if step.changes_first:
                outputs.insert(0, args[0])
            values.update(zip(step.results, outputs, strict=True))
        return values[self._result_slot]
