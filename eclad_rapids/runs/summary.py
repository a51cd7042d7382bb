"""What the stored numbers say about each concept."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.traits import Traits
from eclad_rapids.runs.examples import Layout
from eclad_rapids.runs.outcomes import CONFIRMED, OUTCOMES, UNTESTED
from eclad_rapids.runs.review import Review
from eclad_rapids.tasks.classification import CLASSIFIER
from eclad_rapids.tasks.task import Task

MATTERS_FROM = 0.1  # the |RI| below which an untested concept is not called evidence for anything
HANDFUL = 5  # Fewer images than this are too few to judge by.
_TELLING_RATIO = 3
_MAX_CORES = 10  # how many of the top concepts may be what another is a halo of


def ranking_of(importance: np.ndarray) -> np.ndarray:
    """Return the concepts' numbers, the most important first. Ties go to the lower number."""
    return np.argsort(-np.abs(importance).round(9), kind="stable")


def is_present(counts: Any, plan: Plan) -> Any:
    """Say whether each pixel count, dense or sparse, is enough for its concept to be present."""
    return counts >= max(1, plan.traits.present_from * plan.n_pixels)


class Caveat(NamedTuple):
    """Holds the reason why a concept that seems to speak for a class is given none."""

    kind: str  # rare, both ways, position or halo
    detail: int = 0  # the number of images, the other class, or the concept inside the halo


