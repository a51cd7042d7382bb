"""Trying the model on a sample of the images, for what a run must know before its first block.

That is the mean embedding of each class, and without labels the classes that the model gives or
the range of a regressor's outputs.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from eclad_rapids._progress import log, track
from eclad_rapids.backend.device import slices
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.job import Job, Worker
from eclad_rapids.execution.pools import Pool
from eclad_rapids.models.network import Network
from eclad_rapids.pipeline import budget
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.output import Output
from eclad_rapids.pipeline.task_classes import candidate_outputs, output_names
from eclad_rapids.runs.schema import read_plan
from eclad_rapids.sources.selection import at_most_per_class
from eclad_rapids.store.group import CONCEPTS, Store, read_attributes
from eclad_rapids.tasks.regression import regression_classes
from eclad_rapids.tasks.task import Task

_RAREST_FOUND = 0.05  # the share of the sample in which a segmenter or detector must find a class
_IMAGES_PER_TASK = 32


class SurveyWorker(Worker):
    """Runs a model with no taps. The job's `extra` is its head."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        with self.device.computing():
            used = self.images.preprocessing
            self.network = Network(self.load_model(), (), job.extra, used, self.device.torch)


def _run_part(worker: SurveyWorker, part: int, sample: list[int]) -> np.ndarray:
    """Return what the head's `survey` collects from one task's images."""
    chosen = sample[part * _IMAGES_PER_TASK :][:_IMAGES_PER_TASK]
    pixels, network = worker.images.read_many(chosen, worker.device).pixels, worker.network

    def run_batches() -> np.ndarray:
        found = []
        for rows in slices(len(pixels), worker.batching.batch_size):
            logits = network.forward(pixels[rows], differentiate=False).logits
            if not logits.isfinite().all():
                raise InputError(
                    "The model gives NaN or infinite values. Check the weights, the images, and "
                    "--mean and --std."
                )
            found.append(network.head.survey(logits))
        return torch.cat(found).cpu().numpy()

    return worker.batching.retrying(run_batches)


def surveyed(
    inputs: Inputs, output: Output, pool: Callable[[], Pool], seed: int, batch_size: int | None
) -> Inputs:
    """Complete the task and its classes, if they need that. A stored run keeps its own."""
    task = replace(inputs.task, is_surveyed=True)
    count = task.survey_size(inputs.trace.n_outputs, len(inputs.class_outputs))
    if not (count and task.has_model):
        return inputs
    if (stored := _as_stored(inputs, task, output)) is not None:
        return stored
    sample = at_most_per_class(inputs.images.classes, count, seed)
    found = _run_sample(inputs, sample, output, pool(), batch_size)
    if (measured := task.measured(found, inputs.images.classes[sample])) is not None:
        names = regression_classes(measured.targets) or inputs.images.class_names
        return _with_classes(inputs, measured, names, tuple(range(len(names))))
    outputs = _common_outputs(inputs, found, len(sample))
    names = output_names(outputs, task, inputs.trace, inputs.card)
    log.info("In %d images, the model gives %s", len(sample), some_of(names, 20))
    return _with_classes(inputs, task, names, outputs)


def _with_classes(
    inputs: Inputs, task: Task, names: tuple[str, ...], outputs: tuple[int, ...]
) -> Inputs:
    images = replace(inputs.images, class_names=names)
    return replace(inputs, task=task, images=images, class_outputs=outputs)


def _as_stored(inputs: Inputs, task: Task, output: Output) -> Inputs | None:
    """Take what an earlier attempt has found, which other hardware might round differently."""
    attributes = None if output.overwrite else read_attributes(output.path)
    if attributes is None or attributes["kind"] != CONCEPTS:
        return None
    plan = read_plan(Store(output.path))
    if replace(plan.task, targets=(), means=(), spreads=()) != task:
        return None
    if task.gives != "features":
        return _with_classes(inputs, plan.task, plan.class_names, plan.class_outputs)
    return None if plan.task.class_means is None else replace(inputs, task=plan.task)


def _run_sample(
    inputs: Inputs, sample: list[int], output: Output, pool: Pool, batch_size: int | None
) -> np.ndarray:
    task, traced = inputs.task, inputs.trace
    # The run checks a Dataset's listed labels, and can then start again.
    images = replace(inputs.images, listed_labels=None)
    outputs, size = candidate_outputs(task, traced), images.preprocessing.size
    job = Job(
        command="survey",
        path=output.path.absolute(),
        worker=SurveyWorker,
        model=replace(inputs, module=copy.deepcopy(inputs.module)).model_for(pool),
        images=images,
        extra=task.head(task, outputs, traced.logit_location, size),
        batch_size=batch_size or budget.default_batch_size(pool.device, math.prod(size)),
        precision="fp32",
    )
    parts = range(math.ceil(len(sample) / _IMAGES_PER_TASK))
    with pool.session(job) as session:
        found = session.map(_run_part, parts, sample)
        return np.concatenate(list(track(found, "Trying the model", len(parts))))


def _common_outputs(inputs: Inputs, given: np.ndarray, n_images: int) -> tuple[int, ...]:
    """Return the outputs that are given often enough to be explained."""
    task = inputs.task
    outputs, counts = np.unique(given, return_counts=True)
    if not len(outputs):
        remedy = ", or lower --min-confidence" if task.takes_min_confidence else ""
        raise InputError(
            f"The model finds nothing in {n_images} of the images. Check the weights, --size, "
            f"--mean and --std{remedy}. If its {task.words.nouns} are rare, name them with "
            "--class-map."
        )
    is_kept = counts >= min(counts.max(), _RAREST_FOUND * n_images if task.is_spatial else 1)
    if not is_kept.all():
        rare = output_names(outputs[~is_kept].tolist(), task, inputs.trace, inputs.card)
        log.warning(
            "The model seldom finds %s, which are left out. --class-map NAME=OUTPUT,... chooses "
            "the classes.",
            some_of(rare, 20),
        )
    return tuple(outputs[is_kept].tolist())
