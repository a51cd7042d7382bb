"""Fine-tuning a model on counterfactuals that are made a batch at a time, on every worker.

Each worker edits and runs its share of a step's images, and `torch.distributed` adds up their
gradients. So the steps are the same for any number of workers.
"""

import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import distributed, nn

from eclad_rapids._progress import track
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import slices
from eclad_rapids.errors import InputError, RunError
from eclad_rapids.execution.job import Job, Worker
from eclad_rapids.execution.pools import Session
from eclad_rapids.models.checkpoints import StateDict
from eclad_rapids.models.loading import input_dtype
from eclad_rapids.models.logits import logits_for
from eclad_rapids.models.network import fastest_memory_format
from eclad_rapids.models.placement import keep_cudnn_from_recurrent_layers, moved_to
from eclad_rapids.options.repairs import RepairOptions
from eclad_rapids.repairs.edits import Steps, counterfactuals, draws_for
from eclad_rapids.repairs.last_layer import last_layer_of
from eclad_rapids.repairs.lesson import Lesson
from eclad_rapids.sources.preprocessing import normalise
from eclad_rapids.store.locks import hidden_sibling

_PASSES, _MIN_STEPS, _MAX_STEPS = 2, 60, 2000
# The lowest rate that works is taken, since it changes the model least.
_RATES, _LAST_LAYER_RATES = (0.004, 0.005, 0.015, 0.015), (0.1, 0.3)
_WARM_UP = 0.15  # of a round's steps
_SMALLEST_SCALE = 0.01  # for a layer's typical weight, so that one of zeros can move
_PATIENCE = timedelta(minutes=10)  # for the other workers, at each step


class Schedule(NamedTuple):
    """Holds how to fine-tune."""

    steps: int  # in one round
    batch_size: int
    rates_to_try: list[float]  # one for each round
    last_layer: bool
    is_asked_for: (
        bool  # whether the user has set its steps or rate, so that no other method will do
    )
    seed: int


def most_images(options: RepairOptions) -> int:
    """Return how many different images one round can get to see."""
    return (options.steps or _MAX_STEPS) * options.batch_size


def schedule_for(options: RepairOptions, n_images: int) -> Schedule:
    steps = min(max(math.ceil(_PASSES * n_images / options.batch_size), _MIN_STEPS), _MAX_STEPS)
    rates = list(_LAST_LAYER_RATES if options.last_layer else _RATES)
    return Schedule(
        steps=int(options.steps or steps),
        batch_size=int(options.batch_size),
        rates_to_try=[float(options.learning_rate)] if options.learning_rate else rates,
        last_layer=bool(options.last_layer),
        is_asked_for=bool(options.steps or options.learning_rate),
        seed=int(options.seed),
    )


def fine_tune(session: Session, job: Job, state: StateDict, turn: int) -> StateDict:
    """Train for one round from some weights, on the workers of a job for `Trainer`."""
    meeting = hidden_sibling(job.path, f"workers-{uuid.uuid4().hex[:8]}")
    try:
        return session.together(job.batch_size, Trainer.train_round, meeting, state, turn)[0]
    finally:
        meeting.unlink(missing_ok=True)


