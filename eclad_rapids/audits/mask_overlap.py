"""How well what a segmenter or detector finds agrees with what the masks mark."""

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from eclad_rapids.audits.session import AuditSession, Measured
from eclad_rapids.experiments.expected_region import ExpectedRegion
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.tasks.logit_location import MAP


def overlap_with_masks(session: AuditSession, region: ExpectedRegion) -> Measured:
    """Compare all that is found with all that is marked, leaving out the void.

    A model with no background finds something everywhere, so its classes are compared one by one,
    each with the value that it fits best.
    """
    images, plan = region.sample, session.run.plan
    parts = session.by_block("Comparing with the masks", _count_pixels, images, images)
    counts = pd.concat(parts, ignore_index=True)
    counts = counts[~counts["value"].isin(region.legend.void)]
    is_found, is_marked = counts["found"] >= 0, counts["value"].isin(region.legend.important)
    if (
        plan.logit_location.form == MAP
        and plan.logit_location.background in plan.class_outputs
        and plan.n_classes > 1
    ):
        is_found &= counts["found"] != plan.class_outputs.index(plan.logit_location.background)
    is_shared = is_found & is_marked
    if plan.labels_every_pixel:
        table = counts[is_shared].pivot_table("pixels", "found", "value", "sum", 0)
        rows, columns = linear_sum_assignment(table, maximize=True)
        value_of = pd.Series(table.columns[columns], table.index[rows])
        is_shared = counts["found"].map(value_of) == counts["value"]
        is_marked = counts["value"].isin(value_of)
    found, marked, shared = (
        counts["pixels"]
        .where(flags, 0)
        .groupby(counts["image"])
        .sum()
        .reindex(images, fill_value=0)
        for flags in (is_found, is_marked, is_shared)
    )
    union, by_image = found + marked - shared, np.full(plan.n_images, np.nan)
    by_image[images] = np.where(union > 0, shared / union.clip(1), 1)
    overall = {
        "images": len(images),
        "iou": float(shared.sum() / max(1, union.sum())),
        "covered": float(shared.sum() / max(1, marked.sum())),
    }
    if region.masks.is_loose:
        overall["inside"] = float(shared.sum() / max(1, found.sum()))
    return Measured({"found_in_masks": overall}, {"mask_overlap": (by_image, ("run_image",))})


def _count_pixels(worker: ExperimentWorker, block: int, positions: np.ndarray) -> pd.DataFrame:
    """Count each image's pixels by the class that is found there, and by the mask's value."""
    chosen, tables = worker.in_block(block, positions), []
    top, left, bottom, right = np.clip(worker.plan.logit_location.margins, 0, None)
    for position, found in zip(chosen, worker.run.found_classes(chosen), strict=True):
        seen = np.s_[top : len(found) - bottom, left : found.shape[1] - right]
        pixels = {"found": found[seen], "value": worker.region.primitives(position)[seen]}
        table = pd.DataFrame({name: each.ravel().astype(int) for name, each in pixels.items()})
        tables.append(table.value_counts().rename("pixels").reset_index().assign(image=position))
    return pd.concat(tables)
