"""The one number per image that gets explained: a class's score, or a detection's."""

from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from eclad_rapids.errors import InputError
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.models.behaviour import checked_trace
from eclad_rapids.models.detectors import best_detections, box_logits, is_detector
from eclad_rapids.models.logits import Head
from eclad_rapids.models.tracing import Trace, trace

NOTHING = -1  # the output of an image in which a detector finds nothing


class Focus(NamedTuple):
    """What is explained in each image."""

    outputs: torch.Tensor
    confidence: torch.Tensor
    boxes: torch.Tensor  # (image, 4) as x0, y0, x1, y1; zero for a classifier


def trace_subject(
    module: nn.Module, preprocessing: Preprocessing, n_classes: int | None = None
) -> Trace:
    """Trace a classifier or a detector."""
    if is_detector(module):
        return trace(module, preprocessing, partial(box_logits, module), head=Head())
    return checked_trace(module, preprocessing, n_classes)


class Subject(nn.Module):
    def __init__(
        self, model: nn.Module, target: str, label: int | None, head: Head | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self._head = head or Head()
        self._target, self._label = target, label
        for part in model.modules():
            # Captum's hooks need the values that an in-place activation would overwrite.
            if getattr(part, "inplace", False):
                part.inplace = False  # type: ignore[assignment]

    def logits(self, inputs: torch.Tensor, boxes: torch.Tensor | None = None) -> torch.Tensor:
        if is_detector(self.model):
            return box_logits(self.model, inputs, boxes)
        return self._head.logits(self.model, inputs)

    def forward(
        self, inputs: torch.Tensor, outputs: torch.Tensor, boxes: torch.Tensor
    ) -> torch.Tensor:
        logits = self.logits(inputs, boxes)
        scores = logits.log_softmax(dim=1) if self._target == "log-prob" else logits
        return scores.gather(1, outputs[:, None])[:, 0]

    @torch.no_grad()
    def focus(self, inputs: torch.Tensor) -> Focus:
        """The label if one was chosen, else the model's top output or most probable detection."""
        if is_detector(self.model):
            return Focus(*best_detections(self.model, inputs, self._label))
        logits = self.logits(inputs)
        probabilities, outputs = self._head.probabilities(logits), logits.argmax(dim=1)
        if self._label is not None:
            outputs = torch.full_like(outputs, self._label)
        confidence = probabilities.gather(1, outputs[:, None])[:, 0]
        return Focus(outputs, confidence, inputs.new_zeros(len(inputs), 4))


def require_finite(values: torch.Tensor, what: str) -> torch.Tensor:
    if not values.isfinite().all():
        raise InputError(f"{what} are NaN or infinite. Check the weights, --mean and --std.")
    return values
