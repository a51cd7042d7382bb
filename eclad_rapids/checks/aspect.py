"""What the checks of the whole image share: each exchanges one *aspect*, such as the lighting."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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
from eclad_rapids.experiments.edit import FRAME, Edit
from eclad_rapids.experiments.effects import Effect
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.pipeline.plan import Plan

SAME_CAPTURE = "capture all classes in the same way, or vary it at random in training"


def _alarm(
    effect: Effect, limits: Limits, size: float, flips: float, both_ways: bool
) -> str | None:
    """Apply the rule to the weaker direction's effect and the stronger one's flips."""
    if both_ways and size >= limits.min_effect:
        # If some frames are clear but too few to test alone, what lies in the others does roam.
        is_mixed = limits.some_clear_frames <= effect.clear < 1
        return SHORTCUT if flips >= limits.min_flips and not is_mixed else DOUBT
    if flips >= limits.many_flips:
        # The way back can be weak: blur cannot be undone, and a real cause may keep the answer.
        # But the frame also works one way when it brings a real cause along.
        return SHORTCUT if both_ways and effect.edit != FRAME else DOUBT
    return None


def _sure_alarm(effect: Effect, limits: Limits) -> str | None:
    both = effect.directions
    flips = max(each.flips.least if each.is_real or each.flips_are_real else 0 for each in both)
    size = min(each.effect.least for each in both)
    return _alarm(effect, limits, size, flips, all(each.is_real for each in both))


def _possible_alarm(effect: Effect, limits: Limits) -> str | None:
    size = min(each.effect.high for each in effect.directions)
    flips = max(each.flips.high for each in effect.directions)
    # An edit that clearly moves nothing on the way back leaves a trace of an effect at most.
    return _alarm(effect, limits, size, flips, size > limits.smallest_effect / 2)


def _is_spoiled(effect: Effect, limits: Limits, end: str) -> bool:
    """Say whether an edit or a sham flips too many answers for a pass, by an interval's end."""
    return any(
        getattr(each.flips, end) >= limits.min_flips
        or getattr(each.sham_flips, end if end == "low" else "mean") > limits.max_sham_flips
        for each in effect.directions
    )


def aspect_outcome(effect: Effect, limits: Limits) -> str:
    """Judge one test by what is sure. What is neither shown nor ruled out is inconclusive."""
    if effect.is_marked:
        return INCONCLUSIVE
    if (alarm := _sure_alarm(effect, limits)) is not None:
        return alarm
    is_small = min(each.effect.high for each in effect.directions) < limits.min_effect
    return NONE_FOUND if is_small and not _is_spoiled(effect, limits, "high") else INCONCLUSIVE


def is_open(effect: Effect, limits: Limits) -> bool:
    outcome = aspect_outcome(effect, limits)
    if effect.is_marked or outcome in (SHORTCUT, NONE_FOUND):
        return False
    possible = _possible_alarm(effect, limits)
    if outcome == DOUBT:
        return possible == SHORTCUT
    return possible is not None or not _is_spoiled(effect, limits, "low")


def classes_tested_by(plan: Plan, target: int, n_targets: int) -> tuple[str, ...]:
    """Name the classes that one test covers. An exchange between two opposites tests both."""
    if plan.task.are_opposites(plan.n_classes) and n_targets == 1:
        return plan.class_names[target], plan.class_names[1 - target]
    return plan.class_names[target : target + plan.task.classes_per_target]


