"""Whether a concept that the model uses looks like an artefact, such as a tag."""

from collections.abc import Collection, Iterator
from typing import Any

from eclad_rapids._formatting import listed
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import (
    DOUBT,
    INCONCLUSIVE,
    NONE_FOUND,
    NOTE,
    SHORTCUT,
    Finding,
    if_unwanted,
)
from eclad_rapids.experiments.edit import CONCEPT
from eclad_rapids.experiments.effects import Effect
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs import wording
from eclad_rapids.runs.outcomes import CONFIRMED
from eclad_rapids.runs.things import SUBJECT

_CONCEPT_BONUS = 1.5  # A concept says more than the frame or the pattern that it is a part of.

SAME_PLACE, AT_EDGE, SAME_PIXELS = "same place", "at the edge", "same pixels"
OUTSIDE = "outside what is found"
_PHRASES = {
    OUTSIDE: "lies outside the things that it finds",
    SAME_PLACE: "is always in one place",
    AT_EDGE: "lies at the edge",
    SAME_PIXELS: "has nearly the same pixels each time",
}


def signs_of(row: dict[str, Any], limits: Limits) -> list[str]:
    """Return the signs of an artefact that a row of `measure_signs` shows."""
    if row.get("outside_found", 1) < limits.outside_found:
        return []  # It is the very thing that the model finds.
    context = [OUTSIDE] if "outside_found" in row else []
    if row["area"] > limits.max_artefact_area:
        return context
    needed = max(limits.same_pixels, row["same_pixels_elsewhere"] + limits.same_pixels_margin)
    shown = {
        SAME_PLACE: row["same_place"] >= limits.same_place,
        AT_EDGE: row["at_edge"] >= limits.at_edge,
        SAME_PIXELS: row["same_pixels"] >= needed,
    }
    return context + [sign for sign, is_shown in shown.items() if is_shown]


def roaming_concepts(rows: list[dict[str, Any]], limits: Limits) -> list[int]:
    """Return the small concepts in use that are not tied to the edge."""
    small = (row for row in rows if row["area"] <= limits.max_artefact_area)
    return [row["concept"] for row in small if AT_EDGE not in signs_of(row, limits)]


def may_be_shortcut(row: dict[str, Any], limits: Limits) -> bool:
    """Say whether a concept's signs make it a shortcut, provided that it flips enough answers."""
    signs = signs_of(row, limits)
    return SAME_PIXELS in signs or len(signs) > 1


def is_tag(signs: Collection[str]) -> bool:
    """Say whether a concept has one place at the edge, so that its name says all there is."""
    return SAME_PLACE in signs and AT_EDGE in signs


def _flips_enough(effect: Effect, limits: Limits, end: str = "least") -> bool:
    return any(getattr(each.flips, end) >= limits.min_flips for each in effect.directions)


def _is_open(effect: Effect, limits: Limits) -> bool:
    return _flips_enough(effect, limits, "high") and not _flips_enough(effect, limits)


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    """Yield a finding for each confirmed concept with a sign, or one that says that none has."""
    run, rows = measured.run, measured.details["artefacts"]
    suspects = [row for row in rows if signs_of(row, limits)]
    yield from (_artefact_finding(measured, limits, row) for row in suspects)
    if rows and not suspects:
        text = f"No confirmed concept {run.plan.task.words.no_artefact}."
        yield Finding("artefact", NONE_FOUND, text, {"concepts": len(rows)})


def _artefact_finding(measured: Measurements, limits: Limits, row: dict[str, Any]) -> Finding:
    run, effect = measured.run, measured.effects[CONCEPT, row["concept"]]
    concept, signs, summary = row["concept"], signs_of(row, limits), run.summary
    label, name, task = run.review.label(concept), run.concept_label(concept), run.plan.task
    assert summary.experiments is not None
    tested = summary.experiments.loc[concept]
    description = listed([_PHRASES[sign] for sign in signs])
    is_shortcut = may_be_shortcut(row, limits) and _flips_enough(effect, limits)
    outcome, remark = DOUBT, "A tag or a mark does that, though a real cause can too."
    if signs == [OUTSIDE]:
        remark = "So it goes by their surroundings, which may differ where it is used."
    if (row.get("on_masks") or 0) >= limits.on_masks:
        outcome, remark = NOTE, "A tag would do that, but your masks mark it as a real cause."
    elif measured.concept_role(concept) == SUBJECT:
        outcome, remark = NOTE, "A tag would do that, but this is what the class is named after."
    elif tested["outcome"] != CONFIRMED:
        outcome = INCONCLUSIVE
    elif is_shortcut:
        outcome = SHORTCUT
    uses = "uses" if tested["outcome"] == CONFIRMED else "may use"
    cause = name if name != label and is_tag(signs) else f"{name}, which {description}"
    figures = {key: value for key, value in row.items() if key != "concept"}
    figures |= {key: float(tested[key]) for key in tested.index if key.endswith("flips")}
    return Finding(
        "artefact",
        outcome,
        f"The model {uses} {label if name == label else f'{name} ({label})'}, which {description}. "
        f"{remark} "
        f"{wording.experiment_sentences(summary, concept)}",
        figures | {"signs": signs, "effect": float(tested["effect"])},
        concept,
        cause=cause if is_shortcut else f"{name} {description}",
        next_step=if_unwanted(task, concept, "remove it from the data"),
        weight=_CONCEPT_BONUS * float(tested["effect"]),
        classes=(summary.class_names[tested["tested_class"]],),
        subject=concept,
        name=run.concept_name(concept),
        test=effect,
        is_near_limit=outcome == INCONCLUSIVE,
        is_gap=outcome in (DOUBT, INCONCLUSIVE)
        and may_be_shortcut(row, limits)
        and _flips_enough(effect, limits, "high"),
    )


CHECK = Check(
    kind="artefact", revision=1, judge=_judge, needs=frozenset({"answers"}), is_open=_is_open
)
