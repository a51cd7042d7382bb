"""Running a network with taps: hooks that read or replace the output of chosen layers."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from eclad_rapids._fallbacks import report_fallback
from eclad_rapids.backend.device import OUT_OF_MEMORY
from eclad_rapids.errors import InputError, first_line
from eclad_rapids.models.folding import fold_batch_norms
from eclad_rapids.models.grids import main_tensor, with_grid
from eclad_rapids.models.layers import Layer
from eclad_rapids.models.loading import input_dtype
from eclad_rapids.models.logits import logits_for
from eclad_rapids.models.padded_inputs import set_up_for
from eclad_rapids.models.placement import keep_cudnn_from_recurrent_layers, moved_to
from eclad_rapids.models.tape import Tape
from eclad_rapids.models.tracing import probe_input, trial_out_of_memory_error
from eclad_rapids.sources.preprocessing import Preprocessing, normalise
from eclad_rapids.tasks.head import NO_CLASS, Head

# Given a tapped layer's position and output, gives the output that the network goes on with.
_Tap = Callable[[int, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class ForwardPass:
    """Holds one batch's activations and logits, and yields its gradients on demand."""

    activations: list[torch.Tensor]  # per layer, (image, y, x, channel)
    logits: torch.Tensor  # as the head gives them; for a classifier (image, output)
    given: torch.Tensor | None  # (image, slot): the classes that `of_answers` has differentiated
    gradients: Iterator[list[torch.Tensor]]  # per target, shaped like the activations


