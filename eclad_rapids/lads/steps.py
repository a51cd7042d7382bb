"""The per-pixel steps in plain array code. It is the reference for the fused kernels."""

from collections.abc import Sequence

import numpy as np

from eclad_rapids.backend.arrays import (
    Array,
    arange_on_device_of,
    namespace,
    row_products,
    zeros_on_device_of,
)
from eclad_rapids.lads.assignment import NearestCentroid, by_layer, concept_masks, label_dtype
from eclad_rapids.lads.upsampling import Matrices, Separable, pair_weights, reach


class Steps:
    """The per-pixel steps for one set of layers and one number of concepts.

    They run on the device that holds `like`. Subclasses replace them with fused kernels.
    """

    builds_full_size_maps = True  # one for each concept and image

    def __init__(self, matrices: Sequence[Matrices], n_concepts: int, like: Array) -> None:
        self.n_concepts = n_concepts
        self.size = (len(matrices[0].y), len(matrices[0].x))
        self._xp, self._dtype = namespace(like), like.dtype
        # One upsampling is for maps that are linear in the activations, and one for products.
        self._linear = Separable(matrices, like)
        self._pairs = Separable([Matrices(*map(pair_weights, m)) for m in matrices], like)
        self._reaches = [(reach(m.y), reach(m.x)) for m in matrices]

    def assign(self, activations: Sequence[Array], rule: NearestCentroid) -> Array:
        """Return the concept of every pixel, (image, y, x). A tie goes to the lower number."""
        xp, scores = self._xp, self._linear.spread(rule.scores(activations))
        dtype = getattr(xp, label_dtype(self.n_concepts))
        # NumPy's argmax along a middle axis is several times slower than these two reductions.
        is_best = xp.astype(scores == xp.max(scores, axis=1, keepdims=True), dtype)
        last = self.n_concepts - 1
        countdown = last - arange_on_device_of(self.n_concepts, is_best)
        return last - xp.max(is_best * countdown[:, None, None], axis=1)

    def best_scores(self, activations: Sequence[Array], rule: NearestCentroid) -> Array:
        """Return the score of each pixel's nearest centroid, (image, y, x)."""
        return self._xp.max(self._linear.spread(rule.scores(activations)), axis=1)

    def counts(self, labels: Array) -> Array:
        """Return each concept's area, (image, concept), in int64."""
        xp = self._xp
        rows = xp.sum(self._masks(labels, xp.uint16), axis=2, dtype=xp.uint16)
        return xp.sum(rows, axis=2, dtype=xp.int64)

    def lad_sums(self, activations: Sequence[Array], labels: Array) -> Array:
        """Sum the LADs of each concept's pixels, into (concept, channel), in float64."""
        xp, n = self._xp, labels.shape[0]
        per_image = [
            xp.reshape(shares, (n, self.n_concepts, -1)) @ xp.reshape(a, (n, -1, a.shape[-1]))
            for shares, a in zip(self._shares(labels), activations, strict=True)
        ]
        return xp.sum(xp.concat(per_image, axis=2), axis=0, dtype=xp.float64)

    def map_sums(self, labels: Array, maps: Array) -> Array:
        """Sum (image, class, y, x) maps over each concept's pixels: (image, concept, class)."""
        xp, (n, n_classes) = self._xp, maps.shape[:2]
        weights = xp.reshape(self._masks(labels, maps.dtype), (n, self.n_concepts, -1))
        return weights @ xp.reshape(maps, (n, n_classes, -1)).mT

    def sensitivities(self, activations: Sequence[Array], gradients: Sequence[Array]) -> Array:
        """Return each pixel's LAD times its aggregated gradient (Eq. 4), (image, y, x).

        The product of two upsampled maps is not the upsampled product. At pixel p it is
        `Σ_ij w_pi w_pj g_i·a_j` over the cells i and j that p reads, and those lie within a small
        reach of each other. So it takes the products of g with a few shifted copies of a, at
        native resolution.
        """
        layers = zip(activations, gradients, self._reaches, strict=True)
        return self._spread_pairs([self._shifted_products(*layer) for layer in layers])

    def tangents(self, activations: Sequence[Array], mask: Array) -> list[Array]:
        """Return the arrays T for which `Σ_l ⟨g_l, T_l⟩` is the sensitivity summed under the mask.

        That holds for any gradient g, so one forward-mode pass along T scores every class.
        """
        weights = self._pairs.gather(self._xp.astype(mask, self._dtype))
        layers = zip(activations, weights, self._reaches, strict=True)
        return [self._weighted_shifts(*layer) for layer in layers]

    def squared_distances(
        self, activations: Sequence[Array], centroids: np.ndarray, scale: np.ndarray
    ) -> Array:
        """Return the squared distance from each pixel's LAD to its nearest centroid, (image, y, x).

        That is `‖d‖² − 2 max(d·γ − ½‖γ‖²)`, where `‖d‖²` is computed as a sensitivity with `g = a`.
        """
        # With the origin at the centroids' mean, the subtraction loses fewer digits.
        mean = centroids.mean(axis=0)
        shifts, factors = by_layer(mean, activations), by_layer(scale, activations)
        moved = [(a - m) * s for a, m, s in zip(activations, shifts, factors, strict=True)]
        centres = (centroids - mean) * scale
        rule = NearestCentroid.on_device_of(centres, np.ones_like(scale), moved)
        best = self.best_scores(moved, rule)
        # The rule subtracts the mean from its bias, so that has to be added back.
        left_out = float((centres**2).sum(axis=1).mean())
        return self.sensitivities(moved, moved) - 2 * best + left_out

    def _masks(self, labels: Array, dtype: object) -> Array:
        return self._xp.astype(concept_masks(labels, self.n_concepts), dtype)

    def _shares(self, labels: Array) -> list[Array]:
        """Return, for each layer, its cells' weights under each concept's mask."""
        return self._linear.gather(self._masks(labels, self._dtype))

    def _spread_pairs(self, products: Sequence[Array]) -> Array:
        """Upsample the layers' shifted products and add them up, into (image, y, x)."""
        return self._pairs.spread(products)

    def _shifted_products(self, layer: Array, gradient: Array, reach: tuple[int, int]) -> Array:
        """Return `g·a` for every shift of `a`, tiled into (image, shifts × y, shifts × x)."""
        rows = [
            self._xp.concat([row_products(gradient, moved) for moved in row], axis=2)
            for row in _shifted(layer, reach)
        ]
        return self._xp.concat(rows, axis=1)

    def _weighted_shifts(self, layer: Array, weights: Array, reach: tuple[int, int]) -> Array:
        """Add up the shifts of `a`, by weights that are tiled as the shifted products are."""
        _, height, width, _ = layer.shape
        total = self._xp.zeros_like(layer)
        for dy, row in enumerate(_shifted(layer, reach)):
            for dx, moved in enumerate(row):
                tile = weights[:, dy * height : (dy + 1) * height, dx * width : (dx + 1) * width]
                total += tile[..., None] * moved
        return total


def _shifted(layer: Array, reach: tuple[int, int]) -> list[list[Array]]:
    """Return views of the layer moved by every (dy, dx) within reach, zero beyond its border."""
    n, height, width, channels = layer.shape
    ry, rx = reach
    padded = zeros_on_device_of((n, height + 2 * ry, width + 2 * rx, channels), layer)
    padded[:, ry : ry + height, rx : rx + width, :] = layer
    return [
        [padded[:, dy : dy + height, dx : dx + width, :] for dx in range(2 * rx + 1)]
        for dy in range(2 * ry + 1)
    ]
