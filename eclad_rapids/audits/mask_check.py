"""The mask check: whether the evidence lies in an image's own mask, and the answer needs it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids.audits import effects, evidence_outside, shortcuts
from eclad_rapids.audits.evidence_outside import N_PICTURES, Evidence
from eclad_rapids.audits.expected_region import ExpectedRegion
from eclad_rapids.audits.found_regions import overlap_with_masks
from eclad_rapids.audits.mask_removal import removal_pictures, take_out_marked
from eclad_rapids.audits.session import AuditSession, Measured, Picture
from eclad_rapids.runs.summary import HANDFUL

_MAX_PICTURED = 6  # classes


def check_masks(session: AuditSession, region: ExpectedRegion | None) -> Measured:
    """Measure where each class's evidence lies, and what taking its marked regions out does."""
    if region is None:
        return Measured({"masks": None, "margin": None, "shortcuts": None})
    run, found = session.run, _locate_evidence(session, region)
    table = shortcuts.by_class(found, session.images, has_noise=not run.traits.has_evidence_maps)
    pairs, small = take_out_marked(session, region, np.sort([image.position for image in found]))
    rows: list[dict[str, Any]] = []
    pictures: list[Picture] = []
    for classes in _class_groups(table, run.plan.class_names):
        images = [image for image in found if session.images.classes[image.position] in classes]
        row: dict[str, Any] = {"classes": [run.plan.class_names[k] for k in classes]}
        row |= against_other_masks(images, session.units)
        if len(own := pairs[pairs["concept"].isin(classes)]):
            row |= effects.figures_of(own)
            if len(rows) < _MAX_PICTURED:
                pictures += removal_pictures(session, region, f"masks/{len(rows)}", own, small)
        rows.append(row)
    details: dict[str, Any] = {
        "masks": str(region.masks.folder),
        "margin": region.margin,
        "n_masks": region.n_masks,
        "shortcuts": table.to_dict("records"),
        "mask_tests": rows,
    }
    if run.plan.task.is_spatial:
        details["found_in_masks"] = overlap_with_masks(session, region.sample)
    return Measured(details, shortcuts.pictures(found, session.images), pictures)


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


def against_other_masks(images: Sequence[Evidence], units: np.ndarray) -> dict[str, Any]:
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
    gain = effects.Interval.of(pd.Series(own - others), of_images)
    return {
        "images": len(lit),
        "in_own_mask": float(own.mean()),
        "in_other_masks": float(others.mean()),
        "gain_low": float(gain.low),
        "gain_high": float(gain.high),
    }
