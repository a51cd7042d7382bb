"""From clusters of regions to concepts, and from a region to its concept. The arrays are small."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from eclad_rapids.lads.assignment import label_dtype
from eclad_rapids.lads.importance import mean_or_zero
from eclad_rapids.models.layers import Layer
from eclad_rapids.runs.regions import NO_CONCEPT, no_concept, region_classes
from eclad_rapids.runs.summary import HANDFUL

_ALIKE_FROM = 0.4  # the cosine from which two descriptors show the same kind of thing
_RELATED_FROM = 0.15  # the cosine from which a stray region joins a concept
_SMALLEST = 0.03  # the least share of its class's evidence that makes a cluster a concept


def _unit(vectors: np.ndarray) -> np.ndarray:
    return mean_or_zero(vectors, np.linalg.norm(vectors, axis=-1, keepdims=True))


def layer_parts(descriptors: np.ndarray, layers: Sequence[Layer]) -> list[np.ndarray]:
    """Split (..., channel) descriptors into the part of each layer."""
    return np.split(descriptors, np.cumsum([layer.channels for layer in layers])[:-1], axis=-1)


def directions(descriptors: np.ndarray, layers: Sequence[Layer]) -> np.ndarray:
    """Scale (..., channel) descriptors to unit length, with an equal part for every layer."""
    parts = [_unit(part) for part in layer_parts(descriptors, layers)]
    return _unit(np.concatenate(parts, axis=-1)).astype(np.float32)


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
    """All that is needed to give a region its concept."""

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

    def of_regions(self, regions: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Return the nearest concept of their class for (image, region, channel) directions.

        `classes` is the store's `evidence_class`. A region that is unlike all of its class's
        concepts gets `NO_CONCEPT`.
        """
        classes = region_classes(classes, regions.shape[1])
        found = np.full(regions.shape[:2], NO_CONCEPT, np.int64)
        for k in np.intersect1d(classes, self.classes):
            own, is_for_class = np.flatnonzero(self.classes == k), classes == k
            cosines = regions[is_for_class] @ self.centroids[own].T
            is_related = cosines.max(axis=1) >= _RELATED_FROM
            found[is_for_class] = np.where(is_related, own[cosines.argmax(axis=1)], NO_CONCEPT)
        return found

    def paint(self, region_map: np.ndarray, concepts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (image, y, x) labels and (image, concept) areas, from regions' concepts."""
        n_concepts = len(self.classes)
        dtype = np.dtype(label_dtype(n_concepts))
        # The map's 0 stands for the pixels outside every region.
        tables = np.pad(concepts, ((0, 0), (1, 0)), constant_values=NO_CONCEPT)
        tables = np.where(tables == NO_CONCEPT, no_concept(dtype), tables).astype(dtype)
        labels = np.stack([table[image] for table, image in zip(tables, region_map, strict=True)])
        areas = [np.bincount(image[image < n_concepts], minlength=n_concepts) for image in labels]
        return labels, np.stack(areas)
