"""Trying a model on two test pictures, to learn its layers, its logits and how it is wired."""

import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from eclad_rapids.backend.device import OUT_OF_MEMORY
from eclad_rapids.errors import InputError, RunError, first_line
from eclad_rapids.models.graph import UnbrokenGraph
from eclad_rapids.models.grids import GridFinder, main_tensor
from eclad_rapids.models.layers import Layer
from eclad_rapids.models.loading import input_dtype
from eclad_rapids.models.logit_search import FoundLogits, Seen, Wanted, find_logits
from eclad_rapids.models.logits import SquashingRecorder, read_logits
from eclad_rapids.models.padded_inputs import set_up_for
from eclad_rapids.models.wiring import Tapped, Wiring, read_wiring
from eclad_rapids.sources.preprocessing import Preprocessing, normalise
from eclad_rapids.tasks.logit_location import LogitLocation

_PROBE_BATCH = 2
_RECORDED_SCORES = 16


@dataclass(frozen=True)
class Trace:
    """Holds what a trial run shows of a network."""

    layers: tuple[Layer, ...]  # in the order in which they finish
    embedding: Layer | None  # what the classifier reads, after the pooling
    found: FoundLogits
    wiring: Wiring
    calls_relu: bool
    logits: np.ndarray  # for the first picture of `probe_input`
    colour_logits: np.ndarray  # for the second

    @property
    def logit_location(self) -> LogitLocation:
        return self.found.location

    @property
    def n_outputs(self) -> int:
        return len(self.logits)

    @property
    def scores(self) -> list[float]:
        """The first picture's leading logits, which a run stores to recognise the model."""
        return np.nan_to_num(self.logits[:_RECORDED_SCORES]).tolist()

    @property
    def colour_scores(self) -> list[float]:
        """The second picture's leading logits, stored for the same purpose."""
        return np.nan_to_num(self.colour_logits[:_RECORDED_SCORES]).tolist()


def without_autocast(inputs: torch.Tensor) -> torch.autocast:
    return torch.autocast(inputs.device.type, enabled=False)


def probe_input(module: nn.Module, preprocessing: Preprocessing) -> torch.Tensor:
    """Make two test pictures: a fine pattern, and the same with a strong colour and a slope."""
    shape = (preprocessing.channels, *preprocessing.size)
    # Stored runs keep the model's answers to these, so they must not depend on a random generator.
    pattern = np.sin(np.arange(np.prod(shape)) ** 1.5 / 7).reshape(shape)
    tint = np.array([1.5, -0.25, -1.25])[: preprocessing.channels, None, None]
    y, x = (np.linspace(-1, 1, side) for side in preprocessing.size)
    pictures = np.stack([pattern, tint + (pattern + y[:, None] + 2 * x) / 4])
    device = next((value.device for value in module.parameters()), None)
    return torch.from_numpy(pictures).to(device, input_dtype(module))


def model_input(
    module: nn.Module, preprocessing: Preprocessing, pixels: np.ndarray
) -> torch.Tensor:
    """Turn (image, y, x, channel) values of 0 to 255 into a module's input."""
    device = next((value.device for value in module.parameters()), None)
    inputs = normalise(preprocessing, torch.tensor(pixels), input_dtype(module))
    return inputs.contiguous().to(device)


def run_once(module: nn.Module, inputs: torch.Tensor) -> Any:
    """Return a module's output for one (channel, y, x) input, with no gradient."""
    try:
        with torch.no_grad(), without_autocast(inputs):
            return module(inputs[None].clone())
    except OUT_OF_MEMORY as error:
        raise trial_out_of_memory_error(error) from error


def trial_out_of_memory_error(error: BaseException) -> RunError:
    """Return the error for a trial run that ran out of memory, which is no fault of the model."""
    return RunError(
        f"Out of memory while trying the model on one or two images: {first_line(error)}. "
        "Free the device and run the same command again."
    )


