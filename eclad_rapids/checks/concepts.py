"""Whether the model uses each concept: it is pasted in and taken out, each beside a sham."""

from collections.abc import Iterator

from eclad_rapids._formatting import percent
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import DOUBT, NOTE, SHORTCUT, Finding
from eclad_rapids.experiments.effects import Direction, Effect, Estimate
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.outcomes import CONFIRMED, INCONCLUSIVE, OUTCOMES, WITHOUT_EFFECT


def is_valid(direction: Direction, limits: Limits) -> bool:
    return direction.sham_flips.mean <= limits.max_sham_flips


def seems_used(direction: Direction, limits: Limits) -> bool:
    """Say whether an experiment would confirm a concept, if it were the only test."""
    return is_valid(direction, limits) and direction.effect.low > limits.smallest_effect


def concept_outcome(effect: Effect, limits: Limits) -> tuple[str, str]:
    """Return the outcome, and for an inconclusive one a sentence that says why."""
    smallest, both = limits.smallest_effect, effect.directions

    def is_negligible(estimate: Estimate) -> bool:
        return estimate.low > -smallest and estimate.high < smallest

    if effect.units < limits.min_units:
        return INCONCLUSIVE, f"A verdict needs at least {limits.min_units} independent pairs."
    if any(each.is_real and seems_used(each, limits) for each in both):
        return CONFIRMED, ""
    if all(
        is_negligible(each.raw_effect) or (is_valid(each, limits) and is_negligible(each.effect))
        for each in both
    ):
        return WITHOUT_EFFECT, ""
    if spoiled := [each.sham_flips.mean for each in both if not is_valid(each, limits)]:
        return INCONCLUSIVE, (
            f"A sham alone flips {percent(max(spoiled))} of the answers, so that experiment cannot "
            "tell the concept from the edit."
        )
    return (
        INCONCLUSIVE,
        "Its effect is too small or too uneven to confirm, but cannot be ruled out.",
    )


def _is_open(effect: Effect, limits: Limits) -> bool:
    """Go on while the concept may yet be confirmed. Whether it has no effect decides no verdict."""
    may_confirm = any(
        each.effect.high > limits.smallest_effect and each.sham_flips.low <= limits.max_sham_flips
        for each in effect.directions
    )
    is_enough = effect.units >= limits.min_units
    return is_enough and may_confirm and concept_outcome(effect, limits)[0] == INCONCLUSIVE


def _judge(measured: Measurements, _limits: Limits) -> Iterator[Finding]:
    """Count the concepts' outcomes."""
    assert measured.run.summary.experiments is not None
    found = measured.run.summary.experiments["outcome"].value_counts()
    counts = {name: int(found[name]) for name in OUTCOMES if name in found}
    parts = ", ".join(f"{count} {name}" for name, count in counts.items())
    text = f"Concepts tested: {parts}." if counts else "There were no concepts to test."
    if CONFIRMED in counts or any(each.outcome == SHORTCUT for each in measured.earlier):
        yield Finding("concepts", NOTE, text, counts)
        return
    yield Finding(
        "concepts",
        DOUBT,
        f"{text} So a shortcut in one part of the image could have gone unseen.",
        counts,
        cause="no experiment shows what the model goes by",
        next_step="Have an expert look at the concepts' pictures, or check again with more images.",
        is_gap=True,
    )


CHECK = Check(
    kind="concepts", revision=1, judge=_judge, needs=frozenset({"answers"}), is_open=_is_open
)
