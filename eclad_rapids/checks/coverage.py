"""Whether the experiments on the whole image could be made, for every class."""

from collections.abc import Iterator

from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import DOUBT, INCONCLUSIVE, UNTESTED, Finding, quoted
from eclad_rapids.experiments.limits import Limits

KIND = "whole-image"


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    task, fewest = measured.run.plan.task, limits.min_units
    tested = [finding for finding in measured.earlier if finding.test is not None]
    names = measured.details["classes_with_too_few"]
    if names and not task.has_accuracy and (tested or task.is_spatial):
        # Rare labels, or a thing that every image has, are usual in these tasks.
        text = (
            f"The whole image was not tested for {quoted(names)}. That takes {fewest} images to "
            "which the model gives that answer, and as many to which it does not."
        )
        yield Finding(KIND, UNTESTED, text, {"classes": names}, classes=tuple(names))
    elif names:
        yield Finding(
            KIND,
            DOUBT,
            f"The whole image could not be tested for {quoted(names)}. That takes {fewest} images "
            "to which the model gives the class, and as many to which it gives others. Copies, and "
            "images in one --group, count once.",
            {"classes": names},
            cause=f"there are too few images to test {quoted(names)}",
            next_step="Check again with more images of each class.",
            classes=tuple(names),
        )
    elif all(finding.outcome == INCONCLUSIVE for finding in tested):
        yield Finding(
            KIND,
            DOUBT,
            "No experiment on the whole image was conclusive.",
            cause="no experiment on the whole image was conclusive",
            next_step="Check again with more images, or with a model that is surer of its answers.",
        )
    if names := measured.details.get("classes_not_drawn"):  # An older audit tested only twenty.
        text = f"Of so many classes, the whole image was not tested for {quoted(names)}."
        yield Finding(KIND, UNTESTED, text, {"classes": names}, classes=tuple(names))


CHECK = Check(kind=KIND, revision=1, judge=_judge, needs=frozenset({"answers"}))
