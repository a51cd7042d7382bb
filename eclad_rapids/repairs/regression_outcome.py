"""Judging a regressor's repair by its outputs, and not only by their side of the mean."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from eclad_rapids._formatting import quantity
from eclad_rapids.experiments.intervals import Interval
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.repairs.answers import AFTER, BEFORE, UNEDITED, Experiment, Values
from eclad_rapids.repairs.conclusions import (
    HARMED,
    INCONCLUSIVE,
    STILL_RELIES,
    TRAIN_MORE,
    Conclusion,
)

_LARGEST_UNSURE = 0.25  # the shift, in standard deviations, that a proof must rule out


def _interval(answers: Values, values: np.ndarray, target: int) -> Interval:
    """Return the mean over one target's rows, from a value for every row."""
    rows = answers.rows_of_target(target)
    return Interval.of(pd.Series(values[rows]), pd.Series(answers.units[rows]))


def _text(interval: Interval) -> str:
    mean, low, high = map(quantity, interval)
    return f"{mean} (from {low} to {high})"


def shift(answers: Values, model: int, experiment: Experiment, target: int) -> Interval:
    """Return how far a cause moves an output, whichever way."""
    given, removed = answers.values[model, [experiment.given, experiment.removed]]
    is_upward = _interval(answers, given - removed, target).mean >= 0
    return _interval(answers, given - removed if is_upward else removed - given, target)


def value_conclusions(answers: Values, limits: Limits) -> Iterator[Conclusion]:
    """Yield any shift that remains, and any error beyond what the old model owed to the causes."""
    task, last = answers.plan.task, answers.experiments[-1]
    for target, (name, spread) in enumerate(zip(task.targets, task.spreads, strict=True)):
        for experiment in answers.experiments:
            left = shift(answers, AFTER, experiment, target)
            moves = f"{experiment.subject}, which moves “{name}” by {_text(left)}."
            if left.low > 0 and left.mean > limits.smallest_effect * spread:
                yield Conclusion(STILL_RELIES, f"The model still relies on {moves}", TRAIN_MORE)
            elif not left.high <= _LARGEST_UNSURE * spread:
                verdict = f"The proof cannot rule out that the model still relies on {moves}"
                yield Conclusion(INCONCLUSIVE, verdict, "Give more images with --test.")
        at_worst = answers.errors[BEFORE, [UNEDITED, *last.versions.values()]].max(axis=0)
        rise = _interval(answers, answers.errors[AFTER, UNEDITED] - at_worst, target)
        if rise.low > limits.smallest_effect * spread:
            yield Conclusion(
                HARMED,
                f"The repair has raised the mean absolute error of “{name}” by {_text(rise)}, "
                f"beyond what the model owed to {last.subject}.",
                "Repair again with a lower --learning-rate, or with more images in --train.",
            )


def was_moved(answers: Values, limits: Limits) -> bool:
    """Say whether any of the causes moved any of the old model's outputs."""
    return any(
        shift(answers, BEFORE, experiment, target).low > limits.smallest_effect * spread
        for experiment in answers.experiments
        for target, spread in enumerate(answers.plan.task.spreads)
    )


def value_sentences(answers: Values) -> Iterator[str]:
    for target, name in enumerate(answers.plan.task.targets):
        old, new = (_text(_interval(answers, each[UNEDITED], target)) for each in answers.errors)
        yield f"Unedited, the mean absolute error of “{name}” was {old}, and is now {new}."
        for experiment in answers.experiments:
            old, new = (
                _text(shift(answers, model, experiment, target)) for model in (BEFORE, AFTER)
            )
            yield f"“{name}” used to move by {old} with {experiment.subject}, and now by {new}."
