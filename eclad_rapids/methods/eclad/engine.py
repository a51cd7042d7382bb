"""ECLAD's steps for a handful of images, on one device. Extraction and `explain` share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from torch import nn

from eclad_rapids._progress import log
from eclad_rapids.backend.arrays import Array, namespace
from eclad_rapids.backend.device import Device, slices
from eclad_rapids.errors import InputError, RunError
from eclad_rapids.lads import assignment, sensitivity
from eclad_rapids.lads.sampling import sample_lads
from eclad_rapids.lads.upsampling import Upsampling
from eclad_rapids.methods.plan import Plan
from eclad_rapids.models.network import Network

P = ParamSpec("P")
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


def _on_device(
    step: Callable[Concatenate["Engine", P], T],
) -> Callable[Concatenate["Engine", P], T]:
    """Hold the device for a step, and try it again in smaller pieces if memory runs out."""

    @wraps(step)
    def guarded(engine: "Engine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with engine.device.computing():
            while True:
                try:
                    return step(engine, *args, **kwargs)
                except (torch.OutOfMemoryError, MemoryError):
                    pass  # Leaving the handler frees what the traceback holds.
                engine.economise()

    return guarded


def _join(parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts)


def _join_layers(pieces: Sequence[Sequence[Array]]) -> list[Array]:
    return [_join(parts) for parts in zip(*pieces, strict=True)]


def _rows(layers: Sequence[Array], rows: slice) -> list[Array]:
    return [layer[rows, ...] for layer in layers]


class Engine:
    def __init__(
        self,
        module: nn.Module,
        plan: Plan,
        device: Device,
        batch_size: int,
        free_memory: Callable[[], bool] = lambda: False,
    ) -> None:
        self.plan = plan
        self.device = device
        self.batch_size = min(batch_size, plan.block_size)
        self._free_memory = free_memory
        self._n_concepts = plan.settings.n_concepts
        with device.computing():
            self.network = Network(
                module,
                plan.layers,
                plan.class_outputs,
                plan.settings.target,
                plan.preprocessing,
                device.torch,
            )
            like = device.from_host(np.zeros(1, plan.dtype))
            self._upsampling = Upsampling.beside(plan.matrices, like)

    def economise(self) -> None:
        if self.batch_size > 1:
            self.batch_size //= 2
            self.device.slice_bytes = max(1, self.device.slice_bytes // 2)
            log.warning("Out of memory: going on with batches of %d", self.batch_size)
        elif self._free_memory():
            log.warning("Out of memory: going on without the cache")
        else:
            raise RunError(
                "Out of memory with a single image per batch. Free the device and run the same "
                "command again, or lower --size or --n-concepts."
            )

    def _map(self, work: Callable[[slice], T], like: Array, bytes_each: int) -> list[T]:
        return self.device.map_slices(work, like.shape[0], bytes_each)

    def _map_pixels(self, work: Callable[[slice], T], like: Array) -> list[T]:
        """For steps that hold a full-size map per concept."""
        return self._map(work, like, self._n_concepts * self.plan.map_bytes)

    @_on_device
    def upload(self, arrays: Sequence[np.ndarray]) -> list[Array]:
        return [self.device.from_host(array) for array in arrays]

    @_on_device
    def download(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        return [self.device.to_host(array) for array in arrays]

    @_on_device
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
        # Everything that the host needs comes back in one copy, after the work is queued.
        finite = [tensor.sum().isfinite() for tensor in (*forward.activations, forward.logits)]
        summary = torch.cat([torch.stack(finite), forward.logits.argmax(dim=1)]).cpu().numpy()
        self._require_finite(summary[: len(finite)])
        return Described(
            activations,
            summary[len(finite) :],
            xp.stack(maps, axis=1) if maps else None,
            kept,
        )

    def _require_finite(self, finite: np.ndarray) -> None:
        if not finite.all():
            places = [f"The layer {layer.name}" for layer in self.plan.layers] + ["The model"]
            raise InputError(
                f"{places[finite.argmin()]} gives NaN or infinite values. "
                "Check the weights, the images, and --mean and --std."
            )

    def _sensitivities(self, activations: Sequence[Array], gradients: Sequence[Array]) -> Array:
        def work(rows: slice) -> Array:
            return sensitivity.pixel_sensitivities(
                _rows(activations, rows), _rows(gradients, rows), self._upsampling
            )

        return _join(self._map(work, activations[0], self.plan.activation_bytes))

    @_on_device
    def sensitivities(
        self, activations: Sequence[Array], gradients: Sequence[Sequence[np.ndarray]]
    ) -> Array:
        """The maps, (image, class, y, x), from each class's stored gradients."""
        maps = [self._sensitivities(activations, self.upload(layers)) for layers in gradients]
        return namespace(maps[0]).stack(maps, axis=1)

    @_on_device
    def sample(self, activations: Sequence[Array], positions: np.ndarray) -> np.ndarray:
        if not len(positions):
            return np.empty((0, self.plan.n_channels), self.plan.dtype)
        return self.device.to_host(sample_lads(activations, self.plan.matrices, positions))

    @_on_device
    def assign(self, activations: Sequence[Array], concepts: Concepts) -> Array:
        rule = assignment.NearestCentroid.beside(concepts.centroids, concepts.scale, activations)

        def work(rows: slice) -> Array:
            return assignment.assign(_rows(activations, rows), rule, self._upsampling)

        return _join(self._map_pixels(work, activations[0]))

    @_on_device
    def count_moved(self, labels: Array, earlier: Array) -> int:
        return int(namespace(labels).count_nonzero(labels != earlier))

    @_on_device
    def lad_sums(
        self, activations: Sequence[Array], labels: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        """Per concept, the sum of its pixels' LADs and their number."""

        def work(rows: slice) -> tuple[Array, Array]:
            masks = assignment.concept_masks(labels[rows, ...], self._n_concepts)
            sums = assignment.lad_sums(_rows(activations, rows), masks, self._upsampling)
            return sums, assignment.pixel_counts(masks)

        sums, counts = zip(*self._map_pixels(work, labels), strict=True)
        return self.device.to_host(sum(sums[1:], sums[0])), self._to_host(counts).sum(axis=0)

    @_on_device
    def score_maps(self, labels: Array, maps: Array) -> tuple[np.ndarray, np.ndarray]:
        """(image, concept, class) sums and (image, concept) areas, from sensitivity maps."""

        def work(rows: slice) -> tuple[Array, Array]:
            masks = assignment.concept_masks(labels[rows, ...], self._n_concepts)
            sums = sensitivity.sums_under_masks(masks, maps[rows, ...])
            return sums, assignment.pixel_counts(masks)

        sums, counts = zip(*self._map_pixels(work, labels), strict=True)
        return _finite_sums(self._to_host(sums)), self._to_host(counts)

    @_on_device
    def score_forward(
        self, labels: Array, pixels: torch.Tensor, activations: Sequence[Array]
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `score_maps`, with one forward-mode pass per concept for all classes at once."""

        def count(rows: slice) -> Array:
            masks = assignment.concept_masks(labels[rows, ...], self._n_concepts)
            return assignment.pixel_counts(masks)

        counts = self._to_host(self._map_pixels(count, labels))
        pixels = pixels.to(self.device.torch, non_blocking=True)
        sums = pixels.new_zeros((*counts.shape, self.plan.n_classes), dtype=self.network.dtype)
        for rows in slices(len(pixels), self.batch_size):
            for concept in np.flatnonzero(counts[rows].any(axis=0)).tolist():
                tangents = self._tangents(_rows(activations, rows), labels[rows, ...] == concept)
                sums[rows, concept] = self.network.directional_derivatives(pixels[rows], tangents)
        return _finite_sums(sums.cpu().numpy()), counts

    def _tangents(self, activations: Sequence[Array], mask: Array) -> list[torch.Tensor]:
        def work(rows: slice) -> list[Array]:
            return sensitivity.mask_tangents(
                _rows(activations, rows), mask[rows, ...], self._upsampling
            )

        pieces = self._map(work, mask, 2 * self.plan.activation_bytes)
        return [self.device.to_torch(layer) for layer in _join_layers(pieces)]

    def _to_host(self, parts: Sequence[Array]) -> np.ndarray:
        return self.device.to_host(_join(parts))


def _finite_sums(sums: np.ndarray) -> np.ndarray:
    if not np.isfinite(sums).all():
        raise InputError(
            "The model's gradients are NaN or infinite, as those of a square root at zero are. "
            "Fix the model, or choose --layers after that operation."
        )
    return sums
