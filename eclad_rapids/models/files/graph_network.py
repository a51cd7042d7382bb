"""Running an exported graph of operators as a module, with any number of images and with layers.

A graph that was exported for a fixed batch runs on several such *groups* at once. Each value is
then the groups' values, joined along the first axis. Most operators give just that from the joined
inputs, and a trial finds the few, such as a reshape, that must run on one group at a time.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from eclad_rapids.errors import InputError, first_line
from eclad_rapids.sources.preprocessing import Preprocessing

INPUT = "input"
_TRIAL_GROUPS = 3


@dataclass(frozen=True)
class Value:
    """Stands for the input, a weight or an earlier step's result among a step's arguments."""

    name: str


@dataclass(frozen=True)
class Step:
    name: str
    operator: Callable[..., Any]
    arguments: tuple[Sequence[Any], dict[str, Any]]
    is_by_group: bool = False
    tap: str | None = None  # the module that its result passes through, as a layer
    last_uses: tuple[str, ...] = ()  # the values that are not needed after it


class _Tap(nn.Identity):
    """Hands a step's result to the hooks of a trial or a run."""

    def __init__(self, follows_weights: bool) -> None:
        super().__init__()
        self.follows_weights = follows_weights


@dataclass(frozen=True)
class _Apart:
    """Holds each group's value, where those are numbers and have no axis to be joined along."""

    values: Sequence[Any]


def _joined(results: Sequence[Any]) -> Any:
    def join(*parts: Any) -> Any:
        return torch.cat(parts) if torch.is_tensor(parts[0]) and parts[0].ndim else _Apart(parts)

    return tree_map(join, *results)


def _of_group(value: Any, group: int, n_groups: int) -> Any:
    def part(leaf: Any) -> Any:
        if isinstance(leaf, _Apart):
            return leaf.values[group]
        return leaf.narrow(0, group * len(leaf) // n_groups, len(leaf) // n_groups)

    return tree_map(part, value)


def as_values(arguments: Any, input_name: str) -> Any:
    """Put a `Value` in the place of each node among an FX node's arguments."""

    def value_of(node: fx.Node) -> Any:
        return Value(INPUT if node.name == input_name else node.name)

    return fx.map_arg(arguments, value_of)


def _names_in(arguments: Any) -> list[str]:
    return [leaf.name for leaf in tree_leaves(arguments) if isinstance(leaf, Value)]


def are_alike(first: Any, second: Any, tolerance: float = 1e-3) -> bool:
    """Say whether two results are the same, to within a share of each tensor's largest number."""

    def agree(a: Any, b: Any) -> bool:
        if not (torch.is_tensor(a) and torch.is_tensor(b) and a.shape == b.shape):
            return False
        a, b = a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)
        return not a.numel() or bool((a - b).abs().max() <= tolerance * b.abs().max())

    leaves = tree_leaves(first), tree_leaves(second)
    return len(leaves[0]) == len(leaves[1]) and all(map(agree, *leaves))


