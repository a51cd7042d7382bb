"""The two steps of k-means over every pixel: nearest centroid (Eq. 2) and sums under masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from eclad_rapids.backend.arrays import Array, arange_on_device_of, namespace, on_device_of
from eclad_rapids.lads.upsampling import Upsampling


def label_dtype(n_concepts: int) -> str:
    """Return the smallest type for labels that leaves its largest value to mean "not written"."""
    return "uint8" if n_concepts < 255 else "uint16"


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
        edges = np.cumsum([layer.shape[-1] for layer in activations])[:-1]
        like = activations[0]
        return cls(
            [
                on_device_of(part.copy(), like, like.dtype)
                for part in np.split(weights, edges, axis=1)
            ],
            on_device_of((bias - bias.mean())[:, None], like, like.dtype),
        )

    @property
    def n_concepts(self) -> int:
        return int(self.bias.shape[0])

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


def assign(activations: Sequence[Array], rule: NearestCentroid, upsampling: Upsampling) -> Array:
    """Return the concept of every pixel, (image, y, x). A tie goes to the lower number."""
    xp = namespace(rule.bias)
    scores = upsampling.linear.spread(rule.scores(activations))
    dtype = getattr(xp, label_dtype(rule.n_concepts))
    # NumPy's argmax along a middle axis is several times slower than these two reductions.
    is_best = xp.astype(scores == xp.max(scores, axis=1, keepdims=True), dtype)
    last = rule.n_concepts - 1
    countdown = last - arange_on_device_of(rule.n_concepts, is_best)
    return last - xp.max(is_best * countdown[:, None, None], axis=1)


def concept_masks(labels: Array, n_concepts: int) -> Array:
    """Turn labels into boolean masks, (image, concept, y, x)."""
    return labels[:, None, :, :] == arange_on_device_of(n_concepts, labels)[:, None, None]


def pixel_counts(masks: Array) -> Array:
    """Return the area of each mask, (image, concept), in int64."""
    xp = namespace(masks)
    rows = xp.sum(xp.astype(masks, xp.uint16), axis=2, dtype=xp.uint16)
    return xp.sum(rows, axis=2, dtype=xp.int64)


def lad_sums(activations: Sequence[Array], masks: Array, upsampling: Upsampling) -> Array:
    """Sum all LADs under each concept's masks, into (concept, channel), in float64."""
    weights = namespace(masks).astype(masks, upsampling.linear.dtype)
    return weighted_sums(activations, upsampling.linear.gather(weights))


def weighted_sums(activations: Sequence[Array], shares: Sequence[Array]) -> Array:
    """Sum the layers' cells, weighted by (image, concept, ...) shares, into (concept, channel)."""
    xp = namespace(shares[0])
    n, n_concepts = shares[0].shape[:2]
    per_image = [
        xp.reshape(share, (n, n_concepts, -1)) @ xp.reshape(layer, (n, -1, layer.shape[-1]))
        for share, layer in zip(shares, activations, strict=True)
    ]
    return xp.sum(xp.concat(per_image, axis=2), axis=0, dtype=xp.float64)
