"""The heads of the two scores, which explain one prediction in each image."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from eclad_rapids.models.detectors import box_logits
from eclad_rapids.models.logits import logits_for
from eclad_rapids.tasks.head import Head


class Prediction(NamedTuple):
    """Holds a model's prediction for each image."""

    outputs: torch.Tensor
    confidence: torch.Tensor  # the probability of that output
    boxes: torch.Tensor  # (image, 4) as x0, y0, x1, y1; zero for a classifier


@dataclass(frozen=True, kw_only=True)
class ScoreHead(Head):
    """Reads a classifier, with a target for every output."""

    names: tuple[str, ...] = ()  # one for each output

    def logits(
        self, model: nn.Module, inputs: torch.Tensor, boxes: torch.Tensor | None = None
    ) -> torch.Tensor:
        return logits_for(self, model, inputs)

    def predict(self, model: nn.Module, inputs: torch.Tensor, output: int | None) -> Prediction:
        """Return each image's top output with its probability, or those of the given `output`."""
        logits = self.logits(model, inputs)
        outputs = logits.argmax(dim=1)
        if output is not None:
            outputs = torch.full_like(outputs, output)
        confidence = self.probabilities(logits).gather(1, outputs[:, None])[:, 0]
        return Prediction(outputs, confidence, inputs.new_zeros(len(inputs), 4))


class BoxClassifierHead(ScoreHead):
    """Scores one fixed box in each image, and predicts the most probable detection."""

    def logits(
        self, model: nn.Module, inputs: torch.Tensor, boxes: torch.Tensor | None = None
    ) -> torch.Tensor:
        return box_logits(model, inputs, boxes)

    def predict(self, model: nn.Module, inputs: torch.Tensor, output: int | None) -> Prediction:
        return Prediction(*best_detections(model, inputs, output))


def best_detections(
    detector: Any, images: torch.Tensor, label: int | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the label, probability and box of each image's most probable detection.

    With a `label`, only detections of that label count. An image with none gets the label −1.
    """
    labels = torch.full((len(images),), -1, device=images.device)
    scores = images.new_zeros(len(images))
    boxes = images.new_zeros(len(images), 4)
    for i, found in enumerate(detector(list(images))):
        wanted = found["scores"]
        if label is not None:
            wanted = wanted * (found["labels"] == label)
        if wanted.any():
            best = wanted.argmax()
            labels[i] = found["labels"][best]
            scores[i] = found["scores"][best]
            boxes[i] = found["boxes"][best]
    return labels, scores, boxes
