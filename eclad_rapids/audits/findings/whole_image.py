"""Findings from the experiments on the whole image."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from eclad_rapids._formatting import percent
from eclad_rapids.audits.effects import MAX_SHAM_FLIPS
from eclad_rapids.audits.findings.finding import (
    DOUBT,
    INCONCLUSIVE,
    NONE_FOUND,
    SHORTCUT,
    UNTESTED,
    Finding,
    quoted,
    remedies,
)
from eclad_rapids.audits.frame import FRAME_WIDTH
from eclad_rapids.models.tasks import Task
from eclad_rapids.runs.outcomes import EXPERIMENTS
from eclad_rapids.runs.summary import HANDFUL

_MIN_EFFECT = 0.2  # in the weaker direction
MIN_FLIPS = 0.25  # beyond the sham's, in the stronger direction
_MANY_FLIPS = 0.5
_SOME_CLEAR = 0.2  # of the pairs
# These two carry a part of other causes with them, so they must be clearly stronger to be named.
_DISCOUNTS = {"frame": 0.7, "pattern": 0.6}
_FRAGILE_FROM = 0.25  # the share of answers that padding or zoom changes, beyond the sham's


class _Wording(NamedTuple):
    name: str
    suspicion: str
    remedy: str


_CAPTURE = "capture all classes in the same way, or vary it at random in training"
_ASPECTS = {
    "frame": _Wording(
        f"the frame (the outer {FRAME_WIDTH:.0%} of the image)",
        "Labels, borders and background lie there, though a real cause can too.",
        "crop the edges off or make them alike in all classes",
    ),
    "lighting": _Wording(
        "the overall lighting",
        "That usually comes from the set-up, not from the subject.",
        _CAPTURE,
    ),
    "histogram": _Wording(
        "the histogram (brightness and contrast)",
        "That usually comes from the exposure or the processing, not from the subject.",
        _CAPTURE,
    ),
    "colour": _Wording(
        "the overall colour",
        "A cast over the whole image usually comes from the light or the camera.",
        _CAPTURE,
    ),
    "texture": _Wording(
        "the fine texture (noise, sharpness and compression)",
        "That usually comes from the camera or the file, unless the classes are materials.",
        _CAPTURE,
    ),
    "pattern": _Wording(
        "a fixed pattern (the same marks in the same place)",
        "A watermark or a sensor's flaw does that, though a real cause in aligned images can too.",
        "remove the marks, or put them into all classes alike",
    ),
}
ASPECT_KINDS = tuple(_ASPECTS)
_CHANGES = {"padding": "Padding each edge with 5% of black", "zoom": "Zooming in by a tenth"}


def aspect_outcome(row: dict[str, Any]) -> str:
    """Judge one aspect's experiments on one class."""
    if row.get("is_marked"):
        return INCONCLUSIVE
    flips = max(row[f"{name}_flips"] - row[f"{name}_sham_flips"] for name in EXPERIMENTS)
    goes_both_ways = all(row[f"{name}_low"] > 0 for name in EXPERIMENTS)
    if goes_both_ways and row["effect"] >= _MIN_EFFECT:
        # If some frames are clear but too few to test alone, what lies in the others does roam.
        is_mixed = _SOME_CLEAR <= row.get("clear_frames", 1) < 1
        return SHORTCUT if flips >= MIN_FLIPS and not is_mixed else DOUBT
    if flips >= _MANY_FLIPS:
        # The way back can be weak: blur cannot be undone, and a real cause may keep the answer.
        # But the frame also works one way when it brings a real cause along.
        return SHORTCUT if goes_both_ways and row["aspect"] != "frame" else DOUBT
    is_spoiled = any(row[f"{name}_sham_flips"] > MAX_SHAM_FLIPS for name in EXPERIMENTS)
    is_ruled_out = min(row[f"{name}_high"] for name in EXPERIMENTS) < _MIN_EFFECT
    return NONE_FOUND if is_ruled_out and flips < MIN_FLIPS and not is_spoiled else INCONCLUSIVE


