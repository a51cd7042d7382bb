"""Whether the model goes by a thing that the user suspects."""

from collections.abc import Iterator

from eclad_rapids._formatting import counted, percent
from eclad_rapids.checks.check import Check, Measurements, severity
from eclad_rapids.checks.finding import (
    DOUBT,
    INCONCLUSIVE,
    NOTE,
    SHORTCUT,
    UNTESTED,
    Finding,
    remedies,
)
from eclad_rapids.checks.parts import REMEDY, foreign_outcome, share_sentence, size_of
from eclad_rapids.experiments.effects import Effect
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.things import SUSPECT, Thing, thing_key

_VERBS = {SHORTCUT: "goes", DOUBT: "goes a little", NOTE: "goes a little", INCONCLUSIVE: "may go"}


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    """Yield each suspect's alarms, or else its worst test."""
    things = {each.id: each for each in measured.things}
    for name in measured.details.get("suspects", ()):
        key = thing_key(SUSPECT, name)
        if not (effects := measured.effects_of(key)):
            reason, step = "Too few images could be paired for it", "Give more masks or images."
            if key not in things:
                reason, step = "The last audit's source for it cannot be used", "Give it again."
            text = f"The suspect {name} was not tested. {reason}."
            cause = f"the suspect {name} was not tested"
            yield Finding(
                SUSPECT, UNTESTED, text, cause=cause, next_step=step, subject=key, is_gap=True
            )
            continue
        found = [_finding(measured, limits, things[key], effect) for effect in effects]
        found.sort(key=lambda each: (not each.is_concern, severity(each), -each.weight))
        if measured.run.plan.task.are_opposites(measured.run.plan.n_classes):
            del found[1:]  # What leads to one class leads away from the other.
        yield from [each for each in found if each.is_concern] or found[:1]


def _finding(measured: Measurements, limits: Limits, thing: Thing, effect: Effect) -> Finding:
    name, outcome = measured.run.plan.class_names[effect.target], foreign_outcome(effect, limits)
    paste, take_out = effect.directions
    sentences = [
        f"The model {_VERBS.get(outcome, 'does not go')} by the suspect {thing.name}.",
        f"Its edit turns {percent(paste.raw_flips.mean)} of other images into “{name}”, and "
        f"changes {percent(take_out.raw_flips.mean)} of those answers, against "
        f"{percent(paste.sham_flips.mean)} and {percent(take_out.sham_flips.mean)} for a sham "
        f"({counted(effect.pairs, 'pair')}).",
    ]
    if len(thing.searched):
        sentences.append(share_sentence(measured, thing, effect.target))
    return Finding(
        SUSPECT,
        outcome,
        " ".join(sentences),
        {"effect": size_of(effect)} | effect.figures(),
        cause=thing.name if outcome == SHORTCUT else f"the model responds to {thing.name}",
        next_step=f"To be rid of it, {remedies(measured.run.plan.task, thing.id, REMEDY)}",
        weight=2 + paste.flips.mean,  # What the user has asked about comes first.
        classes=(name,),
        subject=thing.id,
        name=thing.name,
        test=effect,
        is_near_limit=outcome == INCONCLUSIVE,
        is_gap=outcome in (DOUBT, INCONCLUSIVE),
        is_in_use=outcome == NOTE,
    )


CHECK = Check(kind=SUSPECT, revision=1, judge=_judge, needs=frozenset({"answers"}))
