"""From the products of attributions and concept examples to relative TCAV and a verdict."""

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
from eclad_rapids.scores.results import DISAGREE, INSEPARABLE, NO_EVIDENCE

MIN_EXAMPLES = 10
REPETITIONS = 40
_MIN_ACCURACY, _BY_LUCK = 0.7, 0.001
_SIGMAS, _ALWAYS_STRONG = 2, 0.5
_INTERVAL = (0.05, 0.95)
_SIDE = 0.1  # how far from 0.5 a layer's score must be to count as being on one side


@dataclass(frozen=True)
class PairCavs:
    """One pair's resampled CAVs at each layer, as weights over all concepts' examples."""

    a: int
    b: int
    cavs: list[tcav.Cavs]
    pooled: list[np.ndarray]  # the weights that give unit length after pooling over positions
    needed_accuracy: float


def _to_unit(weights: np.ndarray, gram: np.ndarray) -> np.ndarray:
    return weights / np.sqrt(((weights @ gram) * weights).sum(axis=1, keepdims=True).clip(1e-300))


def train_pairs(grams: np.ndarray, concept_of: np.ndarray, seed: int) -> list[PairCavs]:
    """`grams` is (layer, view, example, example). Every layer gets the same draws of examples."""
    members = [np.flatnonzero(concept_of == concept) for concept in range(concept_of.max() + 1)]
    # A concept's draws depend on its size alone, so that renaming two concepts swaps them exactly.
    orders = [
        own[
            tcav.draw_sets(
                len(own), len(own), REPETITIONS, random_generator(seed, Stream.FAIRNESS_CAVS)
            )
        ]
        for own in members
    ]
    pairs = []
    for a, b in itertools.combinations(range(len(members)), 2):
        size = min(len(members[a]), len(members[b]))
        sets = (orders[a][:, :size], orders[b][:, :size])
        cavs = [tcav.train_cavs_on_products(torch.from_numpy(whole), *sets) for whole, _ in grams]
        pooled = [_to_unit(c.vectors.numpy(), g) for c, (_, g) in zip(cavs, grams, strict=True)]
        lucky = (stats.binom.isf(_BY_LUCK, 2 * size, 0.5) + 1) / (2 * size)
        pairs.append(PairCavs(a, b, cavs, pooled, max(_MIN_ACCURACY, lucky)))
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
    if row["accuracy"] < needed_accuracy:
        return INSEPARABLE
    # A count of signs is 0 or 1 for the faintest steady effect. So the strength must also be
    # beyond chance: two unrelated directions have a cosine of about ±1/√channels.
    chance = min(_SIGMAS / math.sqrt(channels), _ALWAYS_STRONG)
    if row["low"] > 0.5 and row["strength"] > chance:
        return f"leans to {names[0]}"
    if row["high"] < 0.5 and row["strength"] < -chance:
        return f"leans to {names[1]}"
    return NO_EVIDENCE


def overall_verdict(layers: Sequence[dict[str, Any]]) -> tuple[str, float]:
    """The verdict, and the `lean` that a limit is compared with. A mean near 0.5 may hide opposite
    leans, so both come from the layers."""
    telling = [row for row in layers if row["verdict"] != INSEPARABLE]
    leaning = [row for row in telling if row["verdict"] != NO_EVIDENCE]
    if not leaning:
        return NO_EVIDENCE if telling else INSEPARABLE, 0.0
    sided = [*leaning, *(row for row in telling if abs(row["score"] - 0.5) >= _SIDE)]
    if len({row["score"] > 0.5 for row in sided}) > 1:
        return DISAGREE, max(abs(row["score"] - 0.5) for row in leaning)
    return leaning[0]["verdict"], abs(fmean(row["score"] for row in telling) - 0.5)


def judge(
    pair: PairCavs, products: np.ndarray, names: Sequence[str], channels: Sequence[int], seed: int
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A pair's row and its layers' rows. `products` is (image, layer, view, example), of
    attributions scaled to unit length."""
    pair_names = (names[pair.a], names[pair.b])
    draws = random_generator(seed, Stream.FAIRNESS_BOOTSTRAP).integers(
        len(products), size=(REPETITIONS, len(products))
    )
    scores, resampled = [], []
    layers: list[dict[str, Any]] = []
    for position, cavs in enumerate(pair.cavs):
        here = torch.from_numpy(products[:, position, 0])
        scores.append(tcav.tcav_scores(here, cavs.vectors))
        # The interval also covers the luck of which images were at hand.
        each = zip(draws, cavs.vectors, strict=True)
        resampled.append([tcav.tcav_scores(here[rows], cav[None])[0] for rows, cav in each])
        strength = fmean(pair.pooled[position] @ products[:, position, 1].mean(axis=0))
        row = _summary(scores[-1], np.array(resampled[-1]), float(np.mean(cavs.accuracy)), strength)
        layers.append(
            row
            | {"verdict": layer_verdict(row, pair.needed_accuracy, channels[position], pair_names)}
        )
    means = (fmean([row[name] for row in layers]) for name in ("accuracy", "strength"))
    overall = _summary(np.mean(scores, axis=0), np.mean(resampled, axis=0), *means)
    verdict, lean = overall_verdict(layers)
    return overall | {"verdict": verdict, "lean": lean}, layers
