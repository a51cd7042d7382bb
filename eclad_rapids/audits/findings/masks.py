"""Findings from the user's masks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from eclad_rapids._formatting import percent
from eclad_rapids.audits.effects import MAX_SHAM_FLIPS, SMALLEST_EFFECT
from eclad_rapids.audits.findings.finding import (
    DOUBT,
    INCONCLUSIVE,
    NONE_FOUND,
    NOTE,
    SHORTCUT,
    UNTESTED,
    Finding,
    quoted,
)
from eclad_rapids.models.tasks import SEGMENTATION
from eclad_rapids.runs.review import EXPECTED
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import HANDFUL

_OUTSIDE_FROM = 0.5  # of a class's evidence, without --fail-above
_MIN_GAIN = 0.1  # of an image's own mask over the others', in the share of the evidence
_MOST, _HALF = 0.75, 0.5  # of the answers, which survive

_CAUSE = "something outside the marked regions"
_NEXT_STEP = (
    "Check that the masks belong to these images and mark all that tells the class. If they do, "
    "see in the report where the evidence lies, and remove that from the data."
)


def classes_beyond(shortcuts: pd.DataFrame, limit: float) -> pd.DataFrame:
    """Return the judged classes with more evidence outside than the limit, the strongest first."""
    beyond = shortcuts[shortcuts["judged"] & (shortcuts["evidence_outside"] > limit)]
    return beyond.reset_index().sort_values("strength", ascending=False)


def mask_findings(
    run: StoredRun, details: dict[str, Any], table: pd.DataFrame | None
) -> Iterator[Finding]:
    """Yield the findings of the mask check. `table` is `Audit.shortcuts`."""
    if table is None:
        reason = (
            "No masks were used" if run.traits.locates_evidence else "The method takes no masks"
        )
        text = f"{reason}, so nothing shows whether the model looks where an expert would."
        yield Finding("masks", UNTESTED, text)
        return
    if overlap := details.get("found_in_masks"):
        yield _overlap_finding(run, overlap)
    limit = _OUTSIDE_FROM if details["fail_above"] is None else details["fail_above"]
    for row in classes_beyond(table, limit).to_dict("records"):
        yield _outside_finding(run, row)
        # Only the strongest class is reported, unless a review may set that one aside.
        if not any(run.review.entry(each).judgement == EXPECTED for each in row["concepts"]):
            break
    if (n_masks := details.get("n_masks", run.plan.n_images)) < run.plan.n_images:
        text = f"{n_masks:,} of the {run.plan.n_images:,} images have a mask."
        yield Finding("masks", NOTE, text, {"masks": n_masks})
    # If no class has evidence of its own, taking the regions out is the only test left.
    judged = set(table.index[table["judged"]] if table["judged"].any() else table.index)
    if faint := sorted(set(table.index) - judged - set(run.no_local_evidence)):
        yield Finding(
            "masks",
            UNTESTED,
            f"The evidence for {quoted(faint)} is too faint to judge where it lies.",
        )
    tests = details.get("mask_tests", [])
    fallback = _fallback_class(run, tests)
    for position, row in enumerate(tests):
        if judged.intersection(row["classes"]):
            found = _test_finding(row, f"masks/{position}", is_fallback=row is fallback)
            # The model may rightly know a class by the lack of another's feature.
            if found.outcome == SHORTCUT and set(row["classes"]) <= set(run.no_local_evidence):
                found = replace(found, outcome=DOUBT, cause=f"the model goes by {_CAUSE}")
            yield found


def _overlap_finding(run: StoredRun, row: dict[str, Any]) -> Finding:
    """Say how well what a segmenter or detector finds agrees with the masks, whatever its class."""
    share = row["covered"]
    measured = f"boxes cover {percent(share)} of what the masks mark"
    if run.plan.task.name == SEGMENTATION:
        share = row["iou"]
        measured = f"regions overlap the masks with an IoU of {share:.2f}"
    return Finding(
        "overlap",
        NOTE if share >= _HALF else DOUBT,
        f"In {row['images']} images, the model's {measured}.",
        row,
        cause="the model does not find what the masks mark",
        next_step="Check the masks, --size, --mean and --std, and that the run has every class.",
        weight=2,  # It can make every other finding meaningless.
    )


def _outside_finding(run: StoredRun, row: dict[str, Any]) -> Finding:
    concept = next(iter(row["concepts"]), None)
    densest = "" if concept is None else f", most densely in {run.review.label(concept)}"
    is_enough = row["images"] >= HANDFUL
    return Finding(
        "outside-masks",
        SHORTCUT if is_enough else DOUBT,
        f"{percent(row['evidence_outside'])} of the evidence for “{row['class']}” lies outside the "
        f"marked regions{densest}.",
        {name: value for name, value in row.items() if name not in ("strength", "judged")},
        concept,
        cause=_CAUSE if is_enough else "in a few images the evidence lies outside the masks",
        next_step=_NEXT_STEP,
    )


def _fallback_class(run: StoredRun, tests: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the row of the class that the model gives to an image with nothing left in it.

    If every class has marked regions, one of them must be that answer, and so must survive.
    """
    tested = [row for row in tests if row.get("pairs")]
    if not run.plan.task.is_exclusive:
        return None
    if len(tested) < 2 or sum(len(row["classes"]) for row in tested) < run.plan.n_classes:
        return None
    ranked = sorted(tested, key=lambda row: row["take_out_flips"])
    return ranked[0] if 1 - ranked[-1]["take_out_flips"] <= _HALF else None