class _Watcher:
    """Runs the model once, and notes what each of its modules returns."""

    def __init__(self, module: nn.Module, preprocessing: Preprocessing) -> None:
        self._module = module
        self._grids = GridFinder(preprocessing, _PROBE_BATCH)
        self.calls: Counter[str] = Counter()
        self.layers: list[Layer] = []
        self.taps: list[Tapped] = []
        self.embedding: Layer | None = None
        self.last_linear: torch.Tensor | None = None
        self.squashing = SquashingRecorder()

    def run(self, forward: Callable[[torch.Tensor], Any], inputs: torch.Tensor) -> Any:
        with ExitStack() as hooks, self.squashing:
            for name, part in list(self._module.named_modules())[1:]:
                hooks.enter_context(part.register_forward_hook(partial(self._note, name)))
            return forward(inputs.clone())  # The model may change its input in place.

    def _note(self, name: str, part: nn.Module, inputs: Any, output: Any) -> None:
        self.calls[name] += 1
        tensor = main_tensor(output)
        if not isinstance(tensor, torch.Tensor):
            return
        if isinstance(part, nn.Linear) and tensor.shape[:-1] == (_PROBE_BATCH,):
            self.last_linear = tensor.detach().clone()
            if self.embedding is None and inputs:
                self.embedding = Layer(
                    f"input of {name}", name, self.calls[name], "input", 1, 1, part.in_features
                )
        grid = self._grids.grid_of(part, inputs[0] if inputs else None, tensor, self.layers)
        if grid is not None and tensor.is_floating_point():
            self.layers.append(Layer(name, name, self.calls[name], *grid))
            self.taps.append(Tapped.of(part, inputs, tensor))
            self.embedding = None

    def named_layers(self) -> tuple[Layer, ...]:
        """Return the layers, with @1, @2, ... after the name of a module that ran repeatedly."""
        return tuple(
            replace(layer, name=f"{layer.module}@{layer.call}")
            if self.calls[layer.module] > 1
            else layer
            for layer in self.layers
        )


@torch.inference_mode(False)
def trace(
    module: nn.Module,
    preprocessing: Preprocessing,
    forward: Callable[[torch.Tensor], Any] | None = None,
    *,
    location: LogitLocation | None = None,
    **wanted: Any,
) -> Trace:
    """Find a module's layers, logits and wiring in a trial run, through `forward` if given.

    `wanted` are the fields of `Wanted`. A `location` that is known already is not looked for, and
    neither is the wiring.
    """
    set_up_for(module, preprocessing)
    forward = forward or module
    inputs = probe_input(module, preprocessing)
    with without_autocast(inputs):
        watcher, output = _watch(
            module, preprocessing, forward, inputs, with_graph=location is None
        )
        calls = watcher.squashing.calls
        layers = watcher.named_layers()
        if location is None:
            seen = Seen(output, calls, watcher.last_linear, layers, inputs.shape)
            found = find_logits(module, seen, Wanted(**wanted))
        else:
            found = FoundLogits(location)
        logits = read_logits(found.location, output, calls, _PROBE_BATCH)
        wiring = read_wiring(layers, watcher.taps, inputs, logits)
    calls_relu = any(isinstance(module.get_submodule(name), nn.ReLU) for name in watcher.calls)
    plain, coloured = logits.detach().cpu().double().numpy()
    return Trace(layers, watcher.embedding, found, wiring, calls_relu, plain, coloured)


def _watch(
    module: nn.Module,
    preprocessing: Preprocessing,
    forward: Callable[[torch.Tensor], Any],
    inputs: torch.Tensor,
    *,
    with_graph: bool,
) -> tuple[_Watcher, Any]:
    """Run the model under a new watcher. If it fails `with_graph`, try again without."""
    watcher = _Watcher(module, preprocessing)
    try:
        with torch.set_grad_enabled(with_graph), UnbrokenGraph() if with_graph else nullcontext():
            return watcher, watcher.run(forward, inputs.requires_grad_(with_graph))
    except OUT_OF_MEMORY as error:
        raise trial_out_of_memory_error(error) from error
    except Exception as error:
        if not with_graph:
            raise InputError(
                f"The model fails on input of shape {tuple(inputs.shape)}: {first_line(error)}. "
                + _remedy(module, preprocessing, error, has_begun=bool(watcher.layers))
            ) from error
    # A model that passes its input through NumPy fails above, yet a run needs no input gradient.
    return _watch(module, preprocessing, forward, inputs, with_graph=False)


def _remedy(
    module: nn.Module, preprocessing: Preprocessing, error: Exception, *, has_begun: bool
) -> str:
    """Return advice for a model that failed on the test pictures."""
    first = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)
    wrapper = "wrap it in a module whose forward takes one (image, channel, y, x) tensor"
    parameters = inspect.signature(module.forward).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
    if len(needed) > 1:
        return f"It also needs {needed[1].name!r}, so {wrapper} and supplies the rest."
    if first is not None and not has_begun and first.in_channels != preprocessing.channels:
        if first.in_channels in (1, 3):
            return f"It takes {first.in_channels} channels. Give it that many."
        return (
            f"It takes {first.in_channels} channels, and images can have 1 or 3. Wrap it in a "
            "module that makes its channels from those."
        )
    if isinstance(error, TypeError | KeyError | IndexError | AttributeError):
        return f"If it expects a dict or a list, {wrapper}."
    return (
        "Set --size to the size that it was built for, or build it for this one and give --model "
        f"file.py:function. If size is not the cause, {wrapper}."
    )
