"""Choosing the images for the experiments on the whole image.

A pair is a *carrier*, which the model gives the class under test, and a *partner*, which it gives
another. Each has a *donor* of its own class for the sham. All four are drawn alike, and not for
their likeness, so an aspect that is unrelated to the class has no net effect.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.audits.frame import frame_mask
from eclad_rapids.audits.session import AuditSession
from eclad_rapids.audits.worker import AuditWorker
from eclad_rapids.images.selection import at_most_per_class
from eclad_rapids.runs.answers import UNCLEAR
from eclad_rapids.runs.regions import union_of
from eclad_rapids.runs.summary import HANDFUL

ROLES = ["carrier", "partner", "carrier_donor", "partner_donor"]

_MIN_PAIRS, _MAX_PAIRS = 12, 32  # for one class
_MAX_CLASSES = 20
_CANDIDATES_PER_PAIR = 3
_CLEAR_UP_TO = 1 / 3  # the share of a roaming thing that may lie in the frame


class AspectPairs(NamedTuple):
    """Holds the images that the experiments use."""

    by_output: dict[int, pd.DataFrame]  # the `ROLES`, `output`, `unit`, and what the frames hold
    candidates: np.ndarray  # the positions that they were drawn from, the preferred ones first
    too_few: list[str]  # the classes that have too few independent images to be tested
    not_drawn: list[str]  # those that are left out because there are many


def choose_pairs(session: AuditSession, roaming: Sequence[int]) -> AspectPairs:
    """Draw pairs for each class, or for a random few of many.

    A real cause that lies in the frame now and then would move with it. So images are preferred in
    which the frame is clear of the `roaming` concepts, and of what the user's masks mark.
    """
    plan = session.run.plan
    rng = random_generator(plan.settings.seed, Stream.ASPECT_PAIRS)
    step = 2 if plan.task.targets else 1  # The pairs of a regressor's "higher" test "lower" too.
    drawn = rng.permutation(plan.class_outputs[::step]).tolist()
    outputs = sorted(drawn[:_MAX_CLASSES])
    count = min(_MAX_PAIRS, _MIN_PAIRS * _MAX_CLASSES // len(outputs))
    candidates = _candidates(session, outputs, _CANDIDATES_PER_PAIR * count)
    parts = session.by_block("Choosing images", _in_frame, candidates, candidates, roaming)
    in_frame = pd.DataFrame(np.concatenate(parts), candidates, ["roaming", "marked"])
    ranked = candidates[np.lexsort((rng.random(len(candidates)), in_frame.max(axis=1)))]
    # Each group's best image goes before any group's second, so that the pairs are independent.
    repeats = (
        pd.Series(ranked).groupby([session.units[ranked], session.predicted[ranked]]).cumcount()
    )
    ranked, by_output = ranked[np.argsort(repeats.to_numpy(), kind="stable")], {}
    for output in outputs:
        pairs = _pairs_for(output, ranked, session.run.answers.sides(output), count)
        if len(np.unique(session.units[pairs["carrier"]])) >= HANDFUL:
            shares = np.maximum(*(in_frame.loc[pairs[role]].to_numpy() for role in ROLES[:2]))
            has_roaming, has_marked = (shares > _CLEAR_UP_TO).T
            by_output[output] = pairs.assign(
                unit=session.units[pairs["carrier"]],
                has_clear_frames=~(has_roaming | has_marked),
                has_marked_frame=has_marked,
            )
    too_few = [plan.output_name(output) for output in outputs if output not in by_output]
    is_either = plan.task.is_exclusive and np.isin(session.predicted, outputs).all()
    if by_output and plan.n_classes == 2 and is_either:
        first = min(by_output)  # One class's pairs test both.
        return AspectPairs({first: by_output[first]}, ranked, [], [])
    not_drawn = [plan.output_name(output) for output in sorted(drawn[_MAX_CLASSES:])]
    return AspectPairs(by_output, ranked, too_few, not_drawn)


def _candidates(session: AuditSession, outputs: Sequence[int], per_class: int) -> np.ndarray:
    """Return the sorted positions of the audited images, and more of the classes under test."""
    if session.only_audited:
        return session.audited
    seed = session.run.plan.settings.seed
    if not session.run.plan.task.is_exclusive:
        sides = map(session.run.answers.sides, outputs)
        return np.unique(
            np.concatenate(
                [session.audited, *(at_most_per_class(s, per_class, seed) for s in sides)]
            )
        )
    drawn = np.array(at_most_per_class(session.predicted, per_class, seed))
    return np.union1d(session.audited, drawn[np.isin(session.predicted[drawn], outputs)])


def _in_frame(
    worker: AuditWorker, block: int, positions: np.ndarray, concepts: Sequence[int]
) -> np.ndarray:
    """Return the shares of some concepts and of the masks that lie in each image's frame."""
    frame, here = frame_mask(*worker.plan.preprocessing.size), worker.in_block(block, positions)
    region, shares = worker.shared.region, []
    is_found = np.zeros((len(here), *frame.shape), bool)
    if worker.plan.task.is_spatial:  # It would find even a sliver that moved with the frame.
        is_found = frame & (worker.run.found_classes(here) >= 0)
    for position, regions, found in zip(here, worker.regions(here), is_found, strict=True):
        marked = np.zeros_like(frame) if region is None else region.marked(position)
        masks = (union_of(regions, np.array(concepts, int)), found if found.any() else marked)
        shares.append([mask[frame].sum() / max(1, mask.sum()) for mask in masks])
    return np.array(shares)


def _pairs_for(output: int, ranked: np.ndarray, sides: np.ndarray, count: int) -> pd.DataFrame:
    """Pair the first of the `ranked` images that get an output with the first that do not."""
    table = pd.DataFrame({"image": ranked, "output": sides[ranked]})
    table = table[table["output"] != UNCLEAR]
    table = table[table.duplicated("output", keep=False)]  # An image needs a donor.
    by_output = table.groupby("output")["image"]
    # Each image's donor is the one before it, which is at least as good a choice.
    table["donor"] = by_output.shift(1).fillna(by_output.shift(-1)).astype(int)
    own, others = table[table["output"] == output], table[table["output"] != output]
    count = min(count, len(own), len(others))
    columns = (own["image"], others["image"], own["donor"], others["donor"])
    roles = {role: column.to_numpy()[:count] for role, column in zip(ROLES, columns, strict=True)}
    return pd.DataFrame(roles).assign(output=output)
