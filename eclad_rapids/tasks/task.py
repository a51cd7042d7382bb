"""The record of what kind of answer a model gives, and the words for it.

Every task is explained by *classes*: the things that the model can say of an image. A multi-label
model has one for each label, and a regressor has two for each output, "higher" and "lower". The
*odds* of a class are a number that is above 0 if the model says it.
"""

from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from scipy.special import expit, logit

from eclad_rapids._formatting import percent
from eclad_rapids.errors import StoreError
from eclad_rapids.options.choices import DEFAULT_MIN_CONFIDENCE, TASKS
from eclad_rapids.store.group import Store
from eclad_rapids.tasks.answers import Answers
from eclad_rapids.tasks.head import Head
from eclad_rapids.tasks.labels_alone import LabelsAlone
from eclad_rapids.tasks.logit_location import CLASSES
from eclad_rapids.tasks.words import Words

if TYPE_CHECKING:
    from eclad_rapids.pipeline.plan import Plan

FEWEST_SURVEYED = 64


@dataclass(frozen=True, kw_only=True)
class Task:
    """Says what a model's output means. A store records the fields, and each task sets the rest."""

    name: str
    is_labelled: bool = True
    is_surveyed: bool = False  # whether a trial on some images has settled the rest, or the classes
    min_confidence: float = DEFAULT_MIN_CONFIDENCE
    label_columns: tuple[str, ...] = ()  # of a manifest, as `--targets` has named them
    has_model: bool = True  # Without one, only the data is checked.
    has_boxes: bool = False  # whether a detector's labels come with the true boxes
    # A regressor's outputs: the name, mean and standard deviation of each.
    targets: tuple[str, ...] = ()
    means: tuple[float, ...] = ()
    spreads: tuple[float, ...] = ()
    # The mean embedding of each class, as (class, feature).
    class_means: np.ndarray | None = field(default=None, compare=False, repr=False)

    head: ClassVar[type[Head]] = Head
    answers: ClassVar[type[Answers]]
    form: ClassVar[str] = CLASSES  # of the model's output
    gives: ClassVar[Literal["logits", "values", "features"]] = "logits"
    is_exclusive: ClassVar[bool] = True  # whether the model gives each image exactly one class
    is_spatial: ClassVar[bool] = False  # whether it also says where it finds each class
    takes_min_confidence: ClassVar[bool] = False
    allows_no_label: ClassVar[bool] = False  # whether an empty label says that no class applies
    classes_per_target: ClassVar[int] = 1  # which share one score, and are tested together
    words: ClassVar[Words] = Words()

    @property
    def has_one_label(self) -> bool:
        """Whether each image is labelled with exactly one class."""
        return self.is_exclusive and self.is_labelled

    @property
    def has_accuracy(self) -> bool:
        """Whether this is a classifier with labels."""
        return self.has_one_label and self.gives == "logits" and self.has_model

    @property
    def has_answers(self) -> bool:
        """Whether there is anything to score. An embedding alone says nothing of an image."""
        return self.has_model and (self.gives != "features" or self.is_labelled)

    @property
    def can_be_repaired(self) -> bool:
        return (
            self.has_model
            and self.is_labelled
            and not (self.is_spatial or self.gives == "features")
        )

    @property
    def title(self) -> str:
        """The task as a message names it, such as "--task detection without labels"."""
        if not self.has_model:
            return "check-data"
        return f"--task {self.name}{'' if self.is_labelled else ' without labels'}"

    @property
    def cut(self) -> float:
        """The logit from which a label is given, or a detection counts."""
        return float(logit(self.min_confidence))

    def answers_in(self, store: Store, plan: "Plan") -> Answers:
        """Return the reader of a run's labels and answers."""
        kind = self.answers if self.has_model else type("Labels", (LabelsAlone, self.answers), {})
        return kind(store, plan)

    def are_opposites(self, n_classes: int) -> bool:
        """Say whether a run's classes are two, of which each is the lack of the other."""
        return n_classes == 2 and self.is_exclusive

    def survey_size(self, n_outputs: int, n_classes: int) -> int:
        """Return how many images of each class a survey tries the model on, or 0 for no survey."""
        return 0 if n_classes else int(np.clip(16 * n_outputs, FEWEST_SURVEYED, 512))

    def measured(self, rows: np.ndarray, classes: np.ndarray) -> "Task | None":
        """Return the task with what a survey has measured, or None if that chooses the classes."""
        return None

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """Turn (..., target) values into (..., class)."""
        return values

    def label_odds(self, labels: np.ndarray) -> np.ndarray:
        """Return the (image, class) odds that a perfect model would give for these labels."""
        return labels - 0.5

    def probabilities(self, odds: np.ndarray) -> np.ndarray:
        return expit(odds + self.cut)

    def confidence_text(self, confidence: float) -> str:
        return percent(confidence)

    def reading(self, name: str, odds: float) -> tuple[str, str]:
        """Return what a caption calls a class, and its odds in the task's own measure."""
        return name, percent(float(expit(odds + self.cut)))

    def speaks_for(self, name: str, *, is_confirmed: bool) -> str:
        """Say that a concept is evidence for a class."""
        if is_confirmed:
            return f"Confirmed evidence for “{name}”"
        return f"May speak for “{name}” (untested)"


def task_named(name: str) -> type[Task]:
    """Import a task's class. A store can name a task, but never choose other code."""
    if name not in TASKS:
        raise StoreError(f"This eclad-rapids has no task {name!r}. Install a newer release.")
    return import_module(f"eclad_rapids.tasks.{name}").TASK
