"""The record of a layer whose activations a run reads."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Layer:
    """Describes one call of a module whose output is a grid of feature vectors."""

    name: str  # the module's, with @1, @2, ... if it is called more than once
    module: str
    call: int  # which call of the module this is, counted from 1
    # NCHW or NHWC for a map. NTC or TNC for tokens (T), among which are the grid's cells.
    # `input` for one vector per image, which is the module's input and not its output.
    layout: str
    height: int
    width: int
    channels: int
    trailing: int = 0  # how many other tokens follow the cells

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.height, self.width, self.channels)

    @property
    def has_tokens(self) -> bool:
        return self.layout in ("NTC", "TNC")

    def as_grid(self, output: "torch.Tensor") -> "torch.Tensor":
        """Return a view of the module's output as (image, y, x, channel)."""
        if self.layout == "input":
            return output[:, None, None]
        if self.has_tokens:
            tokens = output.transpose(0, 1) if self.layout == "TNC" else output
            end = tokens.shape[1] - self.trailing
            return tokens[:, end - self.height * self.width : end].unflatten(
                1, (self.height, self.width)
            )
        return output.permute(0, 2, 3, 1) if self.layout == "NCHW" else output


Centres = tuple[float, float, float, float]
"""The first cell's y and x, in pixels from the image's corner, and the steps to the next."""
