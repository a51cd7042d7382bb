"""A detector's answers in a run that has the true boxes."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._formatting import counted, figure, percent
from eclad_rapids.errors import some_of
from eclad_rapids.sources.splits import split_column
from eclad_rapids.store.columns import read_columns
from eclad_rapids.tasks.answers import Layouts, Rows, Shortfall
from eclad_rapids.tasks.box_scores import CORNERS, FALSE_ALARM, MISSED, REASONS, average_precisions
from eclad_rapids.tasks.spatial import SpatialAnswers

MAX_DETECTIONS = 300  # of one image, that are scored against its true boxes
LEAST_LOGIT = -7.0  # of those; just under 0.1%
_LEAST_AP = 0.05

_PLACE = {"image": "int32", "class": "int16"}
_BOX = dict.fromkeys(CORNERS, "float32")
BOX_TABLES = {
    "truth": _PLACE | _BOX | {"is_unscored": "uint8"},
    "found": _PLACE | {"odds": "float32", "hits": "uint16", "unscored": "uint16"},
    "errors": _PLACE | _BOX | {"is_miss": "uint8", "reason": "uint8", "concept": "int32"},
}
"""The columns that a run with true boxes stores, each as an array `boxes/TABLE_COLUMN`."""


class BoxAnswers(SpatialAnswers):
    """Reads a run with true boxes, in which an error is a miss or a false alarm."""

    def layouts(self) -> Layouts:
        rows = {"detection": MAX_DETECTIONS, "field": 6}
        return super().layouts() | {"detections": (rows, "float32")}

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {
            name: pd.DataFrame({x: self._store.read(f"boxes/{name}_{x}") for x in columns})
            for name, columns in BOX_TABLES.items()
        }

    def count_errors(self, *, is_miss: bool) -> np.ndarray:
        errors = self.tables["errors"]
        images = errors["image"][errors["is_miss"] == is_miss]
        return np.bincount(images, minlength=self._plan.n_images)

    def is_wrong(self) -> np.ndarray:
        return np.isin(np.arange(self._plan.n_images), self.tables["errors"]["image"])

    def concepts_behind_errors(self) -> np.ndarray:
        """Return for each image the concept in its first false alarm, or else in a miss, or −1."""
        errors = self.tables["errors"].query("concept >= 0").sort_values("is_miss", kind="stable")
        first = errors.groupby("image")["concept"].first()
        return first.reindex(range(self._plan.n_images), fill_value=-1).to_numpy(int)

    def error_texts(self, rows: Rows = slice(None)) -> np.ndarray:
        texts, errors = super().error_texts(), self.tables["errors"]
        errors = errors[errors["image"].isin(np.arange(len(texts))[rows])]
        columns = errors[["image", "class", "is_miss", "reason", "concept"]].to_numpy(int)
        for image, position, is_miss, reason, concept in columns.tolist():
            kind, name = MISSED if is_miss else FALSE_ALARM, self._plan.class_names[position]
            why = "nothing found" if is_miss and not reason else REASONS[reason]
            why += "" if concept < 0 else f", on concept {concept}"
            texts[image] += f"{'; ' if texts[image] else ''}{kind}: {name} ({why})"
        return texts[rows]

    def last_columns(self) -> dict[str, Any]:
        misses, alarms = self._both_counts()
        own = {"misses": misses, "false_alarms": alarms, "box_errors": self.error_texts()}
        return super().last_columns() | own

    def _box_figures(self, counts: np.ndarray) -> pd.DataFrame:
        truth, found = (x[counts[x["image"]]] for x in map(self.tables.get, ("truth", "found")))  # type: ignore[index]
        sizes, rows = truth["class"][truth["is_unscored"] == 0].value_counts(), []
        by_class = dict(list(found.groupby("class")))
        for position in range(self._plan.n_classes):
            own, n_true = by_class.get(position, found[:0]), int(sizes.get(position, 0))
            is_hit = own["hits"][(own["odds"] > 0) & (own["unscored"] & 1 == 0)] & 1
            values, recall = average_precisions(own, n_true), is_hit.sum() / (n_true or np.nan)
            rows.append((n_true, is_hit.mean(), recall, values[0], values.mean()))
        return pd.DataFrame(rows, columns=["boxes", "precision", "recall", "ap50", "ap"])

    def _figures(self, rates: pd.DataFrame, counts: np.ndarray) -> dict[str, Any]:
        of_boxes = {title: x.to_numpy() for title, x in self._box_figures(counts).items()}
        return of_boxes | super()._figures(rates, counts) | of_boxes

    def figures(self) -> dict[str, Any]:
        def means(counts: np.ndarray) -> dict[str, float | None]:
            found = self._box_figures(counts)[["ap50", "ap"]].mean()
            return {f"m{name}": None if np.isnan(x) else x for name, x in found.items()}

        splits = split_column(read_columns(self._store))
        names = [] if splits is None else filter(None, splits.unique())
        by_split = {name: means(np.asarray(splits == name)) for name in names}
        return means(np.ones(self._plan.n_images, bool)) | {"splits": by_split}

    def sentence(self) -> str:
        found, (misses, alarms) = self.figures(), map(np.sum, self._both_counts())
        text = f"Its mAP50 is {figure(found['map50'])} and its mAP50-95 {figure(found['map'])}"
        splits = [
            f"“{name}” {figure(each['map50'])} and {figure(each['map'])}"
            for name, each in found["splits"].items()
        ]
        text += f". By split: {some_of(splits)}" if splits else ""
        return (
            f"From a confidence of {percent(self._task.min_confidence)}, the model misses "
            f"{misses:,} of {(self.tables['truth']['is_unscored'] == 0).sum():,} boxes, and gives "
            f"{counted(alarms, 'false alarm')}. {text}."
        )

    def _both_counts(self) -> list[np.ndarray]:
        return [self.count_errors(is_miss=each) for each in (True, False)]

    def _class_fact(self, row: Any) -> str:
        return f"recall {percent(row.recall)}, AP50 {figure(row.ap50)}"

    def shortfalls(self, n_outputs: int) -> list[Shortfall]:
        opening = f"The model finds hardly any box, with an AP50 under {_LEAST_AP}, for"
        return self._below("ap50", _LEAST_AP, opening, "and --class-map")
