"""Scoring a detector against the true boxes, as COCO does (Lin et al., 2014).

The reasons for errors follow TIDE (Bolya et al., 2020). Boxes are x0, y0, x1 and y1, in shares of
the model's input.
"""

import io
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import pandas as pd
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

CORNERS = ["x0", "y0", "x1", "y1"]
N_THRESHOLDS = 10  # of the overlap that a hit needs, from 0.5 to 0.95
MISSED, FALSE_ALARM = "missed", "false alarm"
REASONS = ("nothing there", "too unsure", "badly placed", "another class", "found twice")
_HIT_FROM, _NEAR_FROM = 0.5, 0.1


def _with_sides(table: pd.DataFrame) -> np.ndarray:
    corners = table[CORNERS].to_numpy(float)
    # The library reads an array's memory row by row, whatever its strides.
    return np.ascontiguousarray(np.column_stack([corners[:, :2], corners[:, 2:] - corners[:, :2]]))


def _as_coco(table: pd.DataFrame, images: list[int], classes: list[int], **fields: Any) -> COCO:
    rows = pd.DataFrame({"image_id": table["image"], "category_id": table["class"], **fields})
    rows = rows.assign(id=np.arange(len(rows)) + 1, bbox=_with_sides(table).tolist(), area=1)
    found = COCO()
    found.dataset = {
        "images": [{"id": image} for image in images],
        "categories": [{"id": number} for number in classes],
        "annotations": rows.to_dict("records"),
    }
    found.createIndex()
    return found


def matched(truth: pd.DataFrame, found: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Match some images' detections to their true boxes.

    Each detection gains a bit for each threshold in `hits` and in `unscored`. Each true box gains
    the `odds` of the detection that hits it at the first threshold.
    """
    images, classes = (sorted({*truth[name], *found[name]}) for name in ("image", "class"))
    hits, unscored = np.zeros((2, len(found)), np.uint16)
    odds, bits = np.full(len(truth), -np.inf, np.float32), 2 ** np.arange(N_THRESHOLDS)
    with redirect_stdout(io.StringIO()):  # The library prints its progress.
        judge = COCOeval(
            _as_coco(truth, images, classes, iscrowd=truth["is_unscored"]),
            _as_coco(found, images, classes, score=found["odds"]),
            "bbox",
        )
        judge.params.areaRng, judge.params.maxDets = [[0, 2]], [max(1, len(found))]
        judge.evaluate()
    for each in filter(None, judge.evalImgs):
        rows = np.array(each["dtIds"], int) - 1
        hits[rows], unscored[rows] = bits @ (each["dtMatches"] > 0), bits @ each["dtIgnore"]
        partners = each["gtMatches"][0].astype(int)
        own = np.array(each["gtIds"], int)[partners > 0] - 1
        odds[own] = found["odds"].to_numpy()[partners[partners > 0] - 1]
    return truth.assign(odds=odds), found.assign(hits=hits, unscored=unscored)


def average_precisions(found: pd.DataFrame, n_true: int) -> np.ndarray:
    """Return one class's average precision at each threshold, from its `matched` detections."""
    if not n_true:
        return np.full(N_THRESHOLDS, np.nan)
    ranked, values = found.sort_values("odds", ascending=False, kind="stable"), []
    for bit in 2 ** np.arange(N_THRESHOLDS):
        hits = np.cumsum(ranked["hits"][ranked["unscored"] & bit == 0].to_numpy() & bit > 0)
        precisions = np.r_[hits / np.arange(1, len(hits) + 1), 0]
        best_from_here = np.maximum.accumulate(precisions[::-1])[::-1]
        values.append(best_from_here[np.searchsorted(hits / n_true, np.linspace(0, 1, 101))].mean())
    return np.array(values)


def errors_among(truth: pd.DataFrame, found: pd.DataFrame) -> pd.DataFrame:
    """List the misses and false alarms among `matched` boxes, each with its `reason`."""
    sure = found[found["odds"] > 0]
    misses = truth[(truth["odds"] <= 0) & (truth["is_unscored"] == 0)]
    alarms = sure[(sure["hits"] | sure["unscored"]) & 1 == 0]
    parts = [
        misses.assign(is_miss=True, reason=_reasons(misses, sure, is_miss=True)),
        alarms.assign(is_miss=False, reason=_reasons(alarms, truth, is_miss=False)),
    ]
    columns = ["image", "class", *CORNERS, "is_miss", "reason"]
    return pd.concat(parts)[columns].sort_values("image", kind="stable")


def _reasons(errors: pd.DataFrame, others: pd.DataFrame, *, is_miss: bool) -> np.ndarray:
    """Return each error's position in `REASONS`, from how it overlaps the other side's boxes."""
    if errors.empty or others.empty:
        return np.isfinite(errors["odds"].to_numpy()).astype(int) * is_miss
    overlaps = mask.iou(_with_sides(errors), _with_sides(others), [0] * len(others))
    overlaps *= errors["image"].to_numpy()[:, None] == others["image"].to_numpy()
    is_own = errors["class"].to_numpy()[:, None] == others["class"].to_numpy()
    own, other = ((overlaps * flags).max(axis=1) for flags in (is_own, ~is_own))
    cases = {
        "another class": (other >= _HIT_FROM) & (own < _HIT_FROM),
        "too unsure": np.isfinite(errors["odds"].to_numpy()) & is_miss,
        "found twice": (own >= _HIT_FROM) & (not is_miss),
        "badly placed": own >= _NEAR_FROM,
    }
    return np.select(list(cases.values()), list(map(REASONS.index, cases)), 0)
