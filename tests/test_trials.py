"""The experiment engine: its statistics, its edits, its pairs and its rounds."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from eclad_rapids.checks import aspect
from eclad_rapids.checks.concepts import concept_outcome
from eclad_rapids.experiments import loop, patterns, signs
from eclad_rapids.experiments.edits import EDITS, edited_variants
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.experiments.partners import Candidates, distances_between, matched
from eclad_rapids.experiments.trials import VARIANTS, Trials, pair_table
from tests import host_oracles

LIMITS = Limits()
CHANCE = LIMITS.chance_for_each(20)


def trials_with(n=20, spread=0.2, edit="concept", tests=1, seed=0, units=None, **odds):
    """Pairs whose images have log-odds of 5 and whose donors −5, unless a variant says."""
    rng, turns = np.random.default_rng(seed), np.tile(np.arange(n), tests)
    usual = dict(zip(VARIANTS, [5, 5, 5, -5, -5, -5], strict=True)) | odds
    values = np.column_stack([usual[v] + rng.normal(0, spread, n * tests) for v in VARIANTS])
    unit = turns % (units or n)
    targets = np.arange(tests).repeat(n)
    pairs = pair_table(edit=edit, target=targets, turn=turns, unit=unit, donor_unit=unit)
    return Trials(pairs, values, values > 0)


def effect_of(**options):
    (effect,) = trials_with(**options).effects(CHANCE).values()
    return effect


@pytest.mark.parametrize(
    ("odds", "outcome", "reason"),
    [
        ({"paste": 5, "take_out": -5}, "confirmed", ""),
        ({"paste": 5}, "confirmed", ""),  # The image has a second cause.
        ({"take_out": 1}, "confirmed", ""),  # Nothing flips, but the odds move.
        ({}, "without effect", ""),
        ({"paste_sham": -15}, "without effect", ""),
        ({"paste": -2, "paste_sham": -2}, "without effect", ""),
        ({"paste": 9, "paste_sham": 2}, "inconclusive", "A sham alone flips 100%"),
        ({"paste": -4}, "inconclusive", "too small or too uneven"),
        ({"paste": 5, "units": 4}, "inconclusive", "at least 5 independent"),
    ],
)
def test_a_concepts_outcomes(odds, outcome, reason):
    found = concept_outcome(effect_of(**odds), LIMITS)
    assert (found[0], reason in found[1]) == (outcome, True)


@pytest.mark.parametrize(
    ("edit", "odds", "outcome", "is_open"),
    [
        ("lighting", {"paste": 3, "take_out": -1}, "shortcut", False),
        ("lighting", {"paste": 3}, "doubt", False),  # one way only, as when an edit erases a defect
        ("texture", {"paste": 3, "take_out": 4}, "shortcut", False),  # Blur cannot be undone.
        ("frame", {"paste": 3, "take_out": 4}, "doubt", False),
        ("frame", {"paste": -1, "take_out": 1}, "doubt", False),  # It moves, but flips nothing.
        ("frame", {}, "none-found", False),
        ("frame", {"paste": 1, "paste_sham": 1}, "inconclusive", False),  # Every seam flips.
        ("frame", {"paste": -3, "take_out": 3}, "inconclusive", True),  # at the limit
    ],
)
def test_an_aspect_must_surely_work_in_both_directions(edit, odds, outcome, is_open):
    effect = effect_of(edit=edit, n=32, **odds)
    assert aspect.aspect_outcome(effect, LIMITS) == outcome
    assert aspect.is_open(effect, LIMITS) == is_open


@pytest.mark.parametrize(
    ("options", "is_near"),
    [
        (
            {"n": 5, "paste": np.array([2, 3, 5, 9, 14]), "take_out": -np.array([2, 3, 5, 9, 14])},
            True,
        ),
        ({"n": 60, "take_out": np.where(np.arange(60) < 33, -5, 5)}, True),  # one way, 55%
        ({"n": 60, "paste": 1, "paste_sham": 1}, False),
    ],
)
def test_an_inconclusive_test_that_shows_much_is_no_pass(options, is_near):
    effect = effect_of(edit="texture", **options)
    assert aspect.aspect_outcome(effect, LIMITS) == "inconclusive"
    assert aspect._is_near(effect, LIMITS) == is_near


def test_one_large_group_makes_no_flips_real():
    trials = trials_with(n=256, take_out=np.where(np.arange(256) < 227, -5, 5))
    trials.pairs["unit"] = (np.arange(256) - 226).clip(0)
    taken = trials.effects(CHANCE)["concept", 0].take_out
    assert taken.flips.least > 0.5 and not (taken.flips_are_real or taken.is_real)


def test_the_grouped_reduction_gives_each_tests_own_students_interval():
    trials = trials_with(n=24, tests=3, units=8, paste=0, paste_sham=-4, spread=1)
    effects = trials.effects(CHANCE)
    for target, rows in trials.table().groupby("target"):
        gap = (rows["image_odds"] - rows["donor_odds"]).mean()
        net = (rows["paste_odds"] - rows["paste_sham_odds"]) / gap
        usual = stats.ttest_1samp(net.groupby(rows["unit"]).mean(), 0).confidence_interval()
        strict = stats.ttest_1samp(net, 0).confidence_interval(1 - 2 * CHANCE)
        paste = effects["concept", target].paste
        assert paste.effect == pytest.approx((net.mean(), *usual, *strict))
        share = stats.binomtest(int(rows["paste_wins"].sum()), 24).proportion_ci(method="wilson")
        assert paste.raw_flips[1:3] == pytest.approx(tuple(share))


def test_a_thousand_clean_classes_raise_no_more_alarms_than_two():
    """Each class responds a little, and in one direction less than the limit."""

    def alarms(tests, seed, chance):
        noisy = trials_with(
            n=16, tests=tests, edit="frame", spread=2, seed=seed, paste=-1.5, take_out=3.3
        )
        noisy.odds[:, [0, 3]], noisy.wins[:, [0, 3]] = (5, -5), (True, False)
        outcomes = (aspect.aspect_outcome(each, LIMITS) for each in noisy.effects(chance).values())
        return sum(outcome in ("shortcut", "doubt") for outcome in outcomes)

    assert alarms(1000, 0, 0.05) > 3  # This is what a test on its own would allow.
    assert sum(alarms(1000, seed, LIMITS.chance_for_each(1000)) for seed in range(5)) == 0


def test_a_test_that_has_seen_every_image_has_no_doubt_about_its_share():
    trials = trials_with(take_out=np.where(np.arange(20) < 6, -5, 5))
    trials.pairs["population"] = 20.0
    assert trials.effects(CHANCE)["concept", 0].take_out.flips == pytest.approx([0.3] * 5)


def test_the_pictured_pair_is_typical_in_its_shams_too():
    effect = np.linspace(1, 5, 20)
    # The few pairs whose sham flips the answer are those with a middling effect.
    sham = np.where(np.isin(np.arange(20), [9, 10, 11]), -3, 5)
    trials = trials_with(paste=effect, take_out=-effect, take_out_sham=sham, spread=0)
    assert trials.telling_row(trials.effects(CHANCE)["concept", 0]) == 8


def test_the_pictured_pair_flips_even_if_most_do_not():
    trials = trials_with(take_out=np.where(np.isin(np.arange(20), [4, 15, 17]), -5, 4), spread=0)
    assert trials.telling_row(trials.effects(CHANCE)["concept", 0]) == 4


def test_an_exchange_fades_out_and_leaves_what_must_stay():
    images = torch.tensor([10.0, 100, 10, 200]).view(4, 1, 1, 1, 1).expand(4, 1, 20, 20, 1)
    masks = torch.zeros(1, 3, 20, 20, dtype=torch.bool)
    masks[0, 0, 4:8, 4:8] = masks[0, 1, 14:18, 4:8] = masks[0, 2, :, :4] = True
    made = torch.cat(edited_variants(EDITS["concept"], images, masks, torch.tensor([False])))[
        ..., 0
    ]
    assert made[0, 5, 3:12].tolist() == pytest.approx([10, *[100] * 5, 70, 40, 10])
    assert made[:, 5, 5].tolist() == [100, 10, 10, 200]
    assert made[:, 15, 5].tolist() == [10, 100, 100, 100]


def test_a_donor_is_the_nearest_whose_evidence_is_clear_and_is_not_met_twice():
    images, partners = torch.tensor([[0.0], [0.1]]), torch.tensor([[1.0], [2], [3], [9]])
    apart = distances_between(partners, partners).fill_diagonal_(np.inf).numpy()
    covered, distances = np.tile([1, 0, 0, 0], (2, 1)), distances_between(images, partners).numpy()
    found = Candidates(distances, covered, np.ones((2, 4), bool), np.zeros(4))
    first = matched(np.arange(2), found, apart, [])
    assert {donor: sham for _, donor, sham in first} == {1: 0, 2: 1}
    second = matched(np.arange(2), found, apart, [pair[:2] for pair in first])
    assert len({pair[:2] for pair in first + second}) == 4
    assert 3 in [donor for _, donor, _ in second] and 0 not in [donor for _, donor, _ in second]


def test_the_model_gets_full_batches_whatever_the_pieces():
    class Recording:
        def logits(self, pixels):
            sizes.append(len(pixels))
            return pixels

    sizes, pieces = [], torch.arange(23.0).split([3, 1, 12, 7])
    rows = loop.answers_to(Recording(), pieces, 5, lambda x, at: x - torch.arange(23)[at])
    assert sizes == [5, 5, 5, 5, 3] and rows.tolist() == [0] * 23


@pytest.mark.parametrize("shape", [(40, 40, 3), (33, 50, 1)])
def test_the_pattern_and_the_signs_are_the_oracles(shape):
    rng = np.random.default_rng(0)
    images, others = rng.uniform(0, 255, (2, 6, *shape)).astype(np.float32)
    images[:, 5:15, 5:15] = rng.uniform(0, 255, (10, 10, 1))
    others[:3] = np.roll(images[:3], (15, 9), (1, 2))
    others[3] = np.roll(images[3], -8, 0)  # The match would have to wrap around the edge.
    masks = np.zeros((6, *shape[:2]), bool)
    masks[:, 4:16, 3:14] = rng.random((6, 12, 11)) < 0.8
    own, here, theirs = map(torch.from_numpy, (images, masks, others))
    found = signs.likeness(own, here, theirs)
    np.testing.assert_allclose(found, list(map(host_oracles.likeness, images, masks, others)), 1e-3)
    assert found[:3].min() > 0.95 > 0.5 > found[3:].max()
    assert signs.same_place(here) == pytest.approx(host_oracles.same_place(masks))
    expected = host_oracles.pattern(images, others)
    assert abs(expected).max() > 10
    np.testing.assert_allclose(patterns.difference(own, theirs), expected, atol=0.01)


def test_no_trials_are_a_table_too():
    assert Trials.joined([]).effects(CHANCE) == {}
    pd.testing.assert_index_equal(Trials.joined([]).table().columns, trials_with().table().columns)
