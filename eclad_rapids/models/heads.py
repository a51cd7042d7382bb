"""From a model's output to the scores that are explained, and to its answers.

A *target* is something with one score per image that gets differentiated, such as a class. Which
images belong to a class's *group* is a matter of the data: see `StoredRun.groups`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from eclad_rapids.backend.constants import constant
from eclad_rapids.models.logit_location import LogitLocation
from eclad_rapids.models.logits import run_for_logits
from eclad_rapids.models.tasks import FAR_OFF, Task

NO_CLASS = -1


class Prediction(NamedTuple):
    """Holds a model's prediction for each image."""

    outputs: torch.Tensor
    confidence: torch.Tensor  # the probability of that output
    boxes: torch.Tensor  # (image, 4) as x0, y0, x1, y1; zero for a classifier


@dataclass(frozen=True, kw_only=True)
class Head:
    """Reads a classifier's output. Other kinds of model override what differs."""

    outputs: tuple[int, ...]  # the model's output for each class
    names: tuple[str, ...] = ()  # one for each class, where a caller needs them
    score: str = "logit"  # "logit" or "log-prob"
    location: LogitLocation = field(default_factory=LogitLocation)
    task: Task = field(default_factory=Task)

    def logits(
        self, model: nn.Module, inputs: torch.Tensor, boxes: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Run the model, and return what the other methods read. Here it is (image, output)."""
        return run_for_logits(self.location, model, inputs)

    def _outputs_on(self, like: torch.Tensor) -> torch.Tensor:
        return constant(torch.tensor, like.device, self.outputs)

    def class_scores(self, logits: torch.Tensor) -> torch.Tensor:
        """Return each class's score, as (image, class)."""
        scores = logits.log_softmax(dim=1) if self.score == "log-prob" else logits
        return scores[:, self._outputs_on(scores)]

    def scores(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the scores to differentiate, as (image, target)."""
        return self.class_scores(logits)

    def margins(self, scores: torch.Tensor) -> torch.Tensor:
        """Return each class's score, less the mean of those that compete with it."""
        rivals = scores.shape[1] - 1
        if not (rivals and self.task.is_exclusive):
            return scores
        return scores - (scores.sum(dim=1, keepdim=True) - scores) / rivals

    def given_classes(self, logits: torch.Tensor, limit: int) -> torch.Tensor:
        """Return the (image, slot) positions of the classes that are given, the surest first."""
        return self.class_scores(logits).argmax(dim=1, keepdim=True)

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.sigmoid() if self.location.ending == "sigmoids" else logits.softmax(dim=1)

    def answers(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the row that a run keeps of each image: its top output, and the confidence."""
        confidence = self.probabilities(logits).amax(dim=1)
        return torch.stack([logits.argmax(dim=1).to(confidence), confidence], dim=1)

    def class_odds(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the (image, class) log-odds of each class against all other outputs."""
        if self.location.ending != "sigmoids":
            top, logs = logits.argmax(dim=1), logits.log_softmax(dim=1)
            # Only the top probability can round to 1, which would make the surest answers tie.
            of_top = self.odds(logits, top)[:, None].to(logs)
            logits = (logs - (-logs.exp()).log1p()).scatter(1, top[:, None], of_top)
        return logits[:, self._outputs_on(logits)]

    def given_outputs(self, logits: torch.Tensor) -> torch.Tensor:
        """List the outputs that are given, each once for every image that gets it."""
        return logits.argmax(dim=1)

    def odds(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        """Return the log-odds of each image's output against all others, which do not saturate."""
        own = outputs[:, None]
        return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).logsumexp(dim=1)

    def gives(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        """Say whether the model gives each image its output."""
        return logits.argmax(dim=1) == outputs

    def losses(
        self, logits: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each image's loss for training, and whether its answer is right.

        `labels` has each image's output, or for the other heads its row of labels.
        """
        loss = functional.cross_entropy(logits, labels, reduction="none")
        return loss, logits.argmax(dim=1) == labels

    def predict(self, model: nn.Module, inputs: torch.Tensor, output: int | None) -> Prediction:
        """Return each image's top output with its probability, or those of the given `output`."""
        logits = self.logits(model, inputs)
        outputs = logits.argmax(dim=1)
        if output is not None:
            outputs = torch.full_like(outputs, output)
        confidence = self.probabilities(logits).gather(1, outputs[:, None])[:, 0]
        return Prediction(outputs, confidence, inputs.new_zeros(len(inputs), 4))


class EmbeddingHead(Head):
    """Scores an embedding by its cosine with each class's mean embedding."""

    def logits(
        self, model: nn.Module, inputs: torch.Tensor, boxes: torch.Tensor | None = None
    ) -> torch.Tensor:
        rows = super().logits(model, inputs)
        rows = functional.normalize(rows.to(inputs.dtype))
        with torch.autocast(rows.device.type, enabled=False):  # Cosines differ only slightly.
            cosines = rows @ functional.normalize(rows.new_tensor(self.task.class_means)).T
        # Without labels there is one mean, and the evidence is what leads away from it.
        return cosines if self.task.is_labelled else -cosines

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def odds(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        own = outputs[:, None]
        return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).amax(dim=1)


class MultiLabelHead(Head):
    """Reads a model that gives or withholds each class on its own."""

    def class_odds(self, logits: torch.Tensor) -> torch.Tensor:
        """Return (image, class) odds, which are above 0 where the class is given."""
        return self.class_scores(logits) - self.task.cut

    def given_classes(self, logits: torch.Tensor, limit: int) -> torch.Tensor:
        odds, classes = self.class_odds(logits).topk(limit)
        needed = max(1, int((odds > 0).sum(dim=1).max()))
        return classes.where(odds > 0, NO_CLASS)[:, :needed]

    def answers(self, logits: torch.Tensor) -> torch.Tensor:
        return self.class_odds(logits)

    def given_outputs(self, logits: torch.Tensor) -> torch.Tensor:
        return self._outputs_on(logits)[(self.class_odds(logits) > 0).nonzero()[:, 1]]

    def odds(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        is_own = self._outputs_on(logits) == outputs[:, None]
        return self.class_odds(logits).where(is_own, 0).sum(dim=1)

    def gives(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        return self.odds(logits, outputs) > 0

    def losses(
        self, logits: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scores, labels = self.class_scores(logits), labels.to(logits)
        loss = functional.binary_cross_entropy_with_logits(scores, labels, reduction="none")
        return loss.sum(dim=1), ((scores > self.task.cut) == (labels > 0)).all(dim=1)


class RegressionHead(MultiLabelHead):
    """Scores each output by its standard deviations above the mean, and below it."""

    def logits(
        self, model: nn.Module, inputs: torch.Tensor, boxes: torch.Tensor | None = None
    ) -> torch.Tensor:
        above = self._standardised(super().logits(model, inputs).to(inputs.dtype))
        return torch.stack([above, -above], dim=2).flatten(1)

    def _standardised(self, values: torch.Tensor) -> torch.Tensor:
        return (values - values.new_tensor(self.task.means)) / values.new_tensor(self.task.spreads)

    def scores(self, logits: torch.Tensor) -> torch.Tensor:
        return logits[:, ::2]  # One backward pass serves both directions.

    def losses(
        self, logits: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        errors = self.scores(logits) - self._standardised(labels).to(logits)
        return errors.square().sum(dim=1), (errors.abs() <= FAR_OFF).all(dim=1)
