"""Reading a run that has labels and no model, as `check-data` makes it."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._formatting import counted
from eclad_rapids.errors import some_of
from eclad_rapids.tasks.answers import Answers, Layouts, Shortfall


class LabelsAlone(Answers):
    """Goes before a task's own reader, and lets the labels stand for the answers."""

    def layouts(self) -> Layouts:
        return {}

    def finish(self) -> None:
        pass

    @cached_property
    def _top_outputs(self) -> np.ndarray:
        return self._store.read("image_class")

    @cached_property
    def odds(self) -> np.ndarray:
        return np.nan_to_num(self._task.label_odds(self._store.read("image_label")), nan=-1)

    def given(self) -> Any:
        return self.groups()

    def is_wrong(self) -> np.ndarray:
        return np.zeros(self._plan.n_images, bool)

    def confidence(self) -> np.ndarray:
        return np.full(self._plan.n_images, np.nan)

    def hardest_first(self) -> np.ndarray:
        return np.arange(self._plan.n_images)

    def columns(self) -> dict[str, Any]:
        return {"class": self.label_texts()}

    def last_columns(self) -> dict[str, Any]:
        return {}

    def performance(self, counts: np.ndarray | None = None) -> pd.DataFrame:
        sizes = self.groups()[slice(None) if counts is None else counts].sum(axis=0).astype(int)
        return pd.DataFrame({"images": sizes}, pd.Index(self._plan.class_names, name="class"))

    def sentence(self) -> str:
        sizes = self.performance()["images"].sort_values(ascending=False, kind="stable")
        parts = some_of(f"{size:,} of “{name}”" for name, size in sizes.items())
        return f"No model was run. The data has {counted(self._plan.n_images, 'image')}: {parts}."

    def class_facts(self) -> list[str]:
        return [counted(size, "image") for size in self.performance()["images"]]

    def shortfalls(self, n_outputs: int) -> list[Shortfall]:
        return []
