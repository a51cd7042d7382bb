"""The ONNX operators that onnx2torch lacks, or converts in a way that does not serve here."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional


class Operator(nn.Module):
    """Is made from a node's attributes. A subclass has its operator's name."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        super().__init__()
        self.attributes = attributes


class Gelu(Operator):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return functional.gelu(values, approximate=self.attributes.get("approximate", "none"))


class GlobalAveragePool(Operator):
    """The converter's own needs shapes, which an export for any batch size often lacks."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values.mean(dim=tuple(range(2, values.ndim)), keepdim=True)


class LayerNormalization(Operator):
    """The converter's own needs shapes too."""

    def forward(self, values: torch.Tensor, scale: Any, bias: Any = None) -> torch.Tensor:
        shape = values.shape[self.attributes.get("axis", -1) :]
        return functional.layer_norm(
            values, shape, scale, bias, self.attributes.get("epsilon", 1e-5)
        )


class Slice(Operator):
    """The converter's own always flips, and so would seem to move the image."""

    def forward(
        self, values: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None
    ) -> Any:
        axes = range(len(starts)) if axes is None else axes.tolist()
        steps = [1] * len(starts) if steps is None else steps.tolist()
        for axis, *bounds in zip(axes, starts.tolist(), ends.tolist(), steps, strict=True):
            last = values.shape[axis] - 1
            start, end, step = slice(*bounds).indices(last + 1)
            if step < 0:
                values, start, end, step = values.flip(axis), last - start, last - end, -step
            values = values[(slice(None),) * (axis % values.ndim) + (slice(start, end, step),)]
        return values


OPERATORS = {each.__name__: each for each in (Gelu, GlobalAveragePool, LayerNormalization, Slice)}
