"""What an edit is. This needs no PyTorch, so that a check can name its edits or bring its own."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

CONCEPT, MASKS = REGION_EDITS = ("concept", "masks")
"""The edits that exchange a region of each image: a concept, or what the user's masks mark."""
FRAME, PATTERN = "frame", "pattern"


class Edit(Protocol):
    """Gives images something of their donors. Its sham is the same with another donor or place.

    An edit that takes nothing from a donor has another edit as its attribute `sham`.
    """

    @property
    def key(self) -> str: ...

    def apply(self, images: "Tensor", donors: "Tensor", where: "Tensor | None") -> "Tensor":
        """Return new pixels. Both batches are float (image, y, x, channel), from 0 to 255."""


def own_sham(edit: Edit) -> Edit | None:
    return getattr(edit, "sham", None)
