"""Concepts in new images, which may hold things that no concept describes."""

from functools import cached_property

import numpy as np
import torch

from eclad_rapids.backend.device import slices
from eclad_rapids.execution.journal import Record
from eclad_rapids.execution.pools import BlockRunner
from eclad_rapids.lads.steps import Steps
from eclad_rapids.methods.base.engine import Located, require_finite_gradients
from eclad_rapids.methods.eclad.engine import Concepts, Engine
from eclad_rapids.methods.eclad.worker import EcladWorker, activations_of
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.runs.regions import no_concept

_MEASURED_IMAGES = 128
_IMAGES_PER_TASK = 16
_MIN_RADIUS = 0.1  # as a share of the largest, since a flat background has no spread at all


def measure_radii(runner: BlockRunner, plan: Plan, concepts: Concepts) -> np.ndarray:
    """Measure how far each concept's pixels get from its centroid, in images spread over the run.

    A concept that is in none of those images gets the largest radius.
    """
    images = np.unique(np.linspace(0, plan.n_images - 1, _MEASURED_IMAGES).round().astype(int))
    units = [images[part].tolist() for part in slices(len(images), _IMAGES_PER_TASK)]
    records = runner.over(len(units)).each("radii", "Measuring spreads", _radii, units, concepts)
    radii = np.max([record["radii"] for record in records], axis=0)
    return np.where(radii < 0, radii.max(), radii.clip(_MIN_RADIUS * radii.max()))


def _radii(worker: EcladWorker, unit: int, units: list[list[int]], concepts: Concepts) -> Record:
    """Return each concept's largest distance in one task's images, or -1 where it is absent."""
    labels, distances = worker.engine.nearest(activations_of(worker, units[unit]), concepts)
    radii = np.full(len(concepts.centroids), -1, distances.dtype)
    np.maximum.at(radii, labels.ravel(), distances.ravel())
    return {"radii": radii}


class Explainer(Engine):
    """An engine for new images, which leaves pixels far from their centroid without a concept."""

    @cached_property
    def _steps(self) -> Steps:
        """The plain array steps, which unlike the fused ones allow a pixel to have no concept."""
        like = self.device.from_host(np.zeros(1, self.plan.dtype))
        return Steps(self.matrices, self.plan.settings.n_concepts, like)

    def locate(self, pixels: torch.Tensor, concepts: Concepts, limits: np.ndarray) -> Located:
        """Find the concepts in new images, and sum their sensitivities.

        A pixel whose distance is beyond its concept's limit is novel, and is left out of the
        concept.
        """
        described = self.describe(pixels, differentiate=self.plan.scoring == "backward")
        predicted = self.predictions(self.device.to_host(described.outcomes))
        nearest, distances = self.nearest(described.activations, concepts)
        found = np.where(distances > limits[nearest], no_concept(nearest.dtype), nearest)
        (labels,) = self.upload([found])
        scores = self.device.fetch(
            self.score(labels, pixels, described.activations, described.sensitivities)
        )
        sums = self.plan.task.by_class(require_finite_gradients(scores["sums"]))
        is_scored = self.plan.scoring != "none"
        return Located(predicted, found, scores["counts"], sums if is_scored else None)
