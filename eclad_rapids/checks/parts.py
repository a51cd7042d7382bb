"""Whether the model goes by a thing that does not belong to the class, such as its scenery."""

from collections.abc import Iterator

import numpy as np

from eclad_rapids._formatting import counted, percent
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import (
    DOUBT,
    INCONCLUSIVE,
    NONE_FOUND,
    NOTE,
    SHORTCUT,
    UNTESTED,
    Finding,
    if_unwanted,
)
from eclad_rapids.errors import some_of
from eclad_rapids.experiments.edit import CONCEPT
from eclad_rapids.experiments.effects import Direction, Effect
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.references.files import HOW_TO_GET
from eclad_rapids.runs.outcomes import CONFIRMED
from eclad_rapids.runs.things import FOREIGN, MARK, MISSING, PART, SUBJECT, USED, Thing
from eclad_rapids.sources.labels import is_in_class

_FAINTEST = 0.03  # of the effects that are worth listing
_NOT_SOUGHT = "so scenery, companions and burnt-in marks were not sought."
REMEDY = "put it into all classes alike or take it out of the data"


def is_used(effect: Effect) -> bool:
    return any(
        each.flips_are_real or (each.is_real and each.effect.mean >= _FAINTEST)
        for each in effect.directions
    )


def size_of(effect: Effect) -> float:
    return float(np.fmax(effect.paste.effect.mean, effect.take_out.effect.mean))


def _flips_enough(direction: Direction, limits: Limits) -> bool:
    is_large = min(direction.flips.mean, 2 * direction.flips.low) >= limits.thing_flips
    return is_large and (direction.is_real or direction.flips_are_real)


def foreign_outcome(effect: Effect, limits: Limits) -> str:
    """Judge the test of a thing that does not belong to the class."""
    both, limit = effect.directions, limits.thing_flips
    if any(_flips_enough(each, limits) for each in both):
        return SHORTCUT
    near = [each for each in both if min(each.flips.high, 2 * each.flips.mean) >= limit]
    if any(each.is_real or each.flips_are_real for each in near):
        return DOUBT
    if is_used(effect):
        return NOTE
    is_small = (e.flips.high < limit or e.effect.high < limits.smallest_effect for e in both)
    return NONE_FOUND if all(is_small) else INCONCLUSIVE


def is_open(effect: Effect, limits: Limits, thing: Thing | None) -> bool:
    """Go on while a thing may prove to be in use, and a foreign one to be a shortcut."""
    if thing is not None and thing.role == SUBJECT:  # No verdict waits for it.
        return not is_used(effect) and effect.pairs <= limits.first_pairs
    outcome = foreign_outcome(effect, limits)
    effects = (each.effect for each in effect.directions)
    may_be_used = not is_used(effect) and any(e.low > 0 and e.mean >= _FAINTEST for e in effects)
    if thing is not None and thing.role != FOREIGN:
        return outcome == INCONCLUSIVE or may_be_used
    return outcome in (DOUBT, INCONCLUSIVE) or may_be_used


def experiment_sentence(effect: Effect, name: str) -> str:
    """Say what the stronger of a thing's two experiments did."""
    each = max(effect.directions, key=lambda each: (each.flips.mean, each.effect.mean))
    flips, sham, images = percent(each.raw_flips.mean), percent(each.sham_flips.mean), effect.pairs
    if each is effect.paste:
        what = f"Pasting it into other images turns {flips} of them into “{name}”"
    else:
        what = f"Taking it out changes {flips} of the answers “{name}”"
    text = f"{what}, against {sham} for a sham ({counted(images, 'pair')})."
    if each.flips.mean < 0.1 and is_used(effect):
        text += f" It moves the model {percent(max(0, size_of(effect)))} of the way."
    return text


def share_sentence(measured: Measurements, thing: Thing, target: int) -> str:
    is_own = is_in_class(measured.run.groups()[thing.searched], target)
    has, name = thing.is_held, measured.run.plan.class_names[target]
    own, others = (percent(has[side].sum() / max(1, side.sum())) for side in (is_own, ~is_own))
    return f"It is in {own} of the images of “{name}”, and in {others} of the others."


