"""A segmenter, whose logits are (image, output, y, x)."""

from __future__ import annotations

import math

from eclad_rapids._lazy import torch
from eclad_rapids.tasks.head import NO_CLASS
from eclad_rapids.tasks.logit_location import MAP
from eclad_rapids.tasks.spatial import Spatial, SpatialHead, found_size

_SMALLEST_REGION = 0.001  # the share of an image from which it has found a class


class SegmentationHead(SpatialHead):
    """Scores a class by the sum of its logits over its predicted region, per pixel of the map."""

    def _have_rivals(self, logits: torch.Tensor) -> bool:
        return logits.shape[1] > 1 and self.location.competes

    def class_scores(self, logits: torch.Tensor) -> torch.Tensor:
        own = logits[:, self._outputs_on(logits)]
        fixed = logits.detach()
        is_found = own >= fixed.amax(dim=1, keepdim=True) if self._have_rivals(logits) else own > 0
        return own.where(is_found, 0).mean(dim=(2, 3))

    def _leads(self, logits: torch.Tensor) -> torch.Tensor:
        """Return each output's lead over its strongest rival, as (image, output, y, x)."""
        size = found_size(self.size)
        scales = [new / old for new, old in zip(size, self.size, strict=True)] * 2
        top, left, bottom, right = (
            round(a * b) for a, b in zip(self.location.margins, scales, strict=True)
        )
        covered = (size[0] - top - bottom, size[1] - left - right)
        leads = torch.nn.functional.interpolate(logits.detach(), covered, mode="nearest-exact")
        if self._have_rivals(logits):
            best = leads.amax(dim=1, keepdim=True)
            is_best = leads == best
            second = leads.masked_fill(is_best, -torch.inf).amax(dim=1, keepdim=True)
            leads = leads - torch.where(is_best & second.isfinite(), second, best)
        if covered == size:
            return leads
        # Where the map says nothing, a class is as far from being found as anywhere.
        lowest = leads.amin(dim=(2, 3), keepdim=True).clamp(max=0)
        return torch.nn.functional.pad(leads - lowest, (left, right, top, bottom)) + lowest

    def class_odds(self, logits: torch.Tensor) -> torch.Tensor:
        leads = self._leads(logits)[:, self._outputs_on(logits)].flatten(2)
        return leads.topk(math.ceil(_SMALLEST_REGION * leads.shape[2])).values[..., -1]

    def odds_map(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        return self._leads(logits)[torch.arange(len(logits), device=logits.device), outputs]

    def found_map(self, logits: torch.Tensor) -> torch.Tensor:
        leads, classes = self._leads(logits)[:, self._outputs_on(logits)].max(dim=1)
        return classes.where(leads > 0, NO_CLASS)


class Segmentation(Spatial):
    head, form, takes_min_confidence = SegmentationHead, MAP, False


TASK = Segmentation
