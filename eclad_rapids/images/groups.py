"""Reading an (image, class) matrix, in which an image may have several classes."""

import numpy as np
from scipy import sparse


def is_in_class(groups: sparse.sparray, position: int) -> np.ndarray:
    """Say for each image whether it has the class at this position."""
    return groups[:, [position]].toarray()[:, 0] > 0


def main_classes(groups: np.ndarray | sparse.sparray) -> np.ndarray:
    """Return the rarest of each image's classes, or −1 if it has none.

    Samples are drawn by these, so that a rare class is not lost among the common ones.
    """
    members = sparse.csr_array(groups, dtype=float)
    rarity = members.multiply(1 / (1 + members.sum(axis=0))).tocsr()
    return np.where(members.sum(axis=1) > 0, np.ravel(rarity.argmax(axis=1)), -1)
