"""The concept vectors, the network that rebuilds an activation from them, and their training."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from eclad_rapids._random import Stream, random_generator

# These values are from Appendix B of the ECLAD paper.
_BETA, _LAMBDA_NEAR, _LAMBDA_APART = 1e-7, 1e-7, 2e-7
_HIDDEN = 500
# The paper gives no values for these.
_NEAREST_LOCATIONS = 32
_LEARNING_RATE = 3e-3
_STEPS = 500  # The paper gives no training schedule, so this one is ours.
_RETRAINING_STEPS = 20

Weights = dict[str, torch.Tensor]


class CachedBatch(NamedTuple):
    """A batch that has been run up to the tapped layer, with the rest of the model."""

    activations: torch.Tensor  # (image, y, x, channel)
    rest: Callable[[torch.Tensor], torch.Tensor]  # from activations to the classes' logits
    classes: torch.Tensor


def initial_weights(channels: int, n_concepts: int, seed: int, like: torch.Tensor) -> Weights:
    """Draw the concept vectors and the rebuilding network, in the dtype and device of `like`."""
    rng = random_generator(seed, Stream.CONCEPTSHAP_WEIGHTS)
    shapes = {
        "vectors": (channels, n_concepts),
        "hidden": (n_concepts, _HIDDEN),
        "hidden_bias": (1, _HIDDEN),
        "output": (_HIDDEN, channels),
        "output_bias": (1, channels),
    }
    fan_in = {name: shapes[name.removesuffix("_bias")][0] for name in shapes}
    return {
        name: like.new_tensor(rng.uniform(-1, 1, shape) / fan_in[name] ** 0.5)
        for name, shape in shapes.items()
    }


def unit_vectors(weights: Weights) -> torch.Tensor:
    return normalize(weights["vectors"], dim=0)


def _logits(weights: Weights, batch: CachedBatch, subset: torch.Tensor | float) -> torch.Tensor:
    """Return the logits of activations that are rebuilt from a subset of the concepts."""
    projections = batch.activations @ unit_vectors(weights)
    scores = normalize(projections * (projections > _BETA) * subset, dim=-1)
    hidden = (scores @ weights["hidden"] + weights["hidden_bias"]).relu()
    return batch.rest(hidden @ weights["output"] + weights["output_bias"])


def _regulariser(weights: Weights, batch: CachedBatch) -> torch.Tensor:
    """Return a loss that pulls each concept to its nearest activations, and the concepts apart."""
    vectors = unit_vectors(weights)
    projections = batch.activations.flatten(0, 2) @ vectors
    near = projections.topk(min(_NEAREST_LOCATIONS, len(projections)), dim=0).values.mean()
    count = vectors.shape[1]
    alike = ((vectors.T @ vectors).sum() - count) / max(1, count * (count - 1))
    return _LAMBDA_APART * alike - _LAMBDA_NEAR * near


def train(
    weights: Weights,
    batches: Sequence[CachedBatch],
    subset: torch.Tensor | float = 1.0,
    *,
    move_vectors: bool = True,
    steps: int = _STEPS,
) -> Weights:
    """Return a copy of the weights, trained to classify from a subset of the concepts.

    `subset` is a mask over the concepts, or 1.0 for all of them.
    """
    with torch.inference_mode(False), torch.enable_grad():
        weights = copy.deepcopy(weights)
        moving = [w for name, w in weights.items() if move_vectors or name != "vectors"]
        optimizer = torch.optim.Adam(map(nn.Parameter.requires_grad_, moving), _LEARNING_RATE)
        for step in range(steps):
            batch = batches[step % len(batches)]
            loss = cross_entropy(_logits(weights, batch, subset), batch.classes)
            optimizer.zero_grad()
            (loss + _regulariser(weights, batch)).backward()
            optimizer.step()
    return {name: value.detach() for name, value in weights.items()}


def retrained(weights: Weights, batches: Sequence[CachedBatch], subset: torch.Tensor) -> Weights:
    """Adapt the rebuilding network to a subset of the concepts, whose vectors stay fixed."""
    return train(weights, batches, subset, move_vectors=False, steps=_RETRAINING_STEPS)


def accuracy(
    batches: Sequence[CachedBatch], weights: Weights | None = None, subset: torch.Tensor | float = 1
) -> torch.Tensor:
    """Return the model's accuracy. With `weights`, its activations are rebuilt from the subset."""
    hits = []
    for batch in batches:
        logits = _logits(weights, batch, subset) if weights else batch.rest(batch.activations)
        hits.append(logits.argmax(dim=1) == batch.classes)
    return torch.cat(hits).double().mean()
