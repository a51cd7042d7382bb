"""ECLAD's steps for a handful of images, on one device. Extraction and `explain` share them.

A step only queues work, and gives arrays on the device. Its caller fetches what it needs at the
end, without holding the device, so that a GPU has the next block's work by then.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch

from eclad_rapids.backend.arrays import Array, namespace
from eclad_rapids.backend.device import slices
from eclad_rapids.execution.batching import retry_on_out_of_memory
from eclad_rapids.lads.assignment import NearestCentroid
from eclad_rapids.lads.sampling import sample_lads
from eclad_rapids.lads.steps import Steps
from eclad_rapids.lads.upsampling import Matrices
from eclad_rapids.methods.base.engine import (
    BaseEngine,
    matrices_for,
    require_finite_gradients,
)
from eclad_rapids.methods.eclad.kernels import steps_for

T = TypeVar("T")


@dataclass(frozen=True)
class Concepts:
    """All that is needed to find the concepts in an image."""

    centroids: np.ndarray  # (concept, channel), in activation units
    scale: np.ndarray  # (channel,), applied before measuring distances


@dataclass(frozen=True)
class Described:
    """What a run of the network gives for some images, still on the device."""

    activations: list[Array]
    outcomes: Array  # for `predictions`
    sensitivities: Array | None  # (image, class, y, x)
    # By batch, class and layer, if kept. They only go to the store, so batches are not joined.
    gradients: list[list[list[Array]]]


def _join(parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts)


def _join_layers(pieces: Sequence[Sequence[Array]]) -> list[Array]:
    return [_join(parts) for parts in zip(*pieces, strict=True)]


def _rows(values: Array | Sequence[Array], rows: slice) -> Array:
    """Return some images' part of an array, or of each layer in a list."""
    return [a[rows, ...] for a in values] if isinstance(values, Sequence) else values[rows, ...]


