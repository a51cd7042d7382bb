"""The record of where in a model's output its logits are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Key = str | int


@dataclass(frozen=True)
class LogitLocation:
    """Records where a model's logits are. By default they are its output, or its first part."""

    part: tuple[Key, ...] | None = None  # the keys that lead to them in a tuple or a dict
    # What the model applies to its logits: softmax, log-softmax, sigmoid, or sigmoids (per class).
    ending: str | None = None
    # The softmax or sigmoid call that takes the logits, counted from the end. Without one, the
    # ending is undone by its inverse function.
    call: int | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "LogitLocation":
        part = fields.get("part")
        return cls(None if part is None else tuple(part), fields.get("ending"), fields.get("call"))

    def warnings(self) -> list[str]:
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
