"""Relative TCAV and its verdict, from the products of attributions and concept examples."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy import stats

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.methods.ace import tcav
from eclad_rapids.scores.terms import DISAGREE, INCONCLUSIVE, INSEPARABLE, NO_EVIDENCE, leans_to

MIN_EXAMPLES = 10
REPETITIONS = 40
_MIN_ACCURACY = 0.7
_MAX_P_VALUE = 0.001  # Guessing may reach the needed accuracy at most this often.
_SIGMAS = 2  # how many standard deviations beyond chance a strength must be
_ALWAYS_STRONG = 0.5  # a strength that is enough however few channels the layer has
# A shift is a large change, which can flip many answers even of a model with no lean.
_MIN_FLIPS, _UNSURE_FROM = 0.9, 0.5
_INTERVAL = (0.05, 0.95)
_MIN_OFFSET = 0.1  # how far from 0.5 a layer's score must be to count as being on one side


@dataclass(frozen=True)
class PairCavs:
    """One pair's resampled CAVs at each layer, as weights over all concepts' examples."""

    a: int
    b: int
    cavs: list[tcav.Cavs]
    pooled: list[np.ndarray]  # the weights that give unit length after pooling over positions
    needed_accuracy: float


def _scaled_to_unit_length(weights: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """Scale each row of weights so that its weighted sum of examples has length 1."""
    return weights / np.sqrt(((weights @ gram) * weights).sum(axis=1, keepdims=True).clip(1e-300))


def train_pairs(grams: np.ndarray, concept_of: np.ndarray, seed: int) -> list[PairCavs]:
    """Train the CAVs of every pair of concepts, at every layer.

    `grams` is (layer, view, example, example). Every layer gets the same draws of examples.
    """
    members = [np.flatnonzero(concept_of == concept) for concept in range(concept_of.max() + 1)]
    # A concept's draws depend on its size alone, so that renaming two concepts swaps them exactly.
    orders = []
    for own in members:
        rng = random_generator(seed, Stream.FAIRNESS_CAVS)
        orders.append(own[tcav.draw_sets(len(own), len(own), REPETITIONS, rng)])
    pairs = []
    for a, b in itertools.combinations(range(len(members)), 2):
        size = min(len(members[a]), len(members[b]))
        sets = (orders[a][:, :size], orders[b][:, :size])
        cavs = [tcav.train_cavs_on_products(torch.from_numpy(whole), *sets) for whole, _ in grams]
        pooled = [
            _scaled_to_unit_length(c.vectors.numpy(), g)
            for c, (_, g) in zip(cavs, grams, strict=True)
        ]
        beyond_luck = (stats.binom.isf(_MAX_P_VALUE, 2 * size, 0.5) + 1) / (2 * size)
        pairs.append(PairCavs(a, b, cavs, pooled, max(_MIN_ACCURACY, beyond_luck)))
    return pairs


def _summary(
    scores: np.ndarray, resampled: np.ndarray, accuracy: float, strength: float
) -> dict[str, Any]:
    low, high = np.quantile(resampled, _INTERVAL)
    return {
        "score": scores.mean(),
        "spread": scores.std(),
        "low": low,
        "high": high,
        "accuracy": accuracy,
        "strength": strength,
    }


def layer_verdict(
    row: dict[str, Any], needed_accuracy: float, channels: int, names: Sequence[str]
) -> str:
    """Say which of the two concepts in `names` one layer leans to, if either."""
    if row["accuracy"] < needed_accuracy:
        return INSEPARABLE
    # The score counts signs, so even a faint effect takes it to 0 or 1 if it is steady. So the
    # strength must also be beyond chance: unrelated directions have a cosine of about ±1/√channels.
    chance = min(_SIGMAS / math.sqrt(channels), _ALWAYS_STRONG)
    # A cosine depends on the channels' scales and their number, so an experiment can overrule it.
    flips = row["flips"] if row["flips_chance"] < _MAX_P_VALUE else 0
    if (row["low"] > 0.5 and row["strength"] > chance) or (flips >= _MIN_FLIPS and row["high"] > 0):
        return leans_to(names[0])
    if (row["high"] < 0.5 and row["strength"] < -chance) or (
        flips <= -_MIN_FLIPS and row["low"] < 1
    ):
        return leans_to(names[1])
    # Many flips in too few images to be sure are no pass either.
    return INCONCLUSIVE if abs(row["flips"]) >= _UNSURE_FROM else NO_EVIDENCE


def _flips(shifted: np.ndarray) -> dict[str, float]:
    """Compare the (image, 2) answers under a shift to each concept, by McNemar's exact test."""
    ahead, behind = (int((shifted[:, k] > shifted[:, 1 - k]).sum()) for k in range(2))
    chance = 2 * stats.binom.cdf(min(ahead, behind), ahead + behind, 0.5)
    return {"flips": (ahead - behind) / len(shifted), "flips_chance": min(1.0, float(chance))}


