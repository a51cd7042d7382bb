"""An audit, read from its run's store."""

from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._files import StrPath
from eclad_rapids.audits import confounders
from eclad_rapids.runs.run import Run, read_afresh

SECTION = "audit"
CONCEPT_COLUMNS = ("low", "high", "stability", "removal", "random_removal")


def read_audit(run: Run | StrPath) -> "Audit | None":
    """The audit that a run's store holds, if any."""
    stored = read_afresh(run)
    return None if stored.attributes.get(SECTION) is None else Audit(Run(stored.path))


def classes_beyond(shortcuts: pd.DataFrame, limit: float) -> pd.DataFrame:
    """Return the judged classes with more evidence outside than the limit, the strongest first."""
    beyond = shortcuts[shortcuts["judged"] & (shortcuts["evidence_outside"] > limit)]
    return beyond.reset_index().sort_values("strength", ascending=False)


class Audit:
    """Evidence about a run. `audit` and `read_audit` return one."""

    def __init__(self, run: Run) -> None:
        self._run = read_afresh(run)
        self._details: dict[str, Any] = self._run.attributes[SECTION]
        self._columns = {
            name: self._run.store.read(f"{SECTION}/{name}") for name in CONCEPT_COLUMNS
        }
        self._behind = self._run.store.read(f"{SECTION}/error_concept")

    @property
    def shortcuts(self) -> pd.DataFrame | None:
        """Per class that has masks, or None without any: the shares `evidence_outside` and
        `area_outside` them, and the `concepts` that carry that evidence, the densest first.
        A class is `judged` unless the `strength` of its evidence is faint beside another's."""
        rows = self._details["shortcuts"]
        return None if rows is None else pd.DataFrame(rows).set_index("class")

    @property
    def failed(self) -> bool:
        """Whether `fail_above` was given, and a judged class has more evidence outside."""
        limit = self._details["fail_above"]
        return limit is not None and not classes_beyond(self.shortcuts, limit).empty

    @property
    def concepts(self) -> pd.DataFrame:
        """One row per concept, the most important first.

        `low` and `high` bound the size of `importance`. `stability` is the IoU with the best match
        under other seeds. `removal` is the mean size of the change in the true class's log-odds
        when the concept is filled in, and `random_removal` the same for its shape moved elsewhere.
        `errors` counts the misclassified images that it is behind. NaN is not measured.
        """
        importance = self._run.summary.importance
        errors = np.bincount(self._behind[self._behind >= 0], minlength=len(importance))
        table = pd.DataFrame({"importance": importance, **self._columns, "errors": errors})
        return table.rename_axis("concept").iloc[self._run.summary.ranking]

    @property
    def agreement(self) -> float | None:
        """Spearman's correlation of |RI| with the effect of removal per pixel."""
        return self._details["agreement"]

    @property
    def errors(self) -> pd.DataFrame:
        """The misclassified rows of `Run.images`, with the `concept` behind each, or −1."""
        images = self._run.images().rename(columns={"concept": "concept_manifest"})
        return images.assign(concept=self._behind)[~images["correct"]].drop(columns="correct")

    @property
    def confounders(self) -> pd.DataFrame:
        """Per manifest `column` and `concept`: the share of the variance in its area that is
        `explained` beyond the class, and whether that is `significant`."""
        titles = ["column", "concept", "explained", "significant"]
        return pd.DataFrame(self._details["confounders"], columns=titles)

    def area_by(self, column: str) -> pd.DataFrame:
        """Each concept's mean area (columns) for each value of a manifest's column (rows)."""
        return confounders.area_by(self._run, column)