class Trainer(Worker):
    """Holds a module on a device. The job's `extra` is a lesson and a schedule.

    The module stays in evaluation mode, so its output has the form that the run found, and
    BatchNorm keeps its statistics.
    """

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self._lesson: Lesson = job.extra[0]
        self._schedule: Schedule = job.extra[1]
        plan = self._lesson.plan
        with self.device.computing(), torch.inference_mode(False):
            keep_cudnn_from_recurrent_layers(module := self.load_model())
            self._module = moved_to(module, self.device.torch)
            self._memory_format = fastest_memory_format(module, plan.preprocessing)
            if (name := last_layer_of(module, plan) if self._schedule.last_layer else "") is None:
                raise InputError(
                    "The model has no linear or convolutional layer. Drop --last-layer."
                )
            weights = module.get_submodule(name).parameters()
            self._weights = [each for each in weights if each.is_floating_point()]
        if not self._weights:
            raise InputError("The model has no weights that training could change.")

    @cached_property
    def _edits(self) -> list[Steps]:
        return self._lesson.donors.make_edits(self.device)

    def train_round(
        self, rank: int, n_workers: int, meeting: Path, state: StateDict, turn: int
    ) -> StateDict:
        """Train at one of the schedule's rates. The first worker returns the new weights."""
        lesson, schedule, device = self._lesson, self._schedule, self.device
        rng = random_generator(schedule.seed, Stream.REPAIR_STEPS, turn)
        batches = _batches(len(lesson.images), schedule, rng)[:, rank::n_workers]
        with (
            device.computing(),
            torch.inference_mode(False),
            torch.enable_grad(),
            _in_group(rank, n_workers, meeting, device.torch),
        ):
            self._module.load_state_dict(state)
            # The later half of the weights mostly suffices, and takes two thirds of the time.
            is_partial = turn == 0 and not (schedule.is_asked_for or schedule.last_layer)
            first = len(self._weights) // 2 if is_partial else 0
            weights = [each.requires_grad_(n >= first) for n, each in enumerate(self._weights)][
                first:
            ]
            optimizer = _adam(weights, schedule.rates_to_try[turn])
            share = partial(_share_of_rate, schedule.steps)
            rates = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
            read = zip(batches, lesson.images.read_ahead(batches, device), strict=True)
            for rows, scenes in track(read, "Fine-tuning", schedule.steps):
                draws = draws_for(rng, schedule.batch_size, len(self._edits))[rank::n_workers]
                pixels = counterfactuals(self._edits, scenes.on(device), draws)
                self.batching.retrying(partial(self._backward, pixels, rows))
                if n_workers > 1:
                    _add_up_gradients(weights)
                nn.utils.clip_grad_norm_(weights, 1.0)
                optimizer.step()
                rates.step()
            if not all(weight.isfinite().all() for weight in self._weights):
                raise RunError("The fine-tuning has diverged. Give a lower --learning-rate.")
            found = self._module.state_dict() if rank == 0 else {}
            return {key: value.to("cpu", copy=True) for key, value in found.items()}

    def _backward(self, pixels: torch.Tensor, rows: np.ndarray) -> None:
        """Compute the gradients for some of the lesson's images, in parts if memory is short."""
        module, lesson, plan = self._module, self._lesson, self._lesson.plan
        labels, weights = (
            self.device.send(torch.from_numpy(each[rows]))
            for each in (lesson.labels, lesson.weights)
        )
        module.zero_grad()
        for part in slices(len(pixels), self.batching.batch_size):
            inputs = normalise(plan.preprocessing, pixels[part], input_dtype(module))
            inputs = inputs.contiguous(memory_format=self._memory_format)
            logits = logits_for(plan.head, module, inputs)
            if not logits.requires_grad:
                raise InputError(
                    "No gradient reaches the weights from the model's output. Take no_grad and "
                    "detach out of the model, and drop --last-layer if you gave it."
                )
            losses, _ = plan.head.losses(logits, labels[part])
            ((losses * weights[part]).sum() / self._schedule.batch_size).backward()


def _batches(n_images: int, schedule: Schedule, rng: np.random.Generator) -> np.ndarray:
    """Return (step, image) rows, from as many shuffled passes as that takes."""
    needed = schedule.steps * schedule.batch_size
    passes = [rng.permutation(n_images) for _ in range(0, needed, n_images)]
    return np.concatenate(passes)[:needed].reshape(schedule.steps, -1)


@contextmanager
def _in_group(rank: int, n_workers: int, meeting: Path, device: torch.device) -> Iterator[None]:
    """Join the other workers, which find each other through a file."""
    if n_workers == 1:
        yield
        return
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=distributed.FileStore(str(meeting), n_workers),
        rank=rank,
        world_size=n_workers,
        timeout=_PATIENCE,
    )
    try:
        yield
    finally:
        distributed.destroy_process_group()


def _add_up_gradients(weights: Sequence[torch.Tensor]) -> None:
    """Give every worker the sum of all gradients, in one exchange."""
    own = [torch.zeros_like(each) if each.grad is None else each.grad for each in weights]
    distributed.all_reduce(total := torch.cat([each.flatten() for each in own]))
    parts = total.split([each.numel() for each in own])
    for weight, gradient, part in zip(weights, own, parts, strict=True):
        weight.grad = gradient.copy_(part.view(weight.shape))


def _adam(weights: Sequence[torch.Tensor], rate: float) -> torch.optim.Optimizer:
    """Return Adam with a rate that is relative to each layer's weights, to suit any model."""
    scales = (float(weight.detach().square().mean().sqrt()) for weight in weights)
    return torch.optim.Adam(
        {"params": [weight], "lr": rate * max(scale, _SMALLEST_SCALE)}
        for weight, scale in zip(weights, scales, strict=True)
    )


def _share_of_rate(steps: int, step: int) -> float:
    """Rise in a straight line, and then fall along a cosine."""
    done = (step + 0.5) / steps
    return min(done / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)
