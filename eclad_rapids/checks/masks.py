"""Whether the evidence lies in the user's masks, and the answer needs what they mark."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from eclad_rapids._formatting import percent
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import (
    DOUBT,
    INCONCLUSIVE,
    NONE_FOUND,
    NOTE,
    SHORTCUT,
    UNTESTED,
    Finding,
)
from eclad_rapids.errors import quoted
from eclad_rapids.experiments.edit import MASKS
from eclad_rapids.experiments.effects import Effect
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.review import EXPECTED
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.tasks.logit_location import MAP

_CAUSE = "something outside the marked regions"
_NEXT_STEP = (
    "Check that the masks belong to these images and mark all that tells the class. If they do, "
    "see in the report where the evidence lies, and remove that from the data."
)


def classes_beyond(shortcuts: pd.DataFrame, limit: float) -> pd.DataFrame:
    """Return the judged classes with more evidence outside than the limit, the strongest first."""
    beyond = shortcuts[shortcuts["judged"] & (shortcuts["evidence_outside"] > limit)]
    return beyond.reset_index().sort_values("strength", ascending=False)


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    run, details, table = measured.run, measured.details, measured.shortcuts
    if (overlap := details.get("found_in_masks")) and not run.plan.task.has_boxes:
        yield _overlap_finding(run, overlap, limits)
    if table is None and details.get("masks"):
        text = "The model gives no class to any marked image, so there is no evidence to locate."
        yield Finding("masks", UNTESTED, text)
        return
    if table is None:
        reason = (
            "No masks were used" if run.traits.locates_evidence else "The method takes no masks"
        )
        text = f"{reason}, so nothing shows whether the model looks where an expert would."
        yield Finding("masks", UNTESTED, text)
        return
    limit = details.get("outside_limit", details["fail_above"])
    limit = limits.evidence_outside if limit is None else limit
    for row in classes_beyond(table, limit).to_dict("records"):
        yield _outside_finding(measured, limits, row)
        # An older audit reports only the strongest class, unless a review may set that one aside.
        is_expected = (run.review.stance(each).judgement == EXPECTED for each in row["concepts"])
        if not (measured.has_trials or any(is_expected)):
            break
    if (n_masks := details.get("n_masks", run.plan.n_images)) < run.plan.n_images:
        text = f"{n_masks:,} of the {run.plan.n_images:,} images have a mask."
        yield Finding("masks", NOTE, text, {"masks": n_masks})
    if details.get("are_boxes"):
        text = "The masks are boxes, so evidence inside one may still lie beside the thing itself."
        yield Finding("masks", NOTE, text)
    # If no class has evidence of its own, taking the regions out is the only test left.
    judged = set(table.index[table["judged"]] if table["judged"].any() else table.index)
    if faint := sorted(set(table.index) - judged - set(run.no_local_evidence)):
        yield Finding(
            "masks",
            UNTESTED,
            f"The evidence for {quoted(faint)} is too faint to judge where it lies.",
        )
    tests = details.get("mask_tests", [])
    fallback = _fallback_class(run, tests, limits)
    for position, row in enumerate(tests):
        if judged.intersection(row["classes"]):
            found = _test_finding(measured, limits, row, is_fallback=row is fallback)
            found = found if measured.has_trials else replace(found, topic=f"masks/{position}")
            # The model may rightly know a class by the lack of another's feature.
            if found.outcome == SHORTCUT and set(row["classes"]) <= set(run.no_local_evidence):
                found = replace(found, outcome=DOUBT, cause=f"the model goes by {_CAUSE}")
            yield found


def _overlap_finding(run: StoredRun, row: dict[str, Any], limits: Limits) -> Finding:
    """Say how well what a segmenter or detector finds agrees with the masks, whatever its class."""
    share = row["covered"]
    measured = f"boxes cover {percent(share)} of what the masks mark"
    if run.plan.task.form == MAP and "inside" in row:  # No region is expected to fill its box.
        share = row["inside"]
        measured = f"regions lie to {percent(share)} within the true boxes"
    elif run.plan.task.form == MAP:
        share = row["iou"]
        measured = f"regions overlap the masks with an IoU of {share:.2f}"
        measured += "" if run.plan.labels_every_pixel else ", whatever their class"
    return Finding(
        "overlap",
        NOTE if share >= limits.min_overlap else DOUBT,
        f"In {row['images']} images, the model's {measured}.",
        row,
        cause="the model does not find what the masks mark",
        next_step="Check the masks, --important, --void, --size, --mean and --std, and that the "
        "run has every class.",
        weight=2,  # It can make every other finding meaningless.
        is_gap=share < limits.min_overlap,
    )


def _outside_finding(measured: Measurements, limits: Limits, row: dict[str, Any]) -> Finding:
    run, classes = measured.run, (row["class"],)
    concept = next(iter(row["concepts"]), None)
    densest = "" if concept is None else f", most densely in {run.review.label(concept)}"
    is_enough = row["images"] >= limits.min_units
    return Finding(
        "outside-masks",
        SHORTCUT if is_enough else DOUBT,
        f"{percent(row['evidence_outside'])} of the evidence for “{row['class']}” lies outside the "
        f"marked regions{densest}.",
        {name: value for name, value in row.items() if name not in ("strength", "judged")},
        concept,
        cause=_CAUSE if is_enough else "in a few images the evidence lies outside the masks",
        next_step=_NEXT_STEP,
        classes=classes,
        subject=measured.subject(MASKS, classes),
        name=_CAUSE,
        is_gap=not is_enough,
    )


def _fallback_class(
    run: StoredRun, tests: list[dict[str, Any]], limits: Limits
) -> dict[str, Any] | None:
    """Return the row of the class that the model gives to an image with nothing left in it.

    If every class has marked regions, one of them must be that answer, and so must survive.
    """
    tested = [row for row in tests if row.get("pairs")]
    if not run.plan.task.is_exclusive:
        return None
    if len(tested) < 2 or sum(len(row["classes"]) for row in tested) < run.plan.n_classes:
        return None
    ranked = sorted(tested, key=lambda row: row["take_out_flips"])
    return ranked[0] if 1 - ranked[-1]["take_out_flips"] <= limits.some_survive else None


def _test_finding(
    measured: Measurements, limits: Limits, row: dict[str, Any], *, is_fallback: bool
) -> Finding:
    """Judge a class by where its evidence lies, and by what taking its regions out does."""
    names, classes = quoted(row["classes"]), tuple(row["classes"])
    effect = measured.effects.get((MASKS, measured.run.plan.class_names.index(classes[0])))
    about: dict[str, Any] = {"classes": classes, "subject": measured.subject(MASKS, classes)}
    if effect is None or effect.units < limits.min_units:
        text = (
            f"The masks of {names} could not be tested. That takes {limits.min_units} marked "
            "images that the model gets right, and as many to which it gives another class."
        )
        return Finding(MASKS, INCONCLUSIVE, text, row, is_gap=True, **about)
    row = row | {"survive": 1 - row["take_out_flips"]}
    counted = "images" if effect.pairs == effect.units else "pairs with images"
    text = (
        f"In {effect.pairs} {counted} of {names}, {percent(row['survive'])} of the answers survive "
        f"when the marked region is taken out, against {percent(1 - row['take_out_sham_flips'])} "
        "when the same shape is taken out elsewhere."
    )
    if "in_own_mask" in row:
        text += (
            f" An image's own mask holds {percent(row['in_own_mask'])} of its evidence, and other "
            f"images' masks hold {percent(row['in_other_masks'])}."
        )
    outcome, remark = _mask_outcome(row, effect, limits, "low", is_fallback)
    is_near_limit, may_be_shortcut = False, outcome == SHORTCUT
    if measured.has_trials and outcome in (SHORTCUT, DOUBT):
        outcome, remark = _mask_outcome(row, effect, limits, "most", is_fallback)
        if is_near_limit := outcome not in (SHORTCUT, DOUBT):
            outcome, remark = INCONCLUSIVE, "That is too near a limit to judge."
    cause = _CAUSE if outcome == SHORTCUT else f"the masks of {names} do not explain the answers"
    about |= {"cause": cause, "name": _CAUSE, "next_step": _NEXT_STEP, "test": effect}
    about["is_gap"] = may_be_shortcut and outcome != SHORTCUT
    text = f"{text} {remark}".rstrip()
    return Finding(MASKS, outcome, text, row, is_near_limit=is_near_limit, **about)


def is_open(row: dict[str, Any], effect: Effect, limits: Limits) -> bool:
    """Say whether more pairs could change the outcome. `row` has the gain of the own masks."""
    worst, best = (_mask_outcome(row, effect, limits, end, False)[0] for end in ("low", "most"))
    return effect.units >= limits.min_units and worst in (SHORTCUT, DOUBT) and worst != best


def _mask_outcome(
    row: dict[str, Any], effect: Effect, limits: Limits, end: str, is_fallback: bool
) -> tuple[str, str]:
    """Return the outcome, and a sentence that explains it, at one end of the intervals.

    A pass must hold at the end "low", which speaks against the model, and an alarm at "most".
    """
    gain, size = row.get(f"gain_{end}") or 0, getattr(effect.take_out.effect, end)
    survive = 1 - getattr(effect.take_out.raw_flips, end)
    is_located, has_effect = gain > limits.min_mask_gain, size > limits.smallest_effect
    survives = survive >= limits.most_survive
    # A seam may look like the class, and so keep the answer, or change it wherever it is.
    sham = (effect.paste if survives else effect.take_out).sham_flips
    if is_located and is_fallback:
        return NONE_FOUND, "The model gives this class when it sees nothing, so it may survive."
    if sham.mean > limits.max_sham_flips:
        remark = "The edit itself sways the model, so taking the region out shows nothing."
        return (INCONCLUSIVE if is_located else DOUBT), remark
    if has_effect and not survives:
        often = 1 - effect.take_out.raw_flips.mean > limits.some_survive
        if is_located:
            return NONE_FOUND, "The model uses more than that." if often else ""
        if survive <= limits.some_survive:
            return INCONCLUSIVE, "The model needs that place, but any of the masks would do."
    is_shortcut = survives and not is_fallback and not (is_located and has_effect)
    return (SHORTCUT if is_shortcut else DOUBT), "So the model often goes by something else."


CHECK = Check(
    kind=MASKS,
    revision=3,
    judge=_judge,
    needs=frozenset({"model"}),
    other_kinds=("outside-masks", "overlap"),
)
