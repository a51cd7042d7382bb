"""What the workers of both scores have: a explained on a device, and the images."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from warnings import catch_warnings

import numpy as np
import torch

from eclad_rapids.backend.device import slices
from eclad_rapids.execution.batching import on_device
from eclad_rapids.execution.job import Job, Worker
from eclad_rapids.execution.journal import Record
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.images.tensors import normalise
from eclad_rapids.models.heads import Head, Prediction
from eclad_rapids.models.layers import Layer
from eclad_rapids.models.loading import input_dtype
from eclad_rapids.scores.explained_model import ExplainedModel, require_finite

Measure = Callable[[torch.Tensor, Prediction, np.ndarray], dict[str, torch.Tensor]]
"""From inputs, what to explain in them and their positions in the run, to values per image."""


class ScoreInputs(NamedTuple):
    """The `extra` of a score's job."""

    head: Head
    label: int | None  # the output to explain, or None for each image's prediction
    concept_examples: ImageSource | None = None  # for fairness
    layers: tuple[Layer, ...] = ()  # for fairness


class ScoreWorker(Worker):
    """Holds a model for Captum to explain, and measures something about it in each image."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.shared: ScoreInputs = job.extra
        self.settings = self.store.attributes["settings"]
        with self.differentiating():
            self.explained = ExplainedModel(self.load_model(), self.shared.head)
            self.explained.to(self.device.torch)

    def close(self) -> None:
        self.explained.cpu()  # The caller keeps each checkpoint's module until all are scored.
        super().close()

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        # Captum warns of each hook that it sets, and of inputs that need a gradient.
        with (
            self.device.computing(),
            torch.inference_mode(False),
            catch_warnings(action="ignore", category=UserWarning),
        ):
            yield

    def inputs(self, pixels: torch.Tensor) -> torch.Tensor:
        on_device, dtype = pixels.to(self.device.torch), input_dtype(self.explained)
        return normalise(self.images.preprocessing, on_device, dtype).contiguous()

    def rows(self, block: int) -> slice:
        return slices(len(self.images), self.store.attributes["block_size"])[block]

    def measure_block(
        self, block: int, measure: Measure, shapes: dict[str, tuple[int, ...]]
    ) -> Record:
        """The prediction and the measured values of each image. Those with no detection get NaN."""
        images = np.arange(len(self.images))[self.rows(block)]
        pixels = self.images.read_many(images.tolist(), self.device).pixels
        return self._measure(pixels, images, measure, shapes)

    @on_device
    def _measure(
        self,
        pixels: torch.Tensor,
        images: np.ndarray,
        measure: Measure,
        shapes: dict[str, tuple[int, ...]],
    ) -> Record:
        values = {name: np.full((len(images), *shape), np.nan) for name, shape in shapes.items()}
        predictions = []
        with self.differentiating():
            for rows in slices(len(images), self.batching.batch_size):
                inputs = self.inputs(pixels[rows])
                with torch.no_grad():
                    prediction = self.shared.head.predict(
                        self.explained.model, inputs, self.shared.label
                    )
                require_finite(prediction.confidence, "The model's outputs")
                predictions.append([part.cpu().numpy() for part in prediction])
                found = np.flatnonzero(predictions[-1][0] >= 0)
                if len(found):
                    chosen = Prediction(*(part[found] for part in prediction))
                    for name, value in measure(inputs[found], chosen, images[rows][found]).items():
                        checked = require_finite(value.detach(), "The attributions")
                        values[name][rows.start + found] = checked.cpu().numpy()
        parts = map(np.concatenate, zip(*predictions, strict=True))
        return values | dict(zip(("output", "confidence", "box"), parts, strict=True))
