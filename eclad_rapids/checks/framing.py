"""What the checks share that change an image without a donor, and count the changed answers."""

from collections.abc import Iterator

from eclad_rapids._formatting import percent
from eclad_rapids.checks.check import Check, Measurements, one_for_each_alarm, severity
from eclad_rapids.checks.finding import DOUBT, INCONCLUSIVE, NONE_FOUND, Finding
from eclad_rapids.experiments.effects import Effect, Estimate
from eclad_rapids.experiments.limits import Limits

ALL_CLASSES = -1  # the target of an older audit's test


def _is_fragile(flips: Estimate, effect: Effect, limits: Limits) -> bool:
    """Say whether a change surely flips too many answers. A few images show nothing."""
    return flips.least >= limits.fragile_from and flips.mean * effect.units >= limits.min_units


def _outcome(effect: Effect, limits: Limits) -> str:
    """Judge the edit and its sham alike: no answer should depend on either."""
    both = effect.take_out.raw_flips, effect.take_out.sham_flips
    if any(_is_fragile(flips, effect, limits) for flips in both):
        return DOUBT
    return NONE_FOUND if all(flips.high < limits.fragile_from for flips in both) else INCONCLUSIVE


def _is_open(effect: Effect, limits: Limits) -> bool:
    return _outcome(effect, limits) == INCONCLUSIVE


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
        culprit = "resizing alone" if sham_flips >= flips else f"a little {kind}"
        if outcome == DOUBT and sham_flips >= limits.fragile_from:
            remark = " So even resizing sways the model."
        most = max(flips, sham_flips)
        shows_much = most >= limits.fragile_from and most * effect.units >= limits.min_units
        return Finding(
            kind,
            outcome,
            f"{change} changes {percent(flips)} of {effect.pairs} {answers}, against "
            f"{percent(sham_flips)} for resizing alone.{remark}",
            figures | {"class": classes[0]} if classes else figures,
            cause=f"{culprit} changes many {answers}",
            next_step=f"Frame new images exactly as in training, or train with random {kind} "
            "and resizing.",
            weight=-1,  # It shows a fragile model, and must not hide what may be a shortcut.
            classes=classes,
            subject=measured.subject(kind, classes),
            name=culprit,
            test=effect,
            is_near_limit=outcome == INCONCLUSIVE and shows_much,
        )

    def judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
        effects = sorted(measured.effects_of(kind), key=lambda each: -each.take_out.raw_flips.mean)
        found = (finding(measured, limits, effect) for effect in effects)
        return one_for_each_alarm(measured, sorted(found, key=severity))

    return Check(
        kind=kind,
        revision=revision,
        judge=judge,
        needs=frozenset({"answers"}),
        edits=(kind,),
        is_open=_is_open,
    )