def thing_findings(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    """Yield a finding for each part and mark that was tested. A union speaks only if it adds."""
    found: dict[str, Finding] = {}
    confirmed = _confirmed_subjects(measured) if measured.things else set()
    for thing in measured.things:
        if thing.target is not None and (effect := measured.effects.get((thing.key, thing.target))):
            finding = _thing_finding(measured, limits, thing, effect, confirmed)
            members = [found[each].outcome for each in thing.members if each in found]
            if not thing.members or (
                finding.is_alarm and not {SHORTCUT, finding.outcome} & {*members}
            ):
                found[thing.id] = finding
    yield from found.values()


def _confirmed_subjects(measured: Measurements) -> set[int]:
    """Return the classes on whose subject lies a concept that has passed its own test."""
    summary, tested = measured.run.summary, (each.target for each in measured.effects_of(CONCEPT))
    return {
        summary.class_to_test(concept)
        for concept in tested
        if measured.concept_role(concept) == SUBJECT and summary.outcome(concept) == CONFIRMED
    }


def _thing_finding(
    measured: Measurements, limits: Limits, thing: Thing, effect: Effect, confirmed: set[int]
) -> Finding:
    name, outcome = measured.run.plan.class_names[effect.target], foreign_outcome(effect, limits)
    verb = {INCONCLUSIVE: "may go", NONE_FOUND: "hardly goes"}.get(outcome, "goes")
    is_in_use, task = is_used(effect), measured.run.plan.task
    if thing.role == SUBJECT and effect.target in confirmed:
        verb, is_in_use = "goes", True
    if thing.role == SUBJECT or (thing.role != FOREIGN and outcome in (SHORTCUT, DOUBT)):
        outcome = NOTE
    remark = ", which is not the class's subject" if thing.role == FOREIGN else ""
    remark = ", which is what the class is named after" if thing.role == SUBJECT else remark
    sentences = [f"For “{name}”, the model {verb} by {thing.name}{remark}."]
    if thing.role != SUBJECT:
        sentences.append(share_sentence(measured, thing, effect.target))
    # It flips enough answers as measured, and only the number of tests keeps it from an alarm.
    is_near = outcome == INCONCLUSIVE and thing.role == FOREIGN
    is_near &= any(each.flips.mean >= limits.thing_flips for each in effect.directions)
    return Finding(
        thing.kind,
        outcome,
        " ".join([*sentences, experiment_sentence(effect, name)]),
        {"role": thing.role, "area": thing.area, "effect": size_of(effect)} | effect.figures(),
        cause=thing.name if outcome == SHORTCUT else f"the model responds to {thing.name}",
        next_step=if_unwanted(task, thing.id, REMEDY),
        weight=1.5 * size_of(effect),
        classes=(name,),
        subject=thing.id,
        name=thing.name,
        test=effect,
        is_near_limit=is_near,
        is_gap=is_near or outcome == DOUBT,
        is_in_use=is_in_use,
    )


def _foreign_concepts(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    """Accuse the concepts that are foreign by their names, and that no other check has accused."""
    run, accused = measured.run, {f.concept for f in measured.earlier if f.outcome == SHORTCUT}
    for effect in measured.effects_of(CONCEPT):
        concept, summary, task = effect.target, run.summary, run.plan.task
        if concept in accused or measured.concept_role(concept) != FOREIGN:
            continue
        if summary.outcome(concept) == CONFIRMED and foreign_outcome(effect, limits) == SHORTCUT:
            name = summary.class_names[summary.class_to_test(concept)]
            words = run.concept_name(concept)
            yield Finding(
                PART,
                SHORTCUT,
                f"For “{name}”, the model goes by {words}, which is not the class's subject. "
                f"{experiment_sentence(effect, name)}",
                {"role": FOREIGN, "effect": size_of(effect)} | effect.figures(),
                concept,
                cause=words,
                next_step=if_unwanted(task, concept, REMEDY),
                weight=size_of(effect),
                classes=(name,),
                subject=concept,
                name=words,
                test=effect,
            )


def marks_finding(measured: Measurements) -> Finding:
    names, counts = measured.run.plan.class_names, measured.details["marks"]
    shares = {
        n: k / total
        for n, k, total in zip(names, counts["marked"], counts["searched"], strict=True)
        if k
    }
    if not shares:
        return Finding(MARK, NONE_FOUND, "No writing, arrow or other burnt-in mark was found.")
    ranked = sorted(shares, key=lambda name: -shares[name])
    listing = some_of(f"{percent(shares[name])} of “{name}”" for name in ranked)
    text = f"Something like writing, an arrow or another burnt-in mark is in {listing}."
    return Finding(MARK, NOTE, text, {"share": shares})


def unsought_finding(measured: Measurements) -> Finding | None:
    """Say that no things were sought, if the audit had no reference networks."""
    if (state := measured.details.get("references")) == MISSING:
        return Finding(
            PART,
            UNTESTED,
            f"The reference networks could not be downloaded, {_NOT_SOUGHT}",
            cause="without the reference networks, natural shortcuts were not sought",
            next_step=f"{HOW_TO_GET} Or go without them, with --references none.",
            is_gap=True,
        )
    text = f"This audit had no reference networks, {_NOT_SOUGHT}"
    return None if state == USED else Finding(PART, UNTESTED, text)


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    if (unsought := unsought_finding(measured)) is not None:
        yield unsought
    else:
        findings = list(thing_findings(measured, limits))
        yield from (each for each in findings if each.outcome != NONE_FOUND)
        if unused := [each for each in findings if each.outcome == NONE_FOUND]:
            listing = some_of(f"{each.name} with “{each.classes[0]}”" for each in unused)
            yield Finding(
                PART, NONE_FOUND, f"These go with a class, but hardly move the model: {listing}."
            )
        marks = (each for each in measured.things if each.kind == MARK and each.target is not None)
        names = measured.run.plan.class_names
        if untried := [x for x in marks if (x.key, x.target) not in measured.effects]:
            listing = some_of(f"{each.name} with “{names[each.target or 0]}”" for each in untried)
            text = f"These marks go with a class, but too few images could be paired: {listing}."
            yield Finding(MARK, UNTESTED, text)
        yield from _foreign_concepts(measured, limits)
        yield marks_finding(measured)


CHECK = Check(
    kind=PART, revision=1, judge=_judge, needs=frozenset({"answers"}), other_kinds=(MARK,)
)
