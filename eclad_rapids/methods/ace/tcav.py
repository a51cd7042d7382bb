"""Testing with concept activation vectors (Kim et al., 2018), on the device of its inputs."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import stats

L2_PENALTY = 0.01
MIN_EXAMPLES = 3  # two to learn from and one to test on
_SOLVER_STEPS = 400


class Cavs(NamedTuple):
    """The concept activation vectors (CAVs) of one concept, one for each repetition."""

    vectors: torch.Tensor  # (repetition, feature), of unit length and pointing to the concept
    accuracy: np.ndarray  # (repetition,), on the held-out examples


def draw_sets(available: int, size: int, repetitions: int, rng: np.random.Generator) -> np.ndarray:
    """Draw (repetition, size) positions below `available`, distinct within each repetition."""
    return rng.permuted(np.tile(np.arange(available), (repetitions, 1)), axis=1)[:, :size]


def train_cavs(examples: torch.Tensor, concept: np.ndarray, other: np.ndarray) -> Cavs:
    """Train one linear classifier per repetition, with a hinge loss and an L2 penalty.

    `concept` and `other` are (repetition, size) rows of the (example, feature) `examples`. The last
    third of each set is held out.
    """
    used, positions = np.unique(np.stack([concept, other]), return_inverse=True)
    points = examples[torch.as_tensor(used, device=examples.device)].double()
    points -= points.mean(dim=0)
    cavs = train_cavs_on_products(points @ points.T, *positions.reshape(2, *concept.shape))
    return Cavs(cavs.vectors @ points, cavs.accuracy)


def train_cavs_on_products(gram: torch.Tensor, concept: np.ndarray, other: np.ndarray) -> Cavs:
    """Train CAVs as `train_cavs` does, from the examples' Gram matrix instead of their features.

    The vectors are weights over the examples. All repetitions are solved at once.
    """
    size = concept.shape[1]
    n_train = size - max(1, size // 3)
    # The two sets alternate, so the first 2 * n_train rows are those to learn from.
    rows = torch.as_tensor(np.stack([concept, other], axis=2), device=gram.device).flatten(1)
    signs = gram.new_tensor([1, -1]).repeat(size)
    train, test = slice(2 * n_train), slice(2 * n_train, None)
    products = gram[rows[:, :, None], rows[:, None, train]]
    weights = _hinge_dual(products[:, train], signs[train])
    margins = (products @ weights[..., None])[..., 0]
    # The best bias for a hinge loss is a median of the points at which its terms have a kink.
    bias = (signs[train] - margins[:, train]).quantile(0.5, dim=1, keepdim=True)
    accuracy = ((margins[:, test] + bias) * signs[test] > 0).double().mean(dim=1)
    lengths = (weights * margins[:, train]).sum(dim=1, keepdim=True).clamp(min=1e-300).sqrt()
    vectors = gram.new_zeros(len(rows), len(gram)).scatter_add_(
        1, rows[:, train], weights / lengths
    )
    return Cavs(vectors, accuracy.cpu().numpy())


def _hinge_dual(gram: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
    """Return the examples' signed weights in a support vector machine.

    The ADMM of Boyd et al. (2011) minimises `½ wᵀGw − signs·w`, with `Σw = 0` and
    `0 ≤ signs * w ≤ 1 / (penalty * n)`.
    """
    count = len(signs)
    centring = torch.eye(count, dtype=gram.dtype, device=gram.device) - 1 / count
    values, vectors = torch.linalg.eigh(centring @ gram @ centring)
    limit = signs / (L2_PENALTY * count)
    low, high = limit.clamp(max=0), limit.clamp(min=0)
    # ADMM's step follows the scale of the Gram matrix, or of the bounds where those are tighter.
    rho = (0.1 * values.mean(dim=1, keepdim=True)).clamp(min=L2_PENALTY * count / 4)
    solve = centring @ (vectors / (values + rho)[:, None]) @ vectors.mT @ centring
    boxed = torch.zeros_like(values)  # the weights, clamped to their bounds
    scaled_dual = torch.zeros_like(values)
    for _ in range(_SOLVER_STEPS):
        weights = (solve @ (signs + rho * (boxed - scaled_dual))[..., None])[..., 0]
        boxed = (weights + scaled_dual).clamp(low, high)
        scaled_dual += weights - boxed
    return weights


def tcav_scores(gradients: torch.Tensor, vectors: torch.Tensor) -> np.ndarray:
    """Return, for each CAV, the share of gradients that it has a positive product with.

    `gradients` is (image, feature). A product of zero counts as a half, so that a layer with no
    effect is neutral.
    """
    products = gradients.to(vectors.dtype) @ vectors.T
    return ((products.sign() + 1) / 2).mean(dim=0).cpu().numpy()


def paired_p_value(scores: np.ndarray, random_scores: np.ndarray) -> float:
    """Return the p-value of a two-sided paired t-test.

    If only pooling and one linear layer follow the tapped layer, every score is 0 or 1, and the
    differences may have no variance at all.
    """
    differences = scores - random_scores
    if np.ptp(differences) < 1e-12:
        return 1.0 if abs(differences[0]) < 1e-12 else 0.0
    return float(stats.ttest_1samp(differences, 0).pvalue)
