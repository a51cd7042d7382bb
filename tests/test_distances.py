"""DST, the overlap scores, RC and IC."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn import metrics

import eclad_rapids as eclad
from eclad_rapids import Correctness, InputError
from eclad_rapids.validation.correctness import choose_thresholds, correctness
from eclad_rapids.validation.distances import add_totals, measure
from examples.compare_distances import OVERLAP_SCORES, shifted, surrounded


@st.composite
def scenes(draw):
    """Overlapping concepts, empty and full ones among them, and maps that lack some primitives."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_images, n_concepts = draw(st.integers(1, 3)), draw(st.integers(1, 4))
    size = draw(st.tuples(st.integers(2, 40), st.integers(2, 40)))
    density = rng.choice([0, 0.002, 0.02, 0.5, 1], (n_images, n_concepts, 1, 1))
    maps = [
        rng.choice(
            [0, 3, 300],
            size,
            p=rng.permutation(draw(st.sampled_from([(1, 0, 0), (0.97, 0.02, 0.01)]))),
        )
        for _ in range(n_images)
    ]
    return rng.random((n_images, n_concepts, *size)) < density, np.stack(maps)


def brute_force(primitive, concept):
    if concept.any():
        apart = cdist(np.argwhere(primitive), np.argwhere(concept))
        there, back = apart.min(axis=1), apart.min(axis=0)
        distances = [there.sum() + back.sum(), (there.mean() + back.mean()) / 2]
    else:
        distances = [primitive.sum() * math.hypot(*concept.shape), math.hypot(*concept.shape)]
    scores = (
        metrics.jaccard_score,
        metrics.normalized_mutual_info_score,
        metrics.adjusted_rand_score,
    )
    return distances + [score(primitive.ravel(), concept.ravel()) for score in scores]


@given(scenes())
def test_against_a_search_of_all_pixels(device, scene):
    concepts, maps = scene
    parts = [part for part in (slice(0, 2), slice(2, 3)) if len(maps[part])]
    totals = add_totals(measure(device.from_host(concepts[p]), maps[p], device) for p in parts)
    assert sorted(totals) == np.unique(maps).tolist()
    for number, (count, sums) in totals.items():
        expected = [
            [brute_force(label_map == number, concept) for concept in masks]
            for masks, label_map in zip(concepts, maps, strict=True)
            if (label_map == number).any()
        ]
        assert count == len(expected)
        np.testing.assert_allclose(sums, np.sum(expected, axis=0).T, rtol=1e-6, atol=1e-9)


def test_opposite_corners_of_many_masks_do_not_see_their_neighbours(device):
    masks = np.zeros((150, 20, 30), bool)
    masks[::2, 0, 0] = masks[1::2, -1, -1] = True
    distances = device.to_host(device.distances_to(device.from_host(masks)))
    expected = np.hypot(*np.indices((20, 30)))
    np.testing.assert_allclose(distances, [expected, expected[::-1, ::-1]] * 75, rtol=1e-6)


DISTANCES = np.array([[2.0, 6, 9, 30], [8, 7, 1, 40]])  # primitive, concept
IMPORTANT = np.array([True, False])


def test_rc_and_ic_worked_out_by_hand():
    importances = np.array([-4.0, 2, 1, 0])
    # Concept 2 is nearest to the unimportant primitive, and concept 3 is too far from both.
    assert correctness(DISTANCES, IMPORTANT, importances, 10) == Correctness(
        -(2 + 6) / 2, ((4 + 2) / 2 - (1 + 0) / 2) / 4, 2, 10, None
    )
    assert correctness(DISTANCES, IMPORTANT, importances, 6) == Correctness(
        -2, (4 - 1) / 4, 1, 6, None
    )
    assert correctness(DISTANCES[:, :2], IMPORTANT, importances[:2], 10).ic == 3 / 4


def test_undefined_scores_come_with_the_reason():
    none = correctness(DISTANCES, IMPORTANT, np.ones(4), 1)
    assert (none.rc, none.ic, "No concept is aligned" in none.reason) == (None, None, True)
    flat = correctness(DISTANCES, IMPORTANT, np.zeros(4), 10)
    assert (flat.rc, flat.ic, flat.reason) == (-4, None, "Every importance is 0.")


def test_thresholds_scale_with_the_image():
    assert choose_thresholds((224, 224), None, None)[0] == pytest.approx(1e6)
    assert choose_thresholds((448, 448), None, None)[0] == pytest.approx(8e6)
    assert choose_thresholds((300, 400), None, None)[1] == 50


def test_an_outside_method_worked_out_by_hand(device_name):
    primitives = [[[1, 1, 0, 0, 0, 0]], [[0, 0, 0, 0, 0, 0]]]
    masks = [[[[0, 1, 1, 0, 0, 0]], [[0, 0, 1, 1, 1, 1]]], [[[0] * 6], [[1] * 6]]]
    result = eclad.validate_masks(
        iter(masks),
        [10, -2],
        primitives,
        important=[1],
        names={1: "defect"},
        threshold=3,
        device=device_name,
    )
    assert result.dst.loc[1].tolist() == [1 + 1, (2 + 1) + (1 + 2 + 3 + 4)]
    assert result.dst_pixels.loc[1].tolist() == [0.5, (3 / 2 + 10 / 4) / 2]
    assert result.dst.loc[0, 0] == pytest.approx(((1 + 2 + 3) + 1 + 6 * math.hypot(1, 6)) / 2)
    assert result.concepts["primitive"].tolist() == ["defect", "background"]
    assert (result.summed.rc, result.summed.ic, result.per_pixel.rc) == (-2, 0.8, -0.5)


@pytest.mark.parametrize(
    ("masks", "primitives", "message"),
    [
        (np.ones((2, 1, 4, 4)), np.ones((1, 4, 4), int), "ends early, at image 1"),
        (np.ones((1, 2, 4, 4)), np.ones((1, 4, 4), int), r"must be \(1, y, x\)"),
        (np.full((1, 1, 4, 4), 0.5), np.ones((1, 4, 4), int), "not boolean"),
        (np.ones((1, 1, 4, 4)), np.zeros((1, 4, 4), int), "No mask holds the primitive 1"),
    ],
)
def test_bad_arrays(masks, primitives, message):
    with pytest.raises(InputError, match=message):
        eclad.validate_masks(masks, [1], primitives, important=[1], device="cpu")


@pytest.mark.parametrize("character", "AO")
@pytest.mark.parametrize(("experiment", "apart_from"), [(shifted, 65), (surrounded, 0)])
def test_appendix_f(experiment, apart_from, character):
    table = experiment(character)
    apart = table.loc[apart_from:]
    assert (apart["dst"].diff().dropna() > 0).all()
    assert apart["dst"].iloc[-1] > 2 * apart["dst"].iloc[0]
    assert (apart["jaccard"] == 0).all()
    assert apart[OVERLAP_SCORES].abs().max(axis=None) < 0.06
    if experiment is shifted:
        assert table.loc[0].tolist() == pytest.approx([0, 1, 1, 1])
