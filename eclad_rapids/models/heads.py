"""From a model's output to the scores that are explained, and to its prediction.

A *target* is something with one score per image that gets differentiated, such as a class. Which
images belong to a target's *group* is a matter of the data: see `ImageSource.groups`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from eclad_rapids.models.logit_location import LogitLocation
from eclad_rapids.models.logits import run_for_logits


class Prediction(NamedTuple):
    """Holds a model's prediction for each image."""

    outputs: torch.Tensor
    confidence: torch.Tensor  # the probability of that output
    boxes: torch.Tensor  # (image, 4) as x0, y0, x1, y1; zero for a classifier


@dataclass(frozen=True, kw_only=True)
class Head:
    """Reads a classifier's output. Other kinds of model override what differs."""

    outputs: tuple[int, ...]  # the model's output for each target
    names: tuple[str, ...]  # one for each target
    score: str = "logit"  # "logit" or "log-prob"
    location: LogitLocation = field(default_factory=LogitLocation)

    def logits(
        self, model: nn.Module, inputs: torch.Tensor, boxes: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Run the model, and return the logits of all its outputs, as (image, output)."""
        return run_for_logits(self.location, model, inputs)

    def scores(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the scores to differentiate, as (image, target)."""
        scores = logits.log_softmax(dim=1) if self.score == "log-prob" else logits
        return scores[:, torch.tensor(self.outputs).to(scores.device, non_blocking=True)]

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.sigmoid() if self.location.ending == "sigmoids" else logits.softmax(dim=1)

    def predict(self, model: nn.Module, inputs: torch.Tensor, output: int | None) -> Prediction:
        """Return each image's top output with its probability, or those of the given `output`."""
        logits = self.logits(model, inputs)
        outputs = logits.argmax(dim=1)
        if output is not None:
            outputs = torch.full_like(outputs, output)
        confidence = self.probabilities(logits).gather(1, outputs[:, None])[:, 0]
        return Prediction(outputs, confidence, inputs.new_zeros(len(inputs), 4))
