"""Judging a repair by its proof and its fresh check, in plain words.

A regressor is judged by its outputs too, and not only by their side of the mean.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from eclad_rapids._formatting import percent, quantity
from eclad_rapids.audits.results import StoredAudit
from eclad_rapids.checks.finding import DOUBT, SHORTCUT
from eclad_rapids.comparison.overlap import Overlap
from eclad_rapids.experiments.intervals import Interval, difference_interval, share_interval
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.repairs.answers import AFTER, BEFORE, UNEDITED, Answers, Experiment, Values
from eclad_rapids.runs.outcomes import CONFIRMED
from eclad_rapids.runs.review import UNEXPECTED
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.policy import Policy

NOTHING_ELSE, STILL_RELIES, HARMED = "nothing-else", "still-relies", "harmed"
OTHER_SHORTCUT, WEAKENED, INCONCLUSIVE = "other-shortcut", "weakened", "inconclusive"

UNUSED, REPAIRED = PASSES = ("unused", "repaired")
_OUTCOMES = (NOTHING_ELSE, STILL_RELIES, HARMED, OTHER_SHORTCUT, WEAKENED, INCONCLUSIVE, *PASSES)
"""The outcomes, from the worst."""

_TRAIN_MORE = "Repair again with more --steps, and without --last-layer if you gave it."
_TRAIN_GENTLY = "Repair again with a lower --learning-rate, or with more images in --train."

_CHANCE = 0.5  # of telling one class from the rest
_LITTLE_LEFT = 1 / 3  # of the old model's lead over chance
_SIGNS_OF_A_SOURCE = ("size", "aspect", "format")  # kinds of finding about the files
_ROUNDING = 1e-9
_MAX_CLASSES = 5  # that get a sentence of their own
_LARGEST_UNSURE = 0.25  # the shift, in standard deviations, that a proof must rule out


class Conclusion(NamedTuple):
    """Holds an outcome, the reason for it, and what to do next."""

    outcome: str
    verdict: str
    next_step: str


class FreshCheck(NamedTuple):
    """Holds the new model's audit, the old run, and how their concepts overlap."""

    audit: StoredAudit
    old_run: StoredRun
    overlap: Overlap


def conclude(answers: Answers, fresh: FreshCheck, policy: Policy) -> Conclusion:
    """Return the worst conclusion that the measurements allow."""
    limits = policy.limits
    found = [
        *_what_is_left(answers, limits),
        *_remaining_reliance(answers, limits),
        *_harm(answers, limits),
        *(_value_conclusions(answers, limits) if isinstance(answers, Values) else ()),
        *_fresh_shortcut(answers, fresh),
        *_weakness(answers, policy),
        *_fresh_doubts(answers, fresh.audit),
        _success(answers, fresh.audit, limits),
    ]
    return min(found, key=lambda each: _OUTCOMES.index(each.outcome))


def _text(interval: Interval, shown: Callable[[float], str] = percent, unit: str = "") -> str:
    mean, low, high = map(shown, interval)
    return f"{mean}{unit} (from {low} to {high})"


def _points(interval: Interval) -> str:
    return _text(interval, lambda share: f"{100 * share:z.0f}", " points")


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


