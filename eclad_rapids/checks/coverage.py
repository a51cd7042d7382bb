"""Whether the experiments on the whole image could be made, for every class."""

from collections.abc import Iterator
from functools import partial

from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import DOUBT, INCONCLUSIVE, UNTESTED, Finding
from eclad_rapids.errors import quoted
from eclad_rapids.experiments.limits import Limits

KIND = "whole-image"


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    task, fewest = measured.run.plan.task, limits.min_units
    tested = [finding for finding in measured.earlier if finding.test is not None]
    gap = partial(Finding, KIND, is_gap=True)
    names = measured.details["classes_with_too_few"]
    if names and not task.has_accuracy and (tested or task.is_spatial):
        # Rare labels, or a thing that every image has, are usual in these tasks.
        text = (
            f"The whole image was not tested for {quoted(names)}. That takes {fewest} images to "
            "which the model gives that answer, and as many to which it does not."
        )
        yield gap(UNTESTED, text, {"classes": names}, classes=tuple(names))
    elif names:
        yield gap(
            DOUBT,
            f"The whole image could not be tested for {quoted(names)}. That takes {fewest} images "
            "to which the model gives the class, and as many to which it gives others. Copies, and "
            "images in one --group, count once.",
            {"classes": names},
            cause=f"there are too few images to test {quoted(names)}",
            next_step="Check again with more images of each class.",
            classes=tuple(names),
        )
    settled = {name for each in tested if each.outcome != INCONCLUSIVE for name in each.classes}
    unsettled = dict.fromkeys(n for each in tested for n in each.classes if n not in settled)
    if (unsettled and measured.has_trials) or not (settled or names):
        about = f" for {quoted(unsettled)}" if settled else ""
        yield gap(
            DOUBT,
            f"No experiment on the whole image was conclusive{about}.",
            cause=f"no experiment on the whole image was conclusive{about}",
            next_step="Check again with more images, or with a model that is surer of its answers.",
            classes=tuple(unsettled),
        )
    if names := measured.details.get("classes_not_drawn"):  # An older audit tested only twenty.
        text = f"Of so many classes, the whole image was not tested for {quoted(names)}."
        yield gap(UNTESTED, text, {"classes": names}, classes=tuple(names))


CHECK = Check(kind=KIND, revision=1, judge=_judge, needs=frozenset({"answers"}))
