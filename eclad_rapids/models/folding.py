"""Folding frozen BatchNorm into the convolution before it, which speeds up every pass."""

from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from eclad_rapids.models.grids import main_tensor


class _Readers(TorchFunctionMode):
    """Counts the operations that read each watched tensor's values."""

    def __init__(self) -> None:
        super().__init__()
        self.watched: dict[int, tuple[torch.Tensor, str]] = {}  # Holding a tensor keeps its id.
        self.reads: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor | tuple | list | None) and not isinstance(
            result, torch.Size
        ):
            for argument in (*args, *(kwargs or {}).values()):
                for value in argument if isinstance(argument, tuple | list) else [argument]:
                    if id(value) in self.watched:
                        self.reads[self.watched[id(value)][1]] += 1
        return result


def _read(_module: nn.Module, _arguments: Any, output: Any) -> None:
    main_tensor(output).detach()


def _is_plain(part: nn.Module, kind: type) -> bool:
    return type(part) is kind and not (part._forward_hooks or part._forward_pre_hooks)


def _pairs(
    module: nn.Module, inputs: torch.Tensor, tapped: Collection[str]
) -> list[tuple[str, str]]:
    """Convolutions whose output goes to one BatchNorm and nowhere else, each called once."""
    readers, calls, pairs = _Readers(), Counter[str](), []

    def note(name: str, part: nn.Module, arguments: Any, output: torch.Tensor) -> None:
        calls[name] += 1
        if isinstance(part, nn.Conv2d):
            readers.watched[id(output)] = (output, name)
        elif arguments and id(arguments[0]) in readers.watched and part.running_var is not None:
            pairs.append((readers.watched[id(arguments[0])][1], name))

    with ExitStack() as hooks, torch.no_grad():
        for name, part in module.named_modules():
            if _is_plain(part, nn.Conv2d) or _is_plain(part, nn.BatchNorm2d):
                hooks.enter_context(part.register_forward_hook(partial(note, name)))
        for name in tapped:  # A tap is one more reader.
            hooks.enter_context(module.get_submodule(name).register_forward_hook(_read))
        # A parent may also use a convolution's weights by itself.
        for name, weight in module.named_parameters():
            readers.watched[id(weight)] = (weight, name)
        with readers:
            module(inputs)
    return [
        (conv, norm)
        for conv, norm in pairs
        if calls[conv] == calls[norm] == readers.reads[conv] == readers.reads[f"{conv}.weight"] == 1
    ]


def fold_batch_norms(module: nn.Module, inputs: torch.Tensor, tapped: Collection[str]) -> None:
    """Change a frozen module in place. Its output and the `tapped` modules' stay the same."""
    for conv_name, norm_name in _pairs(module, inputs, tapped):
        conv: Any = module.get_submodule(conv_name)
        norm: Any = module.get_submodule(norm_name)
        statistics = (norm.running_mean, norm.running_var, norm.eps)
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, *statistics, norm.weight, norm.bias
        )
        norm.forward = _unchanged


def _unchanged(values: torch.Tensor) -> torch.Tensor:
    return values