def _what_is_left_of(answers: Answers, position: int) -> str:
    return (
        f"With no help from {answers.experiments[-1].subject}, the new model tells "
        f"“{answers.class_names[position]}” from the rest in "
        f"{_text(_accuracy_left(answers, position))} of the images, where chance is "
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


def _what_is_left(answers: Answers, limits: Limits) -> Iterator[Conclusion]:
    for position in _classes_at_stake(answers, limits):
        left, measured = _accuracy_left(answers, position), _what_is_left_of(answers, position)
        at_best = [hits.mean(axis=1).max() for hits in _tells_class(answers, BEFORE, position)]
        if left.mean - _CHANCE < _LITTLE_LEFT * (np.mean(at_best) - _CHANCE):
            yield Conclusion(
                NOTHING_ELSE,
                f"The model has found little else to go on. {measured}",
                f"{_TRAIN_MORE} If that changes nothing, these images cannot teach the task, "
                "and you need others.",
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
        groups["the other classes"] = answers.sides(answers.cued_class(experiment))[1]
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
                f"{_TRAIN_MORE} If the pictures show that an edit also moves a real cause, leave "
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
                _TRAIN_GENTLY,
            )


def _weakness(answers: Answers, policy: Policy) -> Iterator[Conclusion]:
    """Yield the class that the new model knows far worse than the old one did with its shortcut."""
    by_version = [UNEDITED, *answers.experiments[-1].versions.values()]
    for name, rows in answers.by_class():
        before, after = answers.is_right[:, by_version][..., rows].mean(axis=2)
        floor = policy.floors_of(name).get("sensitivity")
        if floor is None:
            floor = before.max() - policy.limits.max_repair_loss
        if after.min() < floor - _ROUNDING:
            yield Conclusion(
                WEAKENED,
                f"The new model's {answers.measure} on “{name}” is as low as "
                f"{percent(after.min())}, where the old one reached {percent(before.max())} with "
                f"the help of {answers.experiments[-1].subject}.",
                "Give more images with --train. If that is all that these images allow, set a "
                "floor for that class's sensitivity in a --policy, and run this command again.",
            )


def _fresh_shortcut(answers: Answers, fresh: FreshCheck) -> Iterator[Conclusion]:
    causes, overlap, review = answers.experiments[-1].causes, fresh.overlap, fresh.old_run.review
    survivors = {
        match for cause in causes for part in cause.parts for match in overlap.matches(part)
    }
    found: list[tuple[str, bool]] = []  # each shortcut, and whether it was to be removed
    for finding in fresh.audit._verdict.findings:
        if finding.outcome == SHORTCUT:
            names = answers.plan.class_names
            removed = {names[c.cued_class] for c in causes if c.subject == finding.kind}
            is_old = finding.concept in survivors or not removed.isdisjoint(finding.classes)
            found.append((finding.cause, is_old))
    # No test calls a natural thing a shortcut, so the old review says which places to look at.
    new = fresh.audit._run
    for concept in (c for c in review.concepts if review.entry(c).judgement == UNEXPECTED):
        for match in overlap.matches(concept)[:1]:
            if new.summary.outcome(match) == CONFIRMED and not new.review.entry(match).judgement:
                cause = f"concept {match}, which lies where the old {review.label(concept)} did"
                found.append((cause, match in survivors))
    next_step = (
        "Look at the fresh check's report. If that is a real cause, mark it with `eclad review "
        "--expected` in that store, and run this command again. If the old run's review has it "
        "already, add --carry-review. If not, check the new weights, and repair that run."
    )
    for cause, is_old in found:
        outcome, step = (STILL_RELIES, _TRAIN_MORE) if is_old else (OTHER_SHORTCUT, next_step)
        verdict = f"A fresh check finds a shortcut in the new model: {cause}."
        yield Conclusion(outcome, verdict, step)


def _fresh_doubts(answers: Answers, check: StoredAudit) -> Iterator[Conclusion]:
    """Yield whatever keeps the fresh check from clearing the new model."""
    accept = "mark {} as expected in the fresh check's store, and run this command again."
    for finding in check._verdict.findings:
        if finding.is_gap:
            yield Conclusion(
                INCONCLUSIVE,
                f"The fresh check cannot clear the new model. {finding.text}",
                f"Look at its report. If you accept that, {accept.format(finding.id)}",
            )
        elif finding.outcome == DOUBT and finding.kind in _SIGNS_OF_A_SOURCE:
            yield Conclusion(
                INCONCLUSIVE,
                f"The classes seem to come from different sources, since {finding.cause}. So these "
                "images cannot show whether the model now goes by the subject, or by other traces "
                f"of the source than {answers.experiments[-1].subject}.",
                "Repair a run in which all classes come from one source. Or, if they do, "
                + accept.format(finding.id),
            )


def _price(answers: Answers) -> str:
    """Name the class whose accuracy has fallen most surely, after a space, if any has."""
    least, name = max((fall.low, name) for name, fall in _falls(answers).items())
    if least <= 0:
        return ""
    rows = dict(answers.by_class())[name]
    before, after = map(percent, answers.is_right[:, UNEDITED, rows].mean(axis=1))
    return f" Its {answers.measure} on “{name}” has fallen from {before} to {after}."


def _success(answers: Answers, check: StoredAudit, limits: Limits) -> Conclusion:
    subject = answers.experiments[-1].subject
    doubts = [each for each in check._verdict.findings if each.outcome == DOUBT]
    checked = "A fresh check finds no shortcut"
    checked += f", but has doubts: {'; '.join(each.cause for each in doubts)}." if doubts else "."
    old = [_largest_reliance(answers, BEFORE, each)[1] for each in answers.experiments]
    was_used = any(reliance.low > 0 for reliance in old)
    if not (was_used or (isinstance(answers, Values) and _was_moved(answers, limits))):
        return Conclusion(
            UNUSED,
            f"On these images, neither the old nor the new model relies on {subject}."
            f"{_price(answers)} {checked}",
            "See in the pictures whether the edits catch the thing that you mean. If they do, the "
            "old weights needed no repair.",
        )
    verdict = f"The model no longer relies on {subject}.{_price(answers)}"
    next_step = "Compare the two runs, and test the new model on images from another source."
    return Conclusion(REPAIRED, f"{verdict} {checked}", next_step)


def finding_sentences(answers: Answers, check: StoredAudit, limits: Limits) -> Iterator[str]:
    """Yield what the proof has measured, and what the fresh check is concerned about."""
    before, after = (answers.accuracy(model, UNEDITED) for model in (BEFORE, AFTER))
    yield (
        f"On {answers.n_images:,} unedited images that the repair never trained on, the "
        f"{answers.measure} was {_text(before)}, and is now {_text(after)}."
    )
    if isinstance(answers, Values):
        yield from _value_sentences(answers)
    for experiment in answers.experiments:
        (name, old), (new_name, new) = (
            _largest_reliance(answers, model, experiment) for model in (BEFORE, AFTER)
        )
        yield (
            f"Giving and removing {experiment.subject} moved the {answers.measure} on {name} by "
            f"{_points(old)}. The most now is {_points(new)}, on {new_name}."
        )
    for position in _classes_at_stake(answers, limits)[:_MAX_CLASSES]:
        yield _what_is_left_of(answers, position)
    yield "Any other difference between the classes' images, such as their source, helps it there."
    alarms = (each for each in check.checks if each["outcome"] in (SHORTCUT, DOUBT))
    yield from (f"The fresh check ({each['outcome']}): {each['text']}" for each in alarms)


def _interval(answers: Values, values: np.ndarray, target: int) -> Interval:
    """Return the mean over one target's rows, from a value for every row."""
    rows = slice(target, None, answers.plan.n_targets)
    return Interval.of(pd.Series(values[rows]), pd.Series(answers.units[rows]))


def _shift(answers: Values, model: int, experiment: Experiment, target: int) -> Interval:
    """Return how far a cause moves an output, whichever way."""
    given, removed = answers.values[model, [experiment.given, experiment.removed]]
    is_upward = _interval(answers, given - removed, target).mean >= 0
    return _interval(answers, given - removed if is_upward else removed - given, target)


def _value_conclusions(answers: Values, limits: Limits) -> Iterator[Conclusion]:
    """Yield any shift that remains, and any error beyond what the old model owed to the causes."""
    task, last = answers.plan.task, answers.experiments[-1]
    for target, (name, spread) in enumerate(zip(task.targets, task.spreads, strict=True)):
        for experiment in answers.experiments:
            left = _shift(answers, AFTER, experiment, target)
            moves = f"{experiment.subject}, which moves “{name}” by {_text(left, quantity)}."
            if left.low > 0 and left.mean > limits.smallest_effect * spread:
                yield Conclusion(STILL_RELIES, f"The model still relies on {moves}", _TRAIN_MORE)
            elif not left.high <= _LARGEST_UNSURE * spread:
                verdict = f"The proof cannot rule out that the model still relies on {moves}"
                yield Conclusion(INCONCLUSIVE, verdict, "Give more images with --test.")
        at_worst = answers.errors[BEFORE, [UNEDITED, *last.versions.values()]].max(axis=0)
        rise = _interval(answers, answers.errors[AFTER, UNEDITED] - at_worst, target)
        if rise.low > limits.smallest_effect * spread:
            yield Conclusion(
                HARMED,
                f"The repair has raised the mean absolute error of “{name}” by "
                f"{_text(rise, quantity)}, beyond what the model owed to {last.subject}.",
                _TRAIN_GENTLY,
            )


def _was_moved(answers: Values, limits: Limits) -> bool:
    """Say whether any of the causes moved any of the old model's outputs."""
    return any(
        _shift(answers, BEFORE, experiment, target).low > limits.smallest_effect * spread
        for experiment in answers.experiments
        for target, spread in enumerate(answers.plan.task.spreads)
    )


def _value_sentences(answers: Values) -> Iterator[str]:
    for target, name in enumerate(answers.plan.task.targets):
        old, new = (_interval(answers, each[UNEDITED], target) for each in answers.errors)
        was, now = _text(old, quantity), _text(new, quantity)
        yield f"Unedited, the mean absolute error of “{name}” was {was}, and is now {now}."
        for experiment in answers.experiments:
            old, new = (_shift(answers, model, experiment, target) for model in (BEFORE, AFTER))
            was, now = _text(old, quantity), _text(new, quantity)
            yield f"“{name}” used to move by {was} with {experiment.subject}, and now by {now}."
