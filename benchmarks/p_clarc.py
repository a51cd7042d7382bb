"""P-ClArC (Anders et al., 2022), which projects a cue's direction out of a layer."""

import copy

import torch
from torch import nn


@torch.no_grad()
def projected(model: nn.Module, layer: str, cued: torch.Tensor, plain: torch.Tensor) -> nn.Module:
    """Return a copy of a model in which `layer` is the same along the cue's direction everywhere.

    `cued` and `plain` are inputs of one class with and without the cue. The direction is the
    difference of their mean activations, and the layer is set to the plain ones' level along it.
    """
    corrected, seen = copy.deepcopy(model), []
    part = corrected.get_submodule(layer)
    with part.register_forward_hook(lambda _m, _i, output: seen.append(output.mean(dim=(0, 2, 3)))):
        corrected(cued)
        corrected(plain)
    direction = nn.functional.normalize(seen[0] - seen[1], dim=0)[:, None, None]
    level = seen[1] @ direction.flatten()

    def project(_module: nn.Module, _inputs: object, output: torch.Tensor) -> torch.Tensor:
        return output - ((output * direction).sum(dim=1, keepdim=True) - level) * direction

    part.register_forward_hook(project)
    return corrected
