"""Leaving out a flagged aspect that is only a side effect of another cause.

A tag in the corner also makes the audit flag the frame and a fixed pattern. Exchanging those as
well would move real defects between the classes, and so spoil both the training and the proof.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import nn

from eclad_rapids._formatting import percent
from eclad_rapids._progress import log
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import Device
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.repairs.causes import Cause
from eclad_rapids.repairs.edits import Donors, aspect_edit, counterfactuals
from eclad_rapids.repairs.masked_images import Scenes
from eclad_rapids.repairs.proof import Answerer

_BROAD = ("pattern", "frame")  # These carry parts of other causes with them.
_IMAGES = 24  # of the cued class, and as many of the others


def without_side_effects(
    plan: Plan,
    causes: Sequence[Cause],
    edits: Sequence[Donors],
    load_model: Callable[[], nn.Module],
    device: Device,
) -> tuple[list[Cause], list[Donors], list[str]]:
    """Drop each broad aspect that loses most of its effect once the other causes are evened out.

    Return the causes that stay, their edits, and a sentence on each of the others. One that a
    person has named or judged always stays.
    """
    answerer = cache(lambda: Answerer(load_model(), plan, device))
    kept = dict(zip(causes, edits, strict=True))
    doubtful = [c for kind in _BROAD for c in causes if c.subject == kind and not c.is_named]
    remarks = []
    for position, cause in enumerate(doubtful):
        if not (others := [edit for each, edit in kept.items() if each not in doubtful[position:]]):
            continue
        with device.computing():
            evened = [_evened_out(cause, kept[cause], others, given) for given in (True, False)]
            alone, *rest = (_sway(answerer(), edit) for edit in (kept[cause], *evened))
        if (left := max(rest)) < max(alone / 2, Limits.smallest_effect):
            del kept[cause]
            remarks.append(
                f"The audit flagged {cause.label} too, but that gets no edit of its own. "
                f"Exchanging it sways {percent(alone)} of the answers, and only {percent(left)} "
                "once the rest is alike in all images."
            )
            log.info("%s", remarks[-1])
    return list(kept), list(kept.values()), remarks


def _evened_out(cause: Cause, edit: Donors, others: Sequence[Donors], are_given: bool) -> Donors:
    """Return an aspect's edit from donors that all have, or all lack, the other causes."""
    assert cause.exchanged is not None
    having, lacking = (
        donors._replace(pixels=counterfactuals(others, donors, _generator(), are_given))
        for donors in (_some(edit.having), _some(edit.lacking))
    )
    return aspect_edit(cause.exchanged, having, lacking)


def _some(donors: Scenes) -> Scenes:
    return donors.at(slice(None, None, math.ceil(len(donors.pixels) / _IMAGES)))


def _sway(answerer: Answerer, edit: Donors) -> float:
    """Return the net share of the other classes' answers that giving an aspect moves one way.

    The cued class is no guide, since an edit can also cover its real defects.
    """
    versions = [
        counterfactuals([edit], _some(edit.lacking), _generator(), is_given)
        for is_given in (True, False)
    ]
    answers = answerer.answers(torch.stack(versions))
    if not answerer.task.is_exclusive:
        with_it, without_it = (answers > 0).mean(axis=1)
        return float(abs(with_it - without_it).max())
    given, removed = answers[..., 0]
    return max(float((given == output).mean() - (removed == output).mean()) for output in given)


def _generator() -> np.random.Generator:
    return random_generator(0, Stream.REPAIR_SIDE_EFFECTS)
