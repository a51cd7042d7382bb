"""The heads of segmenters and detectors, which say where each class is."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from eclad_rapids.models.heads import NO_CLASS, MultiLabelHead
from eclad_rapids.models.logits import undo_ending
from eclad_rapids.models.spatial_outputs import NOTHING, main_map, read_detections

_SMALLEST_REGION = 0.001  # the share of an image from which a segmenter has found a class


@dataclass(frozen=True, kw_only=True)
class SpatialHead(MultiLabelHead, ABC):
    """Gives a class if the model finds it anywhere in the image."""

    size: tuple[int, int]  # of the maps that it draws

    @abstractmethod
    def odds_map(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        """Return the odds of one output for each image at every place, as (image, y, x)."""

    @abstractmethod
    def found_map(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the position of the class that is found at each place, or `NO_CLASS`."""

    def answers(self, logits: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.class_odds(logits), self.found_map(logits).flatten(1)], dim=1)


class SegmentationHead(SpatialHead):
    """Scores a class by the sum of its logits over its predicted region, per pixel of the map."""

    def logits(
        self, model: nn.Module, inputs: torch.Tensor, boxes: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the (image, output, y, x) logits."""
        return undo_ending(self.location.ending, main_map(model(inputs)).to(inputs.dtype))

    def _have_rivals(self, logits: torch.Tensor) -> bool:
        return logits.shape[1] > 1 and self.location.ending != "sigmoids"

    def class_scores(self, logits: torch.Tensor) -> torch.Tensor:
        own = logits[:, self._outputs_on(logits)]
        fixed = logits.detach()
        is_found = own >= fixed.amax(dim=1, keepdim=True) if self._have_rivals(logits) else own > 0
        return own.where(is_found, 0).mean(dim=(2, 3))

    def _leads(self, logits: torch.Tensor) -> torch.Tensor:
        """Return each output's lead over its strongest rival, as (image, output, y, x)."""
        small = functional.interpolate(logits.detach(), self.size, mode="nearest-exact")
        if not self._have_rivals(logits):
            return small
        best = small.amax(dim=1, keepdim=True)
        is_best = small == best
        second = small.masked_fill(is_best, -torch.inf).amax(dim=1, keepdim=True)
        return small - torch.where(is_best & second.isfinite(), second, best)

    def class_odds(self, logits: torch.Tensor) -> torch.Tensor:
        leads = self._leads(logits)[:, self._outputs_on(logits)].flatten(2)
        return leads.topk(math.ceil(_SMALLEST_REGION * leads.shape[2])).values[..., -1]

    def odds_map(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        return self._leads(logits)[torch.arange(len(logits), device=logits.device), outputs]

    def found_map(self, logits: torch.Tensor) -> torch.Tensor:
        leads, classes = self._leads(logits)[:, self._outputs_on(logits)].max(dim=1)
        return classes.where(leads > 0, NO_CLASS)


class DetectionHead(SpatialHead):
    """Scores a class by the sum of the log-odds of its confident detections."""

    def logits(
        self, model: nn.Module, inputs: torch.Tensor, boxes: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the table that `read_detections` describes."""
        return read_detections(self.location, model(inputs), inputs.shape[2:])

    def _odds_by_class(self, detections: torch.Tensor) -> torch.Tensor:
        """Return (image, detection, class) odds, which are `NOTHING` for the other classes."""
        is_own = detections[..., 4:5] == self._outputs_on(detections)
        return (detections[..., 5:] - self.task.cut).where(is_own, NOTHING)

    def class_scores(self, logits: torch.Tensor) -> torch.Tensor:
        return logits[..., 5:].where(self._odds_by_class(logits) > 0, 0).sum(dim=1)

    def class_odds(self, logits: torch.Tensor) -> torch.Tensor:
        return self._odds_by_class(logits).amax(dim=1)

    def given_outputs(self, logits: torch.Tensor) -> torch.Tensor:
        # A detector's output need not say how many classes it has, so they are read off its labels.
        return torch.cat([rows[rows[:, 5] > self.task.cut, 4].unique().long() for rows in logits])

    def _painted(self, detections: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Return at each (image, y, x) the largest of the values of the boxes that cover it."""
        count = max(1, int((values > NOTHING).sum(dim=1).max()))
        values, order = values.topk(count)
        boxes = detections[..., :4].gather(1, order[..., None].expand(-1, -1, 4))
        painted = values.new_full((len(values), *self.size), NOTHING)
        y, x = (torch.arange(side, device=values.device) for side in self.size)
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
        return found.where(last >= 0, NO_CLASS).unflatten(1, self.size)
