"""Judging a repair by its proof and its fresh check, in plain words."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eclad_rapids._formatting import percent
from eclad_rapids.audits.results import Audit
from eclad_rapids.checks.finding import DOUBT, SHORTCUT
from eclad_rapids.comparison.overlap import Overlap
from eclad_rapids.experiments.intervals import Interval, difference_interval, share_interval
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.repairs.answers import AFTER, BEFORE, UNEDITED, Answers, Experiment, Values
from eclad_rapids.repairs.conclusions import (
    HARMED,
    INCONCLUSIVE,
    NOTHING_ELSE,
    OTHER_SHORTCUT,
    OUTCOMES,
    REPAIRED,
    STILL_RELIES,
    TRAIN_MORE,
    UNUSED,
    WEAKENED,
    Conclusion,
)
from eclad_rapids.repairs.regression_outcome import value_conclusions, value_sentences, was_moved
from eclad_rapids.runs.outcomes import CONFIRMED
from eclad_rapids.runs.review import UNEXPECTED
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.policy import Policy

_CHANCE = 0.5  # of telling one class from the rest
_LITTLE_LEFT = 1 / 3  # of the old model's lead over chance
_SIGNS_OF_A_SOURCE = ("size", "aspect", "format")  # kinds of finding about the files
_ROUNDING = 1e-9
_MAX_CLASSES = 5  # that get a sentence of their own


class FreshCheck(NamedTuple):
    """Holds the new model's audit, the old run, and how their concepts overlap."""

    audit: Audit
    old_run: StoredRun
    overlap: Overlap


def conclude(answers: Answers, fresh: FreshCheck, policy: Policy) -> Conclusion:
    """Return the worst conclusion that the measurements allow."""
    limits = policy.limits
    found = [
        *_what_is_left(answers, limits),
        *_remaining_reliance(answers, limits),
        *_harm(answers, limits),
        *(value_conclusions(answers, limits) if isinstance(answers, Values) else ()),
        *_fresh_shortcut(answers, fresh),
        *_weakness(answers, policy),
        *_fresh_doubts(answers, fresh.audit),
        _success(answers, fresh.audit, limits),
    ]
    return min(found, key=lambda each: OUTCOMES.index(each.outcome))


def _points(interval: Interval) -> str:
    mean, low, high = (f"{100 * value:z.0f}" for value in interval)
    return f"{mean} points (from {low} to {high})"


def _share(interval: Interval) -> str:
    return f"{percent(interval.mean)} (from {percent(interval.low)} to {percent(interval.high)})"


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
        f"{_share(_accuracy_left(answers, position))} of the images, where chance is "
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
                f"{TRAIN_MORE} If that changes nothing, these images cannot teach the task, "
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
                "Repair again with a lower --learning-rate, or with more images in --train.",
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
    for cause, is_old in found:
        verdict = f"A fresh check finds a shortcut in the new model: {cause}."
        next_step = (
            "Look at the fresh check's report. If that is a real cause, mark it with `eclad review "
            "--expected` in that store, and run this command again. If the old run's review has it "
            "already, add --carry-review. If not, check the new weights, and repair that run."
        )
        yield (
            Conclusion(STILL_RELIES, verdict, TRAIN_MORE)
            if is_old
            else Conclusion(OTHER_SHORTCUT, verdict, next_step)
        )


def _fresh_doubts(answers: Answers, check: Audit) -> Iterator[Conclusion]:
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
    before, after = map(
        percent, answers.is_right[:, UNEDITED, dict(answers.by_class())[name]].mean(axis=1)
    )
    return f" Its {answers.measure} on “{name}” has fallen from {before} to {after}."


def _success(answers: Answers, check: Audit, limits: Limits) -> Conclusion:
    subject = answers.experiments[-1].subject
    doubts = [each for each in check._verdict.findings if each.outcome == DOUBT]
    checked = "A fresh check finds no shortcut"
    checked += f", but has doubts: {'; '.join(each.cause for each in doubts)}." if doubts else "."
    old = [_largest_reliance(answers, BEFORE, each)[1] for each in answers.experiments]
    was_used = any(reliance.low > 0 for reliance in old)
    if not (was_used or (isinstance(answers, Values) and was_moved(answers, limits))):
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


def finding_sentences(answers: Answers, check: Audit, limits: Limits) -> Iterator[str]:
    """Yield what the proof has measured, and what the fresh check is concerned about."""
    before, after = (answers.accuracy(model, UNEDITED) for model in (BEFORE, AFTER))
    yield (
        f"On {answers.n_images:,} unedited images that the repair never trained on, the "
        f"{answers.measure} was {_share(before)}, and is now {_share(after)}."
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
        yield _what_is_left_of(answers, position)
    yield "Any other difference between the classes' images, such as their source, helps it there."
    alarms = (each for each in check.checks if each["outcome"] in (SHORTCUT, DOUBT))
    yield from (f"The fresh check ({each['outcome']}): {each['text']}" for each in alarms)