def differ_in_pixels(thumbnails: np.ndarray, concept_of: np.ndarray, seed: int) -> list[bool]:
    """Say for each pair of concepts whether their examples' pixels tell them apart."""
    rows = thumbnails.reshape(len(thumbnails), -1).astype(float)
    rows -= rows.mean(axis=0)
    pairs = train_pairs(
        np.broadcast_to(rows @ rows.T, (1, 2, len(rows), len(rows))).copy(), concept_of, seed
    )
    return [bool(np.mean(pair.cavs[0].accuracy) >= pair.needed_accuracy) for pair in pairs]


def overall_verdict(layers: Sequence[dict[str, Any]]) -> tuple[str, float]:
    """Return the verdict over all layers, and the `lean` that a limit is compared with.

    A mean score near 0.5 may hide opposite leans, so both come from the layers' own rows.
    """
    separable = [row for row in layers if row["verdict"] != INSEPARABLE]
    leaning = [row for row in separable if row["verdict"] not in (NO_EVIDENCE, INCONCLUSIVE)]
    if not separable:
        return INSEPARABLE, 0.0
    if not leaning:
        is_unsure = any(row["verdict"] == INCONCLUSIVE for row in separable)
        return INCONCLUSIVE if is_unsure else NO_EVIDENCE, 0.0
    flips = max(abs(row["flips"]) for row in leaning) / 2  # on the scale of a score less 0.5
    sided = [*leaning, *(row for row in separable if abs(row["score"] - 0.5) >= _MIN_OFFSET)]
    if len({row["score"] > 0.5 for row in sided}) > 1:
        return DISAGREE, max(flips, *(abs(row["score"] - 0.5) for row in leaning))
    return leaning[0]["verdict"], max(flips, abs(fmean(row["score"] for row in separable) - 0.5))


def score_pair(
    pair: PairCavs,
    products: np.ndarray,
    shifted: np.ndarray,
    names: Sequence[str],
    channels: Sequence[int],
    seed: int,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Score one pair of concepts, and return its overall row and a row for each layer.

    `products` is (image, layer, view, example), from attributions scaled to unit length.
    `shifted` is (image, layer, concept), from `answers_when_shifted`.
    """
    pair_names = (names[pair.a], names[pair.b])
    draws = random_generator(seed, Stream.FAIRNESS_BOOTSTRAP).integers(
        len(products), size=(REPETITIONS, len(products))
    )
    scores, resampled = [], []
    layers: list[dict[str, Any]] = []
    for position, cavs in enumerate(pair.cavs):
        whole = torch.from_numpy(products[:, position, 0])
        scores.append(tcav.tcav_scores(whole, cavs.vectors))
        # Each CAV gets its own resample of the images, so the interval covers their choice too.
        draws_and_cavs = zip(draws, cavs.vectors, strict=True)
        resampled.append(
            [tcav.tcav_scores(whole[rows], cav[None])[0] for rows, cav in draws_and_cavs]
        )
        strength = fmean(pair.pooled[position] @ products[:, position, 1].mean(axis=0))
        row = _summary(scores[-1], np.array(resampled[-1]), float(np.mean(cavs.accuracy)), strength)
        row |= _flips(shifted[:, position, [pair.a, pair.b]])
        row["verdict"] = layer_verdict(row, pair.needed_accuracy, channels[position], pair_names)
        layers.append(row)
    overall = _summary(
        np.mean(scores, axis=0),
        np.mean(resampled, axis=0),
        accuracy=fmean([row["accuracy"] for row in layers]),
        strength=fmean([row["strength"] for row in layers]),
    )
    verdict, lean = overall_verdict(layers)
    flips = max((row["flips"] for row in layers), key=abs)
    # Examples may be too varied to tell apart although their difference sways the model.
    pairs = zip(layers, channels, strict=True)
    sways = any(layer_verdict(row, 0, count, pair_names) != NO_EVIDENCE for row, count in pairs)
    return overall | {"flips": flips, "verdict": verdict, "lean": lean, "sways": sways}, layers
