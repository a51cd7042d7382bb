"""Fine-tuning a model on counterfactuals that are made a batch at a time."""

import copy
import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from eclad_rapids._formatting import percent
from eclad_rapids._progress import log, track
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device, slices
from eclad_rapids.errors import InputError, RunError
from eclad_rapids.execution.batching import Batching
from eclad_rapids.models.loading import input_dtype
from eclad_rapids.models.logits import logits_for
from eclad_rapids.models.network import fastest_memory_format
from eclad_rapids.models.placement import keep_cudnn_from_recurrent_layers, moved_to
from eclad_rapids.models.tracing import probe_input
from eclad_rapids.options.repairs import RepairOptions
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.resume import label_arrays
from eclad_rapids.repairs.edits import Donors, counterfactuals
from eclad_rapids.repairs.masked_images import MaskedImages
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.preprocessing import normalise

_PASSES, _MIN_STEPS, _MAX_STEPS = 2, 60, 2000
# The lowest rate that works is taken, since it changes the model least. These were chosen on
# other cues than the benchmark's, where higher first rates did worse on new images.
_RATES, _LAST_LAYER_RATES = (0.0015, 0.005, 0.015), (0.1, 0.3)
_MAX_SHORTFALL = 0.15  # of the accuracy on counterfactuals, beyond which the next rate is tried
_WARM_UP = 0.15  # of a round's steps
_SMALLEST_SCALE = 0.01  # for a layer's typical weight, so that one of zeros can move


class Schedule(NamedTuple):
    """Holds how to fine-tune."""

    steps: int  # in one round
    batch_size: int
    rates_to_try: list[float]  # one for each round
    last_layer: bool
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
        seed=int(options.seed),
    )


def fine_tune(
    module: nn.Module,
    run: StoredRun,
    images: MaskedImages,
    edits: Sequence[Donors],
    schedule: Schedule,
    device: Device,
) -> None:
    """Change a frozen module's weights in place, and leave it frozen and on the host.

    It stays in evaluation mode, so its output has the form that the run found, and BatchNorm keeps
    its statistics.
    """
    with device.computing(), torch.inference_mode(False), torch.enable_grad():
        keep_cudnn_from_recurrent_layers(module)
        trainer = _Trainer(moved_to(module, device.torch), run.plan, schedule, device)
        best_accuracy, best_state = -1.0, {}
        for rate in schedule.rates_to_try:
            accuracy = trainer.train_round(images, edits, rate)
            log.info("At a rate of %g, it ends with %s of the edits right", rate, percent(accuracy))
            if accuracy >= 1 - run.is_wrong().mean() - _MAX_SHORTFALL:
                break
            if accuracy > best_accuracy:
                best_accuracy, best_state = accuracy, copy.deepcopy(module.state_dict())
            else:  # A high rate can wreck what the model knew.
                module.load_state_dict(best_state)
        module.zero_grad()
        moved_to(module.requires_grad_(False), torch.device("cpu"))


class _Trainer:
    """Holds a module on a device, and the weights that may change."""

    def __init__(self, module: nn.Module, plan: Plan, schedule: Schedule, device: Device) -> None:
        self._module = module
        self._plan = plan
        self._head = plan.head
        self._schedule = schedule
        self._device = device
        self._batching = Batching(device, schedule.batch_size)
        self._rng = random_generator(schedule.seed, Stream.REPAIR_STEPS)
        self._memory_format = fastest_memory_format(module, plan.preprocessing)
        part = _last_layer(module, plan) if schedule.last_layer else module
        self._weights = [w.requires_grad_() for w in part.parameters() if w.is_floating_point()]
        if not self._weights:
            raise InputError("The model has no weights that training could change.")

    def train_round(self, images: MaskedImages, edits: Sequence[Donors], rate: float) -> float:
        """Train for the schedule's steps, and return the accuracy in the last third of them."""
        steps, device = self._schedule.steps, self._device
        optimizer = _adam(self._weights, rate)
        rates = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(_share_of_rate, steps))
        batches, accuracies = self._batches(images.positions), []
        (labels,) = label_arrays(self._plan, images.source).values()
        read = zip(batches, images.read_ahead(batches, device), strict=True)
        for positions, scenes in track(read, "Fine-tuning", steps):
            pixels = counterfactuals(edits, scenes.on(device), self._rng)
            backward = partial(
                self._backward, pixels, device.send(torch.from_numpy(labels[positions]))
            )
            accuracies.append(self._batching.retrying(backward))
            nn.utils.clip_grad_norm_(self._weights, 1.0)
            optimizer.step()
            rates.step()
        if not all(weight.isfinite().all() for weight in self._weights):
            raise RunError("The fine-tuning has diverged. Give a lower --learning-rate.")
        return float(torch.stack(accuracies[2 * steps // 3 :]).mean())

    def _batches(self, positions: np.ndarray) -> np.ndarray:
        """Return (step, image) positions, from as many shuffled passes as that takes."""
        needed = self._schedule.steps * self._schedule.batch_size
        passes = [self._rng.permutation(positions) for _ in range(0, needed, len(positions))]
        return np.concatenate(passes)[:needed].reshape(self._schedule.steps, -1)

    def _backward(self, pixels: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Compute a batch's gradients, in parts if memory is short, and return its accuracy."""
        module, plan, is_right = self._module, self._plan, []
        module.zero_grad()
        for part in slices(len(pixels), self._batching.batch_size):
            inputs = normalise(plan.preprocessing, pixels[part], input_dtype(module))
            inputs = inputs.contiguous(memory_format=self._memory_format)
            logits = logits_for(self._head, module, inputs)
            if not logits.requires_grad:
                raise InputError(
                    "No gradient reaches the weights from the model's output. Take no_grad and "
                    "detach out of the model, and drop --last-layer if you gave it."
                )
            losses, hits = self._head.losses(logits, labels[part])
            (losses.sum() / len(pixels)).backward()
            is_right.append(hits)
        return torch.cat(is_right).float().mean()


def _last_layer(module: nn.Module, plan: Plan) -> nn.Module:
    """Return the last linear or convolutional layer that the model runs."""
    called: list[nn.Module] = []
    with ExitStack() as hooks, torch.no_grad():
        for part in module.modules():
            if isinstance(part, nn.Linear | nn.Conv2d):
                hooks.enter_context(part.register_forward_hook(lambda p, *_: called.append(p)))
        module(probe_input(module, plan.preprocessing))
    if not called:
        raise InputError("The model has no linear or convolutional layer. Drop --last-layer.")
    return called[-1]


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
