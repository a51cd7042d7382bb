"""The mask check: whether the evidence lies in an image's own mask, and the answer needs it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids.audits import evidence_outside
from eclad_rapids.audits.evidence_outside import N_PICTURES, Evidence
from eclad_rapids.audits.mask_overlap import overlap_with_masks
from eclad_rapids.audits.pictures import mask_pictures
from eclad_rapids.audits.session import AuditSession, Measured
from eclad_rapids.checks import masks
from eclad_rapids.errors import InputError
from eclad_rapids.experiments.edit import MASKS
from eclad_rapids.experiments.expected_region import ExpectedRegion
from eclad_rapids.experiments.intervals import Interval
from eclad_rapids.runs.summary import HANDFUL


def check_masks(session: AuditSession) -> Measured:
    """Measure where each class's evidence lies, and what taking its marked regions out does."""
    if (region := session.setup.region) is None:
        return Measured({"masks": None, "margin": None, "shortcuts": None})
    run, found = session.run, _locate_evidence(session, region)
    details: dict[str, Any] = {
        "masks": str(region.masks.folder),
        "margin": region.margin,
        "n_masks": region.n_masks,
        "are_boxes": region.masks.is_loose,
    }
    measured = Measured(details | {"shortcuts": None})
    if run.plan.task.is_spatial:
        measured |= overlap_with_masks(session, region)
    if not found:
        if not any(region.marked(position).any() for position in region.sample):
            raise InputError("No audited image has anything marked in its mask. Check --masks.")
        return measured  # The model gives none of the marked images a class.
    table = evidence_outside.by_class(
        found, session.images, has_noise=not run.traits.has_evidence_maps
    )
    experiments, rows, schedules = session.experiments, {}, {}
    positions = np.array([image.position for image in found])
    classes = run.classes()[positions]
    is_right = run.answers.clearly_given()[positions, classes] > 0
    for group in _class_groups(table, run.plan.class_names):
        test, is_member = (MASKS, group[0]), np.isin(classes, group)
        images = [found[index] for index in np.flatnonzero(is_member)]
        rows[test] = {"classes": [run.plan.class_names[k] for k in group]}
        rows[test] |= against_other_masks(images, session.setup.units, experiments.chance)
        if (is_tested := is_member & is_right).any():
            outputs = np.take(run.plan.class_outputs, classes[is_tested])
            schedules[test] = experiments.draw.regions(*test, positions[is_tested], outputs)
    experiments.run(
        "Taking out the marked regions",
        schedules,
        lambda effect: masks.is_open(rows[effect.test], effect, session.setup.limits),
    )
    effects = [experiments.effects[test] for test in rows if test in experiments.effects]
    for effect in effects:
        rows[effect.test] |= effect.figures()
    details = {"shortcuts": table.to_dict("records"), "mask_tests": list(rows.values())}
    return measured | Measured(
        details, evidence_outside.pictures(found, session.images), mask_pictures(session, effects)
    )


def _locate_evidence(session: AuditSession, region: ExpectedRegion) -> list[Evidence]:
    found: list[Evidence] = []
    task = evidence_outside.locate_evidence
    for part in session.by_block("Locating the evidence", task, region.sample):
        # Only the first few still have maps, so only they are ranked against the new block.
        found[:N_PICTURES] = evidence_outside.ranked_keeping_top_maps(found[:N_PICTURES] + part)
    return found


def _class_groups(table: pd.DataFrame, names: Sequence[str]) -> list[list[int]]:
    """Return each class with enough masks on its own, and then all the others together."""
    positions = table["class"].map({name: k for k, name in enumerate(names)})
    is_small = table["images"] < HANDFUL
    groups = [[k] for k in positions[~is_small]] + [positions[is_small].tolist()]
    return [group for group in groups if group]


def against_other_masks(
    images: Sequence[Evidence], units: np.ndarray, chance: float
) -> dict[str, Any]:
    """Compare the share of each image's evidence in its own mask with that in the others' masks.

    Their area would be no fair standard: evidence and masks may both tend to the middle.
    """
    lit = [position for position, image in enumerate(images) if image.total > 0]
    if len(images) < 2 or not lit:
        return {"images": len(lit)}
    evidence = np.array([images[i].small_evidence / images[i].small_evidence.sum() for i in lit])
    allowed = np.array([image.small_allowed for image in images])
    own = np.vecdot(evidence, allowed[lit])
    others = (evidence @ allowed.sum(axis=0) - own) / (len(images) - 1)
    of_images = pd.Series(units[[images[i].position for i in lit]])
    gain = Interval.of(pd.Series(own - others), of_images)
    return {
        "images": len(lit),
        "in_own_mask": float(own.mean()),
        "in_other_masks": float(others.mean()),
        "gain_low": float(gain.low),
        "gain_high": float(gain.high),
        "gain_most": float(Interval.of(pd.Series(own - others), of_images, chance).high),
    }
