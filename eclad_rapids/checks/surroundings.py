"""Whether a box survives without its surroundings, and whether one appears without its object."""

from collections.abc import Iterator

from eclad_rapids._formatting import percent
from eclad_rapids.checks.check import Check, Measurements, one_for_each_alarm, severity
from eclad_rapids.checks.finding import (
    DOUBT,
    INCONCLUSIVE,
    NONE_FOUND,
    SHORTCUT,
    Finding,
    if_unwanted,
)
from eclad_rapids.experiments.edit import SURROUNDINGS
from eclad_rapids.experiments.effects import Effect
from eclad_rapids.experiments.limits import Limits

_NAME = "what surrounds the box"


def _outcome(effect: Effect, limits: Limits) -> str:
    """A box without its object is a shortcut. One that needs its context may have good reason."""
    lost, conjured = (
        each.flips.least if each.flips_are_real else 0 for each in (effect.take_out, effect.paste)
    )
    if conjured >= limits.min_flips:
        return SHORTCUT
    if lost >= limits.min_flips:
        return DOUBT
    is_small = all(each.flips.high < limits.min_flips for each in effect.directions)
    is_clean = all(each.sham_flips.mean <= limits.max_sham_flips for each in effect.directions)
    return NONE_FOUND if is_small and is_clean else INCONCLUSIVE


def _is_open(effect: Effect, limits: Limits) -> bool:
    outcome = _outcome(effect, limits)
    may_conjure = effect.paste.flips.high >= limits.min_flips
    return outcome == INCONCLUSIVE or (outcome == DOUBT and may_conjure)


def _finding(measured: Measurements, limits: Limits, effect: Effect) -> Finding:
    plan, outcome = measured.run.plan, _outcome(effect, limits)
    name, lost, conjured = plan.class_names[effect.target], effect.take_out, effect.paste
    subject = measured.subject(SURROUNDINGS, (name,))
    return Finding(
        SURROUNDINGS,
        outcome,
        f"In the surroundings of an image without “{name}”, {percent(1 - lost.raw_flips.mean)} of "
        f"its boxes survive, against {percent(1 - lost.sham_flips.mean)} in those of one with it. "
        f"Its surroundings alone make a box appear in {percent(conjured.raw_flips.mean)} of the "
        f"images that lack the object, against {percent(conjured.sham_flips.mean)} for other "
        f"surroundings ({effect.pairs} pairs).",
        {"class": name} | effect.figures(),
        cause=f"{_NAME}, for “{name}”" if outcome == SHORTCUT else f"“{name}” needs {_NAME}",
        next_step=if_unwanted(plan.task, subject, "show the class in other surroundings"),
        weight=(lost.flips.mean + conjured.flips.mean) / 4,  # A named thing says more.
        classes=(name,),
        subject=subject,
        name=_NAME,
        test=effect,
        is_near_limit=outcome == INCONCLUSIVE
        and any(x.flips_are_real and x.flips.mean >= limits.min_flips for x in effect.directions),
    )


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    found = [_finding(measured, limits, each) for each in measured.effects_of(SURROUNDINGS)]
    return one_for_each_alarm(measured, sorted(found, key=severity))


CHECK = Check(
    kind=SURROUNDINGS,
    revision=1,
    judge=_judge,
    needs=frozenset({"answers", "boxes"}),
    edits=(SURROUNDINGS,),
    is_open=_is_open,
)