class Engine(BaseEngine):
    """ECLAD's network and per-pixel steps on one device."""

    @cached_property
    def matrices(self) -> list[Matrices]:
        return matrices_for(self.plan)

    @cached_property
    def _steps(self) -> Steps:
        plan = self.plan
        return steps_for(self.device, self.matrices, plan.settings.n_concepts, plan.dtype)

    def _map(
        self, step: Callable[..., T], *inputs: Array | Sequence[Array], bytes_each: int = 0
    ) -> list[T]:
        """Apply a step to slices of the images, each small enough for the device.

        Each input has a row for every image, or is a list of layers that have. `bytes_each` is the
        memory that one image needs. Its default suits steps that hold a map per concept, at full
        size or at the layers' own resolution.
        """
        plan, steps = self.plan, self._steps
        cells = sum(layer.height * layer.width for layer in plan.layers)
        per_concept = plan.map_bytes if steps.builds_full_size_maps else 8 * cells
        bytes_each = bytes_each or steps.n_concepts * per_concept + plan.map_bytes
        first = inputs[0][0] if isinstance(inputs[0], Sequence) else inputs[0]
        return self.device.map_slices(
            lambda rows: step(*(_rows(each, rows) for each in inputs)), first.shape[0], bytes_each
        )

    @retry_on_out_of_memory
    def upload(self, arrays: Sequence[np.ndarray]) -> list[Array]:
        return [self.device.from_host(array) for array in arrays]

    @retry_on_out_of_memory
    def describe(
        self, pixels: torch.Tensor, *, differentiate: bool = False, keep_gradients: bool = False
    ) -> Described:
        """Run the network. Differentiating takes one backward pass per class."""
        pixels = self.device.send(pixels)
        batches = [
            self._describe_batch(pixels[rows], differentiate, keep_gradients)
            for rows in slices(len(pixels), self.batching.batch_size)
        ]
        return Described(
            _join_layers([batch.activations for batch in batches]),
            _join([batch.outcomes for batch in batches]),
            _join([batch.sensitivities for batch in batches]) if differentiate else None,
            [kept for batch in batches for kept in batch.gradients],
        )

    def _describe_batch(self, pixels: torch.Tensor, differentiate: bool, keep: bool) -> Described:
        forward = self.network.forward(pixels, differentiate=differentiate)
        activations = [self.device.from_torch(layer) for layer in forward.activations]
        xp = namespace(activations[0])
        maps, kept = [], []
        # If the gradients are kept anyway, every backward pass runs first. PyTorch's threads spin
        # for a while after each pass, and would slow the steps in between.
        class_gradients = list(forward.gradients) if keep else forward.gradients
        for tensors in class_gradients:
            gradients = [self.device.from_torch(layer) for layer in tensors]
            maps.append(self._sensitivities(activations, gradients))
            if keep:
                kept.append(gradients)
        return Described(
            activations,
            self.device.from_torch(self.outcomes(forward)),
            xp.stack(maps, axis=1) if maps else None,
            [kept] if keep else [],
        )

    def _sensitivities(self, activations: Sequence[Array], gradients: Sequence[Array]) -> Array:
        step, size = self._steps.sensitivities, self.plan.activation_bytes
        return _join(self._map(step, activations, gradients, bytes_each=size))

    @retry_on_out_of_memory
    def sensitivities(
        self, activations: Sequence[Array], gradients: Sequence[Sequence[np.ndarray]]
    ) -> Array:
        """Compute the (image, class, y, x) sensitivity maps from each class's stored gradients."""
        maps = [self._sensitivities(activations, self.upload(layers)) for layers in gradients]
        return namespace(maps[0]).stack(maps, axis=1)

    @retry_on_out_of_memory
    def margin_maps(
        self, pixels: torch.Tensor, groups: np.ndarray | None, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each pixel's sensitivity to its image's class, less its mean one to the others.

        Without `groups`, that is the class that the model gives most surely. `weights` multiply
        each layer's part of that.
        """
        factors = [1] * len(self.plan.layers) if weights is None else weights.tolist()
        maps = []
        for rows in slices(len(pixels), self.batching.batch_size):
            own = None if groups is None else groups[rows]
            forward = self.network.forward(
                pixels[rows],
                differentiate=True,
                groups=own,
                of_answers=int(own is None),
                as_margin=True,
            )
            gradients = [g * w for g, w in zip(next(forward.gradients), factors, strict=True)]
            margins = self._sensitivities(
                [self.device.from_torch(layer) for layer in forward.activations],
                [self.device.from_torch(layer) for layer in gradients],
            )
            maps.append(self.device.to_host(margins))
        return require_finite_gradients(np.concatenate(maps))

    @retry_on_out_of_memory
    def sample(self, activations: Sequence[Array], positions: np.ndarray) -> Array:
        return sample_lads(activations, self.matrices, positions)

    @retry_on_out_of_memory
    def assign(self, activations: Sequence[Array], concepts: Concepts) -> Array:
        """Label each pixel with its nearest concept, as (image, y, x)."""
        rule = NearestCentroid.on_device_of(concepts.centroids, concepts.scale, activations)
        return _join(self._map(partial(self._steps.assign, rule=rule), activations))

    @retry_on_out_of_memory
    def count_moved(self, labels: Array, earlier: Array) -> Array:
        return namespace(labels).count_nonzero(labels != earlier, axis=(1, 2))

    @retry_on_out_of_memory
    def _counts(self, labels: Array) -> Array:
        """Count each concept's pixels in each image, as (image, concept)."""
        return _join(self._map(self._steps.counts, labels))

    @retry_on_out_of_memory
    def lad_sums(self, activations: Sequence[Array], labels: Array) -> dict[str, Array]:
        """Return the `sums` of each concept's LADs, and each image's `counts` of them."""
        sums = self._map(self._steps.lad_sums, activations, labels)
        return {"sums": sum(sums[1:], sums[0]), "counts": self._counts(labels)}

    def score(
        self, labels: Array, pixels: torch.Tensor | None, layers: Sequence[Array], maps: Array
    ) -> dict[str, Array]:
        """Return the (image, concept, class) `sums` of sensitivities, and the concepts' `counts`.

        Backward scoring sums the sensitivity `maps`. Forward scoring needs the `pixels` and their
        `layers`, and takes one pass per concept for all classes.
        """
        counts = self._counts(labels)
        if self.plan.scoring == "backward":
            sums = self._map_sums(labels, maps)
        elif self.plan.scoring == "forward":
            assert pixels is not None
            # Waiting for the counts pays off: each concept that a batch lacks saves a pass.
            is_present = self.device.fetch({"counts": counts})["counts"] > 0
            sums = self._derivatives(labels, pixels, layers, is_present)
        else:  # The model has no answer to be sensitive to.
            (sums,) = self.upload([np.zeros((*counts.shape, 1), self.plan.dtype)])
        return {"sums": sums, "counts": counts}

    @retry_on_out_of_memory
    def _map_sums(self, labels: Array, maps: Array) -> Array:
        return _join(self._map(self._steps.map_sums, labels, maps))

    @retry_on_out_of_memory
    def _derivatives(
        self, labels: Array, pixels: torch.Tensor, layers: Sequence[Array], is_present: np.ndarray
    ) -> Array:
        """Return the (image, concept, class) sums of sensitivities, as directional derivatives."""
        pixels = self.device.send(pixels)
        sums = pixels.new_zeros((*is_present.shape, self.plan.n_targets), dtype=self.network.dtype)
        for rows in slices(len(pixels), self.batching.batch_size):
            for concept in np.flatnonzero(is_present[rows].any(axis=0)).tolist():
                tangents = self._tangents(_rows(layers, rows), labels[rows, ...] == concept)
                sums[rows, concept] = self.network.directional_derivatives(pixels[rows], tangents)
        return self.device.from_torch(sums)

    def nearest(
        self, activations: Sequence[Array], concepts: Concepts
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's concept and its LAD's distance to that centroid, as host arrays."""
        labels = self.assign(activations, concepts)
        squares = self._squared_distances(activations, concepts)
        found = self.device.fetch({"labels": labels, "squares": squares})
        return found["labels"], np.sqrt(found["squares"].clip(0))

    @retry_on_out_of_memory
    def _squared_distances(self, activations: Sequence[Array], concepts: Concepts) -> Array:
        centroids, scale = concepts.centroids, concepts.scale
        step = partial(self._steps.squared_distances, centroids=centroids, scale=scale)
        size = len(centroids) * self.plan.map_bytes + 2 * self.plan.activation_bytes
        return _join(self._map(step, activations, bytes_each=size))

    def _tangents(self, activations: Sequence[Array], mask: Array) -> list[torch.Tensor]:
        """Return, per layer, the tangent whose product with a gradient is a mask's sensitivity."""
        size = 2 * self.plan.activation_bytes
        pieces = self._map(self._steps.tangents, activations, mask, bytes_each=size)
        return [self.device.to_torch(layer) for layer in _join_layers(pieces)]
