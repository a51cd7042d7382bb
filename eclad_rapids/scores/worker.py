"""What the workers of both scores have: a explained on a device, and the images."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import numpy as np
import torch

from eclad_rapids.backend.device import open_device, slices
from eclad_rapids.execution.batching import Batching, on_device
from eclad_rapids.execution.journal import Record
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.models.heads import Head, Prediction
from eclad_rapids.models.loading import SharedModel, input_dtype
from eclad_rapids.scores.explained_model import ExplainedModel, require_finite
from eclad_rapids.store.group import Store

Measure = Callable[[torch.Tensor, Prediction, np.ndarray], dict[str, torch.Tensor]]
"""From inputs, what to explain in them and their positions in the run, to values per image."""


@dataclass(frozen=True)
class MetricJob:
    worker: Callable[["MetricJob", str], "MetricWorker"]
    model: SharedModel
    images: ImageSource
    store: Path
    label: int | None
    head: Head
    batch_size: int
    extra: Any = None
    overlaps = True

    @property
    def key(self) -> str:
        return str(self.store)

    def start(self, device: str) -> "MetricWorker":
        return self.worker(self, device)


class MetricWorker(Batching):
    def __init__(self, job: MetricJob, device: str) -> None:
        super().__init__(open_device(device), job.batch_size)
        self.job = job
        self.store = Store(job.store, writable=True)
        self.settings = self.store.attributes["settings"]
        with self.differentiating():
            self.explained = ExplainedModel(job.model.frozen(), job.head)
            self.explained.to(self.device.torch)

    def close(self) -> None:
        self.explained.cpu()  # The caller keeps each checkpoint's module until all are scored.
        self.device.close()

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
        return self.job.images.preprocessing.normalise(on_device, dtype).contiguous()

    def rows(self, block: int) -> slice:
        return slices(len(self.job.images), self.store.attributes["block_size"])[block]

    def measure_block(
        self, block: int, measure: Measure, shapes: dict[str, tuple[int, ...]]
    ) -> Record:
        """The prediction and the measured values of each image. Those with no detection get NaN."""
        images = np.arange(len(self.job.images))[self.rows(block)]
        pixels = self.job.images.read_many(images.tolist(), self.device).pixels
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
            for rows in slices(len(images), self.batch_size):
                inputs = self.inputs(pixels[rows])
                with torch.no_grad():
                    prediction = self.job.head.predict(self.explained.model, inputs, self.job.label)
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