def aspect_findings(task: Task, details: dict[str, Any]) -> Iterator[Finding]:
    """Yield a finding for each aspect, about the class in which it has the worst outcome."""
    found = []
    for aspect, wording in _ASPECTS.items():
        if rows := [row for row in details["aspects"] if row["aspect"] == aspect]:
            found.append(_aspect_finding(task, worst_row(rows), wording))
        elif details["aspects"]:
            yield Finding(aspect, UNTESTED, "Colour was not tested: the model takes grey images.")
    yield from found
    names = details["classes_with_too_few"]
    if names and not task.has_accuracy and (found or task.is_spatial):
        # Rare labels, or a thing that every image has, are usual in these tasks.
        text = (
            f"The whole image was not tested for {quoted(names)}. That takes {HANDFUL} images to "
            "which the model gives that answer, and as many to which it does not."
        )
        yield Finding("whole-image", UNTESTED, text, {"classes": names})
    elif names:
        yield Finding(
            "whole-image",
            DOUBT,
            f"The whole image could not be tested for {quoted(names)}. That takes {HANDFUL} images "
            "to which the model gives the class, and as many to which it gives others. Copies, and "
            "images in one --group, count once.",
            {"classes": names},
            cause=f"there are too few images to test {quoted(names)}",
            next_step="Check again with more images of each class.",
        )
    elif all(finding.outcome == INCONCLUSIVE for finding in found):
        yield Finding(
            "whole-image",
            DOUBT,
            "No experiment on the whole image was conclusive.",
            cause="no experiment on the whole image was conclusive",
            next_step="Check again with more images, or with a model that is surer of its answers.",
        )
    if names := details["classes_not_drawn"]:
        text = f"Of so many classes, the whole image was not tested for {quoted(names)}."
        yield Finding("whole-image", UNTESTED, text, {"classes": names})


def worst_row(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the row with the worst outcome, or among several the one with the largest effect."""
    severity = [SHORTCUT, DOUBT, INCONCLUSIVE, NONE_FOUND]
    return min(rows, key=lambda row: (severity.index(aspect_outcome(row)), -row["effect"]))


def _aspect_finding(task: Task, row: dict[str, Any], wording: _Wording) -> Finding:
    aspect, outcome, name = row["aspect"], aspect_outcome(row), row["class"]
    between, within, other = "between classes", "within a class", "class"
    if not task.is_exclusive:
        between, within = "between images with opposite answers", "between like ones"
        other = "answer"
    text = (
        f"Exchanging {wording.name} {between} changes {percent(row['take_out_flips'])} of "
        f"the answers “{name}”, and turns {percent(row['paste_flips'])} of the others into "
        f"“{name}”, against {percent(row['take_out_sham_flips'])} and "
        f"{percent(row['paste_sham_flips'])} for an exchange {within} ({row['pairs']} pairs)."
    )
    remarks = {
        SHORTCUT: wording.suspicion,
        DOUBT: (
            f"It moves the model {percent(max(0, row['take_out_effect']))} and "
            f"{percent(max(0, row['paste_effect']))} of the way to the other {other}, which is too "
            "weak, one-sided or uncertain to call a shortcut."
        ),
        INCONCLUSIVE: "An effect is neither shown nor ruled out.",
    }
    if row.get("is_marked"):
        marked = "the model finds" if task.is_spatial else "your masks mark"
        remarks[INCONCLUSIVE] = f"That shows nothing, since what {marked} lies in the frame."
    weight = (row["paste_effect"] + row["take_out_effect"]) / 2
    return Finding(
        aspect,
        outcome,
        f"{text} {remarks.get(outcome, '')}".rstrip(),
        {key: value for key, value in row.items() if key != "aspect"},
        cause=wording.name if outcome == SHORTCUT else f"the model responds to {wording.name}",
        next_step=(
            f"Look at the pictures, and decide whether the {aspect} should {task.decision}. "
            f"If not, {remedies(task, f'--remove {aspect}', wording.remedy)}"
        ),
        weight=weight * _DISCOUNTS.get(aspect, 1),
    )


def framing_findings(details: dict[str, Any]) -> Iterator[Finding]:
    for row in details["framing"]:
        change = row["change"]
        yield Finding(
            change,
            DOUBT if row["flips"] - row["sham_flips"] >= _FRAGILE_FROM else NONE_FOUND,
            f"{_CHANGES[change]} changes {percent(row['flips'])} of {row['images']} answers, "
            f"against {percent(row['sham_flips'])} for resizing alone.",
            {key: value for key, value in row.items() if key != "change"},
            cause=f"a little {change} changes many answers",
            next_step=f"Frame new images exactly as in training, or train with random {change}.",
        )
