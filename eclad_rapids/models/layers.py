"""The record of a layer whose activations a run reads."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Layer:
    """One call of a module whose output is a grid of feature vectors."""

    name: str  # the module's, with @1, @2, ... if it is called more than once
    module: str
    call: int  # from 1
    # NCHW; NHWC; NTC or TNC for tokens that end in the grid's cells; or `input` for one vector
    # per image, which is the module's input and not its output.
    layout: str
    height: int
    width: int
    channels: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.height, self.width, self.channels)

    @property
    def has_tokens(self) -> bool:
        return self.layout in ("NTC", "TNC")

    def as_grid(self, output: torch.Tensor) -> torch.Tensor:
        """A view of the module's output as (image, y, x, channel)."""
        if self.layout == "input":
            return output[:, None, None]
        if self.has_tokens:
            tokens = output.transpose(0, 1) if self.layout == "TNC" else output
            return tokens[:, -self.height * self.width :].unflatten(1, (self.height, self.width))
        return output.permute(0, 2, 3, 1) if self.layout == "NCHW" else output

    def with_grid(self, output: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        """A new tensor like the module's output, with `grid` in place of its own."""
        if self.layout == "NTC":
            return torch.cat([output[:, : -self.height * self.width], grid.flatten(1, 2)], dim=1)
        if self.layout == "TNC":
            cells = grid.flatten(1, 2).transpose(0, 1)
            return torch.cat([output[: -self.height * self.width], cells])
        return torch.empty_like(output).copy_(
            grid.permute(0, 3, 1, 2) if self.layout == "NCHW" else grid
        )


Centres = tuple[float, float, float, float]
"""The first cell's y and x, in pixels from the image's corner, and the steps to the next."""
