"""A model with one number per image, which is what Captum explains."""

import torch
from torch import nn

from eclad_rapids.errors import InputError
from eclad_rapids.models.heads import Head


class ExplainedModel(nn.Module):
    """A model that gives each image's score for one chosen output.

    The head must have a target for every output.
    """

    def __init__(self, model: nn.Module, head: Head) -> None:
        super().__init__()
        self.model = model
        self.head = head
        for part in model.modules():
            # Captum's hooks need the values that an in-place activation would overwrite.
            if getattr(part, "inplace", False):
                part.inplace = False  # type: ignore[assignment]

    def logits(self, inputs: torch.Tensor, boxes: torch.Tensor | None = None) -> torch.Tensor:
        return self.head.logits(self.model, inputs, boxes)

    def forward(
        self, inputs: torch.Tensor, outputs: torch.Tensor, boxes: torch.Tensor
    ) -> torch.Tensor:
        return self.head.scores(self.logits(inputs, boxes)).gather(1, outputs[:, None])[:, 0]


def require_finite(values: torch.Tensor, what: str) -> torch.Tensor:
    """Return `values`, or raise an error that calls them `what` if any is NaN or infinite."""
    if not values.isfinite().all():
        raise InputError(f"{what} are NaN or infinite. Check the weights, --mean and --std.")
    return values
