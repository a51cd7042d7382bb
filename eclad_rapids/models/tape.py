"""The part of a network after a layer, without asking anyone to cut the model in two.

One forward pass is watched, and each operation that depends on the layer is noted with its other
operands, such as a shortcut's values. Replaying those runs nothing that precedes the layer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class _Slot:
    number: int


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    arguments: Any  # (args, kwargs), with slots for the values that depend on the layer
    results: list[int]
    changes_first: bool


def _mapped(value: Any, leaf: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, leaf) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(item, leaf) for item in value)
    return leaf(value)


def _tensors_in(result: Any) -> list[torch.Tensor]:
    items = result if isinstance(result, tuple | list) else [result]
    return [item for item in items if isinstance(item, torch.Tensor)]


class Tape(TorchFunctionMode):
    """Use as a context around one forward pass, calling `start` at the layer and `stop` after."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[_Step] = []
        self._slots: dict[int, int] = {}
        self._alive: list[torch.Tensor] = []  # Holding a tensor keeps its id from being reused.
        self._last: int | None = None

    def start(self, source: torch.Tensor) -> None:
        self._register(source)

    def stop(self, result: torch.Tensor) -> None:
        self._last = self._slots.get(id(result))
        self._slots, self._alive = {}, []

    @property
    def is_connected(self) -> bool:
        return self._last is not None

    def _register(self, tensor: torch.Tensor) -> int:
        self._slots[id(tensor)] = len(self._alive)
        self._alive.append(tensor)
        return len(self._alive) - 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = (args, kwargs or {})
        seen: list[Any] = []
        _mapped(arguments, seen.append)
        if not any(id(value) in self._slots for value in seen):
            return func(*args, **arguments[1])
        noted = _mapped(arguments, self._noted)
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        version = None if first is None else first._version
        result = func(*args, **arguments[1])
        changed = [first] if first is not None and first._version != version else []
        if results := [self._register(tensor) for tensor in (*changed, *_tensors_in(result))]:
            self._steps.append(_Step(func, noted, results, bool(changed)))
        return result

    def _noted(self, value: Any) -> Any:
        if id(value) in self._slots:
            return _Slot(self._slots[id(value)])
        # The pass may go on to change an activation in place, but never a weight.
        is_activation = isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)
        return value.clone() if is_activation else value

    def __call__(self, source: torch.Tensor) -> torch.Tensor:
        """The recorded pass's result, had the layer given `source`. It can be differentiated."""
        values: dict[int | None, torch.Tensor] = {0: source}
        for step in self._steps:
            args, kwargs = _mapped(
                step.arguments, lambda v: values[v.number] if isinstance(v, _Slot) else v
            )
            if step.changes_first and not isinstance(step.arguments[0][0], _Slot):
                args = (args[0].clone(), *args[1:])
            result = step.function(*args, **kwargs)
            outputs = (*args[: step.changes_first], *_tensors_in(result))
            values.update(zip(step.results, outputs, strict=True))
        return values[self._last]
