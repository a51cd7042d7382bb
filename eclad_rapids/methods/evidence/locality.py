"""Whether a class has local evidence, or is only told by what its images lack.

Every image has a peak in its evidence map, so having regions proves nothing. A class has no local
evidence if its peaks are *faint* beside the other classes', and few of its regions *stand out*. A
region stands out if it is unusual for its place in the other classes' images, and those hold
nothing like it in any place. Faintness alone would also condemn thin cracks beside glaring holes.

Nor has a class local evidence if its regions only mark where another class has something, as the
bare corner does in which other images carry a tag.
"""

import numpy as np
import pandas as pd

from eclad_rapids.lads.importance import mean_or_zero

# Shares of the other classes' mean strength. Among many classes, some are weak by chance alone.
_FAINT_AMONG_FEW, _FAINT_AMONG_MANY, _FEW_OTHERS = 0.5, 0.2, 3
_LOCAL_FROM = 0.3  # the share of a faint class's evidence that must lie in regions that stand out
_SURPRISING_FROM = 1.5
_ECHO_UP_TO = 0.75
_PRESENT_FROM = 0.25  # Two equally strong things that share a place get 0.5 each.


def class_strengths(peaks: np.ndarray, classes: np.ndarray, n_classes: int) -> np.ndarray:
    """Return the median peak of the evidence in each class's images, or NaN if it has none."""
    return (
        pd.Series(peaks, dtype=float).groupby(classes).median().reindex(range(n_classes)).to_numpy()
    )


def are_faint(strengths: np.ndarray) -> np.ndarray:
    """Say for each class whether its evidence is far weaker than that of the others."""
    others = max(1, np.isfinite(strengths).sum() - 1)
    share = _FAINT_AMONG_FEW if others <= _FEW_OTHERS else _FAINT_AMONG_MANY
    return strengths < share * (np.nansum(strengths) - strengths) / others


def mark_absence(shares: np.ndarray, presence: np.ndarray) -> bool:
    """Say whether the regions are, on the whole, unusual for what they lack."""
    return bool(np.average(presence, weights=shares) < _PRESENT_FROM)


def echoes(descriptors: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Say how strongly each region recurs in a typical other image. 1 is at its full strength.

    `descriptors` is (region, channel), and `others` is (image, cell, channel). Both are deviations
    from the reference, in one layer.
    """
    strongest = [(cells @ descriptors.T).max(axis=0) for cells in others]
    return mean_or_zero(np.median(strongest, axis=0), (descriptors**2).sum(axis=1))


def stand_out(shares: np.ndarray, surprises: np.ndarray, echo: np.ndarray) -> bool:
    """Say whether enough of the regions' evidence lies in those that stand out."""
    stands_out = (surprises > _SURPRISING_FROM) & (echo < _ECHO_UP_TO)
    return bool(shares[stands_out].sum() >= _LOCAL_FROM * shares.sum())
