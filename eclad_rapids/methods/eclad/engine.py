"""ECLAD's steps for a handful of images, on one device. Extraction and `explain` share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch

from eclad_rapids.backend.arrays import Array, namespace
from eclad_rapids.backend.device import slices
from eclad_rapids.lads import assignment, sensitivity
from eclad_rapids.lads.distances import squared_distances
from eclad_rapids.lads.sampling import sample_lads
from eclad_rapids.lads.steps import Steps
from eclad_rapids.methods.eclad.kernels import steps_for
from eclad_rapids.methods.engine import BaseEngine, finite_gradients, on_device

T = TypeVar("T")


@dataclass(frozen=True)
class Concepts:
    """All that is needed to find the concepts in an image."""

    centroids: np.ndarray  # (concept, channel), in activation units
    scale: np.ndarray  # (channel,), applied before measuring distances


@dataclass(frozen=True)
class Described:
    activations: list[Array]
    predicted: np.ndarray  # the top output for each image
    sensitivities: Array | None  # (image, class, y, x)
    gradients: list[list[Array]]  # per class, like the activations; empty unless kept


def _join(parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts)


def _join_layers(pieces: Sequence[Sequence[Array]]) -> list[Array]:
    return [_join(parts) for parts in zip(*pieces, strict=True)]


def _rows(layers: Sequence[Array], rows: slice) -> list[Array]:
    return [layer[rows, ...] for layer in layers]


class Engine(BaseEngine):
    @cached_property
    def _steps(self) -> Steps:
        plan = self.plan
        return steps_for(self.device, plan.matrices, plan.settings.n_concepts, plan.dtype)

    def _map(self, work: Callable[[Steps, slice], T], like: Array, bytes_each: int = 0) -> list[T]:
        """By default for steps that hold a map per concept: full-size, or at the layers' own."""
        plan, steps = self.plan, self._steps
        cells = sum(layer.height * layer.width for layer in plan.layers)
        per_concept = plan.map_bytes if steps.holds_maps else 8 * cells
        bytes_each = bytes_each or steps.n_concepts * per_concept + plan.map_bytes
        return self.device.map_slices(partial(work, steps), like.shape[0], bytes_each)

    @on_device
    def upload(self, arrays: Sequence[np.ndarray]) -> list[Array]:
        return [self.device.from_host(array) for array in arrays]

    @on_device
    def download(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        return [self.device.to_host(array) for array in arrays]

    @on_device
    def describe(
        self, pixels: torch.Tensor, *, differentiate: bool = False, keep_gradients: bool = False
    ) -> Described:
        """Run the network. Differentiating takes one backward pass per class."""
        batches = [
            self._describe_batch(pixels[rows], differentiate, keep_gradients)
            for rows in slices(len(pixels), self.batch_size)
        ]
        return Described(
            _join_layers([batch.activations for batch in batches]),
            np.concatenate([batch.predicted for batch in batches]),
            _join([batch.sensitivities for batch in batches]) if differentiate else None,
            [_join_layers(parts) for parts in zip(*(b.gradients for b in batches), strict=True)],
        )

    def _describe_batch(self, pixels: torch.Tensor, differentiate: bool, keep: bool) -> Described:
        forward = self.network.forward(pixels, differentiate=differentiate)
        activations = [self.device.from_torch(layer) for layer in forward.activations]
        xp = namespace(activations[0])
        maps, kept = [], []
        for tensors in forward.gradients:
            gradients = [self.device.from_torch(layer) for layer in tensors]
            maps.append(self._sensitivities(activations, gradients))
            if keep:
                kept.append(gradients)
        return Described(
            activations,
            self.checked_predictions(forward),
            xp.stack(maps, axis=1) if maps else None,
            kept,
        )

    def _sensitivities(self, activations: Sequence[Array], gradients: Sequence[Array]) -> Array:
        def work(steps: Steps, rows: slice) -> Array:
            return steps.sensitivities(_rows(activations, rows), _rows(gradients, rows))

        return _join(self._map(work, activations[0], self.plan.activation_bytes))

    @on_device
    def sensitivities(
        self, activations: Sequence[Array], gradients: Sequence[Sequence[np.ndarray]]
    ) -> Array:
        """The maps, (image, class, y, x), from each class's stored gradients."""
        maps = [self._sensitivities(activations, self.upload(layers)) for layers in gradients]
        return namespace(maps[0]).stack(maps, axis=1)

    @on_device
    def margin_maps(
        self, pixels: torch.Tensor, classes: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Each pixel's sensitivity to its image's class, less its mean one to the others.
        `weights` multiply each layer's part of that."""
        factors = [1] * len(self.plan.layers) if weights is None else weights.tolist()
        maps = []
        for rows in slices(len(pixels), self.batch_size):
            forward = self.network.forward(
                pixels[rows], differentiate=True, own=classes[rows], as_margin=True
            )
            gradients = [g * w for g, w in zip(next(forward.gradients), factors, strict=True)]
            arrays = (
                list(map(self.device.from_torch, t)) for t in (forward.activations, gradients)
            )
            maps.append(self.device.to_host(self._sensitivities(*arrays)))
        return finite_gradients(np.concatenate(maps))

    @on_device
    def sample(self, activations: Sequence[Array], positions: np.ndarray) -> np.ndarray:
        if not len(positions):
            return np.empty((0, self.plan.n_channels), self.plan.dtype)
        return self.device.to_host(sample_lads(activations, self.plan.matrices, positions))

    @on_device
    def assign(self, activations: Sequence[Array], concepts: Concepts) -> Array:
        rule = assignment.NearestCentroid.beside(concepts.centroids, concepts.scale, activations)

        def work(steps: Steps, rows: slice) -> Array:
            return steps.assign(_rows(activations, rows), rule)

        return _join(self._map(work, activations[0]))

    @on_device
    def count_moved(self, labels: Array, earlier: Array) -> int:
        return int(namespace(labels).count_nonzero(labels != earlier))

    @on_device
    def lad_sums(
        self, activations: Sequence[Array], labels: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        """Per concept, the sum of its pixels' LADs and their number."""

        def work(steps: Steps, rows: slice) -> tuple[Array, Array]:
            here = labels[rows, ...]
            return steps.lad_sums(_rows(activations, rows), here), steps.counts(here)

        sums, counts = zip(*self._map(work, labels), strict=True)
        return self.device.to_host(sum(sums[1:], sums[0])), self._to_host(counts).sum(axis=0)

    @on_device
    def score_maps(self, labels: Array, maps: Array) -> tuple[np.ndarray, np.ndarray]:
        """(image, concept, class) sums and (image, concept) areas, from sensitivity maps."""

        def work(steps: Steps, rows: slice) -> tuple[Array, Array]:
            here = labels[rows, ...]
            return steps.map_sums(here, maps[rows, ...]), steps.counts(here)

        sums, counts = zip(*self._map(work, labels), strict=True)
        return finite_gradients(self._to_host(sums)), self._to_host(counts)

    @on_device
    def score_forward(
        self, labels: Array, pixels: torch.Tensor, activations: Sequence[Array]
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `score_maps`, with one forward-mode pass per concept for all classes at once."""
        counts = self._to_host(
            self._map(lambda steps, rows: steps.counts(labels[rows, ...]), labels)
        )
        pixels = pixels.to(self.device.torch, non_blocking=True)
        sums = pixels.new_zeros((*counts.shape, self.plan.n_classes), dtype=self.network.dtype)
        for rows in slices(len(pixels), self.batch_size):
            for concept in np.flatnonzero(counts[rows].any(axis=0)).tolist():
                tangents = self._tangents(_rows(activations, rows), labels[rows, ...] == concept)
                sums[rows, concept] = self.network.directional_derivatives(pixels[rows], tangents)
        return finite_gradients(sums.cpu().numpy()), counts

    @on_device
    def distances(self, activations: Sequence[Array], concepts: Concepts) -> np.ndarray:
        """From each pixel's LAD to its nearest centroid, (image, y, x)."""

        def work(steps: Steps, rows: slice) -> Array:
            here = _rows(activations, rows)
            return squared_distances(here, concepts.centroids, concepts.scale, steps)

        bytes_each = len(concepts.centroids) * self.plan.map_bytes + 2 * self.plan.activation_bytes
        return np.sqrt(self._to_host(self._map(work, activations[0], bytes_each)).clip(0))

    def _tangents(self, activations: Sequence[Array], mask: Array) -> list[torch.Tensor]:
        def work(steps: Steps, rows: slice) -> list[Array]:
            return sensitivity.mask_tangents(
                _rows(activations, rows), mask[rows, ...], steps.upsampling
            )

        pieces = self._map(work, mask, 2 * self.plan.activation_bytes)
        return [self.device.to_torch(layer) for layer in _join_layers(pieces)]

    def _to_host(self, parts: Sequence[Array]) -> np.ndarray:
        return self.device.to_host(_join(parts))
