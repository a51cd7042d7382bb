"""Whether a mark or a part goes with a class. With no model to test, that is a doubt at most."""

from collections.abc import Iterator

import numpy as np
from scipy import stats

from eclad_rapids._formatting import percent
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import DOUBT, NONE_FOUND, NOTE, Finding
from eclad_rapids.checks.parts import REMEDY, marks_finding, unsought_finding
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import FOREIGN, MARK, PART, SUBJECT, Thing
from eclad_rapids.sources.labels import is_in_class

# A thing was put together from the parts that lean the most, out of about this many.
_CANDIDATES = {PART: 1000, MARK: 10}


def _finding(run: StoredRun, thing: Thing, limits: Limits) -> Finding | None:
    assert thing.target is not None
    # One image stands for its twins.
    _, rows = np.unique(run.store.read("twin_group")[thing.searched], return_index=True)
    has, is_own = thing.is_held[rows], is_in_class(run.groups()[thing.searched[rows]], thing.target)
    own, others = (float(has[side].sum() / max(1, side.sum())) for side in (is_own, ~is_own))
    chance = stats.hypergeom.sf(has[is_own].sum() - 1, len(has), has.sum(), is_own.sum())
    chance = min(1.0, float(chance) * _CANDIDATES[thing.kind] * run.plan.n_classes)
    if chance > limits.false_alarm_rate:
        return None
    name, is_foreign = (
        run.plan.class_names[thing.target],
        thing.role == FOREIGN or thing.kind == MARK,
    )
    remark = "A model could go by that" if is_foreign else "That may be a part of the class itself"
    return Finding(
        thing.kind,
        DOUBT if is_foreign else NOTE,
        f"“{name}” comes with {thing.name}. It is in {percent(own)} of those images, "
        f"and in {percent(others)} of the others. {remark}.",
        {"role": thing.role, "own": own, "others": others, "p_value": chance},
        cause=f"“{name}” comes with {thing.name}",
        next_step=f"Look at the pictures. If it should not tell the class, {REMEDY}.",
        weight=own - others,
        classes=(name,),
        subject=thing.id,
        name=thing.name,
        topic=thing.id,
    )


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    if (unsought := unsought_finding(measured)) is not None:
        yield unsought
        return
    things = (each for each in measured.things if each.role != SUBJECT and each.kind in _CANDIDATES)
    found = [
        x for thing in things if not thing.members and (x := _finding(measured.run, thing, limits))
    ]
    yield from found or [Finding(PART, NONE_FOUND, "No mark or part clearly goes with a class.")]
    yield marks_finding(measured)


CHECK = Check(kind="companions", revision=1, judge=_judge, needs=frozenset({"no model"}))
