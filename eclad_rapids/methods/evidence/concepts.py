"""From clusters of regions to concepts, and from a region to its concept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from eclad_rapids.backend.device import Device
from eclad_rapids.lads.assignment import label_dtype
from eclad_rapids.lads.importance import mean_or_zero
from eclad_rapids.models.layers import Layer
from eclad_rapids.runs.regions import NO_CONCEPT
from eclad_rapids.runs.summary import HANDFUL

PAINTED_FROM = ("regions/descriptor", "regions/map", "evidence_class")

_ALIKE_FROM = 0.4  # the cosine from which two descriptors show the same kind of thing
_RELATED_FROM = 0.15  # the cosine from which a stray region joins a concept
_SMALLEST = 0.03  # the least share of its class's evidence that makes a cluster a concept


def _unit(vectors: np.ndarray) -> np.ndarray:
    return mean_or_zero(vectors, np.linalg.norm(vectors, axis=-1, keepdims=True))


def layer_parts(descriptors: torch.Tensor, layers: Sequence[Layer]) -> Sequence[torch.Tensor]:
    """Split (..., channel) descriptors into the part of each layer."""
    return descriptors.split([layer.channels for layer in layers], dim=-1)


def directions(descriptors: torch.Tensor, layers: Sequence[Layer]) -> torch.Tensor:
    """Scale (..., channel) descriptors to unit length, with an equal part for every layer."""
    parts = [functional.normalize(x, dim=-1, eps=1e-30) for x in layer_parts(descriptors, layers)]
    return functional.normalize(torch.cat(parts, dim=-1), dim=-1)


class Clusters(NamedTuple):
    """Holds the clusters of one class's regions."""

    means: np.ndarray  # (cluster, channel), of directions, weighted by evidence
    shares: np.ndarray  # (cluster,), of the class's evidence

    def merged(self, first: int, second: int) -> "Clusters":
        means, shares, pair = self.means.copy(), self.shares.copy(), [first, second]
        means[first] = np.average(means[pair], axis=0, weights=shares[pair])
        shares[first] += shares[second]
        return Clusters(np.delete(means, second, axis=0), np.delete(shares, second))

    def selected(self, chosen: np.ndarray) -> "Clusters":
        return Clusters(self.means[chosen], self.shares[chosen])


def _cheapest_pair(costs: np.ndarray) -> tuple[float, int, int]:
    """Return the lowest cost between two different clusters, and those two."""
    costs = np.where(np.eye(len(costs), dtype=bool), np.inf, costs)
    first, second = divmod(int(costs.argmin()), len(costs))
    return float(costs[first, second]), first, second


def merge_alike(clusters: Clusters, n_images: int) -> Clusters:
    """Merge clusters while their regions are alike on average, and drop those that stay tiny.

    Photographs of one thing differ widely, so a cluster with the evidence of only a handful of the
    `n_images` joins another on slighter grounds.
    """
    while True:
        # The product of two means is the mean cosine over all pairs of their regions.
        cosines = clusters.means @ clusters.means.T
        is_stray = np.minimum.outer(clusters.shares, clusters.shares) * n_images < HANDFUL
        may_merge = cosines >= np.where(is_stray, _RELATED_FROM, _ALIKE_FROM)
        cost, first, second = _cheapest_pair(np.where(may_merge, -cosines, np.inf))
        if cost == np.inf:
            return clusters.selected(clusters.shares >= _SMALLEST)
        clusters = clusters.merged(first, second)


def _ward_pair(clusters: Clusters) -> tuple[float, int, int]:
    """Return the merge that adds the least variance (Ward, 1963), with what it adds."""
    products, shares = clusters.means @ clusters.means.T, clusters.shares
    squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
    return _cheapest_pair(squares * np.outer(shares, shares) / np.add.outer(shares, shares))


def merge_down_to(count: int, by_class: dict[int, Clusters]) -> dict[int, Clusters]:
    """Merge within classes until `count` clusters are left in all, or one in each class."""
    by_class = dict(by_class)
    pairs = {k: _ward_pair(clusters) for k, clusters in by_class.items()}
    total = sum(len(clusters.shares) for clusters in by_class.values())
    for _ in range(total - max(count, len(by_class))):
        k = min(pairs, key=pairs.__getitem__)
        by_class[k] = by_class[k].merged(*pairs[k][1:])
        pairs[k] = _ward_pair(by_class[k])
    return by_class


@dataclass(frozen=True)
class Concepts:
    """Holds the concepts, as a store keeps them."""

    centroids: np.ndarray  # (concept, channel), of unit length
    classes: np.ndarray  # (concept,)

    @classmethod
    def of(cls, by_class: dict[int, Clusters], n_channels: int) -> "Concepts":
        """Number the clusters class by class, the largest first."""
        centroids, classes = [], []
        for k, clusters in by_class.items():
            centroids += list(clusters.means[np.argsort(-clusters.shares, kind="stable")])
            classes += [k] * len(clusters.shares)
        stacked = np.reshape(centroids, (len(classes), n_channels))
        return cls(_unit(stacked).astype(np.float32), np.array(classes, np.int64))


class Painter:
    """Gives regions their concepts, and their pixels those concepts' labels, on a device."""

    def __init__(self, concepts: Concepts, layers: Sequence[Layer], device: Device) -> None:
        self._layers, self._device, self._n_concepts = layers, device, len(concepts.classes)
        self._dtype = np.dtype(label_dtype(self._n_concepts))
        # One more concept, of no class, keeps the search defined in a run that has none.
        centroids = np.pad(concepts.centroids, ((0, 1), (0, 0)))
        classes = np.append(concepts.classes, np.iinfo(np.int64).max)
        with device.computing():
            self._centroids, self._classes = (
                device.send(torch.tensor(x)) for x in (centroids, classes)
            )

    def paint(self, described: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
        """Return the store's `labels`, `pixel_count`, `regions/concept` and `regions/area`.

        `described` has some images' `PAINTED_FROM`. A region gets the nearest concept of its class,
        or `NO_CONCEPT` if it is unlike all of them.
        """
        with self._device.computing():
            descriptors, numbers, classes = (self._device.send(described[n]) for n in PAINTED_FROM)
            slots = classes.reshape(len(classes), -1, 1)
            classes = slots.expand(-1, -1, descriptors.shape[1] // slots.shape[1]).flatten(1)
            cosines = directions(descriptors, self._layers) @ self._centroids.T
            best, nearest = cosines.where(classes[..., None] == self._classes, -1).max(dim=2)
            concepts = nearest.where(best >= _RELATED_FROM, NO_CONCEPT)
            # The map's 0 stands for the pixels outside every region. As unsigned, −1 is no concept.
            tables, pixels = (
                functional.pad(concepts, (1, 0), value=NO_CONCEPT),
                numbers.flatten(1).long(),
            )
            signed = torch.int8 if self._dtype.itemsize == 1 else torch.int16
            labels = tables.to(signed).gather(1, pixels).view_as(numbers)
            areas = torch.zeros_like(tables).scatter_add_(
                1, pixels, pixels.new_ones(()).expand_as(pixels)
            )
        found = self._device.download({"labels": labels, "concept": concepts, "area": areas[:, 1:]})
        counts = np.zeros((len(labels), self._n_concepts), np.int64)
        image, region = np.nonzero(found["concept"] != NO_CONCEPT)
        np.add.at(counts, (image, found["concept"][image, region]), found["area"][image, region])
        return {
            "labels": found["labels"].view(self._dtype),
            "pixel_count": counts,
            "regions/concept": found["concept"],
            "regions/area": found["area"],
        }
