"""Judging a repair by its proof and its fresh check, in plain words."""

import math
from collections.abc import Iterator

import numpy as np

from eclad_rapids._formatting import counted, listed, percent
from eclad_rapids.experiments.intervals import Interval, difference_interval, share_interval
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.repairs.answers import (
    AFTER,
    BEFORE,
    OTHERS,
    UNEDITED,
    Answers,
    Experiment,
    Group,
    Values,
)
from eclad_rapids.repairs.conclusion import (
    HARMED,
    INCONCLUSIVE,
    NOTHING_ELSE,
    OUTCOMES,
    REPAIRED,
    STILL_RELIES,
    TRAIN_GENTLY,
    TRAIN_MORE,
    UNUSED,
    WEAKENED,
    Conclusion,
    with_range,
)
from eclad_rapids.repairs.value_outcome import value_conclusions, value_sentences, was_moved
from eclad_rapids.repairs.what_is_left import FreshCheck
from eclad_rapids.verdicts.policy import Policy

_CHANCE = 0.5  # of telling one class from the rest
_LITTLE_LEFT = 1 / 3  # of the old model's lead over chance
_ROUNDING = 1e-9
_MAX_CLASSES = 5  # that get a sentence of their own


def conclude(answers: Answers, fresh: FreshCheck, policy: Policy, to_collect: str) -> Conclusion:
    """Return the worst conclusion on the removed causes, followed by what else is left."""
    limits = policy.limits
    found = [
        *_nothing_else(answers, limits),
        *_remaining_reliance(answers, limits),
        *_harm(answers, limits),
        *(value_conclusions(answers, limits) if isinstance(answers, Values) else ()),
        *fresh.conclusions(),
        *_weakness(answers, policy),
        _success(answers, fresh, limits),
    ]
    outcome, verdict, next_step = min(found, key=lambda each: OUTCOMES.index(each.outcome))
    if outcome in (NOTHING_ELSE, WEAKENED):
        next_step = f"{to_collect} {next_step}"
    return Conclusion(outcome, f"{verdict} {fresh.sentence()}", next_step)


def _points(interval: Interval) -> str:
    return with_range(interval, lambda share: f"{100 * share:z.0f}", " points")


def _tells_class(answers: Answers, model: int, position: int) -> list[np.ndarray]:
    """Say for both `sides` whether a model is right about a class, as (version, image)."""
    says_so = answers.top[model] == answers.class_outputs[position]
    own, others = answers.sides(position)
    return [says_so[:, own], ~says_so[:, others]]


def _accuracy_left(answers: Answers, position: int) -> Interval:
    """Return how well the new model tells a class from the rest, once no cause does."""
    versions = list(answers.experiments[-1].versions.values())
    sides = zip(_tells_class(answers, AFTER, position), answers.sides(position), strict=True)
    shares = [share_interval(hits[versions].mean(axis=0), answers.units[at]) for hits, at in sides]
    means, lows, highs = np.transpose(shares)
    below, above = math.hypot(*(means - lows)) / 2, math.hypot(*(highs - means)) / 2
    return Interval(means.mean(), means.mean() - below, means.mean() + above)


def _accuracy_sentence(answers: Answers, position: int) -> str:
    return (
        f"With no help from {answers.experiments[-1].subject}, the new model tells "
        f"“{answers.class_names[position]}” from the rest in "
        f"{with_range(_accuracy_left(answers, position))} of the images, where chance is "
        f"{percent(_CHANCE)}."
    )


def _falls(answers: Answers) -> dict[str, Interval]:
    """Return by how much each class's share of right answers has fallen on the unedited images."""
    before, after = answers.is_right[:, UNEDITED]
    return {
        name: difference_interval(before[rows], after[rows], answers.units[rows])
        for name, rows in answers.by_class()
    }


def _classes_at_stake(answers: Answers, limits: Limits) -> list[int]:
    """Return the cued classes, and any other whose accuracy has surely fallen."""
    positions = [answers.cued_class(experiment) for experiment in answers.experiments]
    falls = _falls(answers)
    for position, name in enumerate(answers.class_names):
        has_both_sides = all(map(len, answers.sides(position)))
        if has_both_sides and falls[name].low > limits.smallest_effect:
            positions.append(position)
    return list(dict.fromkeys(positions))


