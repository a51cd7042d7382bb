"""The evidence method's steps on the device, against plain ones on the host."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn.utils.rnn import pad_sequence

from eclad_rapids.clustering import kmeans
from eclad_rapids.clustering.batched import kmeans_of_sets
from eclad_rapids.methods.evidence import clustering
from eclad_rapids.methods.evidence.concepts import PAINTED_FROM, Concepts, Painter
from eclad_rapids.methods.evidence.regions import strongest_regions
from eclad_rapids.store.group import Store
from tests import host_oracles
from tests.helpers import red_detector, write_patches


@pytest.mark.parametrize("seed", range(3))
def test_sets_that_are_clustered_together_get_the_clusters_of_each_alone(device, seed):
    rng = np.random.default_rng(seed)
    sets = [rng.normal(size=(n, 6)).astype(np.float32) for n in (200, 37, 5, 1)]
    sets.append(sets[1][:3].repeat(9, axis=0))  # only three distinct points
    points = device.send(pad_sequence(list(map(torch.from_numpy, sets)), batch_first=True))
    found = kmeans_of_sets(points, np.array(list(map(len, sets))), 8, seed, 1e-7).cpu().numpy()
    for members, alone in zip(found, sets, strict=True):
        centroids = kmeans.lloyd(
            alone, kmeans.seed_centroids(alone, 8, seed, allow_fewer=True), 1e-7
        )
        labels = ((alone[:, None] - centroids) ** 2).sum(axis=2).argmin(axis=1)
        np.testing.assert_array_equal(members.argmax(axis=0)[: len(alone)], labels)
        assert members.sum() == len(alone)


@pytest.mark.parametrize("n_concepts", [0, 7, 200, 300])
def test_regions_are_painted_as_the_oracle_paints_them(device, n_concepts):
    rng, widths = np.random.default_rng(0), (20, 30)
    descriptors = rng.normal(size=(9, 8, 50)).astype(np.float32)
    descriptors[:, 5:] = 0
    numbers, classes = rng.integers(6, size=(9, 10, 12), dtype=np.uint8), rng.integers(4, size=9)
    centroids = host_oracles.directions(rng.normal(size=(n_concepts, 50)), widths)
    concepts = Concepts(centroids.astype(np.float32), rng.integers(3, size=n_concepts))
    painter = Painter(concepts, [SimpleNamespace(channels=n) for n in widths], device)
    tensors = map(torch.from_numpy, (descriptors, numbers, classes))
    found = painter.paint(dict(zip(PAINTED_FROM, tensors, strict=True)))
    points = host_oracles.directions(descriptors, widths)
    regions, pixels = host_oracles.painted(points, classes, numbers, centroids, concepts.classes)
    assert (regions >= 0).any() == (n_concepts > 0)
    np.testing.assert_array_equal(found["regions/concept"], regions)
    np.testing.assert_array_equal(
        found["labels"], pixels.astype("u1" if n_concepts < 255 else "u2")
    )
    counts = (pixels[..., None] == np.arange(n_concepts)).sum(axis=(1, 2))
    np.testing.assert_array_equal(found["pixel_count"], counts)


@pytest.mark.parametrize("size", [(40, 56), (3, 30), (2, 2)])
def test_the_strongest_regions_are_the_oracles(device, size):
    rng = np.random.default_rng(0)
    evidence = ndimage.gaussian_filter(rng.random((4, *size)), (0, 1, 1)).astype(np.float32)
    masks = rng.random((4, *size)) < np.array([0.008, 0, 0.03, 1])[:, None, None]
    found = strongest_regions(*(device.send(torch.tensor(x)) for x in (masks, evidence)), device)
    for regions, mask, values in zip(found.cpu(), masks, evidence, strict=True):
        expected = host_oracles.strongest_regions(mask, values)
        assert all(map(torch.equal, regions, expected)) and not regions[len(expected) :].any()
        assert len(regions) >= len(expected)


def test_clustering_reads_each_block_once_however_the_classes_are_batched(
    extract, tmp_path, monkeypatch
):
    options = {"method": "evidence", "layers": ["1", "2"], "n_concepts": None}
    data = write_patches(tmp_path / "data", per_class=100)
    expected, read, blocks = extract(red_detector(), data, **options), Store.read, []

    def counted(store, name, *index, **how):
        blocks.extend(rows.start for rows in index if name == "regions/surprise")
        return read(store, name, *index, **how)

    monkeypatch.setattr(Store, "read", counted)
    monkeypatch.setattr(clustering, "_BLOCKS_PER_SPAN", 2)
    monkeypatch.setattr(clustering, "_MAX_CLASSES_AT_ONCE", 1)
    run = extract(red_detector(), data, **options)
    assert len(blocks) == len(set(blocks)) == 3
    np.testing.assert_allclose(run.read("centroids"), expected.read("centroids"), atol=1e-5)
