"""Two ways to train: one that converges on small datasets, and the ECLAD paper's."""

import math
from abc import ABC, abstractmethod

import torch
from torch import nn
from torch.optim import lr_scheduler

from eclad_rapids.options.studies import TrainOptions


def _uniform(low: float, high: float, like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Draw uniform numbers of that shape for each image in `like`.

    They are drawn on the host, so that every device trains on the same numbers.
    """
    return torch.empty(len(like), *shape).uniform_(low, high).to(like.device)


class Recipe(ABC):
    """A way to train: its optimizer, schedule, order of images and augmentation.

    Images are (image, y, x, channel) floats from 0 to 255.
    """

    optimizer: torch.optim.Optimizer
    epochs: int

    @abstractmethod
    def order(self, classes: torch.Tensor) -> torch.Tensor:
        """Return the positions of one epoch's images, in the order in which to train on them."""

    @abstractmethod
    def augment(self, images: torch.Tensor) -> torch.Tensor: ...

    def after_step(self) -> None:  # noqa: B027
        pass

    def is_done(self, loss: float) -> bool:
        """Take the loss after an epoch, and say whether training should stop early."""
        return False


class OneCycle(Recipe):
    """The recipe for small datasets.

    It uses AdamW with one cycle up to a rate of 2e-3. It changes no image unless it is asked to,
    since any change might be the very thing that tells the classes apart.
    """

    def __init__(self, module: nn.Module, steps_per_epoch: int, options: TrainOptions) -> None:
        # A few dozen images need as many steps as a few hundred do.
        self.epochs = options.epochs or max(14, math.ceil(120 / steps_per_epoch))
        self.optimizer = torch.optim.AdamW(module.parameters(), weight_decay=0.01)
        steps = max(4, self.epochs * steps_per_epoch)
        self._schedule = lr_scheduler.OneCycleLR(self.optimizer, 2e-3, total_steps=steps)
        self._turns, self._brightness = options.turns, options.brightness

    def order(self, classes: torch.Tensor) -> torch.Tensor:
        return torch.randperm(len(classes))

    def augment(self, images: torch.Tensor) -> torch.Tensor:
        if self._turns:
            # A quarter turn would change the shape of an image that is not square.
            step = 1 if images.shape[1] == images.shape[2] else 2
            turns = (torch.randint(4, (len(images),)) * step).tolist()
            images = torch.stack([image.rot90(k) for image, k in zip(images, turns, strict=True)])
        if reach := self._brightness:
            images = (images * _uniform(1 - reach, 1 + reach, images, 1, 1, 1)).clamp(0, 255)
        return images

    def after_step(self) -> None:
        self._schedule.step()


class Paper(Recipe):
    """The recipe of the ECLAD paper's Appendix B.

    It uses SGD at a rate of 0.1 that falls on a plateau, balanced batches, jitter and affine warps.
    The appendix gives no patience, stopping rule or strengths for the augmentation. These are ours.
    """

    def __init__(self, module: nn.Module, steps_per_epoch: int, options: TrainOptions) -> None:
        self.epochs = options.epochs or 60
        self.optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
        self._schedule = lr_scheduler.ReduceLROnPlateau(self.optimizer, factor=0.1, patience=3)

    def order(self, classes: torch.Tensor) -> torch.Tensor:
        return torch.multinomial(1 / classes.bincount()[classes], len(classes), replacement=True)

    def augment(self, images: torch.Tensor) -> torch.Tensor:
        brightness, contrast, saturation = _uniform(0.8, 1.2, images, 3, 1, 1, 1).unbind(1)
        images = torch.lerp(images.mean(dim=3, keepdim=True), images, saturation)
        images = torch.lerp(images.mean(dim=(1, 2, 3), keepdim=True), images, contrast) * brightness
        angle, zoom = _uniform(-0.17, 0.17, images), _uniform(0.95, 1.05, images)
        cos, sin = zoom * angle.cos(), zoom * angle.sin()
        dx, dy = _uniform(-0.1, 0.1, images, 2).unbind(1)
        warp = torch.stack([cos, -sin, dx, sin, cos, dy], dim=1).view(-1, 2, 3)
        planes = images.permute(0, 3, 1, 2)
        grid = nn.functional.affine_grid(warp, list(planes.shape), align_corners=False)
        warped = nn.functional.grid_sample(
            planes, grid, padding_mode="reflection", align_corners=False
        )
        return warped.permute(0, 2, 3, 1).clamp(0, 255)

    def is_done(self, loss: float) -> bool:
        self._schedule.step(loss)
        return self.optimizer.param_groups[0]["lr"] < 5e-4


RECIPES: dict[str, type[OneCycle] | type[Paper]] = {"one-cycle": OneCycle, "paper": Paper}
