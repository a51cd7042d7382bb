"""ConceptSHAP's work on a device, and its tasks."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch.nn.functional import interpolate
from torch.utils.checkpoint import checkpoint

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import slices
from eclad_rapids.errors import InputError
from eclad_rapids.execution.batching import Batching, retry_on_out_of_memory
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.journal import Record
from eclad_rapids.methods.base.engine import BaseEngine, Located, located_by_masks
from eclad_rapids.methods.base.worker import ExtractionWorker
from eclad_rapids.methods.conceptshap import bottleneck
from eclad_rapids.methods.conceptshap.bottleneck import CachedBatch
from eclad_rapids.sources.selection import at_most_per_class

FIT_RECORD = "fit"
SUBSETS_PER_TASK = 64
MIN_PER_CLASS = 4
_MAX_IMAGES, _MAX_BYTES = 2000, 10**9
_HELD_OUT = 0.25
_IMAGES_PER_STEP = 32  # fixed, so that --batch-size does not change the result


@dataclass(frozen=True)
class Concepts:
    """Each concept's direction, and the projection on it above which the concept is present."""

    vectors: np.ndarray  # (concept, channel)
    thresholds: np.ndarray  # (concept,)


class Engine(BaseEngine):
    """ConceptSHAP's steps for a handful of images, on one device."""

    @retry_on_out_of_memory
    def locate(self, pixels: torch.Tensor, concepts: Concepts) -> Located:
        """Mask the pixels at which each concept's upsampled projection exceeds its threshold."""
        predicted, masks = [], []
        for part in pixels.split(self.batching.batch_size):
            forward = self.network.forward(part, differentiate=False)
            (layer,) = forward.activations
            vectors = layer.new_tensor(concepts.vectors.T)
            excess = layer @ vectors - layer.new_tensor(concepts.thresholds)
            size = self.plan.preprocessing.size
            full = interpolate(excess.permute(0, 3, 1, 2), size, mode="bilinear")
            masks.append((full > 0).contiguous().cpu().numpy())
            predicted.append(self.checked_predictions(forward))
        return located_by_masks(predicted, np.concatenate(masks))


class ConceptShapWorker(ExtractionWorker):
    """A worker with ConceptSHAP's engine, which caches its training and held-out batches."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.engine = Engine(self.load_model(), self.plan, self.batching)
        # A step's images go through the model together, and in parts if memory runs out.
        self.step_batching = Batching(self.device, _IMAGES_PER_STEP, self._drop_batches)
        self._batches: dict[bool, list[CachedBatch]] = {}

    def _drop_batches(self) -> bool:
        """Forget the batches, so that they are made again in smaller parts.

        That frees no memory for good, so this returns False and `Batching` halves its size.
        """
        self._batches.clear()
        return False

    def batches(self, *, held_out: bool) -> list[CachedBatch]:
        """Return the training or the held-out images, run up to the tapped layer only once.

        They are a draw of bounded size. The caller holds the device.
        """
        if held_out not in self._batches:
            training_images, held_out_images = self._split()
            images = held_out_images if held_out else training_images
            parts = (images[rows].tolist() for rows in slices(len(images), _IMAGES_PER_STEP))
            self._batches[held_out] = [self._run_to_layer(part) for part in parts]
        return self._batches[held_out]

    def _split(self) -> tuple[np.ndarray, np.ndarray]:
        """Draw a bounded number of images, and return the training and the held-out ones."""
        plan, classes = self.plan, self.images.classes
        max_images = min(_MAX_IMAGES, _MAX_BYTES // plan.activation_bytes)
        per_class = max(MIN_PER_CLASS, max_images // plan.n_classes)
        rng = random_generator(plan.settings.seed, Stream.CONCEPTSHAP_SPLIT)
        drawn = rng.permutation(at_most_per_class(classes, per_class, plan.settings.seed))
        held = np.zeros(len(drawn), bool)
        for position in range(plan.n_classes):
            members = np.flatnonzero(classes[drawn] == position)
            held[members[: round(_HELD_OUT * len(members))]] = True
        return drawn[~held], drawn[held]

    def _run_to_layer(self, images: list[int]) -> CachedBatch:
        """Run one step's images up to the tapped layer, in parts if memory has run out before."""
        pixels = self.read_again(images)
        with torch.inference_mode(False):
            classes = torch.as_tensor(self.images.classes[images], device=self.device.torch)
        size = self.step_batching.batch_size
        activations, rests = zip(*map(self.engine.network.split, pixels.split(size)), strict=True)
        if len(rests) == 1:
            return CachedBatch(activations[0], rests[0], classes)

        def rest_in_parts(grid: torch.Tensor) -> torch.Tensor:
            # With checkpoints, only one part's graph is in memory at a time.
            parts = zip(rests, grid.split(size), strict=True)
            return torch.cat([checkpoint(rest, part, use_reentrant=False) for rest, part in parts])

        with torch.inference_mode(False):
            return CachedBatch(torch.cat(activations), rest_in_parts, classes)