class Network:
    """Holds a frozen model, the layers to tap, and the head that reads its output.

    It takes the module over, and rearranges its weights for speed.
    """

    def __init__(
        self,
        module: nn.Module,
        layers: Sequence[Layer],
        head: Head,
        preprocessing: Preprocessing,
        device: torch.device,
        precision: str = "fp32",
    ) -> None:
        self.head = head
        self.layers = layers
        self.dtype = input_dtype(module)
        self._preprocessing = preprocessing
        self._device = device
        self._is_bf16 = precision == "bf16"
        self._can_replay: bool | None = None
        with torch.inference_mode(False):
            self._module = moved_to(module, device)
            set_up_for(module, preprocessing)
            keep_cudnn_from_recurrent_layers(module)
            tapped = {layer.module for layer in layers}
            fold_batch_norms(module, probe_input(module, preprocessing)[:1], tapped)
            self._memory_format = fastest_memory_format(module, preprocessing)

    def forward(
        self,
        pixels: torch.Tensor,
        *,
        differentiate: bool,
        groups: np.ndarray | None = None,
        of_answers: int = 0,
        as_margin: bool = False,
    ) -> ForwardPass:
        """Run (image, y, x, channel) pixels. Each class's backward pass runs when it is read.

        With boolean (image, class) `groups` there is a single pass, for each image's own classes.
        With `of_answers` there is one for each image's surest class, one for its next, and so on,
        up to that many. `as_margin` takes the head's margins in place of its scores.
        """
        activations: dict[int, torch.Tensor] = {}
        added_zeros: dict[int, torch.Tensor] = {}

        def tap(position: int, output: torch.Tensor) -> torch.Tensor:
            grid = self.layers[position].as_grid(output.detach())
            activations[position] = self._in_model_dtype(grid, copy=True)
            if not differentiate:
                return output
            # The gradient of an added zero is the layer's own, whatever later changes the sum in
            # place. It is also all that needs a gradient, so no graph exists below the first tap.
            added_zeros[position] = output.new_zeros(()).expand(output.shape).requires_grad_()
            return output + added_zeros[position]

        with torch.inference_mode(False), torch.set_grad_enabled(differentiate):
            logits = self._run(pixels, tap)
            given = self.head.given_classes(logits.detach(), of_answers) if of_answers else None
            is_by_class = groups is not None or given is not None
            scores = self.head.class_scores(logits) if is_by_class else self.head.scores(logits)
            if as_margin:
                scores = self.head.margins(scores)
            if groups is not None:
                is_member = torch.as_tensor(groups, device=scores.device)
                scores = scores.where(is_member, 0).sum(dim=1, keepdim=True)
            elif given is not None:
                scores = scores.gather(1, given.clamp(min=0)).where(given != NO_CLASS, 0)
        positions = range(len(self.layers))
        gradients = (
            self._backward(scores, [added_zeros[i] for i in positions]) if added_zeros else iter(())
        )
        return ForwardPass([activations[i] for i in positions], logits.detach(), given, gradients)

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        """Run (image, y, x, channel) pixels for their logits alone."""
        with torch.inference_mode(False), torch.no_grad():
            return self._run(pixels, lambda _position, output: output)

    def _backward(
        self, scores: torch.Tensor, added_zeros: list[torch.Tensor]
    ) -> Iterator[list[torch.Tensor]]:
        """Yield each score's gradients at the tapped layers, through the zeros added there."""
        for position in range(scores.shape[1]):
            seed = torch.zeros_like(scores)
            seed[:, position] = 1
            more = position + 1 < scores.shape[1]
            gradients: Sequence[torch.Tensor | None] = [None] * len(added_zeros)
            if self.head.task.is_spatial and not scores[:, position].any():
                # Nothing of this class is found in the batch, which spares the pass.
                gradients = [torch.zeros_like(zeros) for zeros in added_zeros]
            elif scores.requires_grad:
                with _refusing_checkpointing():
                    gradients = torch.autograd.grad(
                        scores, added_zeros, seed, retain_graph=more, allow_unused=True
                    )
            grids = []
            for layer, gradient in zip(self.layers, gradients, strict=True):
                if gradient is None:
                    raise InputError(
                        f"No gradient reaches the layer {layer.name} from the model's output. "
                        "Choose other --layers, or take no_grad, detach and gradient "
                        "checkpointing out of the model."
                    )
                grids.append(self._in_model_dtype(layer.as_grid(gradient)).contiguous())
            yield grids

    def directional_derivatives(
        self, pixels: torch.Tensor, tangents: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """Return `Σ_l ⟨∂y/∂a_l, T_l⟩` as (image, class), from one forward-mode pass."""

        def tap(position: int, output: torch.Tensor) -> torch.Tensor:
            value, inherited = forward_ad.unpack_dual(output)
            tangent = torch.zeros_like(value) if inherited is None else inherited.clone()
            self.layers[position].as_grid(tangent).add_(tangents[position])
            return forward_ad.make_dual(value.clone(), tangent)

        # The fused attention kernels have no forward-mode rule.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            sdpa_kernel(SDPBackend.MATH),
            forward_ad.dual_level(),
            # Its first use warns of a deprecation inside torch, which users cannot act on.
            warnings.catch_warnings(action="ignore", category=FutureWarning),
        ):
            derivatives = forward_ad.unpack_dual(self.head.scores(self._run(pixels, tap))).tangent
        if derivatives is None:
            raise NotImplementedError("no tangent reaches the output")
        return derivatives

    def forward_mode_obstacle(self) -> str | None:
        """Return why this model cannot be scored in forward mode, or None if it can."""
        pixels = torch.zeros(1, *self._preprocessing.size, self._preprocessing.channels)
        tangents = [torch.zeros(1, *layer.shape, device=self._device) for layer in self.layers]
        try:
            self.directional_derivatives(pixels, tangents)
        except OUT_OF_MEMORY as error:
            raise trial_out_of_memory_error(error) from error
        except RuntimeError as error:  # This includes NotImplementedError.
            return first_line(error)
        return None

    def split(
        self, pixels: torch.Tensor
    ) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]:
        """Return the one tapped layer's activations, and the scores as a function of them."""
        (layer,) = self.layers
        tape = Tape()
        seen: list[torch.Tensor] = []

        def watch(_position: int, output: torch.Tensor) -> torch.Tensor:
            seen.append(layer.as_grid(output).clone(memory_format=torch.contiguous_format))
            tape.start(seen[0])
            return with_grid(layer, output, seen[0])

        def whole_model(grid: torch.Tensor) -> torch.Tensor:
            return self.head.scores(
                self._run(pixels, lambda _, output: with_grid(layer, output, grid))
            )

        with torch.inference_mode(False), torch.no_grad():
            with tape:
                scores = self.head.scores(self._run(pixels, watch))
            tape.stop(scores)
            if self._can_replay is None:
                self._can_replay = tape.is_connected and _functions_agree(
                    tape, whole_model, seen[0]
                )
                if not self._can_replay:
                    report_fallback(
                        "model",
                        f"What follows {layer.name} cannot be run on its own, so every step runs "
                        "the whole model. That is slower, and gives the same result.",
                    )
        return seen[0], tape if self._can_replay else whole_model

    def _in_model_dtype(self, grid: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
        return grid.to(self.dtype, memory_format=torch.contiguous_format, copy=copy)

    def _run(self, pixels: torch.Tensor, tap: _Tap) -> torch.Tensor:
        """Return the logits of a pass in which each tapped layer's output goes through `tap`."""
        inputs = normalise(
            self._preprocessing, pixels.to(self._device, non_blocking=True), self.dtype
        )
        with self._tapped(tap), torch.autocast(inputs.device.type, torch.bfloat16, self._is_bf16):
            inputs = inputs.contiguous(memory_format=self._memory_format)
            return logits_for(self.head, self._module, inputs).to(self.dtype)

    @contextmanager
    def _tapped(self, tap: _Tap) -> Iterator[None]:
        calls: Counter[int] = Counter()

        def hook(position: int, *seen: Any) -> Any:
            output = seen[-1]  # For a hook that runs before the module, these are its inputs.
            calls[position] += 1
            if calls[position] != self.layers[position].call:
                return None
            return _replace_main(output, tap(position, main_tensor(output)))

        with ExitStack() as hooks:
            for position, layer in enumerate(self.layers):
                part = self._module.get_submodule(layer.module)
                if layer.layout == "input":
                    hooks.enter_context(part.register_forward_pre_hook(partial(hook, position)))
                else:
                    hooks.enter_context(part.register_forward_hook(partial(hook, position)))
            yield


@contextmanager
def _refusing_checkpointing() -> Iterator[None]:
    """Raise an InputError for gradient checkpointing, which reruns layers without the taps."""
    try:
        yield
    except RuntimeError as error:
        if "checkpoint" not in str(error).lower():
            raise
        raise InputError(
            "The model uses gradient checkpointing, through which its layers cannot be tapped. "
            "Switch it off: it only saves memory in training."
        ) from error


def _functions_agree(
    first: Callable[..., torch.Tensor], second: Callable[..., torch.Tensor], grid: torch.Tensor
) -> bool:
    """Say whether two functions agree on activations other than the recorded `grid`.

    That exposes a branch or a number that the recording has fixed.
    """
    pairs = [(first(other), second(other)) for other in (grid.roll(1, dims=3), -0.5 * grid)]
    return all(bool((a - b).abs().max() <= 1e-3 * b.abs().max()) for a, b in pairs)


def _replace_main(output: Any, tensor: torch.Tensor) -> Any:
    """Put `tensor` in the place of a module's main output. A dict is changed in place."""
    if isinstance(output, dict):
        key = next(key for key, value in output.items() if value is main_tensor(output))
        output[key] = tensor
        return output
    if isinstance(output, tuple | list):
        rebuild = getattr(output, "_make", type(output))
        return rebuild([tensor, *output[1:]])
    return tensor


def fastest_memory_format(module: nn.Module, preprocessing: Preprocessing) -> torch.memory_format:
    """Put the module in channels-last order if it can run that way, and return its memory format.

    A module cannot if it relies on the default order, as `view` does.
    """
    inputs = probe_input(module, preprocessing)[:1]
    try:
        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        with torch.no_grad():
            module(inputs.contiguous(memory_format=torch.channels_last))
    except OUT_OF_MEMORY as error:
        raise trial_out_of_memory_error(error) from error
    except RuntimeError:
        module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return torch.contiguous_format
    return torch.channels_last
