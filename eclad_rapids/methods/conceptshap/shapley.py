"""Shapley values, from the worth of subsets."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from eclad_rapids._random import Stream, random_generator

_EXACT_UP_TO = 10
_ORDERS = 100  # of m subsets each


class Design(NamedTuple):
    """The values are `weights @ worth`, for the worth of each subset."""

    subsets: np.ndarray  # boolean (subset, player); the first is empty and the last full
    weights: np.ndarray  # (player, subset)


def shapley_design(n_players: int, seed: int) -> Design:
    """Every subset, or for many players those along random orders. Either way the values add up
    to the worth of all less the worth of none."""
    return _exact(n_players) if n_players <= _EXACT_UP_TO else _sampled(n_players, seed)


def _exact(n_players: int) -> Design:
    subsets = np.array(list(itertools.product((False, True), repeat=n_players)))
    # The chance that a given set of that many others comes before a player. Never all of them.
    chance = np.array(
        [1 / (n_players * math.comb(n_players - 1, n)) for n in range(n_players)] + [0]
    )
    sizes = subsets.sum(axis=1)
    return Design(subsets, np.where(subsets.T, chance[sizes - 1], -chance[sizes]))


def _sampled(n_players: int, seed: int) -> Design:
    rng = random_generator(seed, Stream.SHAPLEY_ORDERS)
    places = np.stack([rng.permutation(n_players) for _ in range(_ORDERS)])
    chains = places[:, None, :] < np.arange(n_players + 1)[:, None]
    subsets, positions = np.unique(chains.reshape(-1, n_players), axis=0, return_inverse=True)
    positions = positions.reshape(_ORDERS, -1)
    weights = np.zeros((n_players, len(subsets)))
    for step, sign in ((1, 1), (0, -1)):
        subset = np.take_along_axis(positions, places + step, axis=1)
        np.add.at(weights, (np.arange(n_players), subset), sign / _ORDERS)
    return Design(subsets, weights)
