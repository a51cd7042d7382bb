"""The factored algebra against the dense oracle, on the same activations and gradients."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eclad_rapids.lads import assignment, importance
from eclad_rapids.lads.sampling import sample_lads
from eclad_rapids.lads.steps import Steps
from eclad_rapids.lads.upsampling import densify, reach
from eclad_rapids.models.interpolation import upsampling_matrices
from tests import oracle
from tests.helpers import assert_close

MODES = [("nearest", False), *((m, c) for m in ("bilinear", "bicubic") for c in (False, True))]


@dataclass
class Case:
    size: tuple
    mode: tuple
    activations: list
    gradients: list  # per class
    centroids: np.ndarray
    scale: np.ndarray

    def dense(self, maps):
        tensors = [torch.from_numpy(m).double().permute(0, 3, 1, 2) for m in maps]
        return oracle.descriptors(tensors, self.size, *self.mode)

    @property
    def matrices(self):
        return [upsampling_matrices(a.shape[1:3], self.size, *self.mode) for a in self.activations]

    @property
    def labels(self):
        scale = torch.from_numpy(self.scale)
        centroids = torch.from_numpy(self.centroids)
        return oracle.nearest_centroid(self.dense(self.activations) * scale, centroids * scale)

    def on(self, device):
        activations = [device.from_host(layer) for layer in self.activations]
        labels = device.from_host(self.labels.numpy().astype(np.uint8))
        return activations, labels, Steps(self.matrices, len(self.centroids), activations[0])


@st.composite
def cases(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    size = draw(st.tuples(st.integers(4, 45), st.integers(4, 45)))
    layer = st.tuples(st.integers(1, 14), st.integers(1, 14), st.integers(1, 40))
    shapes = [(3, *shape) for shape in draw(st.lists(layer, min_size=1, max_size=4))]
    offset = draw(st.sampled_from([0, 3]))
    channels = sum(shape[-1] for shape in shapes)

    def maps(offset):
        return [rng.normal(offset, size=shape).astype(np.float32) for shape in shapes]

    return Case(
        size,
        draw(st.sampled_from(MODES)),
        maps(offset),
        [maps(0) for _ in range(draw(st.integers(1, 3)))],
        rng.normal(offset, size=(draw(st.integers(1, 12)), channels)),
        rng.uniform(0.5, 2, channels) if draw(st.booleans()) else np.ones(channels),
    )


@given(cases())
def test_labels(device, case):
    activations, _, steps = case.on(device)
    rule = assignment.NearestCentroid.on_device_of(case.centroids, case.scale, activations)
    labels = device.to_host(steps.assign(activations, rule))
    assert (labels == case.labels.numpy()).mean() >= 0.9999


@given(cases())
def test_sums_and_counts_under_masks(device, case):
    activations, on_device, steps = case.on(device)
    lads, labels = case.dense(case.activations), case.labels
    concepts = range(len(case.centroids))
    sums = device.to_host(steps.lad_sums(activations, on_device))
    assert sums.dtype == np.float64
    assert_close(sums, torch.stack([lads[labels == j].sum(dim=0) for j in concepts]), 1e-5)
    counts = device.to_host(steps.counts(on_device))
    assert counts.dtype == np.int64
    assert counts.tolist() == [[int((image == j).sum()) for j in concepts] for image in labels]


@given(cases())
def test_sensitivities_cs_and_ri(device, case):
    activations, on_device, steps = case.on(device)
    lads = case.dense(case.activations)
    expected = [oracle.sensitivities(lads, case.dense(gradients)) for gradients in case.gradients]
    sums = []
    for gradients, dense in zip(case.gradients, expected, strict=True):
        gradients = [device.from_host(layer) for layer in gradients]
        pixels = steps.sensitivities(activations, gradients)
        assert_close(device.to_host(pixels), dense, 1e-5)
        sums.append(device.to_host(steps.map_sums(on_device, pixels[:, None, ...])))
    classes = np.arange(3) % len(case.gradients)
    counts = device.to_host(steps.counts(on_device))
    totals = importance.class_totals(
        np.concatenate(sums, axis=2), counts, classes[:, None] == np.arange(len(sums))
    )
    contrastive = importance.contrastive_sensitivity(totals, counts.sum(axis=0))
    wanted = oracle.contrastive_sensitivity(
        case.labels, expected, torch.from_numpy(classes), len(case.centroids)
    )
    assert_close(contrastive, wanted, 1e-4)
    assert_close(
        importance.relative_importance(contrastive), oracle.relative_importance(wanted), 1e-4
    )


@given(cases())
def test_tangents_give_the_sum_under_a_mask(device, case):
    like = device.from_host(case.activations[0])
    assert_tangents_match(device, case, Steps(case.matrices, len(case.centroids), like))


def assert_tangents_match(device, case, steps):
    activations = [device.from_host(layer) for layer in case.activations]
    mask = case.labels == case.labels[0, 0, 0]
    tangents = steps.tangents(activations, device.from_host(mask.numpy()))
    pairs = zip(tangents, case.gradients[0], strict=True)
    products = sum((device.to_host(t).astype(float) * g).sum(axis=(1, 2, 3)) for t, g in pairs)
    dense = oracle.sensitivities(case.dense(case.activations), case.dense(case.gradients[0])) * mask
    np.testing.assert_allclose(products, dense.sum(dim=(1, 2)), atol=1e-5 * dense.abs().sum())


@given(cases())
def test_sampled_and_dense_lads(device, case):
    activations, _, _ = case.on(device)
    lads = case.dense(case.activations)
    corners = [(0, 0, 0), (2, case.size[0] - 1, case.size[1] - 1)]
    positions = np.vstack(
        [corners, np.random.default_rng(0).integers((3, *case.size), size=(30, 3))]
    )
    sample = device.to_host(sample_lads(activations, case.matrices, positions))
    assert_close(sample, lads[tuple(positions.T)], 1e-5)
    layers = [densify(*pair) for pair in zip(case.activations, case.matrices, strict=True)]
    assert_close(np.concatenate(layers, axis=3), lads, 1e-5)


def test_ties_go_to_the_lower_concept_also_past_255(device):
    activations = [device.from_host(np.array([3, 299.0], np.float32).reshape(1, 1, 2, 1))]
    centroids = np.arange(300.0)[:, None]
    centroids[4] = 3
    rule = assignment.NearestCentroid.on_device_of(centroids, np.ones(1), activations)
    matrices = [upsampling_matrices((1, 2), (1, 2), "nearest", False)]
    labels = Steps(matrices, 300, activations[0]).assign(activations, rule)
    assert device.to_host(labels).tolist() == [[[3, 299]]]


@pytest.mark.parametrize(("mode", "cells"), [("nearest", 0), ("bilinear", 1), ("bicubic", 3)])
def test_reach(mode, cells):
    assert reach(upsampling_matrices((7, 7), (224, 224), mode, False).y) == cells


def test_importance_worked_out_by_hand():
    # Concept 0 is in both images, concept 1 only in that of class 1, and concept 2 in neither.
    sums = np.array([[[8, -4], [0, 0], [0, 0]], [[1, 1], [-9, 6], [0, 0]]])
    counts = np.array([[4, 0, 0], [1, 3, 0]])
    contrastive = importance.contrastive_sensitivity(
        importance.class_totals(sums, counts, np.eye(2, dtype=bool)), counts.sum(axis=0)
    )
    assert contrastive.tolist() == [[2 - 1, 1 + 1], [0 + 3, 2 - 0], [0, 0]]
    assert importance.relative_importance(contrastive).tolist() == [2 / 3, 1, 0]
    assert importance.relative_importance(np.array([[1, -4.0], [2, 1]])).tolist() == [-1, 0.5]
    assert importance.relative_importance(np.zeros((2, 2))).tolist() == [0, 0]
