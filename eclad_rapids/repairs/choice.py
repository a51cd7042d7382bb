"""Trying the methods of repair, the cheapest first, and choosing one on a validation part."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from eclad_rapids._formatting import percent
from eclad_rapids._progress import log
from eclad_rapids.backend.device import Device
from eclad_rapids.errors import InputError
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.options.shared import WorkerOptions
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.repairs.edits import Steps
from eclad_rapids.repairs.fine_tuning import Schedule, Trainer, fine_tune
from eclad_rapids.repairs.last_layer import refitted
from eclad_rapids.repairs.lesson import CLEARLY_LOWER, Attempt, Lesson, Scorer
from eclad_rapids.repairs.proof import Answerer

FINE_TUNING = "fine-tuning"

# How far the worst group may lie below the old model's accuracy, before more is tried.
_CHEAP_SHORTFALL, _TUNED_SHORTFALL = 0.05, 0.15
_CHANCE = 0.5  # of a worst group
_MAX_ROUNDS = 3


class Choice(NamedTuple):
    """Holds the chosen model, its attempt, and all attempts in order."""

    module: nn.Module
    chosen: Attempt
    attempts: list[Attempt]


class Setting(NamedTuple):
    """Holds where and how a repair trains."""

    old: Inputs
    old_accuracy: float
    schedule: Schedule
    out: Path
    workers: WorkerOptions


def best_repair(lesson: Lesson, edits: Sequence[Steps], setting: Setting, device: Device) -> Choice:
    """Refit the last layer, and fine-tune if that falls short."""
    if not lesson.folds.any():
        raise InputError("All images to train on are twins, or in one group. Give others too.")
    best, schedule = None, setting.schedule
    if not schedule.is_asked_for:
        if (found := refitted(setting.old.module, lesson, edits, device)) is None:
            log.info("The model does not end in a linear layer, so it can only be fine-tuned")
        else:
            best = Choice(found[0], _logged(found[1][0]), found[1])
            is_enough = best.chosen.worst_group >= setting.old_accuracy - _CHEAP_SHORTFALL
            if is_enough or schedule.last_layer:
                return best
    return _fine_tuned(best, lesson, edits, setting, device)


def _fine_tuned(
    best: Choice | None, lesson: Lesson, edits: Sequence[Steps], setting: Setting, device: Device
) -> Choice:
    """Train at ever higher rates, for as long as that promises more."""
    old, schedule, validation = setting.old, setting.schedule, lesson.only(lesson.folds == 0)
    start, attempts = old.module, list(best.attempts) if best else []
    turns = list(range(len(schedule.rates_to_try)))
    if best is not None and best.chosen.worst_group > _CHANCE:
        start = best.module  # A wrong last layer would distort good features (Kumar et al., 2022).
    elif best is not None:
        del turns[0]  # The features lack the real cause, so the gentlest round would be wasted.
    with open_pool(setting.workers) as pool:
        job = Job(
            command="repair",
            path=setting.out,
            worker=Trainer,
            model=replace(old, module=copy.deepcopy(old.module)).model_for(pool),
            extra=(lesson.only(lesson.folds > 0), schedule),
            batch_size=schedule.batch_size,
            precision=lesson.plan.settings.precision,
            runs_concurrently=False,
            has_even_tasks=False,
        )
        with pool.session(job) as session:
            for turn in turns[:_MAX_ROUNDS]:
                module = copy.deepcopy(old.module)
                module.load_state_dict(fine_tune(session, job, start.state_dict(), turn))
                attempts.append(attempt := _logged(_validated(module, validation, edits, device)))
                if best is None or attempt.loss < CLEARLY_LOWER * best.chosen.loss:
                    best = Choice(module, attempt, attempts)
                elif best.chosen.worst_group > _CHANCE:
                    break
                if best.chosen.worst_group >= setting.old_accuracy - _TUNED_SHORTFALL:
                    break
                start = module
    assert best is not None
    return best._replace(attempts=attempts)


def _validated(
    module: nn.Module, lesson: Lesson, edits: Sequence[Steps], device: Device
) -> Attempt:
    answerer = Answerer(copy.deepcopy(module), lesson.plan, device)
    found = [answerer.logits(versions[:-1]) for versions in lesson.versions(edits, device)]
    with device.computing():
        logits, scorer = torch.cat(found, dim=1), Scorer(lesson, device)
        hits = scorer.losses(logits)[1].cpu().numpy()
        return Attempt(FINE_TUNING, scorer.relative_loss(logits), lesson.worst_group(hits))


def _logged(attempt: Attempt) -> Attempt:
    message = "With %s, the worst group of edited images has %s right in the validation"
    log.info(message, attempt.method, percent(attempt.worst_group))
    return attempt
