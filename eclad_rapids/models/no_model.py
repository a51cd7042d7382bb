"""What takes the model's place in a run that checks only the data."""

import torch
from torch import nn


class NoModel(nn.Module):
    """Has a layer and an output, as every run's plan must. Nothing is ever read from them."""

    def __init__(self) -> None:
        super().__init__()
        self.grid = nn.AdaptiveAvgPool2d(2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.grid(images).mean(dim=(1, 2))
