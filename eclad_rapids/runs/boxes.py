"""Storing a run's true boxes, matched to its detections, and the errors among them."""

import numpy as np
import pandas as pd

from eclad_rapids.errors import InputError
from eclad_rapids.runs.regions import NO_CONCEPT, masks_of
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.boxes.annotations import Annotations, boxes_in_window
from eclad_rapids.sources.tiles import image_names
from eclad_rapids.sources.windows import WHY_UNKNOWN, Window
from eclad_rapids.tasks.box_answers import BOX_TABLES, LEAST_LOGIT
from eclad_rapids.tasks.box_scores import CORNERS, errors_among, matched


def write_boxes(run: StoredRun, annotations: Annotations) -> None:
    """Match a block at a time, and store the tables that `BoxAnswers` reads."""
    plan, store = run.plan, run.store
    names = image_names(store.read("image_name").tolist(), plan.preprocessing)
    sizes, windows = store.read("image_size"), store.read("image_window")
    if np.isnan(windows).any():
        raise InputError(f"{WHY_UNKNOWN} Nor can boxes. Use a plainer transform.")
    numbers = {name: number for number, name in annotations.class_names.items()}
    classes = {numbers[name]: position for position, name in enumerate(plan.class_names)}
    parts: dict[str, list[pd.DataFrame]] = {name: [] for name in BOX_TABLES}
    for block in range(plan.n_blocks):
        images = np.arange(plan.n_images)[plan.rows(block)]
        boxes = [
            boxes_in_window(annotations.images[names[k]].boxes, Window(*windows[k]), sizes[k])
            for k in images
        ]
        truth = _table(images, boxes, "is_unscored", classes)
        found = _detections(run, block)
        truth, found = matched(truth, found)
        errors = errors_among(truth, found)
        errors["concept"] = _concepts_in(run, block, errors)
        for name, table in {"truth": truth, "found": found, "errors": errors}.items():
            parts[name].append(table[list(BOX_TABLES[name])].astype(BOX_TABLES[name]))
    for name, tables in parts.items():
        for title, column in pd.concat(tables).items():
            store.put(f"boxes/{name}_{title}", column.to_numpy(), f"{name}_box")


def _table(
    images: np.ndarray, rows: list[np.ndarray], last: str, classes: dict[int, int]
) -> pd.DataFrame:
    """Join the images' rows of corners, a class and one more number. Other classes are left out."""
    table = pd.DataFrame(np.concatenate(rows), columns=[*CORNERS, "class", last])
    table["image"] = np.repeat(images, list(map(len, rows)))
    table["class"] = table["class"].astype(int).map(classes)
    return table.dropna().astype({"class": int}).reset_index(drop=True)


def _detections(run: StoredRun, block: int) -> pd.DataFrame:
    """Read a block's detections, uncut by the image's edge. Ultralytics scores them so too."""
    plan = run.plan
    rows = [
        each[each[:, 5] > LEAST_LOGIT] for each in run.store.read("detections", plan.rows(block))
    ]
    classes = {output: position for position, output in enumerate(plan.class_outputs)}
    table = _table(np.arange(plan.n_images)[plan.rows(block)], rows, "odds", classes)
    return table.assign(odds=table["odds"] - plan.task.cut)


def _concepts_in(run: StoredRun, block: int, errors: pd.DataFrame) -> list[int]:
    """Return the concept that covers the most of each error's box, or `NO_CONCEPT`."""
    rows, found = run.plan.rows(block), []
    regions, counts = run.regions(rows), run.store.read("pixel_count", rows)
    sides = np.tile(regions.shape[:-3:-1], 2)
    for image, corners in zip(
        errors["image"] - rows.start, errors[CORNERS].to_numpy(), strict=True
    ):
        left, top, right, bottom = (corners * sides).round().astype(int)
        present = np.flatnonzero(counts[image]).tolist()
        areas = masks_of(regions[image][..., top:bottom, left:right], present).sum(axis=(1, 2))
        found.append(present[areas.argmax()] if areas.any() else NO_CONCEPT)
    return found
