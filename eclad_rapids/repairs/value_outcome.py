"""Judging a repaired regressor by its outputs, and not only by their side of the mean."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from eclad_rapids._formatting import quantity
from eclad_rapids.experiments.intervals import Interval
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.repairs.answers import AFTER, BEFORE, UNEDITED, Experiment, Values
from eclad_rapids.repairs.conclusion import (
    HARMED,
    INCONCLUSIVE,
    STILL_RELIES,
    TRAIN_GENTLY,
    TRAIN_MORE,
    Conclusion,
    with_range,
)

_LARGEST_UNSURE = 0.25  # the shift, in standard deviations, that a proof must rule out


def _interval(answers: Values, values: np.ndarray, target: int) -> Interval:
    """Return the mean over one target's rows, from a value for every row."""
    rows = slice(target, None, answers.plan.n_targets)
    return Interval.of(pd.Series(values[rows]), pd.Series(answers.units[rows]))


def _shift(answers: Values, model: int, experiment: Experiment, target: int) -> Interval:
    """Return how far a cause moves an output, whichever way."""
    given, removed = answers.values[model, [experiment.given, experiment.removed]]
    is_upward = _interval(answers, given - removed, target).mean >= 0
    return _interval(answers, given - removed if is_upward else removed - given, target)


def value_conclusions(answers: Values, limits: Limits) -> Iterator[Conclusion]:
    """Yield any shift that remains, and any error beyond what the old model owed to the causes."""
    task, last = answers.plan.task, answers.experiments[-1]
    for target, (name, spread) in enumerate(zip(task.targets, task.spreads, strict=True)):
        for experiment in answers.experiments:
            left = _shift(answers, AFTER, experiment, target)
            moves = f"{experiment.subject}, which moves “{name}” by {with_range(left, quantity)}."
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
                f"The repair has raised the mean absolute error of “{name}” by "
                f"{with_range(rise, quantity)}, beyond what the model owed to {last.subject}.",
                TRAIN_GENTLY,
            )


def was_moved(answers: Values, limits: Limits) -> bool:
    """Say whether any of the causes moved any of the old model's outputs."""
    return any(
        _shift(answers, BEFORE, experiment, target).low > limits.smallest_effect * spread
        for experiment in answers.experiments
        for target, spread in enumerate(answers.plan.task.spreads)
    )


def value_sentences(answers: Values) -> Iterator[str]:
    for target, name in enumerate(answers.plan.task.targets):
        old, new = (_interval(answers, each[UNEDITED], target) for each in answers.errors)
        was, now = with_range(old, quantity), with_range(new, quantity)
        yield f"Unedited, the mean absolute error of “{name}” was {was}, and is now {now}."
        for experiment in answers.experiments:
            old, new = (_shift(answers, model, experiment, target) for model in (BEFORE, AFTER))
            was, now = with_range(old, quantity), with_range(new, quantity)
            yield f"“{name}” used to move by {was} with {experiment.subject}, and now by {now}."
