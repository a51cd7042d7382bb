"""The record of what kind of answer a model gives, and the words for it.

Every task is explained by *classes*: the things that the model can say of an image. A multi-label
model has one for each label, and a regressor has two for each output, "higher" and "lower". The
*odds* of a class are a number that is above 0 if the model says it.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit, logit

from eclad_rapids._formatting import percent, quantity
from eclad_rapids.images.windows import shrunk_to
from eclad_rapids.options.choices import DEFAULT_MIN_CONFIDENCE, TASKS

CLASSIFICATION, MULTILABEL, REGRESSION, SEGMENTATION, DETECTION, EMBEDDING = TASKS
SPATIAL = (SEGMENTATION, DETECTION)
FAR_OFF = 0.5  # the error, in standard deviations of the labels, from which a value is wrong

_MAX_FOUND_SIDE = 128
_NOUNS = {
    MULTILABEL: ("label", "labels"),
    REGRESSION: ("direction", "directions"),
    EMBEDDING: ("group", "groups"),
}


@dataclass(frozen=True, kw_only=True)
class Task:
    """Says what a model's output means. The default is classification, with labels."""

    name: str = CLASSIFICATION
    is_labelled: bool = True
    is_surveyed: bool = False  # whether a trial on some images has settled the rest, or the classes
    min_confidence: float = DEFAULT_MIN_CONFIDENCE
    label_columns: tuple[str, ...] = ()  # of a manifest, as `--targets` has named them
    # A regressor's outputs: the name, mean and standard deviation of each.
    targets: tuple[str, ...] = ()
    means: tuple[float, ...] = ()
    spreads: tuple[float, ...] = ()
    # The mean embedding of each class, as (class, feature).
    class_means: np.ndarray | None = field(default=None, compare=False, repr=False)

    @property
    def is_exclusive(self) -> bool:
        """Whether the model gives each image exactly one class."""
        return self.name in (CLASSIFICATION, EMBEDDING)

    @property
    def is_spatial(self) -> bool:
        """Whether the model also says where it finds each class."""
        return self.name in SPATIAL

    @property
    def has_one_label(self) -> bool:
        """Whether each image is labelled with exactly one class."""
        return self.is_exclusive and self.is_labelled

    @property
    def has_accuracy(self) -> bool:
        """Whether this is classification with labels, which is all that format 1 can hold."""
        return self.name == CLASSIFICATION and self.is_labelled

    @property
    def has_answers(self) -> bool:
        """Whether there is anything to score. An embedding alone says nothing of an image."""
        return self.name != EMBEDDING or self.is_labelled

    @property
    def can_be_repaired(self) -> bool:
        return self.is_labelled and self.name in (CLASSIFICATION, MULTILABEL, REGRESSION)

    @property
    def takes_min_confidence(self) -> bool:
        return self.name in (MULTILABEL, DETECTION)

    @property
    def title(self) -> str:
        """The task as a message names it, such as "--task detection without labels"."""
        return f"--task {self.name}{'' if self.is_labelled else ' without labels'}"

    @property
    def noun(self) -> str:
        return _NOUNS.get(self.name, ("class", "classes"))[0]

    @property
    def nouns(self) -> str:
        return _NOUNS.get(self.name, ("class", "classes"))[1]

    @property
    def decision(self) -> str:
        """What a cause does, as in "whether it should ..."."""
        return "tell the class" if self.is_exclusive else "sway the answer"

    @property
    def cut(self) -> float:
        """The logit from which a label is given, or a detection counts."""
        return float(logit(self.min_confidence))

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """Turn (..., target) values into (..., class). A regressor's "lower" is the negative."""
        if self.name != REGRESSION:
            return values
        return np.stack([values, -values], axis=-1).reshape(
            *values.shape[:-1], 2 * values.shape[-1]
        )

    def label_odds(self, labels: np.ndarray) -> np.ndarray:
        """Return the (image, class) odds that a perfect model would give for these labels."""
        if self.name != REGRESSION:
            return labels - 0.5
        return self.by_class((labels - self.means) / self.spreads)

    def values(self, odds: np.ndarray) -> np.ndarray:
        """Return a regressor's (..., target) outputs, from its (..., class) odds."""
        return odds[..., ::2].astype(float) * self.spreads + self.means

    def probabilities(self, odds: np.ndarray) -> np.ndarray:
        return expit(odds + self.cut)

    def reading(self, position: int, name: str, odds: float) -> tuple[str, str]:
        """Return what a caption calls a class, and its odds in the task's own measure."""
        if self.name == REGRESSION:
            target, sign = position // 2, -1 if position % 2 else 1
            return self.targets[target], quantity(
                self.means[target] + sign * odds * self.spreads[target]
            )
        if self.name == EMBEDDING:
            return name, f"{odds:+z.2f} against the next"
        return name, percent(float(expit(odds + self.cut)))


def regression_classes(targets: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{side} {target}" for target in targets for side in ("higher", "lower"))


def found_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return the size of the map that says where a model has found each class."""
    return shrunk_to(size, _MAX_FOUND_SIDE)
