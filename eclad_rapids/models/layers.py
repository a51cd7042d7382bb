"""Which of a network's modules give a spatial map."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from eclad_rapids.backend.device import OUT_OF_MEMORY
from eclad_rapids.errors import InputError, RunError, first_line
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.models.loading import input_dtype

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


def no_room_for_a_trial(error: BaseException) -> RunError:
    """Word the error for a trial run that ran out of memory, which is no fault of the model."""
    return RunError(
        f"Out of memory while trying the model on one or two images: {first_line(error)}. "
        "Free the device and run the same command again."
    )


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
        elif len(shape) == 3 and not _is_attention(shape, token_counts, preprocessing.size):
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
        except OUT_OF_MEMORY as error:
            raise no_room_for_a_trial(error) from error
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


def _is_attention(shape: tuple[int, ...], token_counts: set[int], size: tuple[int, int]) -> bool:
    """(head, token, token) weights, or (head, token, channel) values."""
    fits_image = abs(shape[1] - shape[2] * size[0] / size[1]) <= 1
    return shape[1] in token_counts and (shape[1] == shape[2] or not fits_image)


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
    for layer in earlier[-1:]:  # Merging patches halves the grid.
        height, width = (layer.height + 1) // 2, (layer.width + 1) // 2
        if layer.layout == "NTC" and shape[0] == height * width > 1:
            return ("NTC", height, width, shape[1])
    return None
