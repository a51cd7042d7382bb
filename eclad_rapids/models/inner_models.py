"""Finding out what a module does to its input before it hands that on."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

_SIDE = 64


class _ReachedError(Exception):
    """Ends a pass at the first of the watched modules."""


def first_reached(
    module: nn.Module, parts: Sequence[nn.Module], inputs: torch.Tensor
) -> tuple[nn.Module, Any] | None:
    """Run a module until it calls one of its `parts`. Return that one, and its first argument."""
    reached = []

    def stop(part: nn.Module, arguments: Any, named: dict[str, Any]) -> None:
        reached.append((part, next(iter([*arguments, *named.values()]), None)))
        raise _ReachedError

    like = next((value for value in module.parameters() if value.is_floating_point()), inputs)
    # A model that fails here fails its trial run too, which says why.
    with ExitStack() as hooks, torch.no_grad(), suppress(Exception):
        for part in parts:
            hooks.enter_context(part.register_forward_pre_hook(stop, with_kwargs=True))
        if parts:
            module(inputs.to(like, copy=True))
    return reached[0] if reached else None


def flat_pictures(channels: int = 3) -> torch.Tensor:
    """Return three inputs, whose values are all 0, all 0.5 and all 1."""
    return torch.linspace(0, 1, 3)[:, None, None, None].repeat(1, channels, _SIDE, _SIDE)


def handed_the_input(module: nn.Module, parts: Sequence[nn.Module]) -> nn.Module | None:
    """Return the one of its `parts` that a module calls with its own input, unchanged."""
    part, given = first_reached(module, parts, flat_pictures()) or (None, None)
    is_same = isinstance(given, torch.Tensor) and torch.equal(given.cpu().float(), flat_pictures())
    return part if is_same else None


def own_scaling(module: nn.Module) -> int | None:
    """Return the value of white, 1 or 255, for a model that normalises its input itself.

    That shows in what its first weights are given.
    """
    kinds = nn.Conv2d | nn.Linear | nn.BatchNorm2d
    parts = [part for part in module.modules() if isinstance(part, kinds)]
    tries = (first_reached(module, parts, flat_pictures(channels)) for channels in (3, 1))
    _, given = next(filter(None, tries), (None, None))
    if not isinstance(given, torch.Tensor) or given.ndim != 4 or len(given) != 3:
        return None
    black, grey, white = given[:, :, given.shape[2] // 2, given.shape[3] // 2].double()
    if not (white > black).all() or not torch.allclose(grey, (black + white) / 2, atol=1e-4):
        return None
    mean, std = -black / (white - black), 1 / (white - black)
    for scale in (1, 255):
        is_centred = (0.1 * scale < mean) & (mean < 0.9 * scale) & (std <= 1.001 * scale)
        # It may instead only turn one of the two ranges into the other.
        is_converted = (mean.abs() < 1e-3) & (std * 255 / scale**2 - 1).abs().lt(0.01)
        if (is_centred | is_converted).all():
            return scale
    return None
