"""The pieces of a thing's test and of its name, each against a plain computation."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression

from eclad_rapids.audits import naming
from eclad_rapids.experiments.editors import with_thing_exchanged
from eclad_rapids.experiments.filling import best_shifts, shifted
from eclad_rapids.methods.parts import finder
from eclad_rapids.methods.parts.hypotheses import lean
from eclad_rapids.references.descriptions import Look, colour_word
from eclad_rapids.runs.things import GRID, Outlines, unpacked


def box(top, left, height, width):
    mask = np.zeros((GRID, GRID), bool)
    mask[top : top + height, left : left + width] = True
    return mask


@pytest.mark.parametrize("seed", range(3))
def test_the_best_shift_covers_as_much_as_a_search_of_all(seed):
    rng = np.random.default_rng(seed)
    moving, wanted = (
        box(*rng.integers(5, 40, 4)) & (rng.random((GRID, GRID)) < 0.7) for _ in range(2)
    )
    padded = np.pad(moving, GRID)
    corners = itertools.product(range(2 * GRID), repeat=2)
    most = max((padded[y : y + GRID, x : x + GRID] & wanted).sum() for y, x in corners)
    moving, wanted = torch.from_numpy(moving)[None], torch.from_numpy(wanted)[None]
    assert (shifted(moving, best_shifts(moving, wanted)) & wanted).sum() == most


def test_an_exchange_moves_the_thing_and_spares_both_subjects():
    thing, subject = box(4, 4, 12, 12), box(0, 0, 30, 30)  # It would land on the donor's subject.
    outlines = np.stack([thing, subject, box(40, 40, 12, 12), subject])
    grounds, values = np.array([10, 20, 30, 40]), np.array([110, 120, 130, 140])
    images = np.where(outlines, values[:, None, None], grounds[:, None, None])
    arguments = torch.tensor(images)[:, None, ..., None], torch.tensor(outlines)[:, None]
    out, out_sham, into, into_sham = (v[0, ..., 0] for v in with_thing_exchanged(*arguments))
    assert (out[10, 10], out_sham[10, 10]) == (20, 130)  # the donor's ground; another such thing
    assert (into == 110).sum() >= 64 and (into_sham[into == 110] == 40).all()
    assert (into[:28, :28] == 120).all() and (into_sham[:28, :28] == 120).all()


def test_a_lean_is_fishers_exact_test():
    has, is_own = np.arange(60) % 30 < 9, np.arange(60) < 12
    table = [[(has & is_own).sum(), (has & ~is_own).sum()], [(~has & is_own).sum(), 39]]
    expected = stats.fisher_exact(table, alternative="greater").pvalue
    assert lean(has[:, None], is_own[None]) == pytest.approx([expected])
    assert lean(has[:, None], ~is_own[None]) == [1]


def marked_tokens(share_of_unmarked):
    """Return tokens, the masks of those that were drawn on, and which others show a mark too."""
    rng = np.random.default_rng(0)
    is_drawn, is_real = rng.random((2, 40, 8, 8)) < np.reshape(
        [0.05, share_of_unmarked], (2, 1, 1, 1)
    )
    tokens = rng.normal(0, 0.1, (40, 64, 12)) + 0.8 * (is_drawn | is_real).reshape(40, 64, 1) / 3
    return torch.tensor(tokens).float(), torch.tensor(is_drawn), (is_real & ~is_drawn).ravel()


def test_the_finder_is_a_logistic_regression(monkeypatch):
    monkeypatch.setattr(finder, "_DOUBTED_FROM", 2)
    tokens, masks, _ = marked_tokens(0.02)
    points = np.pad(tokens.flatten(0, 1), ((0, 0), (0, 1)), constant_values=1)
    plain = LogisticRegression(fit_intercept=False, tol=1e-8).fit(points, masks.flatten())
    np.testing.assert_allclose(finder.fit_finder(tokens, masks), plain.coef_[0], atol=0.01)


def test_marks_that_the_images_have_already_do_not_teach_it_to_pass_them_over():
    tokens, masks, is_real = marked_tokens(0.04)
    is_found = finder.chances_of(tokens, finder.fit_finder(tokens, masks)) >= finder.FOUND_FROM
    assert is_found.flatten()[is_real].float().mean() > 0.8
    assert not is_found.flatten()[~is_real & ~masks.flatten().numpy()].any()


def test_outlines_join_by_image():
    first = Outlines.of(np.array([7, 2, 5]), np.stack([box(0, 0, 8, 8)] * 2 + [box(0, 0, 0, 0)]))
    both = Outlines.joined([first, Outlines.of(np.array([7]), box(4, 0, 8, 8)[None])])
    assert both.images.tolist() == [2, 7] and (both.areas * GRID**2).tolist() == [64, 96]
    assert (unpacked(both.at([7, 3])) == [box(0, 0, 12, 8), box(0, 0, 0, 0)]).all()


@pytest.mark.parametrize(
    ("boxes", "colour", "words"),
    [
        ([(1, 1, 6, 6)] * 3, (0.1, 0.1, 0.9), "a blue tag in the top left corner"),
        ([(56, 2, 6, 60)] * 3, (1, 1, 1), "a white patch at the bottom"),
        (
            [(12, 12, 4, 4), (45, 14, 4, 4), (20, 48, 4, 4), (48, 44, 4, 4)],
            (0, 0, 0),
            "a small dark patch",
        ),
        ([(0, 0, 64, 64)] * 3, (1, 0.5, 0), "a large orange area"),
    ],
)
def test_a_thing_is_described_by_its_colour_size_and_place(boxes, colour, words):
    look = Look.of(np.stack([box(*each) for each in boxes]), np.array([colour]))
    assert look.placed(look.noun()) == words


def test_a_tiny_outline_beside_a_thing_has_that_things_colour():
    image = torch.tensor(np.where(box(3, 3, 6, 6)[..., None], (0, 0, 255), (240, 140, 30))).float()
    outlines = torch.tensor(np.stack([box(0, 0, 2, 2), box(30, 30, 2, 2)]))
    colours = naming._colours(image.expand(2, -1, -1, -1), outlines).numpy()
    assert list(map(colour_word, colours)) == ["blue", "orange"]
