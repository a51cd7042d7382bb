"""Testing every class with the edits of the whole image that the checks name."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from eclad_rapids.audits.pictures import finding_pictures
from eclad_rapids.audits.session import AuditSession, Measured
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import Finding
from eclad_rapids.experiments.draw import Draw, Schedule, Sides
from eclad_rapids.experiments.edit import FRAME, PATTERN, own_sham
from eclad_rapids.experiments.effects import Test
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.runs.regions import union_of


def try_classes(
    session: AuditSession, checks: Sequence[Check], roaming: Sequence[int]
) -> tuple[Measured, list[Finding]]:
    """Run each check's edits on every class that has enough images.

    `roaming` are the concepts that may lie anywhere, and so now and then in the frame. Also
    return the findings on the aspects that were exchanged.
    """
    run, experiments, limits = session.run, session.experiments, session.setup.limits
    draw, check_of = experiments.draw, {key: check for check in checks for key in check.edit_keys}
    exchanged, too_few = _sides_to_exchange(draw)
    in_frame = _in_frames(session, list(exchanged.values()), roaming)
    schedules: dict[Test, Schedule] = {}
    for target in range(run.plan.n_classes):
        for key in check_of:
            if own_sham(session.setup.edits[key]) is not None:
                if len(np.unique(draw.units[draw.sides(target).own])) >= limits.min_units:
                    schedules[key, target] = draw.changes(key, target)
            elif target in exchanged and key == FRAME:
                schedules[key, target] = _with_clear_frames(
                    draw, target, exchanged[target], in_frame
                )
            elif target in exchanged and key == PATTERN:
                schedules[key, target] = draw.pattern_exchanges(target, exchanged[target])
            elif target in exchanged:
                schedules[key, target] = draw.exchanges(key, target, exchanged[target])
    experiments.run(
        "Testing the classes",
        schedules,
        lambda effect: check_of[effect.edit].is_open(effect, limits),
    )
    details = {"classes_with_too_few": [run.plan.class_names[target] for target in too_few]}
    measured = Measurements(run, details, experiments.effects)
    findings = [each for check in checks if check.edits for each in check.judge(measured, limits)]
    exchanges = [
        each for each in findings if each.test and not own_sham(session.setup.edits[each.test.edit])
    ]
    return Measured(details, pictures=finding_pictures(session, findings)), exchanges


def _sides_to_exchange(draw: Draw) -> tuple[dict[int, Sides], list[int]]:
    """Return the images of each class that needs tests of its own, and the classes with too few."""
    plan = draw.run.plan
    step = plan.task.classes_per_target
    drawn = {target: draw.sides(target) for target in range(0, plan.n_classes, step)}
    enough = {target: sides for target, sides in drawn.items() if draw.are_enough(sides)}
    is_either = np.isin(draw.run.answers.main_outputs(), plan.class_outputs).all()
    if enough and plan.task.are_opposites(plan.n_classes) and is_either:
        return {min(enough): enough[min(enough)]}, []  # One class's pairs test both.
    return enough, [
        k for target in sorted(drawn.keys() - enough) for k in range(target, target + step)
    ]


def _in_frames(session: AuditSession, sides: Sequence[Sides], roaming: Sequence[int]) -> np.ndarray:
    """Return for each image the shares in its frame of what roams, and of what is marked."""
    plan = session.run.plan
    found = np.zeros((plan.n_images, 2))
    if sides and (roaming or session.setup.region or plan.task.is_spatial):
        images = np.unique(np.concatenate([images for both in sides for images in both]))
        parts = session.by_block("Choosing images", _frame_shares, images, images, roaming)
        found[images] = np.concatenate(parts)
    return found


def _frame_shares(
    worker: ExperimentWorker, block: int, positions: np.ndarray, concepts: Sequence[int]
) -> np.ndarray:
    """Return the shares of some concepts and of the masks that lie in each image's frame."""
    here, size = worker.in_block(block, positions), worker.plan.preprocessing.size
    region, shares, roaming = worker.setup.region, [], np.array(concepts, int)
    is_found = np.zeros((len(here), *size), bool)
    if worker.plan.task.is_spatial:
        is_found = worker.run.found_classes(here) >= 0
    for position, regions, anywhere in zip(here, worker.regions(here), is_found, strict=True):
        frame = worker.frame(position, size)
        found = frame & anywhere  # The model would find even a sliver that moved with the frame.
        marked = np.zeros_like(frame) if region is None else region.marked(position)
        masks = (union_of(regions, roaming), found if found.any() else marked)
        shares.append([(m & frame).sum() / max(1, m.sum()) for m in masks])
    return np.array(shares)


def _with_clear_frames(draw: Draw, target: int, sides: Sides, in_frame: np.ndarray) -> Schedule:
    """Pair images whose frames are clear, unless too few are. A real cause would move with it."""
    shares, limit = np.maximum(*in_frame.T), draw.limits.in_frame_from
    is_clear = shares <= limit
    clear = Sides(*(images[is_clear[images]] for images in sides))
    # Even a sliver can change an answer, so the clearer half is better still.
    clearer = Sides(*(x[shares[x] <= min(limit, np.median(shares[x]))] for x in sides))
    sides = next(filter(draw.are_enough, (clearer, clear)), sides)
    schedule = draw.exchanges(FRAME, target, sides)
    allowed = 0 if draw.run.plan.task.is_spatial else 0.5
    is_marked = max((in_frame[images, 1] > limit).mean() for images in sides) > allowed

    def pairs(turns: np.ndarray) -> pd.DataFrame:
        table = schedule.pairs(turns)
        are_clear = is_clear[table["image"]] & is_clear[table["donor"]]
        return table.assign(is_marked=is_marked, is_clear=are_clear)

    return schedule._replace(pairs=pairs)
