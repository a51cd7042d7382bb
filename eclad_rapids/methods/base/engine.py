"""A run's network on a device, and the checks of what it returns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from eclad_rapids.errors import InputError
from eclad_rapids.execution.batching import Batching, retry_on_out_of_memory
from eclad_rapids.lads.upsampling import Matrices
from eclad_rapids.models.interpolation import centred_matrices, upsampling_matrices
from eclad_rapids.models.network import ForwardPass, Network
from eclad_rapids.pipeline.plan import Plan


class Located(NamedTuple):
    """Where a run's concepts are in some images, and what the model predicts, as host arrays."""

    predicted: np.ndarray  # a row for each image, as `Head.answers` gives them
    regions: np.ndarray  # (image, y, x) labels, or (image, concept, y, x) masks
    counts: np.ndarray  # (image, concept)
    sums: np.ndarray | None  # of the sensitivities, (image, concept, class), if the method has any


def network_for(module: nn.Module, plan: Plan, device: torch.device) -> Network:
    """Wrap a module in a `Network` that runs it as a plan says. This takes the module over."""
    return Network(
        module, plan.layers, plan.head, plan.preprocessing, device, plan.settings.precision
    )


def matrices_for(plan: Plan) -> list[Matrices]:
    """Return the matrices that upsample each of a run's layers to the input's size."""
    size, mode = plan.preprocessing.size, plan.settings.upsample
    grids = [(layer.height, layer.width) for layer in plan.layers]
    if plan.centres is None:
        corners = plan.settings.align_corners
        return [upsampling_matrices(grid, size, mode, corners) for grid in grids]
    pairs = zip(grids, plan.centres, strict=True)
    return [centred_matrices(grid, size, mode, centres) for grid, centres in pairs]


class BaseEngine:
    """A plan's network on a device. Each method's engine adds its own steps."""

    def __init__(self, module: nn.Module, plan: Plan, batching: Batching) -> None:
        self.batching = batching
        self.device = device = batching.device
        self.plan = plan
        with device.computing():
            self.network = network_for(module, plan, device.torch)

    @retry_on_out_of_memory
    def send(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.device.send(pixels)

    @retry_on_out_of_memory
    def predict(self, pixels: torch.Tensor) -> np.ndarray:
        parts = pixels.split(self.batching.batch_size)
        passes = (self.network.forward(part, differentiate=False) for part in parts)
        return np.concatenate([self.checked_predictions(forward) for forward in passes])

    def checked_predictions(self, forward: ForwardPass) -> np.ndarray:
        """Return the `predictions` of a forward pass. This waits for the device."""
        return self.predictions(self.outcomes(forward).cpu().numpy())

    def predictions(self, outcomes: np.ndarray) -> np.ndarray:
        """Return the answers among some `outcomes`, or raise if a value is not finite."""
        flags, answers = np.split(outcomes, [len(self.plan.layers) + 1], axis=1)
        is_finite = flags.all(axis=0)
        if not is_finite.all():
            places = [f"The layer {layer.name}" for layer in self.plan.layers] + ["The model"]
            raise InputError(
                f"{places[is_finite.argmin()]} gives NaN or infinite values. "
                "Check the weights, the images, and --mean and --std."
            )
        return answers

    def outcomes(self, forward: ForwardPass) -> torch.Tensor:
        """Make a row per image: which layers and logits are finite, and the head's answers."""
        sums = [tensor.flatten(1).sum(dim=1) for tensor in (*forward.activations, forward.logits)]
        row = self.network.head.record(forward.logits)
        return torch.cat([torch.stack(sums, dim=1).isfinite(), row], dim=1)


def require_finite_gradients(values: np.ndarray) -> np.ndarray:
    """Return gradients, or values made from them, unchanged. Raise if any is not finite."""
    if not np.isfinite(values).all():
        raise InputError(
            "The model's gradients are NaN or infinite, as those of a square root at zero are. "
            "Fix the model, or choose --layers after that operation."
        )
    return values


def located_by_masks(predicted: Sequence[np.ndarray], masks: np.ndarray) -> Located:
    """Build a `Located` from each batch's predictions and boolean (image, concept, y, x) masks."""
    counts = np.count_nonzero(masks, axis=(2, 3))
    return Located(np.concatenate(predicted), masks.view(np.uint8), counts, None)
