"""What the stored numbers say about each concept."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.store.group import Store

PRESENT_FROM = 0.001  # the share of an image that a concept must cover to count as present
MATTERS_FROM = 0.1  # the |RI| below which a concept is not called evidence for anything


def class_positions(store: Store, plan: Plan) -> np.ndarray:
    """Each image's position along the `class` axis."""
    return pd.Index(plan.class_outputs).get_indexer(store.read("image_class"))


def ranking_of(importance: np.ndarray) -> np.ndarray:
    """The concepts, the most important first. Among equals, their numbers decide."""
    return np.argsort(-np.abs(importance).round(9), kind="stable")


def is_present(counts: np.ndarray, plan: Plan) -> np.ndarray:
    return counts >= max(1, PRESENT_FROM * plan.n_pixels)


@dataclass(frozen=True)
class Summary:
    """`importance` is per concept, and the other arrays are (concept, class)."""

    importance: np.ndarray
    area: np.ndarray
    presence: np.ndarray
    support: np.ndarray  # how far the concept speaks for a class; zero if the method cannot say
    class_sizes: np.ndarray
    method: str
    details: dict[str, np.ndarray]  # the method's own columns, per concept or (concept, class)

    @classmethod
    def read(cls, store: Store, plan: Plan) -> "Summary":
        counts, classes = store.read("pixel_count"), class_positions(store, plan)

        def class_means(values: np.ndarray) -> np.ndarray:
            return pd.DataFrame(values).groupby(classes).mean().to_numpy().T

        presence, method = class_means(is_present(counts, plan)), plan.settings.method
        importance, support = store.read("relative_importance"), np.zeros(presence.shape)
        if method == "eclad":
            own, contrastive = store.read("mean_sensitivity"), store.read("contrastive_sensitivity")
            details = {"sensitivity": own, "contrastive_sensitivity": contrastive}
            # Not from CS, which is as large for the class that a concept is missing from.
            support = presence * (own - store.read("mean_rival_sensitivity"))
        elif method == "ace":
            owner = store.read("ace/concept_class")
            details = {"class": np.array(plan.class_names, object)[owner]}
            details |= {name: store.read(f"ace/{name}") for name in ("tcav", "p_value")}
            support[np.arange(len(owner)), owner] = importance
        else:
            details = {"shapley_value": store.read("importance")}
        area = class_means(counts) / plan.n_pixels
        return cls(importance, area, presence, support, np.bincount(classes), method, details)

    @property
    def ranking(self) -> np.ndarray:
        return ranking_of(self.importance)

    def evidence_for(self, concept: int) -> int | None:
        """The class that a concept speaks for, unless it hardly matters or is mostly against."""
        support = self.support[concept]
        if abs(self.importance[concept]) < MATTERS_FROM or support.max() <= max(
            0, -support.min() / 4
        ):
            return None
        return int(support.argmax())

    def classes_to_show(self, concept: int) -> np.ndarray:
        """Order the classes: the one that a concept is said to be for or against, then by area."""
        order, support = np.argsort(-self.area[concept], kind="stable"), self.support[concept]
        named = self.evidence_for(concept)
        if named is None and abs(self.importance[concept]) >= MATTERS_FROM and support.min() < 0:
            named = int(support.argmin())
        return order if named is None else np.r_[named, order[order != named]]

    def table(self, class_names: tuple[str, ...]) -> pd.DataFrame:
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
        for title, values in (
            {"area": self.area, "presence": self.presence} | self.details
        ).items():
            if values.ndim == 1:
                columns[title] = values
            else:
                columns |= {f"{title}[{name}]": values[:, k] for k, name in enumerate(class_names)}
        return pd.DataFrame(columns).rename_axis("concept").iloc[self.ranking]