def _nothing_else(answers: Answers, limits: Limits) -> Iterator[Conclusion]:
    for position in _classes_at_stake(answers, limits):
        left, measured = _accuracy_left(answers, position), _accuracy_sentence(answers, position)
        at_best = [hits.mean(axis=1).max() for hits in _tells_class(answers, BEFORE, position)]
        if left.mean - _CHANCE < _LITTLE_LEFT * (np.mean(at_best) - _CHANCE):
            yield Conclusion(
                NOTHING_ELSE,
                f"The model has found little else to go on. {measured}",
                "Before that, you can try more --steps.",
            )
        elif left.low <= _CHANCE:
            yield Conclusion(
                INCONCLUSIVE,
                f"The proof cannot show that the model has anything else to go on. {measured}",
                "Give more images with --test.",
            )


def _largest_reliance(answers: Answers, model: int, experiment: Experiment) -> tuple[str, Interval]:
    """Return the class, or the pool of all but the cued one, with the surest reliance."""
    groups = {f"“{name}”": rows for name, rows in answers.by_class()}
    if len(groups) > 2 and answers.plan.task.is_exclusive:
        groups[OTHERS] = answers.sides(answers.cued_class(experiment))[1]
    found = {name: answers.reliance(model, experiment, rows) for name, rows in groups.items()}
    return max(found.items(), key=lambda item: (item[1].low, item[1].mean))


def _remaining_reliance(answers: Answers, limits: Limits) -> Iterator[Conclusion]:
    for experiment in answers.experiments:
        subject = experiment.subject
        name, reliance = _largest_reliance(answers, AFTER, experiment)
        sides = answers.sides(answers.cued_class(experiment))
        pooled = [answers.reliance(AFTER, experiment, rows) for rows in sides]
        widest = max(pooled, key=lambda each: each.high)
        _, old = _largest_reliance(answers, BEFORE, experiment)
        has_not_halved = old.low > 0 and reliance.mean > old.mean / 2
        if reliance.low > 0 and (reliance.mean > limits.smallest_effect or has_not_halved):
            yield Conclusion(
                STILL_RELIES,
                f"The model still relies on {subject}, which moves the {answers.measure} on "
                f"{name} by {_points(reliance)}.",
                f"{TRAIN_MORE} If the pictures show that an edit also moves a real cause, leave "
                "that edit out with --remove.",
            )
        elif widest.high > limits.min_flips or has_not_halved:
            yield Conclusion(
                INCONCLUSIVE,
                f"The proof cannot rule out that the model still relies on {subject}, which moves "
                f"the {answers.measure} by {_points(widest)}.",
                "Give more images with --test, or repair again with more --steps.",
            )


def _harm(answers: Answers, limits: Limits) -> Iterator[Conclusion]:
    """Yield a loss of accuracy beyond what the old model owed to the causes."""
    experiment = answers.experiments[-1]
    as_is, given, removed = answers.is_right[BEFORE, [UNEDITED, *experiment.versions.values()]]
    unaided = as_is & given & removed
    for name, rows in answers.by_class():
        now = answers.is_right[AFTER, UNEDITED, rows]
        loss = difference_interval(unaided[rows], now, answers.units[rows])
        if loss.low > limits.smallest_effect:
            yield Conclusion(
                HARMED,
                f"The repair has lowered the {answers.measure} on “{name}” by {_points(loss)}, "
                f"beyond what the model owed to {experiment.subject}.",
                TRAIN_GENTLY,
            )


def _worst_group(answers: Answers, limits: Limits) -> tuple[Group, float]:
    """Return the group that falls furthest below what the real cause allows, and that accuracy.

    It is estimated as the better model's mean over the groups, in which no cause tells the class.
    A group that is too small counts only with the top of its interval.
    """
    found = []
    for experiment in answers.experiments:
        for position in _classes_at_stake(answers, limits):
            groups = list(answers.groups(experiment, position))
            means = [each.is_right.mean(axis=1) for each in groups if each.is_edited]
            allowed = float(np.mean(means, axis=0).max())
            found += [(group, allowed) for group in groups if len(group.units)]
    return min(found, key=lambda each: _credited(each[0]) - each[1])


def _credited(group: Group) -> float:
    accuracy = group.accuracy(AFTER)
    return accuracy.high if group.is_too_small and not group.is_edited else accuracy.mean


