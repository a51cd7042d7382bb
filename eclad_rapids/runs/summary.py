"""What the stored numbers say about each concept."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.traits import Traits

MATTERS_FROM = 0.1  # the |RI| below which a concept is not called evidence for anything


def ranking_of(importance: np.ndarray) -> np.ndarray:
    """Return the concepts' numbers, the most important first. Ties go to the lower number."""
    return np.argsort(-np.abs(importance).round(9), kind="stable")


def is_present(counts: np.ndarray, plan: Plan) -> np.ndarray:
    """Say whether each pixel count is large enough for its concept to count as present."""
    return counts >= max(1, plan.traits.present_from * plan.n_pixels)


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Holds what is known about each concept, and decides which class it speaks for."""

    traits: Traits
    class_names: tuple[str, ...]
    class_sizes: np.ndarray
    importance: np.ndarray  # (concept,)
    area: np.ndarray  # (concept, class)
    presence: np.ndarray  # (concept, class)
    support: np.ndarray  # (concept, class), as in `ConceptScores`
    columns: dict[str, np.ndarray]  # the method's own

    @property
    def ranking(self) -> np.ndarray:
        return ranking_of(self.importance)

    def evidence_for(self, concept: int) -> int | None:
        """Return the position of the class that a concept speaks for.

        Return None if it hardly matters, supports no class, or speaks against some class at least
        four times as strongly.
        """
        support = self.support[concept]
        if abs(self.importance[concept]) < MATTERS_FROM:
            return None
        if support.max() <= max(0, -support.min() / 4):
            return None
        return int(support.argmax())

    def classes_to_show(self, concept: int) -> np.ndarray:
        """Order the classes: the one that a concept is said to be for or against, then by area."""
        order = np.argsort(-self.area[concept], kind="stable")
        support = self.support[concept]
        named = self.evidence_for(concept)
        if named is None and abs(self.importance[concept]) >= MATTERS_FROM and support.min() < 0:
            named = int(support.argmin())
        return order if named is None else np.r_[named, order[order != named]]

    def table(self) -> pd.DataFrame:
        """Return the table that `Run.concepts` describes."""
        class_names = self.class_names
        weights = self.class_sizes / self.class_sizes.sum()
        evidence = [self.evidence_for(concept) for concept in range(len(self.importance))]
        columns = {
            "importance": self.importance,
            "evidence_for": np.array(
                [None if k is None else class_names[k] for k in evidence], object
            ),
            "area": self.area @ weights,
            "presence": self.presence @ weights,
        }
        measures = {"area": self.area, "presence": self.presence} | self.columns
        for title, values in measures.items():
            if values.ndim == 1:
                columns[title] = values
            else:
                columns |= {f"{title}[{name}]": values[:, k] for k, name in enumerate(class_names)}
        return pd.DataFrame(columns).rename_axis("concept").iloc[self.ranking]
