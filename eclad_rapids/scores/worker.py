"""The worker of both scores, which holds the images and the model to explain on a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from warnings import catch_warnings

import numpy as np
import torch
from torch import nn

from eclad_rapids.backend.device import slices
from eclad_rapids.errors import InputError
from eclad_rapids.execution.batching import retry_on_out_of_memory
from eclad_rapids.execution.job import Job, Worker
from eclad_rapids.models.layers import Layer
from eclad_rapids.models.loading import input_dtype
from eclad_rapids.models.placement import keep_cudnn_from_recurrent_layers, moved_to
from eclad_rapids.scores.heads import Prediction, ScoreHead
from eclad_rapids.scores.terms import NO_DETECTION
from eclad_rapids.sources.preprocessing import normalise
from eclad_rapids.sources.source import Source


class ExplainedModel(nn.Module):
    """A model that gives each image's score for one chosen output.

    The head must have a target for every output.
    """

    def __init__(self, model: nn.Module, head: ScoreHead) -> None:
        super().__init__()
        self.model = model
        self.head = head
        for part in model.modules():
            # Captum's hooks need the values that an in-place activation would overwrite.
            if getattr(part, "inplace", False):
                part.inplace = False  # type: ignore[assignment]

    def logits(self, inputs: torch.Tensor, boxes: torch.Tensor | None = None) -> torch.Tensor:
        return self.head.logits(self.model, inputs, boxes)

    def forward(
        self, inputs: torch.Tensor, outputs: torch.Tensor, boxes: torch.Tensor
    ) -> torch.Tensor:
        return self.head.scores(self.logits(inputs, boxes)).gather(1, outputs[:, None])[:, 0]


def require_finite(values: torch.Tensor, what: str) -> torch.Tensor:
    """Return `values`, or raise an error that calls them `what` if any is NaN or infinite."""
    if not values.isfinite().all():
        raise InputError(f"{what} are NaN or infinite. Check the weights, --mean and --std.")
    return values


class ScoreInputs(NamedTuple):
    """What a score's workers need beyond the model and the images. It is the job's `extra`."""

    head: ScoreHead
    label: int | None  # the output to explain, or None for each image's prediction
    concept_examples: Source | None = None  # for fairness
    layers: tuple[Layer, ...] = ()  # for fairness


class ScoreWorker(Worker):
    """A worker that holds a model for Captum to explain, and measures it on each image."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.shared: ScoreInputs = job.extra
        self.settings = self.store.attributes["settings"]
        with self.differentiating():
            self.explained = ExplainedModel(self.load_model(), self.shared.head)
            moved_to(self.explained, self.device.torch)
            keep_cudnn_from_recurrent_layers(self.explained)

    def close(self) -> None:
        # The caller keeps each checkpoint's module until all are scored.
        moved_to(self.explained, torch.device("cpu"))
        super().close()

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Compute on the device with gradients allowed, and without Captum's warnings."""
        # Captum warns of each hook that it sets, and of inputs that need a gradient.
        with (
            self.device.computing(),
            torch.inference_mode(False),
            catch_warnings(action="ignore", category=UserWarning),
        ):
            yield

    def inputs(self, pixels: torch.Tensor) -> torch.Tensor:
        """Move pixels to the device, and normalise them for the model."""
        pixels = pixels.to(self.device.torch)
        dtype = input_dtype(self.explained)
        return normalise(self.images.preprocessing, pixels, dtype).contiguous()

    def rows(self, block: int) -> slice:
        return slices(len(self.images), self.store.attributes["block_size"])[block]

    def measure(
        self, inputs: torch.Tensor, prediction: Prediction, images: np.ndarray
    ) -> dict[str, torch.Tensor]:
        """Return the score's values for a batch. `images` are its positions in the run."""
        raise NotImplementedError

    def measure_block(self, block: int, shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        """Return the prediction and the measured values for each image of a block.

        `shapes` gives each value's shape for one image. An image with no detection gets NaN.
        """
        images = np.arange(len(self.images))[self.rows(block)]
        pixels = self.images.read_many(images.tolist(), self.device).pixels
        return self._measure_batches(pixels, images, shapes)

    @retry_on_out_of_memory
    def _measure_batches(
        self, pixels: torch.Tensor, images: np.ndarray, shapes: dict[str, tuple[int, ...]]
    ) -> dict[str, Any]:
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
                outputs = predictions[-1][0]
                detected = np.flatnonzero(outputs != NO_DETECTION)
                if len(detected):
                    chosen = Prediction(*(part[detected] for part in prediction))
                    measured = self.measure(inputs[detected], chosen, images[rows][detected])
                    for name, value in measured.items():
                        checked = require_finite(value.detach(), "The attributions")
                        values[name][rows.start + detected] = checked.cpu().numpy()
                    del measured  # Free the device's memory before the next batch.
        parts = map(np.concatenate, zip(*predictions, strict=True))
        return values | dict(zip(("output", "confidence", "box"), parts, strict=True))
