"""K-means on points in device memory.

Every backend starts from the same seeding, so a laptop and a GPU node find the same concepts.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend import rapids
from eclad_rapids.backend.arrays import (
    Array,
    arange_on_device_of,
    namespace,
    on_device_of,
    row_products,
)
from eclad_rapids.backend.device import Device
from eclad_rapids.errors import InputError

MAX_STEPS = 100
_RELATIVE_TOLERANCE = 1e-4  # of the mean variance, as in scikit-learn
_NEAR_ZERO = 0.1  # a point shorter than this share of the mean length has no direction
COINCIDENT = 1e-5  # squared distances below this share of the squared norms are rounding error


@dataclass(frozen=True)
class Frame:
    """The coordinates in which points are clustered: centred, and scaled per channel."""

    mean: np.ndarray
    scale: np.ndarray
    tolerance: float  # on the centroids' total squared movement in one step
    radius: float | None = None  # of the sphere that points lie on, if only directions count

    @classmethod
    def adopt(
        cls,
        points: Array,
        device: Device,
        *,
        standardize: bool,
        shares: Sequence[tuple[int, float]] = (),
    ) -> "Frame":
        """Fit a frame to the points and move them into it, in place, since they are large.

        `shares` cuts the channels into runs, each with its length and the variance it is to have.
        """
        xp = namespace(points)
        count, channels = points.shape
        mean = xp.astype(xp.sum(points, axis=0, dtype=xp.float64) / count, points.dtype)
        points -= mean
        host_mean = device.to_host(mean).astype(np.float64)
        scale = np.ones(channels)
        if standardize or shares:
            variance = device.to_host(xp.mean(points * points, axis=0)).astype(np.float64)
            # Scaling up a channel that is constant but for rounding would cluster the rounding.
            varies = variance > 1e-10 * host_mean**2
            if standardize:
                scale[varies] = variance[varies] ** -0.5
            start = 0
            for length, share in shares:
                part = slice(start, start + length)
                start += length
                if varies[part].any():
                    scale[part] *= math.sqrt(share / (variance * scale**2)[part].sum())
            points *= on_device_of(scale, points, points.dtype)
        mean_variance = float(xp.mean(row_products(points, points))) / channels
        return cls(host_mean, scale, _RELATIVE_TOLERANCE * mean_variance)

    def on_sphere(self, points: Array) -> "Frame":
        """Move points that are in this frame onto a sphere, in place, and return the new frame.

        Centroids of equal length then tell directions apart, as in the spherical k-means of
        Dhillon and Modha (2001).
        """
        xp = namespace(points)
        origin = on_device_of(-self.mean * self.scale, points, points.dtype)
        points -= origin
        radius = float(xp.mean(xp.sqrt(row_products(points, points))))
        points *= _factors_to_radius(points, radius)
        points += origin
        mean_variance = float(xp.mean(xp.var(points, axis=0)))
        return replace(self, tolerance=_RELATIVE_TOLERANCE * mean_variance, radius=radius)

    @property
    def rounding(self) -> float:
        """The squared distance up to which two points differ by float32 rounding alone."""
        return float(((1e-5 * self.mean * self.scale) ** 2).sum())

    def enter(self, points: np.ndarray) -> np.ndarray:
        """Convert points from their original coordinates to this frame's."""
        return ((self._projected(points) - self.mean) * self.scale).astype(points.dtype)

    def leave(self, centroids: np.ndarray) -> np.ndarray:
        """Convert centroids from this frame's coordinates to the original ones."""
        return self._projected(centroids / self.scale + self.mean)

    def _projected(self, points: np.ndarray) -> np.ndarray:
        """Project points, in their original coordinates, onto the frame's sphere if it has one."""
        if not self.radius:
            return points
        return points * _factors_to_radius(points * self.scale, self.radius)


def _factors_to_radius(points: Array, radius: float) -> Array:
    """Return the factor that brings each point to the length `radius`.

    A point near zero has no direction, so its factor is 1.
    """
    xp = namespace(points)
    lengths = xp.sqrt(row_products(points, points))[:, None]
    is_long = lengths > _NEAR_ZERO * radius
    return xp.where(is_long, radius / xp.where(is_long, lengths, 1.0), 1.0)


