"""What an edit is. This needs no PyTorch, so that a check can name its edits or bring its own."""

from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

CONCEPT, MASKS = REGION_EDITS = ("concept", "masks")
"""The edits that exchange a region of each image: a concept, or what the user's masks mark."""
FRAME, PATTERN, SURROUNDINGS = "frame", "pattern", "surroundings"
ASKED_IN_PLACE = (*REGION_EDITS, SURROUNDINGS)
"""The edits after which a detector or segmenter is asked only about where it found the class."""
AFTER = " after "
FRAME_WIDTH = 0.14  # as a share of each side, which makes the frame about half of the image


class Edit(Protocol):
    """Gives images something of their donors. Its sham is the same with another donor or place.

    An edit that takes nothing from a donor has another edit as its attribute `sham`.
    """

    @property
    def key(self) -> str: ...

    def apply(self, images: "Tensor", donors: "Tensor", where: "Tensor | None") -> "Tensor":
        """Return new pixels. Both batches are float (image, y, x, channel), from 0 to 255."""


def own_sham(edit: Edit | None) -> Edit | None:
    return getattr(edit, "sham", None)


def frame_mask(height: int, width: int) -> np.ndarray:
    """Return the (y, x) mask of the *frame*: the band along the edges, where tags tend to lie."""
    mask = np.ones((height, width), bool)
    top, left = (max(1, round(FRAME_WIDTH * side)) for side in (height, width))
    mask[top:-top, left:-left] = False
    return mask


def after(then: str, first: str) -> str:
    """Return the key of the edit that exchanges `first`, and tests what `then` adds to that."""
    return f"{then}{AFTER}{first}"
