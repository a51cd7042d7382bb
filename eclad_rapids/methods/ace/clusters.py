"""From one class's patches to its concepts and their TCAV scores."""

import numpy as np
import torch

from eclad_rapids.backend.device import Device
from eclad_rapids.clustering import kmeans
from eclad_rapids.execution.journal import Record
from eclad_rapids.methods.ace import tcav

MIN_PATCHES = 20
SET_SIZE = 40
REPETITIONS = 50
SIGNIFICANCE = 0.01


def is_accepted(n_patches: int, n_sources: int, n_images: int) -> bool:
    """Say whether a cluster has enough patches, from enough different images, to be tested.

    `n_sources` of the class's `n_images` images have a patch in the cluster.
    """
    return n_patches > MIN_PATCHES and (
        n_sources > 0.5 * n_patches
        or (n_sources > 0.25 * n_patches and n_sources > 0.25 * n_images)
        or (n_sources > 0.1 * n_patches and n_sources > 0.5 * n_images)
    )


def cluster_centres(patches: torch.Tensor, count: int, seed: int, device: Device) -> torch.Tensor:
    """Return the `count` k-means centres of (patch, feature) embeddings."""
    points = device.from_torch(patches.clone())
    frame = kmeans.Frame.adopt(points, device, standardize=False)
    seeds = kmeans.seed_centroids(points, count, seed, frame.rounding)
    centres = frame.leave(device.to_host(kmeans.lloyd(points, seeds, frame.tolerance)))
    return torch.as_tensor(centres, device=patches.device)


def nearest(patches: torch.Tensor, centres: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return each patch's distance to its nearest centre, and that centre's index.

    `centres` may have a leading class axis, which the results then have too.
    """
    distances, clusters = torch.cdist(patches.double(), centres).min(dim=-1)
    return distances.cpu().numpy(), clusters.cpu().numpy()


def score_clusters(
    patches: torch.Tensor,
    sources: np.ndarray,
    centres: torch.Tensor,
    random_images: torch.Tensor,
    gradients: torch.Tensor,
    rng: np.random.Generator,
) -> Record:
    """Return each accepted cluster's number, mean TCAV score, p-value and `effect`.

    `sources` says which image each patch is from. The effect is the size of the mean directional
    derivative, which orders concepts whose scores tie.
    """
    distances, clusters = nearest(patches, centres)
    size = min(SET_SIZE, len(random_images) // 2)
    # Each repetition draws a random concept of its own. A single one would bias every comparison.
    random_sets = tcav.draw_sets(len(random_images), 2 * size, REPETITIONS, rng)
    counterexamples, random_concept = np.hsplit(random_sets, 2)
    by_chance = tcav.tcav_scores(
        gradients, tcav.train_cavs(random_images, random_concept, counterexamples).vectors
    )
    examples = torch.cat([random_images, patches])
    rows = []
    for cluster in range(len(centres)):
        members = np.flatnonzero(clusters == cluster)
        if is_accepted(len(members), len(set(sources[members])), len(set(sources))):
            core = members[np.argsort(distances[members], kind="stable")[:SET_SIZE]]
            drawn = core[tcav.draw_sets(len(core), min(size, len(core)), REPETITIONS, rng)]
            cavs = tcav.train_cavs(
                examples, len(random_images) + drawn, counterexamples[:, : drawn.shape[1]]
            )
            scores = tcav.tcav_scores(gradients, cavs.vectors)
            effect = (gradients.double().mean(dim=0) @ cavs.vectors.mean(dim=0)).abs().item()
            rows.append((cluster, scores.mean(), tcav.paired_p_value(scores, by_chance), effect))
    columns = np.array(rows).reshape(-1, 4).T
    return dict(zip(("cluster", "tcav", "p_value", "effect"), columns, strict=True))