def _test_finding(row: dict[str, Any], topic: str, *, is_fallback: bool) -> Finding:
    """Judge a class by where its evidence lies, and by what taking its regions out does."""
    names = quoted(row["classes"])
    if row.get("pairs", 0) < HANDFUL:
        text = (
            f"The masks of {names} could not be tested. That takes {HANDFUL} marked images that "
            "the model gets right, and as many to which it gives another class."
        )
        return Finding("masks", INCONCLUSIVE, text, row)
    row = row | {"survive": 1 - row["take_out_flips"]}
    text = (
        f"In {row['pairs']} images of {names}, {percent(row['survive'])} of the answers survive "
        f"when the marked region is taken out, against {percent(1 - row['take_out_sham_flips'])} "
        "when the same shape is taken out elsewhere."
    )
    if "in_own_mask" in row:
        text += (
            f" An image's own mask holds {percent(row['in_own_mask'])} of its evidence, and other "
            f"images' masks hold {percent(row['in_other_masks'])}."
        )
    outcome, remark = _mask_outcome(row, is_fallback=is_fallback)
    cause = _CAUSE if outcome == SHORTCUT else f"the masks of {names} do not explain the answers"
    text = f"{text} {remark}".rstrip()
    return Finding("masks", outcome, text, row, cause=cause, next_step=_NEXT_STEP, topic=topic)


def _mask_outcome(row: dict[str, Any], *, is_fallback: bool) -> tuple[str, str]:
    """Return the outcome, and a sentence that explains it."""
    is_located = (row.get("gain_low") or 0) > _MIN_GAIN
    has_effect = (row["take_out_low"] or 0) > SMALLEST_EFFECT
    survives = row["survive"] >= _MOST
    # A seam may look like the class, and so keep the answer, or change it wherever it is.
    is_spoiled = row["paste_sham_flips" if survives else "take_out_sham_flips"] > MAX_SHAM_FLIPS
    if is_located and is_fallback:
        return NONE_FOUND, "The model gives this class when it sees nothing, so it may survive."
    if is_spoiled:
        remark = "The edit itself sways the model, so taking the region out shows nothing."
        return (INCONCLUSIVE if is_located else DOUBT), remark
    if has_effect and not survives:
        if is_located:
            return NONE_FOUND, "The model uses more than that." if row["survive"] > _HALF else ""
        if row["survive"] <= _HALF:
            return INCONCLUSIVE, "The model needs that place, but any of the masks would do."
    is_shortcut = survives and not is_fallback and not (is_located and has_effect)
    return (SHORTCUT if is_shortcut else DOUBT), "So the model often goes by something else."