def _worst_sentence(answers: Answers, group: Group, allowed: float) -> str:
    return (
        f"Its worst group is {group.text}, where the {answers.measure} is "
        f"{with_range(group.accuracy(AFTER))}. The real cause seems to allow {percent(allowed)}."
    )


def _weakness(answers: Answers, policy: Policy) -> Iterator[Conclusion]:
    """Yield a group that is far below the others, or a class that is below the user's floor."""
    next_step = (
        "If that is all that these images allow, set a floor for that class's sensitivity in a "
        "--policy, and repeat the repair."
    )
    group, allowed = _worst_group(answers, policy.limits)
    has_floor = "sensitivity" in policy.floors_of(group.name)
    if not has_floor and _credited(group) < allowed - policy.limits.max_repair_loss - _ROUNDING:
        verdict = f"The new model is uneven. {_worst_sentence(answers, group, allowed)}"
        yield Conclusion(WEAKENED, verdict, next_step)
    by_version = [UNEDITED, *answers.experiments[-1].versions.values()]
    for name, rows in answers.by_class():
        lowest = answers.is_right[AFTER, by_version][:, rows].mean(axis=1).min()
        if lowest < (floor := policy.floors_of(name).get("sensitivity", 0)) - _ROUNDING:
            verdict = (
                f"The new model's {answers.measure} on “{name}” is as low as {percent(lowest)}, "
                f"where the policy asks for {percent(floor)}."
            )
            yield Conclusion(WEAKENED, verdict, "Then repair again.")


def _price(answers: Answers) -> str:
    """Name the class whose accuracy has fallen most surely, after a space, if any has."""
    least, name = max((fall.low, name) for name, fall in _falls(answers).items())
    if least <= 0:
        return ""
    rows = dict(answers.by_class())[name]
    before, after = map(percent, answers.is_right[:, UNEDITED, rows].mean(axis=1))
    return f" Its {answers.measure} on “{name}” has fallen from {before} to {after}."


def _success(answers: Answers, fresh: FreshCheck, limits: Limits) -> Conclusion:
    subject = answers.experiments[-1].subject
    old = [_largest_reliance(answers, BEFORE, each)[1] for each in answers.experiments]
    was_used = any(reliance.low > 0 for reliance in old)
    if not (was_used or (isinstance(answers, Values) and was_moved(answers, limits))):
        return Conclusion(
            UNUSED,
            f"On these images, neither the old nor the new model relies on {subject}."
            f"{_price(answers)}",
            "See in the pictures whether the edits catch the thing that you mean. If they do, the "
            "old weights needed no repair.",
        )
    worst = _worst_sentence(answers, *_worst_group(answers, limits))
    verdict = f"The model no longer relies on {subject}. {worst}{_price(answers)}"
    return Conclusion(REPAIRED, verdict, fresh.next_step())


def finding_sentences(answers: Answers, limits: Limits) -> Iterator[str]:
    """Yield what the proof has measured."""
    before, after = (answers.accuracy(model, UNEDITED) for model in (BEFORE, AFTER))
    yield (
        f"On {answers.n_images:,} unedited images that the repair never trained on, the "
        f"{answers.measure} was {with_range(before)}, and is now {with_range(after)}."
    )
    if small := [each for each in answers.unedited_groups() if each.is_too_small]:
        sizes = [f"{each.text} ({counted(len(each.units), 'image')})" for each in small]
        yield (
            f"These unedited groups are too small to tell, so edited images fill them up: "
            f"{listed(sizes[:_MAX_CLASSES])}{', and others' * (len(sizes) > _MAX_CLASSES)}."
        )
    if isinstance(answers, Values):
        yield from value_sentences(answers)
    for experiment in answers.experiments:
        (name, old), (new_name, new) = (
            _largest_reliance(answers, model, experiment) for model in (BEFORE, AFTER)
        )
        yield (
            f"Giving and removing {experiment.subject} moved the {answers.measure} on {name} by "
            f"{_points(old)}. The most now is {_points(new)}, on {new_name}."
        )
    for position in _classes_at_stake(answers, limits)[:_MAX_CLASSES]:
        yield _accuracy_sentence(answers, position)
    yield "Any other difference between the classes' images, such as their source, helps it there."
