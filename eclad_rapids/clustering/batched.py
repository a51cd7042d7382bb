"""K-means on many small sets of points at once, in PyTorch. It takes the steps of `kmeans.py`."""

import math

import numpy as np
import torch

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.constants import constant
from eclad_rapids.clustering.kmeans import COINCIDENT, MAX_STEPS

_STEPS_PER_WAIT = 5
_MIN_WIDTH = 4096  # Random numbers are drawn for this many points, so that all calls share them.


def _speeds(seed: int, count: int) -> torch.Tensor:
    """Return the random numbers that `seed_centroids` draws after its first point."""
    rng = random_generator(seed, Stream.KMEANS_SEEDING)
    rng.integers(2)
    return torch.from_numpy(1 / rng.exponential(size=count)).float()


def _rows(points: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return points.take_along_dim(indices[..., None], dim=1)


def _seed(
    points: torch.Tensor, sizes: np.ndarray, is_point: torch.Tensor, n_clusters: int, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Choose each set's first centroids by greedy k-means++. Also say which of them exist."""
    norms, width = points.square().sum(dim=2), points.shape[1]

    def squared_distances(indices: torch.Tensor) -> torch.Tensor:
        scale = norms.gather(1, indices)[..., None] + norms[:, None]
        distances = scale - 2 * (_rows(points, indices) @ points.mT)
        return distances * ((distances > COINCIDENT * scale) & is_point[:, None])

    firsts = [random_generator(seed, Stream.KMEANS_SEEDING).integers(size) for size in sizes]
    chosen = [torch.tensor(firsts).to(points.device, non_blocking=True)[:, None]]
    exists, nearest = [torch.ones_like(chosen[0], dtype=torch.bool)], squared_distances(chosen[0])
    trials = 2 + int(math.log(n_clusters))
    speeds = constant(_speeds, points.device, seed, n_clusters * trials * max(width, _MIN_WIDTH))
    counts, places = is_point.sum(dim=1)[:, None, None], torch.arange(width, device=points.device)
    for step in range(n_clusters - 1):
        draws = torch.arange(step * trials, (step + 1) * trials, device=points.device)[:, None]
        exists.append(nearest.amax(dim=2) > 0)
        candidates = (nearest * speeds[draws * counts + places]).argmax(dim=2)
        outcomes = nearest.minimum(squared_distances(candidates))
        best = outcomes.sum(dim=2, dtype=torch.float64).argmin(dim=1, keepdim=True)
        chosen.append(candidates.gather(1, best))
        nearest = _rows(outcomes, best)
    return _rows(points, torch.cat(chosen, dim=1)), torch.cat(exists, dim=1)


def kmeans_of_sets(
    points: torch.Tensor, sizes: np.ndarray, n_clusters: int, seed: int, tolerance: float
) -> torch.Tensor:
    """Cluster each set of (set, point, channel) points, of which the first `sizes` count.

    Return which points each cluster has, as (set, cluster, point) zeros and ones. A set with too
    few distinct points has empty clusters.
    """
    counts = torch.tensor(sizes).to(points.device, non_blocking=True)
    is_point = torch.arange(points.shape[1], device=points.device) < counts[:, None]
    centroids, exists = _seed(points, sizes, is_point, n_clusters, seed)
    numbers = torch.arange(n_clusters, device=points.device)[:, None]

    def members_of(centroids: torch.Tensor) -> torch.Tensor:
        offsets = (0.5 * centroids.square().sum(dim=2)).where(exists, torch.inf)
        labels = (points @ centroids.mT - offsets[:, None]).argmax(dim=2)
        return ((labels[:, None] == numbers) & is_point[:, None]).to(points.dtype)

    is_moving = torch.ones_like(exists[:, :1, None])
    for step in range(1, MAX_STEPS + 1):
        members = members_of(centroids)
        n_members = members.sum(dim=2, keepdim=True)
        means = (members @ points / n_members).where(is_moving & (n_members > 0), centroids)
        is_moving = (means - centroids).square().sum(dim=(1, 2), keepdim=True) > tolerance
        centroids = means
        if step % _STEPS_PER_WAIT == 0 and not is_moving.any():
            break
    return members_of(centroids)
