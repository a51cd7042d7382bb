"""The record of where in a model's output its logits are."""

from collections.abc import Mapping
from dataclasses import dataclass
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

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "LogitLocation":
        part = fields.get("part")
        keys, form = None if part is None else tuple(part), fields.get("form", CLASSES)
        return cls(keys, fields.get("ending"), fields.get("call"), form)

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
