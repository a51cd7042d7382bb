"""The frame of an image: the band along its edges, where tags, rulers and borders tend to lie."""

import numpy as np

FRAME_WIDTH = 0.14  # as a share of each side, which makes the frame about half of the image


def frame_mask(height: int, width: int) -> np.ndarray:
    """Return the (y, x) mask of the frame."""
    mask = np.ones((height, width), bool)
    top, left = (max(1, round(FRAME_WIDTH * side)) for side in (height, width))
    mask[top:-top, left:-left] = False
    return mask
