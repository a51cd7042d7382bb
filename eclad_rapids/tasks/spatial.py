"""What segmenters and detectors share: they also say where each class is."""

from __future__ import annotations

from abc import ABC, abstractmethod

from eclad_rapids._lazy import torch
from eclad_rapids.lads.assignment import label_dtype
from eclad_rapids.sources.windows import shrunk_to
from eclad_rapids.tasks.answers import Layouts
from eclad_rapids.tasks.multilabel import MultiLabel, MultiLabelHead, SeveralAnswers
from eclad_rapids.tasks.task import FEWEST_SURVEYED

_MAX_FOUND_SIDE = 128


def found_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return the size of the map that says where a model has found each class."""
    return shrunk_to(size, _MAX_FOUND_SIDE)


class SpatialHead(MultiLabelHead, ABC):
    """Gives a class if the model finds it anywhere in the image."""

    @abstractmethod
    def odds_map(self, logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        """Return the odds of one output for each image at every place, as (image, y, x)."""

    @abstractmethod
    def found_map(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the position of the class that is found at each place, or `NO_CLASS`."""

    def answers(self, logits: torch.Tensor) -> torch.Tensor:
        places = self.found_map(logits).flatten(1) + 1  # A store has 0 for nothing.
        return torch.cat([self.class_odds(logits), places], dim=1)


class SpatialAnswers(SeveralAnswers):
    def layouts(self) -> Layouts:
        height, width = found_size(self._plan.preprocessing.size)
        grid, dtype = {"found_y": height, "found_x": width}, label_dtype(self._plan.n_classes + 1)
        return super().layouts() | {"found_class": (grid, dtype)}


class Spatial(MultiLabel):
    answers, is_spatial = SpatialAnswers, True
    words = MultiLabel.words._replace(
        noun="class",
        nouns="classes",
        remark="The model is asked only about the place in which it finds the class in the first "
        "image.",
        marked="the model finds",
        no_artefact="lies mostly outside the things that the model finds",
    )

    def survey_size(self, n_outputs: int, n_classes: int) -> int:
        return 0 if n_classes else FEWEST_SURVEYED
