"""Shapley values, from the worth of subsets."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from eclad_rapids._random import Stream, random_generator

_EXACT_UP_TO = 10  # players
_ORDERS = 100  # random orders of the players; each adds about one subset per player


class Design(NamedTuple):
    """The subsets to evaluate, and weights such that the Shapley values are `weights @ worth`."""

    subsets: np.ndarray  # boolean (subset, player); the first is empty and the last full
    weights: np.ndarray  # (player, subset)


def shapley_design(n_players: int, seed: int) -> Design:
    """Choose every subset or, for many players, the subsets along random orders of them.

    Either way, the values add up to the worth of all players less the worth of none.
    """
    return _exact(n_players) if n_players <= _EXACT_UP_TO else _sampled(n_players, seed)


def _exact(n_players: int) -> Design:
    subsets = np.array(list(itertools.product((False, True), repeat=n_players)))
    # chance[n] is the probability that exactly a given set of n others comes before a player.
    # The final 0 is padding, since no player has `n_players` others.
    chance = np.array(
        [1 / (n_players * math.comb(n_players - 1, n)) for n in range(n_players)] + [0]
    )
    sizes = subsets.sum(axis=1)
    return Design(subsets, np.where(subsets.T, chance[sizes - 1], -chance[sizes]))


def _sampled(n_players: int, seed: int) -> Design:
    """Estimate each value as the mean gain when its player joins, over random orders."""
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
