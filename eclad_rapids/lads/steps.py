"""The per-pixel steps in plain array code. It is the reference for the fused kernels."""

from collections.abc import Sequence

from eclad_rapids.backend.arrays import Array
from eclad_rapids.lads import assignment, sensitivity
from eclad_rapids.lads.upsampling import Matrices, Upsampling


class Steps:
    """For one set of layers and a number of concepts, on the device that holds `like`."""

    holds_maps = True  # a full-size one for each concept and image

    def __init__(self, matrices: Sequence[Matrices], n_concepts: int, like: Array) -> None:
        self.upsampling = Upsampling.beside(matrices, like)
        self.n_concepts = n_concepts

    def assign(self, activations: Sequence[Array], rule: assignment.NearestCentroid) -> Array:
        return assignment.assign(activations, rule, self.upsampling)

    def counts(self, labels: Array) -> Array:
        """Areas, (image, concept), in int64."""
        return assignment.pixel_counts(assignment.concept_masks(labels, self.n_concepts))

    def lad_sums(self, activations: Sequence[Array], labels: Array) -> Array:
        masks = assignment.concept_masks(labels, self.n_concepts)
        return assignment.lad_sums(activations, masks, self.upsampling)

    def map_sums(self, labels: Array, maps: Array) -> Array:
        """From (image, class, y, x) maps to (image, concept, class)."""
        return sensitivity.sums_under_masks(assignment.concept_masks(labels, self.n_concepts), maps)

    def sensitivities(self, activations: Sequence[Array], gradients: Sequence[Array]) -> Array:
        return sensitivity.pixel_sensitivities(activations, gradients, self.upsampling)
