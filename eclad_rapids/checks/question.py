"""Asking the expert about what the model goes by, where the references cannot judge that."""

from collections.abc import Iterator
from typing import NamedTuple

from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import DOUBT, NONE_FOUND, SHORTCUT, Finding, to_accept
from eclad_rapids.checks.parts import experiment_sentence, foreign_outcome, size_of
from eclad_rapids.experiments.edit import CONCEPT, MASKS
from eclad_rapids.experiments.effects import Effect
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.outcomes import CONFIRMED
from eclad_rapids.runs.things import SUBJECT, UNKNOWN, USED

KIND = "question"
_PER_CLASS = 3


class _Unknown(NamedTuple):
    """Holds a concept or a thing that the model goes by, and that may belong to the class."""

    subject: int | str
    name: str
    target: int
    effect: Effect


def _unknowns(measured: Measurements, limits: Limits) -> Iterator[_Unknown]:
    summary = measured.run.summary
    known = {each.target for each in measured.things if each.role == SUBJECT}
    for thing in measured.things:
        effect = measured.effects.get((thing.key, thing.target or 0))
        if thing.role == UNKNOWN and effect and foreign_outcome(effect, limits) == SHORTCUT:
            yield _Unknown(thing.id, thing.name, effect.target, effect)
    for effect in measured.effects_of(CONCEPT):
        concept, target = effect.target, summary.class_to_test(effect.target)
        is_unknown = measured.concept_role(concept) == UNKNOWN and target not in known
        if is_unknown and summary.outcome(concept) == CONFIRMED:
            yield _Unknown(concept, measured.run.concept_name(concept), target, effect)


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    """Ask about each class's strongest unknowns, unless its masks have answered the question."""
    if measured.details.get("references") != USED or measured.run.plan.task.is_spatial:
        return  # A segmenter shows what it finds, and `artefact` judges what lies outside that.
    by_masks = (f for f in measured.earlier if f.kind == MASKS and f.outcome == NONE_FOUND)
    answered = {name for finding in by_masks for name in finding.classes}
    raised = {each.subject for each in measured.earlier if each.is_alarm}
    asked: list[str] = []
    for each in sorted(_unknowns(measured, limits), key=lambda each: -size_of(each.effect)):
        name = measured.run.plan.class_names[each.target]
        if name in answered or each.subject in raised or asked.count(name) >= _PER_CLASS:
            continue
        asked.append(name)
        yield Finding(
            KIND,
            DOUBT,
            f"For “{name}”, the model goes by {each.name}. The reference networks cannot tell "
            f"whether that belongs to the class. {experiment_sentence(each.effect, name)}",
            {"effect": size_of(each.effect)} | each.effect.figures(),
            each.subject if isinstance(each.subject, int) else None,
            cause=f"the model goes by {each.name}, and only you can say whether that is what "
            f"makes an image “{name}”",
            next_step=f"Look at the pictures. If it is, run `{to_accept(each.subject)}` on this "
            "store, and if not, the same with --unexpected. Or say what the classes are, with "
            "--describe.",
            weight=min(1, size_of(each.effect)) / 10,  # Any other doubt says more.
            classes=(name,),
            subject=each.subject,
            name=each.name,
            test=each.effect,
        )


CHECK = Check(kind=KIND, revision=1, judge=_judge, needs=frozenset({"answers"}))
