from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.metrics import pairwise_distances_argmin_min

from eclad_rapids import InputError
from eclad_rapids.backend import rapids
from eclad_rapids.backend.device import Device
from eclad_rapids.clustering import kmeans
from eclad_rapids.clustering.sample import sample_positions, sample_size
from tests import oracle
from tests.helpers import assert_close, dense_reference, tiny_net
from tests.shared_runs import shared_run


def blobs(spread):
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 10, (5, 8))
    return (centres[np.arange(600) % 5] + rng.normal(0, spread, (600, 8))).astype(np.float32)


def test_seeding_takes_a_point_of_each_blob_and_the_same_on_every_device(device):
    points = blobs(0.1)
    seeds = device.to_host(kmeans.seed_centroids(device.from_host(points), 5, seed=1))
    assert {np.flatnonzero((points == seed).all(axis=1))[0] % 5 for seed in seeds} == set(range(5))
    np.testing.assert_array_equal(seeds, kmeans.seed_centroids(points, 5, seed=1))


def test_built_in_lloyd_equals_scikit_learn(device):
    points = blobs(6)
    start = points[:15:3]
    found = kmeans.refine(device.from_host(points), start, 0, device, "built-in")
    assert_close(found, KMeans(5, init=start, n_init=1, tol=0).fit(points).cluster_centers_, 1e-5)


def cuvs_kmeans(points, start, tolerance, max_steps):
    """Lloyd's algorithm with both stopping rules of cuVS, which is what cuML runs."""
    centroids, prior = start, np.inf
    for step in range(1, max_steps + 1):
        labels, distances = pairwise_distances_argmin_min(points, centroids)
        means = np.stack([points[labels == k].mean(axis=0) for k in range(len(start))])
        cost, shift = (distances**2).sum(), ((means - centroids) ** 2).sum()
        centroids = means
        if shift < tolerance or (step > 1 and cost / prior > 1 - tolerance):
            break
        prior = cost
    return centroids, step


@pytest.mark.parametrize("max_steps", [8, 100])
@pytest.mark.parametrize("scale", [1, 30])
def test_cuml_ends_where_scikit_learn_does(monkeypatch, scale, max_steps):
    monkeypatch.setattr(rapids, "cuml_kmeans", cuvs_kmeans)
    monkeypatch.setattr(kmeans, "MAX_STEPS", max_steps)
    points = np.random.default_rng(0).normal(0, scale, (3000, 40))
    with closing(Device()) as cpu:
        tolerance, start = kmeans.Frame.adopt(points, cpu, standardize=False).tolerance, points[:6]
        found, wanted = (
            kmeans.refine(points, start.copy(), tolerance, cpu, backend)
            for backend in ("cuml", "scikit-learn")
        )
    assert_close(found, wanted, 1e-9)
    if max_steps == 100:
        assert abs(cuvs_kmeans(points, start, tolerance, 100)[0] - wanted).max() > 0.05 * scale


@pytest.mark.parametrize("seed", range(3))
def test_no_step_is_added_where_cuml_and_scikit_learn_stop_together(monkeypatch, seed):
    monkeypatch.setattr(rapids, "cuml_kmeans", cuvs_kmeans)
    # So small that the centroids come to rest before the cost does.
    points = np.random.default_rng(seed).normal(0, 0.01, (3000, 2))
    with closing(Device()) as cpu:
        tolerance, start = kmeans.Frame.adopt(points, cpu, standardize=False).tolerance, points[:4]
        found, wanted = (
            kmeans.refine(points, start.copy(), tolerance, cpu, backend)
            for backend in ("cuml", "scikit-learn")
        )
    assert_close(cuvs_kmeans(points, start, tolerance, 100)[0], wanted, 1e-9)
    assert_close(found, wanted, 1e-9)


def test_an_empty_cluster_keeps_its_centre(device):
    points, start = np.array([[0.0], [2.0]]), np.array([[0.5], [50.0]])
    found = kmeans.refine(device.from_host(points), start, 0, device, "built-in")
    assert found.tolist() == [[1], [50]]
    assert kmeans.moved_to_means(start, np.array([[2], [0]]), np.array([2, 0])).tolist() == [
        [1],
        [50],
    ]


def test_too_few_distinct_points(device):
    points = device.from_host(np.repeat(blobs(1)[:3], 50, axis=0))
    with pytest.raises(InputError, match=r"only 3 distinct.*Lower --n-concepts"):
        kmeans.seed_centroids(points, 4, seed=0)


def test_standardizing_leaves_constant_channels_alone(device):
    original = np.array([[1, 7, 0], [5, 7, 0]], np.float32)
    points = device.from_host(original.copy())
    frame = kmeans.Frame.adopt(points, device, standardize=True)
    entered = device.to_host(points)
    assert entered.tolist() == frame.enter(original).tolist() == [[-1, 0, 0], [1, 0, 0]]
    assert frame.leave(entered).tolist() == original.tolist()


@pytest.mark.parametrize("n_images", [3, 400, 1_000_000])
def test_the_sample_is_bounded_and_even(n_images):
    positions = sample_positions(n_images, (20, 30), sample_size(n_images, 10), seed=0)
    assert len(positions) <= 20_000
    assert np.ptp(np.bincount(positions[:, 0], minlength=n_images)) <= 1
    assert positions[:, 1:].max(axis=0).tolist() == [19, 29]


@pytest.mark.slow_after(1)
def test_an_exact_pass_is_a_dense_lloyd_step(extract, patches, device_name):
    before, after = (extract(max_passes=n, device=device_name) for n in (0, 1))
    lads, _ = dense_reference(before, tiny_net(), patches)
    labels = oracle.nearest_centroid(lads, torch.from_numpy(before.read("centroids")))
    means = torch.stack([lads[labels == j].mean(dim=0) for j in range(4)])
    assert_close(after.read("centroids"), means, 1e-5)
    assert np.abs(before.read("centroids") - means.numpy()).max() > 1e-3


@pytest.mark.parametrize("cache_size", [None, 0])
def test_passes_count_the_labels_that_move_and_stop_when_few_do(extract, cache_size):
    first, second = (shared_run(n_concepts=9, max_passes=n).read("labels") for n in (0, 1))
    run = extract(n_concepts=9, max_passes=50, cache_size=cache_size)
    *earlier, last = moved = run.attributes["clustering"]["labels_moved"]
    assert moved[0] == pytest.approx((first != second).mean())
    assert last < 0.005 <= min(earlier)


@pytest.fixture(scope="module")
def seeds():
    """The centroids that the mini-batches start from."""
    with patch("eclad_rapids.methods.eclad.stages._minibatch", lambda _r, _p, seeds: seeds):
        return shared_run.__wrapped__(clusterer="minibatch").read("centroids")


@pytest.mark.parametrize("cache_size", [None, 0])
@pytest.mark.slow_after(2)
def test_minibatch_is_scikit_learns_on_dense_lads(extract, patches, device_name, cache_size, seeds):
    run = extract(clusterer="minibatch", cache_size=cache_size, device=device_name)
    lads, _ = dense_reference(run, tiny_net(), patches)
    reference = MiniBatchKMeans(4, init=seeds.copy(), n_init=1, reassignment_ratio=0)
    for pair in np.random.default_rng([0, 4]).permutation(12).reshape(-1, 2):
        reference.partial_fit(lads[pair].flatten(0, 2).numpy())
    assert_close(run.read("centroids"), reference.cluster_centers_, 1e-4)