def seed_centroids(
    points: Array, n_clusters: int, seed: int, floor: float = 0.0, *, allow_fewer: bool = False
) -> Array:
    """Choose the first centroids by greedy k-means++ (Arthur and Vassilvitskii, 2007).

    Squared distances up to `floor` count as zero. A draw in proportion to the squared distance is
    made by dividing each one by an exponential random number and taking the largest. Unlike a
    search in a cumulative sum, that hardly ever changes with rounding.

    Too few distinct points are an error, unless `allow_fewer`.
    """
    xp = namespace(points)
    rng = random_generator(seed, Stream.KMEANS_SEEDING)
    norms = row_products(points, points)

    def squared_distances(indices: Array) -> Array:
        scale = xp.take(norms, indices)[:, None] + norms
        distances = scale - 2 * (xp.take(points, indices, axis=0) @ points.T)
        return distances * xp.astype(distances > COINCIDENT * scale + floor, points.dtype)

    chosen = [int(rng.integers(points.shape[0]))]
    nearest = squared_distances(on_device_of(np.array(chosen), points))[0, :]
    trials = 2 + int(math.log(n_clusters))
    while len(chosen) < n_clusters:
        if float(xp.max(nearest)) == 0:
            if allow_fewer:
                break
            raise InputError(
                f"The images give only {len(chosen)} distinct descriptors, too few for "
                f"{n_clusters} concepts. Lower --n-concepts, or check that the images are not "
                "blank and the layers not constant."
            )
        speeds = 1 / rng.exponential(size=(trials, points.shape[0]))
        candidates = xp.argmax(nearest * on_device_of(speeds, points, points.dtype), axis=1)
        outcomes = xp.minimum(nearest, squared_distances(candidates))
        best = int(xp.argmin(xp.sum(outcomes, axis=1, dtype=xp.float64)))
        chosen.append(int(candidates[best]))
        nearest = outcomes[best, :]
    return xp.take(points, on_device_of(np.array(chosen), points), axis=0)


def lloyd(points: Array, start: Array, tolerance: float, max_steps: int = MAX_STEPS) -> Array:
    """Run Lloyd's algorithm without leaving the device. An empty cluster keeps its centre."""
    xp = namespace(points)
    centroids = start
    for _ in range(max_steps):
        scores = points @ centroids.T - 0.5 * xp.sum(centroids * centroids, axis=1)
        labels = xp.argmax(scores, axis=1)
        members = xp.astype(
            labels == arange_on_device_of(start.shape[0], labels)[:, None], points.dtype
        )
        counts = xp.sum(members, axis=1, keepdims=True)
        means = (members @ points) / xp.maximum(counts, xp.ones_like(counts))
        previous = centroids
        centroids = xp.where(counts > 0, means, centroids)
        if float(xp.sum((centroids - previous) ** 2)) <= tolerance:
            break
    return centroids


def backend_for(device_kind: str) -> str:
    """Name the library that fits a sample on one device of that kind."""
    if device_kind == "cpu":
        return "scikit-learn"
    return "cuml" if device_kind == "cuda" and rapids.has_cuml() else "built-in"


def refine(
    points: Array, start: np.ndarray, tolerance: float, device: Device, backend: str
) -> np.ndarray:
    """Run k-means from `start`. For cuML, call `rapids.import_cuml` before taking the device."""
    if backend == "scikit-learn":
        return _scikit_learn(points, start)
    steps = 0
    if backend == "cuml":
        fit = partial(rapids.cuml_kmeans, points, start, tolerance)
        centroids, steps = all_but_the_last_step(fit)
        start = device.to_host(centroids)
    return finish(points, start, steps, tolerance, device)


def all_but_the_last_step(fit: Callable[[int], tuple[Array, int]]) -> tuple[Array, int]:
    """Return cuML's centroids one step before it stops, and the number of steps up to there.

    `fit(n)` runs cuML for at most n steps. cuML takes scikit-learn's steps, but it also stops when
    the cost hardly falls. That rule cannot be switched off, and cuML does not say which rule
    stopped it. So `finish` takes the last step again, to see whether scikit-learn would stop too.
    """
    steps = max(1, min(fit(MAX_STEPS)[1], MAX_STEPS) - 1)
    return fit(steps)[0], steps


def finish(
    points: Array, centroids: np.ndarray, steps: int, tolerance: float, device: Device
) -> np.ndarray:
    """Continue k-means after its first `steps` steps, until scikit-learn would have stopped."""
    return device.to_host(
        lloyd(points, on_device_of(centroids, points), tolerance, MAX_STEPS - steps)
    )


def _scikit_learn(points: np.ndarray, start: np.ndarray) -> np.ndarray:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    model = KMeans(
        len(start), init=start, n_init=1, tol=_RELATIVE_TOLERANCE, max_iter=MAX_STEPS, copy_x=False
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(points).cluster_centers_


def moved_to_means(centroids: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the centroids moved to their clusters' means. An empty cluster keeps its centre."""
    return np.divide(sums, counts[:, None], out=centroids.copy(), where=counts[:, None] > 0)


def minibatch_step(
    centroids: np.ndarray, seen: np.ndarray, sums: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Apply Sculley's (2010) update, and return the new centroids and the new `seen` counts.

    Each centroid becomes the mean of all points ever assigned to it.
    """
    return moved_to_means(centroids, centroids * seen[:, None] + sums, seen + counts), seen + counts
