"""Making a model fit to run on a device, in the ways that `Module.to` leaves out."""

from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn


def moved_to(module: nn.Module, device: torch.device) -> nn.Module:
    """Move a module in place, with the tensors that are neither parameters nor buffers.

    Those are mostly caches, which a trial run or the user's own pass has filled on the CPU.
    """
    seen: set[int] = set()

    def moved(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device)
        if isinstance(value, tuple):
            items = list(map(moved, value))
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else getattr(value, "_make", type(value))(items)
        if id(value) in seen or isinstance(value, type | FunctionType | ModuleType):
            return value
        seen.add(id(value))
        entries: Any = value if isinstance(value, dict | list) else getattr(value, "__dict__", {})
        for key, item in list(enumerate(entries) if isinstance(entries, list) else entries.items()):
            if (new := moved(item)) is not item:
                entries[key] = new
        return value

    return moved(module.to(device))


def keep_cudnn_from_recurrent_layers(module: nn.Module) -> None:
    """Run recurrent layers without cuDNN, which refuses their backward pass in evaluation mode."""
    before: list[bool] = []

    def switch_off(*_: Any) -> None:
        before.append(torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False

    def restore(*_: Any) -> None:
        torch.backends.cudnn.enabled = before.pop()

    for part in module.modules():
        if isinstance(part, nn.RNNBase):
            part.register_forward_pre_hook(switch_off)
            part.register_forward_hook(restore, always_call=True)
