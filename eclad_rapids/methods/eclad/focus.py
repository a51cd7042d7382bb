"""`--focus`: cluster directions, mostly by the fine layers, and mostly where the evidence is.

Directions keep a defect from being cut into rings of equal strength. No pass over every pixel
follows, since it would undo the weighted sample. The constants were chosen on half of the magnetic
tile images, and docs/results.md has the results on the other half.
"""

from collections.abc import Sequence

import numpy as np

from eclad_rapids.models.layers import Layer

_SHARPNESS = 8


def _cells(layers: Sequence[Layer]) -> np.ndarray:
    return np.array([layer.height * layer.width for layer in layers])


def layer_shares(layers: Sequence[Layer]) -> np.ndarray:
    """Return each layer's share in the distances.

    Past the two finest resolutions the share falls quickly, since coarse layers draw halos.
    """
    cells = _cells(layers)
    return (cells / np.unique(cells)[-2:][0]).clip(max=1) ** 2


def evidence_weights(layers: Sequence[Layer]) -> np.ndarray:
    """Return the weights that give the layers their `layer_shares` in the evidence too.

    A layer spreads its gradient over all its cells, so its weight grows with their number.
    """
    weights = layer_shares(layers) * _cells(layers)
    return weights / weights.max()


def draw_pixels(evidence: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw (y, x) rows in proportion to a power of the evidence, or evenly if there is none."""
    positive = evidence.clip(0).ravel().astype(float)
    weights = (positive / positive.max()) ** _SHARPNESS if positive.any() else positive + 1
    drawn = rng.choice(len(weights), count, p=weights / weights.sum())
    return np.column_stack(np.unravel_index(drawn, evidence.shape))