class Overall(NamedTuple):
    """Holds each concept's area and presence in all the images, whose groups may overlap."""

    n_images: int
    area: np.ndarray
    presence: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Holds what is known about each concept, and decides which class it speaks for."""

    traits: Traits
    task: Task = CLASSIFIER
    class_names: tuple[str, ...]
    class_sizes: np.ndarray
    overall: Overall
    importance: np.ndarray  # (concept,); NaN if the model has no answers
    area: np.ndarray  # (concept, class)
    presence: np.ndarray  # (concept, class)
    support: np.ndarray  # (concept, class), as in `ConceptScores`
    columns: dict[str, np.ndarray]  # the method's own
    experiments: pd.DataFrame | None = None  # from `read_outcomes`
    layout: Layout | None = None  # None while the examples are being chosen
    review: Review = field(default_factory=Review)
    strongest_part: np.ndarray | None = None  # of each concept, if merges have been applied

    @cached_property
    def ranking(self) -> np.ndarray:
        """The concepts by importance, without those that have been merged away."""
        ranking = ranking_of(self.importance if self.task.has_answers else self.overall.area)
        if self.strongest_part is None:
            return ranking
        return ranking[~np.isin(ranking, list(self.review.merges))]

    @cached_property
    def report_order(self) -> np.ndarray:
        """The concepts by outcome and measured effect, or by importance until they are tested."""
        if self.experiments is None:
            return self.ranking
        table = self.experiments.iloc[self.ranking]
        keys = (-table["effect"].astype(float).fillna(0), table["outcome"].map(OUTCOMES.index))
        return self.ranking[np.lexsort(keys)]

    def measured_as(self, concept: int) -> int:
        """Return the concept whose importance and experiments a concept has: its strongest part."""
        return concept if self.strongest_part is None else int(self.strongest_part[concept])

    def outcome(self, concept: int) -> str:
        return UNTESTED if self.experiments is None else self.experiments.at[concept, "outcome"]

    def matters(self, concept: int) -> bool:
        """Say whether a concept's importance lets it count. One made of evidence always does."""
        return self.traits.has_evidence_maps or not abs(self.importance[concept]) < MATTERS_FROM

    def supported_class(self, concept: int) -> int | None:
        """Return the position of the class that the method's own numbers say a concept is for.

        Return None if it hardly matters, supports no class, or speaks against some class at least
        four times as strongly.
        """
        support = self.support[concept]
        if not self.matters(concept):
            return None
        if support.max() <= max(0, -support.min() / 4):
            return None
        return int(support.argmax())

    def class_to_test(self, concept: int) -> int:
        """Return the class that a concept supports, or else the one in which it covers the most."""
        supported = self.supported_class(concept)
        return int(self.area[concept].argmax()) if supported is None else supported

    @cached_property
    def telling_concepts(self) -> np.ndarray:
        """Which concepts may tell each class, as booleans of shape (concept, class).

        Those are the ones that support it, or that cover far more of its images than of the rest.
        """
        weights = self.class_sizes / self.overall.n_images
        elsewhere = (self.overall.area[:, None] - self.area * weights).clip(0)
        is_telling = self.area * (1 - weights) > _TELLING_RATIO * elsewhere
        for concept in range(len(self.importance)):
            if (supported := self.supported_class(concept)) is not None:
                is_telling[concept, supported] = True
        return is_telling

    def claimed_class(self, concept: int) -> int | None:
        """Return the class that an experiment has confirmed, or else the supported one."""
        if self.experiments is not None and self.outcome(concept) == CONFIRMED:
            return int(self.experiments.at[concept, "tested_class"])
        return self.supported_class(concept)

    def caveat(self, concept: int) -> Caveat | None:
        """Return the reason for withholding the class that a concept is claimed for, if any."""
        if (claimed := self.claimed_class(concept)) is None:
            return None
        support = self.support[concept]
        n_images = round(self.overall.presence[concept] * self.overall.n_images)
        if n_images < np.clip(self.class_sizes[claimed] / 2, 2, HANDFUL):
            return Caveat("rare", n_images)
        rivals = np.where(np.arange(len(support)) == claimed, 0, support)
        if self.task.is_exclusive and 0 < support[claimed] <= 2 * rivals.max():
            return Caveat("both ways", int(rivals.argmax()))
        # The evidence method's regions are whole things, and only in their own class's images.
        if self.layout is None or self.traits.has_evidence_maps:
            return None
        # If exchanging a place's pixels changes the answer, the concept is more than that place.
        if self.outcome(concept) != CONFIRMED and self.layout.marks_position(concept):
            return Caveat("position")
        order = self.report_order.tolist()
        core = self.layout.core_of(concept, order[: order.index(concept)][:_MAX_CORES])
        return None if core is None else Caveat("halo", core)

    def evidence_for(self, concept: int) -> int | None:
        """Return the class that a concept speaks for, if it is confirmed or still untested."""
        if self.outcome(concept) not in (CONFIRMED, UNTESTED) or self.caveat(concept):
            return None
        return self.claimed_class(concept)

    def classes_to_show(self, concept: int) -> np.ndarray:
        """Order the classes: the one that a concept seems to be for or against, then by area."""
        order = np.argsort(-self.area[concept], kind="stable")
        support = self.support[concept]
        named = self.supported_class(concept)
        if named is None and self.matters(concept) and support.min() < 0:
            named = int(support.argmin())
        if self.traits.has_evidence_maps:  # Its concepts are in few of the classes.
            order = order[self.area[concept, order] > 0]
        return order if named is None else np.r_[named, order[order != named]]

    def table(self, order: np.ndarray) -> pd.DataFrame:
        """Return some rows of the table that `Run.concepts` describes."""
        class_names, concepts = self.class_names, range(len(self.importance))
        evidence = [self.evidence_for(concept) for concept in concepts]
        columns = {
            "importance": self.importance,
            "evidence_for": np.array(
                [None if k is None else class_names[k] for k in evidence], object
            ),
            "area": self.overall.area,
            "presence": self.overall.presence,
        }
        measures = {"area": self.area, "presence": self.presence} | self.columns
        for title, values in measures.items():
            if values.ndim == 1:
                columns[title] = values
            else:
                columns |= {f"{title}[{name}]": values[:, k] for k, name in enumerate(class_names)}
        caveats = [self.caveat(concept) for concept in concepts]
        columns["outcome"] = np.array([self.outcome(concept) for concept in concepts], object)
        columns["caveat"] = np.array([caveat and caveat.kind for caveat in caveats], object)
        columns["name"] = self.review.names(list(concepts))
        columns["merged"] = pd.Series(
            [tuple(self.review.parts(each)) for each in concepts], dtype=object
        )
        judgements = [self.review.stance(concept).judgement or None for concept in concepts]
        columns["judgement"] = np.array(judgements, object)
        return pd.DataFrame(columns).rename_axis("concept").iloc[order]
