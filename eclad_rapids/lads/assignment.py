"""The nearest centroid (Eq. 2) as a linear rule, and the labels and masks that it gives."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from eclad_rapids.backend.arrays import Array, arange_on_device_of, namespace, on_device_of


def label_dtype(n_concepts: int) -> str:
    """Return the smallest type for labels that leaves its largest value to mean "not written"."""
    return "uint8" if n_concepts < 255 else "uint16"


def by_layer(values: np.ndarray, activations: Sequence[Array]) -> list[Array]:
    """Split (..., channel) host values into each layer's part, on the activations' device."""
    edges, like = np.cumsum([layer.shape[-1] for layer in activations])[:-1], activations[0]
    return [on_device_of(x.copy(), like, like.dtype) for x in np.split(values, edges, axis=-1)]


@dataclass(frozen=True)
class NearestCentroid:
    """The centroids as a linear classifier of LADs.

    The nearest centroid γ of a LAD d is the one with the largest score, `d·γ − ½‖γ‖²`.
    """

    weights: list[Array]  # per layer, (concept, channel)
    bias: Array  # (concept, 1)

    @classmethod
    def on_device_of(
        cls, centroids: np.ndarray, scale: np.ndarray, activations: Sequence[Array]
    ) -> "NearestCentroid":
        """Build the classifier on the device that holds the activations.

        Distances are measured after multiplying each channel by its `scale`.
        """
        # Subtracting the mean changes no ranking, and keeps float32 scores from cancelling.
        weights = (centroids - centroids.mean(axis=0)) * scale**2
        bias = -0.5 * ((centroids * scale) ** 2).sum(axis=1)
        bias, like = (bias - bias.mean())[:, None], activations[0]
        return cls(by_layer(weights, activations), on_device_of(bias, like, like.dtype))

    def _cell_scores(self, activations: Sequence[Array]) -> list[Array]:
        """Return each layer's share of the scores, (concept, image × y × x)."""
        xp = namespace(self.bias)
        # BLAS reads a transposed 2-D operand in place. For a batched product, CuPy would copy it.
        scores = [
            weights @ xp.reshape(layer, (-1, layer.shape[-1])).T
            for layer, weights in zip(activations, self.weights, strict=True)
        ]
        # A pixel's weights add up to one, so the bias can be added before the upsampling.
        scores[-1] = scores[-1] + self.bias
        return scores

    def scores(self, activations: Sequence[Array]) -> list[Array]:
        """Return each layer's share of the scores, (image, concept, y, x)."""
        xp = namespace(self.bias)
        return [
            xp.permute_dims(xp.reshape(scores, (-1, *layer.shape[:3])), (1, 0, 2, 3))
            for scores, layer in zip(self._cell_scores(activations), activations, strict=True)
        ]

    def flat_scores(self, activations: Sequence[Array]) -> Array:
        """Return all layers' scores in one (concept, cell) array.

        Cells are ordered by layer, image, y and x.
        """
        return namespace(self.bias).concat(self._cell_scores(activations), axis=1)


def concept_masks(labels: Array, n_concepts: int) -> Array:
    """Turn labels into boolean masks, (image, concept, y, x)."""
    return labels[:, None, :, :] == arange_on_device_of(n_concepts, labels)[:, None, None]