def capture(worker: ConceptShapWorker, block: int) -> Record:
    batch = worker.first_decode(block)
    return worker.finish_capture(block, batch, worker.engine.predict(batch.pixels))


def _require_above_chance(
    kept: list[CachedBatch], held: list[CachedBatch], n_classes: int
) -> float:
    """Return the held-out accuracy. Raise unless the model beats guessing the commonest class."""
    classes = torch.cat([batch.classes for batch in (*kept, *held)])
    overall = float(bottleneck.accuracy([*kept, *held]))
    held_out = float(bottleneck.accuracy(held))
    guessing = int(classes.bincount().max()) / len(classes)
    test = stats.binomtest(round(overall * len(classes)), len(classes), guessing, "greater")
    if test.pvalue > 0.05 or held_out <= 1 / n_classes:
        raise InputError(
            f"The model is at chance on these images: {overall:.0%} of {len(classes)} are right, "
            f"and guessing gets {guessing:.0%}. ConceptSHAP shares out the accuracy above chance, "
            "so there is nothing to share. Check --weights and --class-map, or give more images."
        )
    return held_out


def fit(worker: ConceptShapWorker) -> Record:
    """Learn the concepts, and return the weights, mask `thresholds` and the model's `accuracy`."""
    worker.require_some_content()
    return worker.step_batching.retrying(lambda: _fit(worker))


def _fit(worker: ConceptShapWorker) -> Record:
    plan = worker.plan
    training = worker.batches(held_out=False)
    held = worker.batches(held_out=True)
    accuracy = _require_above_chance(training, held, plan.n_classes)
    start = bottleneck.initial_weights(
        plan.n_channels, plan.settings.n_concepts, plan.settings.seed, training[0].activations
    )
    weights = bottleneck.train(start, training)
    weights["vectors"] = bottleneck.unit_vectors(weights)
    mean = torch.cat([batch.activations.mean(dim=(1, 2)) for batch in training]).mean(dim=0)
    weights["thresholds"] = mean @ weights["vectors"]
    return {"accuracy": accuracy, **{name: w.cpu().numpy() for name, w in weights.items()}}


def evaluate_subsets(worker: ConceptShapWorker, task: int, subsets: np.ndarray) -> Record:
    """Measure the held-out accuracy with each of one task's subsets of the concepts."""
    return worker.step_batching.retrying(lambda: _evaluate_subsets(worker, task, subsets))


def _evaluate_subsets(worker: ConceptShapWorker, task: int, subsets: np.ndarray) -> Record:
    record = worker.journal.load(FIT_RECORD)
    device = worker.device.torch
    with torch.inference_mode(False):
        weights = {
            name: torch.as_tensor(values, device=device)
            for name, values in record.items()
            if name not in ("accuracy", "thresholds")
        }
        accuracies = []
        start = task * SUBSETS_PER_TASK
        for subset in torch.as_tensor(subsets[start : start + SUBSETS_PER_TASK], device=device):
            used = weights
            if worker.plan.settings.retrain:
                used = bottleneck.retrained(weights, worker.batches(held_out=False), subset)
            accuracies.append(bottleneck.accuracy(worker.batches(held_out=True), used, subset))
        return {"accuracy": torch.stack(accuracies).cpu().numpy()}


def locate(worker: ConceptShapWorker, block: int, concepts: Concepts) -> Record:
    return worker.write_masks(block, worker.engine.locate(worker.pixels(block), concepts).regions)