@dataclass(frozen=True, kw_only=True)
class AspectJudge:
    """Holds the words for one aspect, and judges its tests."""

    kind: str
    keys: tuple[str, ...]  # of its edits. The worst of them counts.
    name: str
    suspicion: str
    remedy: str
    weight: float

    def __call__(self, measured: Measurements, limits: Limits) -> Iterator[Finding]:
        effects = measured.effects_of(*self.keys)
        n_targets = len({effect.target for effect in effects})
        n_targets += len(measured.details.get("classes_with_too_few", ()))
        found = [self._finding(measured, limits, each, n_targets) for each in effects]
        found.sort(key=lambda each: (severity(each), -each.figures["effect"]))
        worst = {each.classes: each for each in reversed(found)}
        return one_for_each_alarm(measured, [each for each in found if worst[each.classes] is each])

    def _finding(
        self, measured: Measurements, limits: Limits, effect: Effect, n_targets: int
    ) -> Finding:
        task, outcome = measured.run.plan.task, aspect_outcome(effect, limits)
        classes = classes_tested_by(measured.run.plan, effect.target, n_targets)
        paste, take_out, name = effect.paste, effect.take_out, classes[0]
        words = task.words
        text = (
            f"Exchanging {self.name} {words.between} changes {percent(take_out.raw_flips.mean)} of "
            f"the answers “{name}”, and turns {percent(paste.raw_flips.mean)} of the others into "
            f"“{name}”, against {percent(take_out.sham_flips.mean)} and "
            f"{percent(paste.sham_flips.mean)} for an exchange {words.within} "
            f"({effect.pairs} pairs)."
        )
        moves = (
            f"It moves the model {percent(max(0, take_out.effect.mean))} and "
            f"{percent(max(0, paste.effect.mean))} of the way to the other {words.answer}, "
            "which is too"
        )
        is_near_limit = outcome == INCONCLUSIVE and measured.has_trials and _is_near(effect, limits)
        remark = {
            SHORTCUT: self.suspicion,
            DOUBT: f"{moves} weak, one-sided or uncertain to call a shortcut.",
            INCONCLUSIVE: "An effect is neither shown nor ruled out.",
        }.get(outcome, "")
        if is_near_limit:
            remark = f"{moves} near a limit, or rests on too few images, to judge."
        if effect.is_marked:
            remark = f"That shows nothing, since what {words.marked} lies in the frame."
        subject = measured.subject(self.kind, classes)
        cause = self.name if subject == self.kind else f"{self.name}, for “{name}”"
        return Finding(
            self.kind,
            outcome,
            f"{text} {remark}".rstrip(),
            _figures(effect, name),
            cause=cause if outcome == SHORTCUT else f"the model responds to {cause}",
            next_step=if_unwanted(task, subject, self.remedy, f"the {self.kind}"),
            weight=self.weight * (paste.effect.mean + take_out.effect.mean) / 2,
            classes=classes,
            subject=subject,
            name=self.name,
            test=effect,
            is_near_limit=is_near_limit,
            is_gap=(is_near_limit or outcome == DOUBT)
            and _possible_alarm(effect, limits) == SHORTCUT,
        )


def _is_near(effect: Effect, limits: Limits) -> bool:
    """Say whether an inconclusive test shows too much to pass.

    Either its effect is real and may be large enough for an alarm, or it is large enough as
    measured, and rests on too few images to be sure.
    """
    both = effect.directions
    size, flips = min(each.effect.mean for each in both), max(each.flips.mean for each in both)
    return not effect.is_marked and (
        _alarm(effect, limits, size, flips, all(each.effect.low > 0 for each in both)) is not None
        or (all(each.is_real for each in both) and _possible_alarm(effect, limits) is not None)
        or any(each.is_real and each.flips.high >= limits.many_flips for each in both)
    )


def _figures(effect: Effect, name: str) -> dict[str, Any]:
    weaker = min(each.effect.mean for each in effect.directions)
    figures = {"exchanged": effect.edit, "class": name, "effect": weaker} | effect.figures()
    if effect.edit == FRAME:
        figures |= {"is_marked": effect.is_marked, "clear_frames": effect.clear}
    return figures


def aspect_check(
    kind: str,
    *edits: str | Edit,
    revision: int,
    name: str,
    suspicion: str,
    remedy: str = SAME_CAPTURE,
    weight: float = 1,
    needs: frozenset[str] = frozenset(),
    if_unmet: str = "",
) -> Check:
    """Return the check that exchanges an aspect by some edits, or by the built-in one of its kind.

    An aspect that carries a part of other causes with it has a `weight` below 1, so that it must be
    clearly stronger than those to give the headline.
    """
    keys = tuple(edit if isinstance(edit, str) else edit.key for edit in edits or (kind,))
    words = {"name": name, "suspicion": suspicion, "remedy": remedy}
    return Check(
        kind=kind,
        revision=revision,
        judge=AspectJudge(kind=kind, keys=keys, weight=weight, **words),
        needs=needs | {"answers"},
        if_unmet=if_unmet,
        edits=edits or (kind,),
        is_open=is_open,
    )
