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


class _ReadCounter(TorchFunctionMode):
    """Counts the operations that read each watched tensor's values."""

    def __init__(self) -> None:
        super().__init__()
        # Holding a tensor keeps its id from being reused.
        self.watched: dict[int, tuple[torch.Tensor, str]] = {}
        self.reads: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Asking for a shape, a dtype or the like does not read the values.
        if isinstance(result, torch.Tensor | tuple | list | None) and not isinstance(
            result, torch.Size
        ):
            for argument in (*args, *(kwargs or {}).values()):
                for value in argument if isinstance(argument, tuple | list) else [argument]:
                    if id(value) in self.watched:
                        self.reads[self.watched[id(value)][1]] += 1
        return result


def _read_output(_module: nn.Module, _arguments: Any, output: Any) -> None:
    """Touch a module's output, so that `_ReadCounter` counts one more read of it."""
    main_tensor(output).detach()


def _is_plain(part: nn.Module, kind: type) -> bool:
    """Say whether a module is exactly of this type, and has no forward hooks."""
    return type(part) is kind and not (part._forward_hooks or part._forward_pre_hooks)


def _foldable_pairs(
    module: nn.Module, inputs: torch.Tensor, tapped: Collection[str]
) -> list[tuple[str, str]]:
    """Return the names of each convolution and BatchNorm that can be folded together.

    The convolution's output must go to that BatchNorm alone, and each must be called once.
    """
    counter = _ReadCounter()
    calls = Counter[str]()
    pairs: list[tuple[str, str]] = []

    def note(name: str, part: nn.Module, arguments: Any, output: torch.Tensor) -> None:
        calls[name] += 1
        if isinstance(part, nn.Conv2d):
            counter.watched[id(output)] = (output, name)
        elif arguments and id(arguments[0]) in counter.watched and part.running_var is not None:
            pairs.append((counter.watched[id(arguments[0])][1], name))

    with ExitStack() as hooks, torch.no_grad():
        for name, part in module.named_modules():
            if _is_plain(part, nn.Conv2d) or _is_plain(part, nn.BatchNorm2d):
                hooks.enter_context(part.register_forward_hook(partial(note, name)))
        for name in tapped:  # A tap is one more reader.
            hooks.enter_context(module.get_submodule(name).register_forward_hook(_read_output))
        # A parent may also use a convolution's weights by itself.
        for name, weight in module.named_parameters():
            counter.watched[id(weight)] = (weight, name)
        with counter:
            module(inputs)
    return [
        (conv, norm)
        for conv, norm in pairs
        if calls[conv] == calls[norm] == counter.reads[conv] == counter.reads[f"{conv}.weight"] == 1
    ]


def fold_batch_norms(module: nn.Module, inputs: torch.Tensor, tapped: Collection[str]) -> None:
    """Fold a frozen module's BatchNorms into their convolutions, in place.

    Its output stays the same, and so do those of the `tapped` modules.
    """
    for conv_name, norm_name in _foldable_pairs(module, inputs, tapped):
        conv: Any = module.get_submodule(conv_name)
        norm: Any = module.get_submodule(norm_name)
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight,
            conv.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        norm.forward = _unchanged


def _unchanged(values: torch.Tensor) -> torch.Tensor:
    return values
