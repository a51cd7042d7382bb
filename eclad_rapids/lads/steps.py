"""The per-pixel steps in plain array code. It is the reference for the fused kernels."""

from collections.abc import Sequence

from eclad_rapids.backend.arrays import Array, namespace
from eclad_rapids.lads import assignment, sensitivity
from eclad_rapids.lads.upsampling import Matrices, Upsampling


class Steps:
    """The per-pixel steps for one set of layers and one number of concepts.

    They run on the device that holds `like`. Subclasses replace them with fused kernels.
    """

    builds_full_size_maps = (
        True  # whether the steps build a full-size map for each concept and image
    )

    def __init__(self, matrices: Sequence[Matrices], n_concepts: int, like: Array) -> None:
        self.upsampling = Upsampling.on_device_of(matrices, like)
        self.n_concepts = n_concepts

    def assign(self, activations: Sequence[Array], rule: assignment.NearestCentroid) -> Array:
        """Return the concept of every pixel, (image, y, x)."""
        return assignment.assign(activations, rule, self.upsampling)

    def best_scores(self, activations: Sequence[Array], rule: assignment.NearestCentroid) -> Array:
        """Return the score of each pixel's nearest centroid, (image, y, x)."""
        scores = self.upsampling.linear.spread(rule.scores(activations))
        return namespace(scores).max(scores, axis=1)

    def counts(self, labels: Array) -> Array:
        """Return each concept's area, (image, concept), in int64."""
        return assignment.pixel_counts(assignment.concept_masks(labels, self.n_concepts))

    def lad_sums(self, activations: Sequence[Array], labels: Array) -> Array:
        """Sum the LADs of each concept's pixels, into (concept, channel), in float64."""
        masks = assignment.concept_masks(labels, self.n_concepts)
        return assignment.lad_sums(activations, masks, self.upsampling)

    def map_sums(self, labels: Array, maps: Array) -> Array:
        """Sum (image, class, y, x) maps over each concept's pixels: (image, concept, class)."""
        return sensitivity.sums_under_masks(assignment.concept_masks(labels, self.n_concepts), maps)

    def sensitivities(self, activations: Sequence[Array], gradients: Sequence[Array]) -> Array:
        """Return each pixel's LAD times its aggregated gradient for one class, (image, y, x)."""
        layers = zip(activations, gradients, self.upsampling.reaches, strict=True)
        return self._spread_pairs([self._shifted_products(*layer) for layer in layers])

    def tangents(self, activations: Sequence[Array], mask: Array) -> list[Array]:
        """Return the arrays T for which `Σ_l ⟨g_l, T_l⟩` is the sensitivity summed under the mask.

        That holds for any gradient g, so one forward-mode pass along T scores every class.
        """
        pairs = self.upsampling.pairs
        weights = pairs.gather(namespace(mask).astype(mask, pairs.dtype))
        layers = zip(activations, weights, self.upsampling.reaches, strict=True)
        return [self._weighted_shifts(*layer) for layer in layers]

    def _spread_pairs(self, products: Sequence[Array]) -> Array:
        """Upsample the layers' shifted products and add them up, into (image, y, x)."""
        return self.upsampling.pairs.spread(products)

    def _shifted_products(self, layer: Array, gradient: Array, reach: tuple[int, int]) -> Array:
        return sensitivity.shifted_products(layer, gradient, reach)

    def _weighted_shifts(self, layer: Array, weights: Array, reach: tuple[int, int]) -> Array:
        return sensitivity.weighted_shifts(layer, weights, reach)
