"""From a model's output to the scores that are explained, and to its answers.

A *target* is something with one score per image that gets differentiated, such as a class. Which
images belong to a class's *group* is a matter of the data: see `Answers.groups`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from eclad_rapids._lazy import torch
from eclad_rapids.backend.constants import constant
from eclad_rapids.tasks.logit_location import LogitLocation

if TYPE_CHECKING:
    from eclad_rapids.tasks.task import Task

NO_CLASS = -1


@dataclass(frozen=True)
class Head:
    """Reads a classifier's output. Other kinds of model override what differs."""

    task: Task
    outputs: tuple[int, ...]  # the model's output for each class
    location: LogitLocation = field(default_factory=LogitLocation)
    size: tuple[int, int] = (0, 0)  # of the model's input
    score: str = "logit"  # "logit" or "log-prob"

    def as_logits(self, output: torch.Tensor) -> torch.Tensor:
        """Turn what `location` leads to into what the other methods read: here (image, output)."""
        return output

    def _outputs_on(self, like: torch.Tensor) -> torch.Tensor:
        return constant(torch.tensor, like.device, self.outputs)

    def class_scores(self, logits: torch.Tensor) -> torch.Tensor:
        """Return each class's score, as (image, class)."""
        scores = logits.log_softmax(dim=1) if self.score == "log-prob" else logits
        return scores[:, self._outputs_on(scores)]

    def scores(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the scores to differentiate, as (image, target)."""
        return self.class_scores(logits)

    @property
    def n_rivals(self) -> int:
        """How many of the run's other classes compete with each."""
        return len(self.outputs) - 1

    def margins(self, scores: torch.Tensor) -> torch.Tensor:
        """Return each class's score, less the mean of those that compete with it."""
        if not (rivals := self.n_rivals):
            return scores
        return scores - (scores.sum(dim=1, keepdim=True) - scores) / rivals

    def given_classes(self, logits: torch.Tensor, limit: int) -> torch.Tensor:
        """Return the (image, slot) positions of the classes that are given, the surest first."""
        return self.class_scores(logits).argmax(dim=1, keepdim=True)

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.sigmoid() if self.location.ending == "sigmoids" else logits.softmax(dim=1)

    def answers(self, logits: torch.Tensor) -> torch.Tensor:
        """Return a row for each image, with its top output and the confidence."""
        confidence = self.probabilities(logits).amax(dim=1)
        return torch.stack([logits.argmax(dim=1).to(confidence), confidence], dim=1)

    def record(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the row that `Answers.arrays` splits up, which starts with the `answers`."""
        return self.answers(logits)

    def class_odds(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the (image, class) log-odds of each class against all other outputs."""
        if self.location.ending != "sigmoids":
            top, logs = logits.argmax(dim=1), logits.log_softmax(dim=1)
            # Only the top probability can round to 1, which would make the surest answers tie.
            of_top = self.odds(logits, top)[:, None].to(logs)
            logits = (logs - (-logs.exp()).log1p()).scatter(1, top[:, None], of_top)
        return logits[:, self._outputs_on(logits)]

    def survey(self, logits: torch.Tensor) -> torch.Tensor:
        """Return what a survey collects: each output, once for every image that is given it."""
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
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return loss, logits.argmax(dim=1) == labels
