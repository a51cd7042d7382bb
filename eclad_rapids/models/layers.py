"""Which of a network's modules give a spatial map, and which of those to tap."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from eclad_rapids.errors import InputError, did_you_mean, first_line, some_of
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.models.loading import architecture_of, input_dtype

# Table 1 of the ECLAD paper, in timm's names.
PRESETS = {
    "resnet18": ("layer1.1.act2", "layer2.1.act2", "layer3.1.act2", "layer4.1.act2"),
    "resnet34": ("layer1.1.act2", "layer2.3.act2", "layer3.5.act2", "layer4.2.act2"),
    "densenet121": (
        "features.transition1.conv",
        "features.transition2.conv",
        "features.transition3.conv",
        "features.denseblock4.denselayer16.conv2",
    ),
    "efficientnet_b0": (
        "blocks.3.2.conv_pwl",
        "blocks.4.2.conv_pwl",
        "blocks.5.3.conv_pwl",
        "blocks.6.0.conv_pwl",
    ),
    "vgg16": ("features.9", "features.16", "features.23", "features.30"),
}
_AUTOMATIC_LAYERS = 4
_PROBE_BATCH = 2
_MAX_PREFIX_TOKENS = 16


@dataclass(frozen=True)
class Layer:
    """One call of a module whose output is a grid of feature vectors."""

    name: str  # the module's, with @1, @2, ... if it is called more than once
    module: str
    call: int  # from 1
    # NCHW; NHWC; NTC for tokens that end in the grid's cells; or `input` for one vector per
    # image, which is the module's input and not its output.
    layout: str
    height: int
    width: int
    channels: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.height, self.width, self.channels)

    def as_grid(self, output: torch.Tensor) -> torch.Tensor:
        """A view of the module's output as (image, y, x, channel)."""
        if self.layout == "input":
            return output[:, None, None]
        if self.layout == "NTC":
            return output[:, -self.height * self.width :].unflatten(1, (self.height, self.width))
        return output.permute(0, 2, 3, 1) if self.layout == "NCHW" else output

    def with_grid(self, output: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        """A new tensor like the module's output, with `grid` in place of its own."""
        if self.layout == "NTC":
            return torch.cat([output[:, : -self.height * self.width], grid.flatten(1, 2)], dim=1)
        return torch.empty_like(output).copy_(
            grid.permute(0, 3, 1, 2) if self.layout == "NCHW" else grid
        )


@dataclass(frozen=True)
class Trace:
    """What one trial run shows of a network."""

    layers: tuple[Layer, ...]  # in the order in which they finish
    embedding: Layer | None  # what the classifier reads, after the pooling
    n_outputs: int
    gives_probabilities: bool
    calls_relu: bool
    scores: list[float]  # the first few


def main_tensor(output: Any) -> Any:
    """A module's result without the extras that it may come with."""
    if isinstance(output, Mapping):
        return output.get("logits", next(iter(output.values())) if len(output) == 1 else None)
    if isinstance(output, tuple | list):
        return output[0] if output else None
    return getattr(output, "logits", output)


def logits_of(output: Any, batch: int) -> torch.Tensor:
    """(image, output) scores. A single logit z counts as the pair −z/2, z/2, with equal odds."""
    logits = main_tensor(output)
    is_tensor = isinstance(logits, torch.Tensor)
    if is_tensor and batch == 1 and logits.ndim < 2:  # The model ends in squeeze().
        logits = logits.reshape(1, -1)
    if not is_tensor or logits.shape[:1] != (batch,) or logits.shape[2:].numel() != 1:
        found = f"shape {tuple(logits.shape)}" if is_tensor else f"a {type(output).__name__}"
        raise InputError(
            f"For {batch} images the model returned {found}, not one row of class scores per "
            "image. Wrap it in a module that returns its logits."
        )
    logits = logits.reshape(batch, -1)
    return torch.cat([-logits, logits], dim=1) / 2 if logits.shape[1] == 1 else logits


def without_autocast(inputs: torch.Tensor) -> torch.autocast:
    return torch.autocast(inputs.device.type, enabled=False)


def probe_input(module: nn.Module, preprocessing: Preprocessing) -> torch.Tensor:
    shape = (_PROBE_BATCH, preprocessing.channels, *preprocessing.size)
    # A formula, not a generator: stores keep the model's answer to it across versions.
    pattern = np.sin(np.arange(np.prod(shape)) ** 1.5 / 7).reshape(shape)
    device = next((value.device for value in module.parameters()), None)
    return torch.from_numpy(pattern).to(device, input_dtype(module))


def trace(
    module: nn.Module,
    preprocessing: Preprocessing,
    forward: Callable[[torch.Tensor], Any] | None = None,
) -> Trace:
    """Run the module, or `forward` if that is how it is to be called."""
    calls: Counter[str] = Counter()
    found: list[Layer] = []
    channels_last = False
    embedding: Layer | None = None
    token_counts: set[int] = set()

    def record(name: str, part: nn.Module, inputs: Any, output: Any) -> None:
        nonlocal channels_last, embedding
        calls[name] += 1
        tensor = main_tensor(output)
        if not isinstance(tensor, torch.Tensor) or tensor.shape[:1] != (_PROBE_BATCH,):
            return
        # Where the shape leaves the layout open, the last module with weights settles it.
        if isinstance(part, nn.Conv2d | nn.Linear):
            channels_last = isinstance(part, nn.Linear)
        if isinstance(part, nn.Linear) and embedding is None and tensor.ndim == 2 and inputs:
            embedding = Layer(
                f"input of {name}", name, calls[name], "input", 1, 1, part.in_features
            )
        shape = tuple(tensor.shape[1:])
        if len(shape) == 2:
            token_counts.add(shape[0])
            grid = _token_grid(shape, found)
        elif len(shape) == 3 and not (shape[1] == shape[2] and shape[1] in token_counts):
            grid = _image_grid(shape, preprocessing.size, channels_last)
        else:  # Neither a map nor tokens; or attention between tokens.
            return
        if grid is not None and tensor.is_floating_point():
            found.append(Layer(name, name, calls[name], *grid))
            embedding = None

    inputs = probe_input(module, preprocessing)
    with ExitStack() as hooks, torch.no_grad(), without_autocast(inputs):
        for name, part in list(module.named_modules())[1:]:
            hooks.enter_context(part.register_forward_hook(partial(record, name)))
        try:
            output = (forward or module)(inputs)
        except Exception as error:
            raise InputError(
                f"The model fails on input of shape {tuple(inputs.shape)}: {first_line(error)}. "
                "Set --size to the size that it was built for."
            ) from error
    logits = logits_of(output, _PROBE_BATCH)
    adds_to_one = torch.allclose(logits.sum(dim=1), logits.new_ones(()), atol=1e-4)
    layers = [
        replace(layer, name=f"{layer.module}@{layer.call}") if calls[layer.module] > 1 else layer
        for layer in found
    ]
    calls_relu = any(isinstance(module.get_submodule(name), nn.ReLU) for name in calls)
    is_softmax = adds_to_one and bool((logits >= 0).all())
    return Trace(
        tuple(layers),
        embedding,
        logits.shape[1],
        is_softmax,
        calls_relu,
        logits[0, :16].nan_to_num().tolist(),
    )


_Grid = tuple[str, int, int, int]


def _image_grid(shape: tuple[int, ...], size: tuple[int, int], channels_last: bool) -> _Grid | None:
    def misfit(grid: _Grid) -> float:
        """How far the grid is from the image's proportions."""
        return abs(float(np.log(grid[1] * size[1] / (grid[2] * size[0]))))

    first, last = ("NCHW", shape[1], shape[2], shape[0]), ("NHWC", shape[0], shape[1], shape[2])
    hinted, other = (last, first) if channels_last else (first, last)
    grid = other if misfit(other) + 0.2 < misfit(hinted) else hinted
    return grid if grid[1] * grid[2] > 1 else None


def _token_grid(shape: tuple[int, ...], earlier: Sequence[Layer]) -> _Grid | None:
    """Tokens take the grid of the map that they were cut from, after any class tokens."""
    for layer in reversed(earlier):
        if 0 <= shape[0] - layer.height * layer.width <= _MAX_PREFIX_TOKENS:
            return ("NTC", layer.height, layer.width, shape[1])
    return None


def choose_layers(
    module: nn.Module, layers: Sequence[Layer], names: Sequence[str] | None = None
) -> tuple[Layer, ...]:
    """The named layers; else the paper's for its architectures; else a spread of four."""
    known = {layer.name: layer for layer in layers}
    if names is None:
        preset = PRESETS.get(architecture_of(module) or "", ())
        if not preset or not all(name in known for name in preset):
            return _spread(module, layers)
        names = preset
    if not names or len(set(names)) < len(names):
        raise InputError(f"--layers must name one or more layers, each once, not {list(names)}.")
    for name in names:
        if name not in known:
            raise InputError(_why_unusable(name, module, layers))
    return tuple(known[name] for name in names)


def choose_one_layer(
    module: nn.Module, layers: Sequence[Layer], names: Sequence[str] | None
) -> Layer:
    """The named layer, or else the last of those that `choose_layers` gives."""
    if names is not None and len(names) != 1:
        raise InputError(f"This method works on one layer, but --layers names {len(names)}.")
    return choose_layers(module, layers, names)[-1]


def _why_unusable(name: str, module: nn.Module, layers: Sequence[Layer]) -> str:
    if calls := [layer.name for layer in layers if layer.module == name]:
        return f"The module {name!r} is called more than once. Choose a call: {some_of(calls, 9)}."
    if name in dict(module.named_modules()):
        problem = f"The module {name!r} gives no spatial map."
    else:
        hint = did_you_mean(name, (layer.name for layer in layers))
        problem = f"The model has no layer {name!r}.{hint}"
    return f"{problem} `eclad layers` lists the layers that can be used."


def _spread(module: nn.Module, layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """The ends of the last four stages, or four evenly spaced blocks if there are fewer stages."""
    if not layers:
        raise InputError("No module of this model gives a spatial map, and ECLAD needs one.")
    candidates = _timm_stages(module, layers) or layers

    def depth(layer: Layer) -> int:
        return layer.module.count(".")

    # The outermost module at a resolution is one that no shortcut bypasses.
    stage_ends: dict[tuple[int, int], Layer] = {}
    for layer in candidates:
        best = stage_ends.get(layer.shape[:2])
        if best is None or candidates is not layers or depth(layer) <= depth(best):
            stage_ends[layer.shape[:2]] = layer
    if len(stage_ends) >= _AUTOMATIC_LAYERS:
        return tuple(sorted(stage_ends.values(), key=layers.index)[-_AUTOMATIC_LAYERS:])
    for limit in sorted(set(map(depth, candidates))):
        blocks = _innermost([layer for layer in candidates if depth(layer) <= limit])
        if len(blocks) >= _AUTOMATIC_LAYERS:
            break
    ends = np.ceil(np.arange(1, _AUTOMATIC_LAYERS + 1) * len(blocks) / _AUTOMATIC_LAYERS)
    return tuple(blocks[int(end) - 1] for end in np.unique(ends))


def _innermost(layers: Sequence[Layer]) -> list[Layer]:
    """Leave out containers, whose output is that of their last child."""
    parents = {layer.module.rpartition(".")[0] for layer in layers}
    return [layer for layer in layers if layer.module not in parents]


def _timm_stages(module: nn.Module, layers: Sequence[Layer]) -> list[Layer]:
    described = getattr(module, "feature_info", ())
    names = {stage["module"] for stage in getattr(described, "info", described)}
    stages = [layer for layer in layers if layer.name in names]
    return stages if len(stages) >= _AUTOMATIC_LAYERS else []
