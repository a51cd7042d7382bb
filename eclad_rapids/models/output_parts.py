"""The tensors inside a model's output, and the keys that lead to each."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from eclad_rapids.errors import InputError, some_of
from eclad_rapids.models import graph
from eclad_rapids.models.grids import main_tensor
from eclad_rapids.tasks.logit_location import Key

Keys = tuple[Key, ...]
Parts = dict[Keys, torch.Tensor]

_FEATURE_KEYS = re.compile(r".*(embed|feat|pooler|hidden).*")


def parts_of(output: Any, chosen: str | None = None) -> Parts:
    """Return an output's tensors of real numbers, or those under the name that is `chosen`."""
    parts = {
        keys: value
        for keys, value in _leaves(output, ())
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }
    if chosen is None:
        return parts
    named = {keys: v for keys, v in parts.items() if f"{part_name(keys)}.".startswith(f"{chosen}.")}
    if not named:
        names = some_of(filter(None, map(part_name, parts)), 10)
        remedy = f"Choose from {names}." if names else "It has only one, so drop --output."
        raise InputError(f"The model's output has no part {chosen!r}. {remedy}")
    return named


def part_name(keys: Keys) -> str:
    """Name a part as `--output` does."""
    return ".".join(map(str, keys))


def _leaves(value: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    inside: Any
    if isinstance(value, Mapping):
        inside = value.items()
    elif isinstance(value, tuple | list):
        inside = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif is_dataclass(value):
        inside = [(field.name, getattr(value, field.name)) for field in fields(value)]
    elif hasattr(value, "logits"):
        inside = [("logits", value.logits)]
    else:
        yield keys, value
        return
    for key, item in inside:
        yield from _leaves(item, (*keys, key))


def part_of(output: Any, keys: Keys | None) -> Any:
    """Return the part of an output that `keys` lead to, or its main tensor if they are None."""
    if keys is None:
        main = main_tensor(output)
        return output if main is None else main
    for key in keys:
        is_attribute = isinstance(key, str) and not isinstance(output, Mapping)
        output = getattr(output, str(key)) if is_attribute else output[key]
    return output


def is_named_as_features(keys: Keys) -> bool:
    return bool(keys and _FEATURE_KEYS.fullmatch(str(keys[-1])))


def is_original(keys: Keys, parts: Parts) -> bool:
    """Say whether a part is not just a function of another, such as its softmax."""
    steps = graph.after_last_weights(parts[keys]) - {parts[keys].grad_fn}
    return not any(part.grad_fn in steps for part in parts.values())


def feeds_no_other(keys: Keys, parts: Parts) -> bool:
    """Say whether no other part's last weights depend on this part's."""
    own = graph.after_last_weights(parts[keys])
    last = (step for part in parts.values() for step in graph.after_last_weights(part) - own)
    earlier = graph.walk_back([s for s in last if graph.applies_weights(s)], lambda _: False)
    return not any(step in earlier for step in own if graph.applies_weights(step))


def narrowed(parts: Parts, *tests: Callable[[Keys, Parts], bool]) -> Parts:
    """Narrow the parts down by each test in turn. A test that no part passes is skipped."""
    for test in tests:
        if len(parts) > 1:
            parts = {keys: part for keys, part in parts.items() if test(keys, parts)} or parts
    return parts
