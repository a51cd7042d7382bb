"""Which layers feed which, and whether their cells lie where the image's pixels do."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from eclad_rapids.models import graph
from eclad_rapids.models.layers import Layer

IMAGES, LOGITS = "<images>", "<logits>"

# As shares of the height and width. No flip or turn maps these onto themselves.
_TESTED_CELLS = ((0.05, 0.3), (0.3, 0.95), (0.95, 0.7), (0.7, 0.05), (0.25, 0.75), (0.75, 0.25))
_MAX_DEEP_TESTS = 4
_FRAME_SLACK = 0.03  # of the image's side, on top of half a cell


class Tapped(NamedTuple):
    """Describes a layer's output in a trial run, noted before anything could change it in place."""

    edge: GradientEdge | None
    shape: torch.Size
    base: Node | None  # If the output is a view, changing it in place leaves only this node.
    has_weights: bool
    enlarges: bool  # whether it ends by padding a map, or only makes its input larger

    @classmethod
    def of(cls, part: nn.Module, inputs: Sequence[Any], output: torch.Tensor) -> "Tapped":
        edge = get_gradient_edge(output) if output.grad_fn else None
        is_whole_view = output._base is not None and output._base.numel() == output.numel()
        base = output._base.grad_fn if output._base is not None and is_whole_view else None
        has_weights = getattr(part, "follows_weights", any(True for _ in part.parameters()))
        given = inputs[0].shape if inputs and isinstance(inputs[0], torch.Tensor) else output.shape
        grows = given[:2] == output.shape[:2] and given.numel() < output.numel()
        pads = output.grad_fn is not None and "Pad" in output.grad_fn.name()
        enlarges = (grows and not has_weights) or (pads and given != output.shape)
        return cls(edge, output.shape, base, has_weights, enlarges)


@dataclass(frozen=True)
class Wiring:
    """Records how the layers connect, by name. It is empty if autograd cannot follow the model."""

    sources: Mapping[str, frozenset[str]] = field(default_factory=dict)  # what each reads directly
    displaced: frozenset[str] = frozenset()  # those that see the image flipped, turned or cropped
    weightless: frozenset[str] = frozenset()  # those that come before any weights
    enlarging: frozenset[str] = frozenset()  # those that pad or enlarge, and so compute nothing

    def before(self, names: Collection[str]) -> set[str]:
        """Return these layers and all that they depend on."""
        found = set(names)
        for name in reversed(list(self.sources)):
            if name in found:
                found |= self.sources[name]
        return found

    def bypasses(self, chosen: Collection[str]) -> list[str]:
        """Name the last layer, or IMAGES, on each path to the logits that avoids `chosen`."""
        reached = {IMAGES}
        for name, sources in self.sources.items():
            if name not in chosen and not reached.isdisjoint(sources):
                reached.add(name)
        return sorted(reached & self.sources.get(LOGITS, frozenset()))


def read_wiring(
    layers: Sequence[Layer], taps: Sequence[Tapped], inputs: torch.Tensor, logits: torch.Tensor
) -> Wiring:
    """Read the wiring off the graph of a trial run on `inputs`."""
    names: dict[Node, str] = {}
    sources: dict[str, frozenset[str]] = {}
    displaced: set[str] = set()
    weightless = {IMAGES}
    deep_tests = 0

    def sources_among(steps: set[Node]) -> frozenset[str]:
        return frozenset(names.get(s, IMAGES) for s in steps if s in names or graph.is_input(s))

    for layer, tap in zip(layers, taps, strict=True):
        if tap.edge is None:
            continue
        steps = graph.walk_back([tap.edge.node], names.__contains__)
        own = sources[layer.name] = sources_among(steps)
        may_have_moved = any(graph.may_move_pixels(step) for step in steps if step not in names)
        names[tap.edge.node] = layer.name
        if tap.base is not None:
            names.setdefault(tap.base, layer.name)
        # The first layers are always tested. Deeper ones cost more, so they are tested only after
        # a step that may have moved the pixels.
        is_displaced = bool(own & displaced)
        if own <= weightless:
            is_displaced = not _lies_on_image(layer, tap, inputs)
            if not tap.has_weights:
                weightless.add(layer.name)
        elif may_have_moved and tap.has_weights and layer.layout == "NCHW":
            is_flip = any(step.name().startswith(("Flip", "Rot90")) for step in steps)
            may_be_flipped_back = is_displaced and is_flip
            if may_be_flipped_back or (not is_displaced and deep_tests < _MAX_DEEP_TESTS):
                is_displaced = not _lies_on_image(layer, tap, inputs)
                deep_tests += 1
        if is_displaced:
            displaced.add(layer.name)
    sources[LOGITS] = sources_among(graph.walk_back([logits.grad_fn], names.__contains__))
    enlarging = (layer.name for layer, tap in zip(layers, taps, strict=True) if tap.enlarges)
    return Wiring(sources, frozenset(displaced), frozenset(weightless), frozenset(enlarging))


def _lies_on_image(layer: Layer, tap: Tapped, inputs: torch.Tensor) -> bool:
    """Say whether some cells each respond to the pixels at their own place in the image."""
    grid = (layer.height, layer.width)
    signs = torch.arange(layer.channels, device=inputs.device).cos()
    for shares in _TESTED_CELLS:
        cell = [int(share * side) for share, side in zip(shares, grid, strict=True)]
        seed = inputs.new_zeros(tap.shape)
        layer.as_grid(seed)[0, cell[0], cell[1]] = signs
        try:
            (gradient,) = torch.autograd.grad([tap.edge], [inputs], [seed], retain_graph=True)  # type: ignore[arg-type]
        except RuntimeError:  # A step without a gradient leaves nothing to measure.
            return True
        response = gradient[0].abs().sum(dim=0)
        seen = torch.nonzero(response > response.max() / 10)
        if len(seen) == 0:
            continue
        for axis in (0, 1):
            first, last = seen[:, axis].min().item(), seen[:, axis].max().item() + 1
            side = response.shape[axis]
            place = (cell[axis] + 0.5) / grid[axis]
            slack = _FRAME_SLACK + 0.5 / grid[axis]
            if not first / side - slack <= place <= last / side + slack:
                return False
    return True
