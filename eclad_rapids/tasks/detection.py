"""A detector, whose logits are the table that `read_detections` describes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from eclad_rapids._lazy import torch
from eclad_rapids.store.group import Store
from eclad_rapids.tasks.answers import Answers
from eclad_rapids.tasks.box_answers import LEAST_LOGIT, MAX_DETECTIONS, BoxAnswers
from eclad_rapids.tasks.head import NO_CLASS
from eclad_rapids.tasks.logit_location import DETECTIONS
from eclad_rapids.tasks.spatial import Spatial, SpatialHead, found_size

if TYPE_CHECKING:
    from eclad_rapids.pipeline.plan import Plan

NOTHING = -5.0  # the log-odds of a class where there is no detection of it; under 1%


class DetectionHead(SpatialHead):
    """Scores a class by the sum of the log-odds of its confident detections."""

    def _odds_by_class(self, detections: torch.Tensor) -> torch.Tensor:
        """Return (image, detection, class) odds, which are `NOTHING` for the other classes."""
        is_own = detections[..., 4:5] == self._outputs_on(detections)
        return (detections[..., 5:] - self.task.cut).where(is_own, NOTHING)

    def class_scores(self, logits: torch.Tensor) -> torch.Tensor:
        return logits[..., 5:].where(self._odds_by_class(logits) > 0, 0).sum(dim=1)

    def class_odds(self, logits: torch.Tensor) -> torch.Tensor:
        return self._odds_by_class(logits).amax(dim=1)

    def record(self, logits: torch.Tensor) -> torch.Tensor:
        if not self.task.has_boxes:
            return self.answers(logits)
        spare = (0, 0, 0, max(0, MAX_DETECTIONS - logits.shape[1]))
        rows = torch.nn.functional.pad(logits, spare, value=NOTHING)
        rows = rows.where(rows[..., 4:5] >= 0, 2 * LEAST_LOGIT)  # Padding has no label.
        surest = rows[..., 5].argsort(dim=1, descending=True, stable=True)[:, :MAX_DETECTIONS]
        rows = rows.gather(1, surest[..., None].expand(-1, -1, 6))
        return torch.cat([self.answers(logits), rows.flatten(1)], dim=1)

    def survey(self, logits: torch.Tensor) -> torch.Tensor:
        # A detector's output need not say how many classes it has, so they are read off its labels.
        return torch.cat([rows[rows[:, 5] > self.task.cut, 4].unique().long() for rows in logits])

    def _painted(self, detections: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Return at each (image, y, x) the largest of the values of the boxes that cover it."""
        count = max(1, int((values > NOTHING).sum(dim=1).max()))
        values, order = values.topk(count)
        boxes = detections[..., :4].gather(1, order[..., None].expand(-1, -1, 4))
        painted = values.new_full((len(values), *found_size(self.size)), NOTHING)
        y, x = (torch.arange(side, device=values.device) for side in painted.shape[1:])
        for box, value in zip(boxes.unbind(1), values.unbind(1), strict=True):
            left, top, right, bottom = box[..., None].unbind(1)
            rows = (y + 1 > top * len(y)) & (y < bottom * len(y))
            columns = (x + 1 > left * len(x)) & (x < right * len(x))
            inside = rows[:, :, None] & columns[:, None]
            painted = painted.maximum(value[:, None, None].where(inside, NOTHING))
        return painted

    def odds_map(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        is_own = logits[..., 4] == outputs[:, None]
        return self._painted(logits, (logits[..., 5] - self.task.cut).where(is_own, NOTHING))

    def found_map(self, logits: torch.Tensor) -> torch.Tensor:
        """Paint the boxes, the smaller over the larger."""
        odds, classes = self._odds_by_class(logits).max(dim=2)
        areas = (logits[..., 2:4] - logits[..., :2]).prod(dim=2)
        largest_first = areas.argsort(dim=1, descending=True)
        turns = largest_first.argsort(dim=1).to(odds)
        last = self._painted(logits, turns.where(odds > 0, NOTHING)).flatten(1)
        found = classes.gather(1, largest_first).gather(1, last.clamp(min=0).long())
        return found.where(last >= 0, NO_CLASS).unflatten(1, found_size(self.size))


class Detection(Spatial):
    head, form = DetectionHead, DETECTIONS

    def answers_in(self, store: Store, plan: Plan) -> Answers:
        return BoxAnswers(store, plan) if self.has_boxes else super().answers_in(store, plan)


TASK = Detection
