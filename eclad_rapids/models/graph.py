"""Reading autograd's graph of a trial run, which shows what was computed from what."""

import re
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

_WEIGHTED = re.compile(r"(Addmm|Addmv|Baddbmm|Bmm|Convolution|Dot|Linear|Mm|Mv)Backward")


def walk_back(starts: Iterable[Node | None], is_end: Callable[[Node], bool]) -> set[Node]:
    """Collect the operations that `starts` depend on, back to and including `is_end` nodes."""
    found: set[Node] = set()
    pending = list(starts)
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            if not is_end(node):
                pending += [parent for parent, _ in node.next_functions]
    return found


def is_input(node: Node) -> bool:
    """Say whether a node stands for the images, and not for a weight that is being trained."""
    leaf = getattr(node, "variable", None)
    return leaf is not None and not isinstance(leaf, torch.nn.Parameter)


def applies_weights(node: Node) -> bool:
    """Say whether a step is a convolution or a matrix product."""
    return _WEIGHTED.match(node.name()) is not None


def shape_of(node: Any) -> tuple[int, ...]:
    """Return the shape of a step's result."""
    return tuple(node._input_metadata[0].shape)


def after_last_weights(tensor: torch.Tensor) -> set[Node]:
    """Collect the last linear or convolutional steps before a tensor, and all that follows them."""
    return walk_back([tensor.grad_fn], applies_weights)


def depends_only_on(tensor: torch.Tensor, nodes: Container[Node | None]) -> bool:
    """Say whether every path from the images to a tensor leads through one of the nodes."""
    return not any(map(is_input, walk_back([tensor.grad_fn], lambda node: node in nodes)))


def applies_weights_last(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is the result of a linear layer, at most reshaped."""
    steps = after_last_weights(tensor)
    return bool(steps) and all(applies_weights(s) or "View" in s.name() for s in steps)


def may_move_pixels(node: Node) -> bool:
    """Say whether a step flips, turns, warps or cuts a map along its rows or columns."""
    if node.name().startswith("SliceBackward"):
        return getattr(node, "_saved_dim", 0) > 1  # Negative axes are saved as large numbers.
    return node.name().startswith(("Flip", "Rot90", "GridSampler"))


class UnbrokenGraph(TorchFunctionMode):
    """Makes a model's own `no_grad` and `detach` do nothing, so that the graph shows all of it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_set_grad_enabled":
            return None
        return args[0] if name == "detach" else func(*args, **(kwargs or {}))