class GraphNetwork(nn.Module):
    """Runs `steps` on (image, channel, y, x) inputs. `shape` has None for any free axis.

    A map that all later steps depend on is a layer such as `relu_3`. Any other is named as in
    `side.relu_4_out`, and so is chosen only if need be.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        weights: dict[str, torch.Tensor],
        outputs: Any,
        shape: Sequence[int | None],
        pack: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        self._is_channels_last = len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)
        order = (0, 3, 1, 2) if self._is_channels_last else range(len(shape))
        if len(shape) != 4 or shape[order[1]] not in (1, 3):
            raise InputError(
                f"The model takes an input of shape {tuple(shape)}. Export it for a batch of "
                "images with 1 or 3 channels."
            )
        self._group_size, self.channels, height, width = (shape[axis] for axis in order)
        self.size = (height, width) if height and width else None
        self._steps, self._outputs, self._pack = list(steps), outputs, pack
        self.operators = nn.ModuleList(
            x.operator for x in steps if isinstance(x.operator, nn.Module)
        )
        self.weights, self.side = nn.Module(), nn.Module()
        self._weight_names = {name: f"weight_{k}" for k, name in enumerate(weights)}
        for name, value in weights.items():
            is_learned = isinstance(value, nn.Parameter)
            add: Any = (
                self.weights.register_parameter if is_learned else self.weights.register_buffer
            )
            add(self._weight_names[name], value)
        self._varying = {INPUT}
        for step in steps:
            if self._varying.intersection(_names_in(step.arguments)):
                self._varying.add(step.name)
        self.eval()
        with torch.no_grad():
            self._try_out()

    def trial_input(self, n_groups: int = 1) -> torch.Tensor:
        """Return some noise as the graph itself takes it, on a ground that differs by image."""
        shape = (n_groups * (self._group_size or 2), self.channels or 3)
        generator = torch.Generator().manual_seed(0)
        noise = torch.rand(*shape, *(self.size or Preprocessing().size), generator=generator)
        noise = (noise + torch.rand(*shape, 1, 1, generator=generator)) / 2
        return noise.permute(0, 2, 3, 1).contiguous() if self._is_channels_last else noise

    def _try_out(self) -> None:
        """Find the steps that need one group at a time, the layers, and each value's last use."""
        last_use = {name: k for k, x in enumerate(self._steps) for name in _names_in(x.arguments)}
        last_use |= dict.fromkeys(_names_in(self._outputs), len(self._steps))
        n_groups = _TRIAL_GROUPS if self._group_size else 1
        inputs = self.trial_input(n_groups)
        values = self._start(inputs.clone())
        for k, step in enumerate(self._steps):
            is_direct, result = self._tried(step, values, n_groups)
            used = {*_names_in(step.arguments), step.name}
            done = tuple(name for name in used if last_use.get(name, k) == k)
            values[step.name], tap = result, None
            for name in done:
                del values[name]
            live = [name for name in self._varying & values.keys() if _has_floats(values[name])]
            is_map = torch.is_tensor(result) and result.ndim > 2 and len(result) == len(inputs)
            if is_map and step.name in live:
                tap = self._add_layer(step, is_only=len(live) == 1)
            self._steps[k] = replace(step, is_by_group=not is_direct, tap=tap, last_uses=done)
        alone = [self.run_graph(part.clone(), 1) for part in inputs.chunk(n_groups)]
        together = self.run_graph(inputs, n_groups)
        if not are_alike(together, tree_map(lambda *x: _stacked(_joined(x)), *alone)):
            raise InputError(
                "The model gives other answers for several images than for its fixed batch, or it "
                "is random. Export it in evaluation mode, with a batch of any size."
            )

    def _add_layer(self, step: Step, *, is_only: bool) -> str:
        given = (self._weight_names.get(name) for name in _names_in(step.arguments))
        has_weights = any(name in self.weights._parameters for name in given)
        has_weights |= bool(list(getattr(step.operator, "parameters", list)()))
        name = re.sub(r"_+", "_", step.name if step.name[-1].isdigit() else f"{step.name}_0")
        owner, own = (self, name) if is_only else (self.side, f"{name}_out")
        while hasattr(owner, own):
            own += "_0"
        owner.add_module(own, _Tap(has_weights))
        return own if is_only else f"side.{own}"

    def _tried(self, step: Step, values: dict[str, Any], n_groups: int) -> tuple[bool, Any]:
        """Return whether a step can run on all groups at once, and its result."""
        try:
            if n_groups == 1 or step.name not in self._varying:
                return True, self._call(step, values.__getitem__, values)
            used = {name: values[name] for name in _names_in(step.arguments)}
            copies = tree_map_only(torch.Tensor, torch.clone, used)  # It may work in place.
            result = self._by_group(step, values, n_groups)
        except Exception as error:
            raise InputError(
                f"The model's operator {step.name} cannot be run: {first_line(error)}. Export the "
                "model without it, or give the PyTorch model."
            ) from error
        try:
            return are_alike(self._call(step, copies.__getitem__, values), result, 1e-4), result
        except Exception:  # Whatever it raises, the joined values do not suit it.
            return False, result

    def _start(self, inputs: torch.Tensor) -> dict[str, Any]:
        weights = {name: getattr(self.weights, own) for name, own in self._weight_names.items()}
        return weights | {INPUT: inputs, "": inputs.device}

    def _call(self, step: Step, look_up: Callable[[str], Any], values: dict[str, Any]) -> Any:
        def given(leaf: Any) -> Any:
            if isinstance(leaf, torch.device):  # The export has fixed the device that it ran on.
                return values[""]
            return look_up(leaf.name) if isinstance(leaf, Value) else leaf

        args, kwargs = tree_map(given, step.arguments)
        # Hooks are to see only the layers, and a classifier that takes just the images.
        is_whole = not step.is_by_group and (self._group_size or 1) == 1
        is_seen = is_whole and isinstance(step.operator, nn.Linear) and args[0].ndim == 2
        operator = step.operator if is_seen else getattr(step.operator, "forward", step.operator)
        return operator(*args, **kwargs)

    def _by_group(self, step: Step, values: dict[str, Any], n_groups: int) -> Any:
        def results() -> Iterator[Any]:
            for group in range(n_groups):
                parts = {
                    name: _of_group(values[name], group, n_groups)
                    for name in self._varying.intersection(_names_in(step.arguments))
                }
                yield self._call(step, lambda name: parts.get(name, values[name]), values)  # noqa: B023

        return _joined(list(results()))

    def run_graph(
        self, inputs: torch.Tensor, n_groups: int = 1, n_images: int | None = None
    ) -> Any:
        """Run the graph on its own kind of input. Only the first `n_images` reach the layers."""
        values = self._start(inputs)
        for step in self._steps:
            if step.is_by_group and n_groups > 1:
                result = self._by_group(step, values, n_groups)
            else:
                result = self._call(step, values.__getitem__, values)
            if step.tap is not None and n_images == len(result):
                result = self.get_submodule(step.tap)(result)
            elif step.tap is not None and n_images is not None:
                own = self.get_submodule(step.tap)(result[:n_images])
                result = _filled_up(own, len(result))
            values[step.name] = result
            for name in step.last_uses:
                del values[name]
        return tree_map(_stacked, tree_map_only(Value, lambda x: values[x.name], self._outputs))

    def forward(self, images: torch.Tensor) -> Any:
        if self.size not in (None, images.shape[2:]):
            raise ValueError(f"it was exported for {' × '.join(map(str, self.size or ()))} pixels")
        count, size = len(images), self._group_size or len(images)
        if spare := -count % size:
            images = _filled_up(images, count + spare)
        inputs = images.permute(0, 2, 3, 1).contiguous() if self._is_channels_last else images
        outputs = self.run_graph(inputs, len(images) // size, count)
        if spare:
            outputs = tree_map_only(torch.Tensor, lambda each: each[:count], outputs)
        return outputs if self._pack is None else self._pack(outputs)


def _filled_up(rows: torch.Tensor, length: int) -> torch.Tensor:
    return torch.cat([rows, rows[:1].expand(length - len(rows), *rows.shape[1:])])


def _has_floats(value: Any) -> bool:
    return any(torch.is_tensor(x) and x.is_floating_point() for x in tree_leaves(value))


def _stacked(value: Any) -> Any:
    return torch.stack(list(value.values)) if isinstance(value, _Apart) else value
