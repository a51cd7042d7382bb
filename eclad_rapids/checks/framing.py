"""What the checks share that change an image without a donor, and count the changed answers."""

from collections.abc import Iterator

from eclad_rapids._formatting import percent
from eclad_rapids.checks.by_class import one_for_each_alarm, severity
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import DOUBT, INCONCLUSIVE, NONE_FOUND, Finding
from eclad_rapids.experiments.effects import Effect
from eclad_rapids.experiments.limits import Limits

ALL_CLASSES = -1  # the target of an older audit's test


def _outcome(effect: Effect, limits: Limits) -> str:
    flips = effect.take_out.flips
    if flips.least >= limits.min_flips and effect.take_out.flips_are_real:
        return DOUBT
    # An older audit has passed a test whose sham alone changed many answers.
    is_spoiled = effect.take_out.sham_flips.mean > limits.max_sham_flips
    is_ruled_out = flips.high < limits.min_flips and (
        effect.target == ALL_CLASSES or not is_spoiled
    )
    return NONE_FOUND if is_ruled_out else INCONCLUSIVE


def _is_open(effect: Effect, limits: Limits) -> bool:
    changed = effect.take_out
    may_tell = (
        changed.flips.high >= limits.min_flips or changed.sham_flips.low <= limits.max_sham_flips
    )
    return may_tell and _outcome(effect, limits) == INCONCLUSIVE


def framing_check(kind: str, *, revision: int, change: str) -> Check:
    """Return the check of the built-in edit of that kind. `change` says what the edit does."""

    def finding(measured: Measurements, limits: Limits, effect: Effect) -> Finding:
        outcome, changed = _outcome(effect, limits), effect.take_out
        classes = (
            () if effect.target == ALL_CLASSES else (measured.run.plan.class_names[effect.target],)
        )
        answers = " ".join(["answers", *(f"“{name}”" for name in classes)])
        flips, sham_flips = changed.raw_flips.mean, changed.sham_flips.mean
        figures = {"images": effect.pairs, "flips": flips, "sham_flips": sham_flips}
        remark = " Whether that is too many cannot be told." if outcome == INCONCLUSIVE else ""
        shown = changed.flips.high if changed.flips_are_real else changed.flips.mean
        return Finding(
            kind,
            outcome,
            f"{change} changes {percent(flips)} of {effect.pairs} {answers}, against "
            f"{percent(sham_flips)} for resizing alone.{remark}",
            figures | {"class": classes[0]} if classes else figures,
            cause=f"a little {kind} changes many {answers}",
            next_step=f"Frame new images exactly as in training, or train with random {kind}.",
            classes=classes,
            subject=measured.subject(kind, classes),
            name=f"a little {kind}",
            test=effect,
            is_near_limit=outcome == INCONCLUSIVE and shown >= limits.min_flips,
        )

    def judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
        effects = sorted(measured.effects_of(kind), key=lambda each: -each.take_out.flips.mean)
        found = (finding(measured, limits, effect) for effect in effects)
        return one_for_each_alarm(measured, sorted(found, key=severity))

    return Check(
        kind=kind,
        revision=revision,
        judge=judge,
        needs=frozenset({"answers"}),
        edits=(kind,),
        is_open=_is_open,
        subjects=(kind,),
    )
