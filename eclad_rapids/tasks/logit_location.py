"""The record of where in a model's output its logits are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Key = str | int

CLASSES, ROWS, MAP, DETECTIONS = "classes", "rows", "map", "detections"
"""The forms of an output. Among `CLASSES` a single logit stands for two, and in `ROWS` for one."""


@dataclass(frozen=True)
class LogitLocation:
    """Records where a model's logits are. By default they are its output, or its first part."""

    part: tuple[Key, ...] | None = None  # the keys that lead to them in a tuple or a dict
    # What the model applies to its logits: softmax, log-softmax, sigmoid, or sigmoids (per class).
    ending: str | None = None
    # The softmax or sigmoid call that takes the logits, counted from the end. Without one, the
    # ending is undone by its inverse function.
    call: int | None = None
    form: str = CLASSES
    further_parts: tuple[tuple[Key, ...], ...] = ()  # whose numbers follow those of `part`
    pooling: str | None = None  # "first" or "mean", if they are one row for each token
    # The rest is about a segmenter's map.
    is_channels_last: bool = False
    is_independent: bool = False  # whether each raw logit goes through a sigmoid of its own
    margins: tuple[int, ...] = (0, 0, 0, 0)  # the pixels left out at top, left, bottom and right
    background: int | None = field(default=0, compare=False)  # The run's classes show a change.

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "LogitLocation":
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        return cls(**{name: frozen(value) for name, value in fields.items()})

    @property
    def competes(self) -> bool:
        """Whether the highest of a segmenter's outputs wins each pixel, if it has several."""
        return self.ending != "sigmoids" and not self.is_independent

    @property
    def is_spatial(self) -> bool:
        return self.form in (MAP, DETECTIONS)

    def warnings(self) -> list[str]:
        if self.form == DETECTIONS:
            return []
        if self.form == MAP and self.ending is not None:
            return [
                "The model gives probabilities, so they are turned back into logits. Where they "
                "saturate at 0 or 1, a pixel adds nothing. Return the logits instead."
            ]
        if self.ending is not None and self.call is None:
            return [
                f"The model gives probabilities that no single {self.ending.removesuffix('s')} "
                "call made, so they are turned back into logits. Where they saturate at 0 or 1, "
                "an image adds nothing to the importances. Return the logits instead."
            ]
        if self.ending == "softmax":
            return [
                "The model ends in a softmax, whose gradients saturate where it is sure, so the "
                "logits that go into it are explained in its place."
            ]
        return []
