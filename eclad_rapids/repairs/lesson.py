"""What every method of repair learns from, and how its result is scored on a validation part."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from eclad_rapids._progress import track
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device, slices
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.resume import label_arrays
from eclad_rapids.repairs.donors import Donors
from eclad_rapids.repairs.edits import Steps, counterfactuals, draws_for
from eclad_rapids.repairs.masked_images import MaskedImages

FOLDS = 5  # The first is the validation part.
CLEARLY_LOWER = 0.9  # of a loss, for one method to take the place of another that came first
_PAIRS = 2  # of counterfactuals, for each image
_EDITED_AT_ONCE, _FITTING_STEPS = 32, 60


class Attempt(NamedTuple):
    """Holds how one method did on counterfactuals of images that it had not learned from."""

    method: str
    loss: float  # on the validation part, as a share of the loss of a constant answer
    worst_group: float  # an accuracy


@dataclass(frozen=True)
class Lesson:
    """Holds the images to train on, with all that a method needs to know of them."""

    plan: Plan
    images: MaskedImages
    donors: Donors
    has: np.ndarray  # (image, cause)
    folds: np.ndarray  # (image,)

    def only(self, rows: np.ndarray) -> "Lesson":
        return replace(
            self, images=self.images.only(rows), has=self.has[rows], folds=self.folds[rows]
        )

    @cached_property
    def labels(self) -> np.ndarray:
        (labels,) = label_arrays(self.plan, self.images.source).values()
        return labels[self.images.positions]

    @cached_property
    def classes(self) -> np.ndarray:
        """Each image's class. For several labels or a regressor, all images are in one."""
        return self.images.classes * self.plan.task.is_exclusive

    @cached_property
    def weights(self) -> np.ndarray:
        """Each image's weight, by which all of a classifier's classes count alike."""
        weights = 1 / np.bincount(self.classes)[self.classes]
        return (weights / weights.mean()).astype(np.float32)

    @cached_property
    def _draws(self) -> np.ndarray:
        """The (version, image, cause, draw) numbers. A pair differs only in its coins."""
        seed, n_causes = self.donors.seed, len(self.donors.causes)
        rngs = (random_generator(seed, Stream.REPAIR_PAIRS, each) for each in self.images.positions)
        draws = np.stack([draws_for(rng, _PAIRS, n_causes) for rng in rngs], axis=1).repeat(2, 0)
        draws[1::2, ..., 0] = 1 - draws[1::2, ..., 0]
        return draws

    @property
    def is_given(self) -> np.ndarray:
        """The (version, image, cause) flags of the counterfactuals among the `versions`."""
        return self._draws[..., 0] < 0.5

    def versions(self, edits: Sequence[Steps], device: Device) -> Iterator[torch.Tensor]:
        """Yield (version, image, y, x, channel) pixels: some counterfactuals, and then unedited."""
        parts = slices(len(self.images), _EDITED_AT_ONCE)
        read = zip(parts, self.images.read_ahead(parts, device), strict=True)
        for part, scenes in track(read, "Running the model on edits", len(parts)):
            with device.computing():
                here = scenes.on(device)
                edited = [counterfactuals(edits, here, draws[part]) for draws in self._draws]
                versions = torch.stack([*edited, here.pixels.float()])
            yield versions

    def worst_group(self, is_right: np.ndarray) -> float:
        """Return the lowest accuracy in a cause's class or the rest, with the cause or without."""
        shares = []
        for number, cause in enumerate(self.donors.causes):
            is_cued = self.images.are_of(self.plan.task, cause.cued_class)
            groups = 2 * is_cued + self.is_given[..., number]
            shares += [is_right[groups == each].mean() for each in np.unique(groups)]
        return float(min(shares))


def folds_of(classes: np.ndarray, units: np.ndarray, seed: int) -> np.ndarray:
    """Deal the units out in turn, class by class, so that no twin or group is in two folds."""
    _, first, numbers = np.unique(units, return_index=True, return_inverse=True)
    chance = random_generator(seed, Stream.REPAIR_FOLDS).random(len(first))
    return (np.lexsort((chance, classes[first])).argsort() % FOLDS)[numbers]


def minimise(loss: Callable[[], torch.Tensor], *values: torch.Tensor) -> None:
    """Move some tensors, in place, to where a smooth loss is lowest."""
    with torch.enable_grad():
        leaves = [each.requires_grad_() for each in values]
        optimizer = torch.optim.LBFGS(
            leaves, max_iter=_FITTING_STEPS, line_search_fn="strong_wolfe", tolerance_change=1e-6
        )

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            (found := loss()).backward()
            return found.detach()

        optimizer.step(step)
    for each in values:
        each.requires_grad_(False)


class Scorer:
    """Scores (version, image, output) values for a lesson's counterfactuals, on their device."""

    def __init__(
        self,
        lesson: Lesson,
        device: Device,
        as_logits: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
    ) -> None:
        self._head, self._as_logits = lesson.plan.head, as_logits
        self._labels = device.send(torch.from_numpy(lesson.labels))
        self.weights = device.send(torch.from_numpy(lesson.weights))

    def losses(self, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the (version, image) losses, and whether each answer is right."""
        labels = torch.cat([self._labels] * len(outputs))
        losses, hits = self._head.losses(self._as_logits(outputs.flatten(0, 1)), labels)
        return losses.view(outputs.shape[:2]), hits.view(outputs.shape[:2])

    def loss(self, outputs: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
        weights = (self.weights if weights is None else weights).expand(outputs.shape[:2])
        return (self.losses(outputs)[0] * weights).sum() / weights.sum()

    def best_scale(self, outputs: torch.Tensor, centre: torch.Tensor) -> float:
        """Return by what to multiply the outputs' distances from a centre, for the lowest loss.

        A method is then judged by what it knows, and not by how sure of it it is.
        """
        scales = 2 ** np.arange(-4, 5.1, 0.25)
        losses = torch.stack([self.loss(centre.lerp(outputs, float(each))) for each in scales])
        return float(scales[int(losses.argmin())])

    def relative_loss(self, outputs: torch.Tensor, weights: torch.Tensor | None = None) -> float:
        """Return the loss at the best scale, as a share of that of a constant answer."""
        centre = outputs.mean(dim=(0, 1)).expand_as(outputs)
        scaled = centre.lerp(outputs, self.best_scale(outputs, centre))
        return float(self.loss(scaled, weights) / self.loss(centre, weights))
