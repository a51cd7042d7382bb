"""Moving a patch about a blank image, to see where in a model's maps and layers it shows."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from eclad_rapids.errors import InputError
from eclad_rapids.models.centres import even_centres
from eclad_rapids.models.grids import main_tensor
from eclad_rapids.models.layers import Centres, Layer
from eclad_rapids.models.logits import undo_ending
from eclad_rapids.models.spatial_outputs import read_map
from eclad_rapids.models.tracing import model_input, run_once
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.tasks.logit_location import LogitLocation

# The patch has rings of these colours, so that whatever a model responds to has the same centre.
_RINGS = ((255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0))
# As shares of the height and width. No flip or turn maps the first four onto themselves.
_FAR_APART = ((0.15, 0.3), (0.3, 0.85), (0.85, 0.6), (0.6, 0.15))
_IN_THE_MIDDLE = ((0.3, 0.3), (0.3, 0.7), (0.7, 0.3), (0.7, 0.7))
_SLACK = 0.02  # of the image's side
_OTHER_LAYOUT = {"NCHW": "NHWC", "NHWC": "NCHW"}
_MAX_PADDING = 64  # pixels


def _patched(
    module: nn.Module, preprocessing: Preprocessing, shares: Sequence[tuple[float, float]]
) -> tuple[torch.Tensor, np.ndarray, int]:
    """Return a blank input and one with each patch, the patches' centres, and half their side."""
    size = np.array(preprocessing.size)
    half = max(1, size.min() // 16)
    pitch = min(32, 2 ** int(np.log2(half)))  # A move by whole strides moves a map exactly.
    centres = (np.round(size * shares / pitch) * pitch).clip(half, size - half).astype(int)
    ring = abs(np.mgrid[-half:half, -half:half] + 0.5).max(axis=0).astype(int)
    patch = np.take(_RINGS, ring * min(half, len(_RINGS)) // half, axis=0)
    pixels = np.full((len(centres) + 1, *size, preprocessing.channels), 128, np.uint8)
    for picture, (y, x) in zip(pixels[1:], centres, strict=True):
        picture[y - half : y + half, x - half : x + half] = patch[..., : preprocessing.channels]
    return model_input(module, preprocessing, pixels), centres, half


def map_margins(
    module: nn.Module, preprocessing: Preprocessing, location: LogitLocation
) -> tuple[int, ...]:
    """Return the pixels that a segmenter's map leaves out at the top, left, bottom and right.

    A map covers the whole input, or has a stride of its own and lies in the middle or top left.
    """

    def map_of(inputs: torch.Tensor) -> torch.Tensor:
        return undo_ending(location.ending, read_map(location, run_once(module, inputs), 1))[0]

    inputs, centres, _ = _patched(module, preprocessing, _IN_THE_MIDDLE)
    blank, size = map_of(inputs[0]), np.array(preprocessing.size)
    grid = np.array(blank.shape[1:])
    stride = np.round(size / grid).max().clip(1)
    divides = bool((abs(stride * grid - size) < np.maximum(stride, 2)).all())
    room = size + (-stride if divides else _MAX_PADDING)
    strides = [s for s in 2 ** np.arange(7) if ((0.4 * size < s * grid) & (s * grid <= room)).all()]
    if not strides or (grid == size).all():
        return (0, 0, 0, 0)
    changes = torch.stack([(map_of(each) - blank).abs().sum(dim=0) for each in inputs[1:]])
    cells = _peaks((changes - changes.median(dim=0).values).double().cpu().numpy())
    # Each pair of patches on a row or a column measures the pixels from one cell to the next.
    first, second, axes = [0, 1, 0, 2], [2, 3, 1, 3], [0, 0, 1, 1]
    moved = (cells[second, axes] - cells[first, axes]) / (
        centres[second, axes] - centres[first, axes]
    ).clip(1)
    steps = np.array([size / grid, *(np.full(2, s) for s in strides)])
    errors = np.nan_to_num(abs(steps[:, axes] * moved - 1), nan=np.inf)
    best = int(np.median(errors, axis=1).argmin())
    is_close = (
        abs(steps[errors.argmin(axis=0)] * grid / (steps[best] * grid) - 1).max(axis=1) < 2 * _SLACK
    )
    if (is_close & (errors[best] < 0.15)).sum() < 3:
        if divides:
            return (0, 0, 0, 0)
        raise InputError(
            f"For {size[0]} × {size[1]} pixels the model gives a map of {grid[0]} × {grid[1]}, "
            "and moving a patch did not show what area that covers. Give the pixels that it "
            "leaves out at each edge with --map-margin, or 0 if it covers the whole image."
        )
    spare = np.round(size - steps[best] * grid).astype(int)
    offset = np.nanmedian(centres - steps[best] * cells, axis=0)
    is_in_corner = 2 * abs(offset).sum() < abs(offset - spare / 2).sum()
    before = 0 * spare if is_in_corner else spare // 2
    return tuple(np.concatenate([before, spare - before]).tolist())


def _peaks(maps: np.ndarray) -> np.ndarray:
    """Return the (y, x) centre of the highest part of each map, in cells, or NaN if it is flat."""
    weights = (maps - maps.max(axis=(1, 2), keepdims=True) / 4).clip(0)
    sums = np.einsum("iyx,ayx->ia", weights, np.indices(maps.shape[1:]) + 0.5)
    totals = weights.sum(axis=(1, 2))
    return sums / np.where(totals > 0, totals, np.nan)[:, None]


def layers_in_place(
    module: nn.Module,
    preprocessing: Preprocessing,
    layers: Sequence[Layer],
    centres: Sequence[Centres] | None,
) -> tuple[Layer, ...]:
    """Return the layers, or refuse one in which a patch does not show where a run would draw it.

    A map with three equal axes does not say which holds the channels, so the patch settles that.
    """
    if misplaced := _misplaced(module, preprocessing, layers, centres):
        layers = [
            replace(each, layout=_OTHER_LAYOUT.get(each.layout, each.layout))
            if each.name in misplaced and len(set(each.shape)) == 1
            else each
            for each in layers
        ]
        misplaced = _misplaced(module, preprocessing, layers, centres)
    if misplaced:
        raise InputError(
            f"A patch that was moved about the image showed elsewhere in {', '.join(misplaced)}, "
            "so concepts would be drawn in the wrong place. Choose other --layers, or take any "
            "padding, cropping or reordering out of the model's forward."
        )
    return tuple(layers)


def _misplaced(
    module: nn.Module,
    preprocessing: Preprocessing,
    layers: Sequence[Layer],
    centres: Sequence[Centres] | None,
) -> list[str]:
    size, layers = np.array(preprocessing.size), [each for each in layers if each.layout != "input"]
    inputs, places, half = _patched(module, preprocessing, _FAR_APART)
    blanks, misses = _grids(module, layers, inputs[0]), Counter[str]()
    for each, place in zip(inputs[1:], places, strict=True):
        for k, (blank, grid) in enumerate(zip(blanks, _grids(module, layers, each), strict=True)):
            # Relative, since a transformer has a few tokens that are far larger than the rest.
            change = (grid - blank).norm(dim=2) / (grid.norm(dim=2) + blank.norm(dim=2) + 1e-12)
            cells = (change > max(change.max().item() / 10, 1e-3)).nonzero().cpu().numpy()
            if len(cells):
                even = even_centres(preprocessing.size, grid.shape[:2])
                first, step = even if centres is None else np.reshape(centres[k], (2, 2))
                # A deep layer spreads the patch. Only a misplaced one moves both of its edges.
                edges = first + step * [cells.min(axis=0), cells.max(axis=0)]
                moves = (edges - [place - half, place + half]) / (step + _SLACK * size + 2)
                misses[layers[k].name] += ((moves > 1).all(0) | (moves < -1).all(0)).any()
    return [name for name, count in misses.items() if count > 1]


def _grids(module: nn.Module, layers: Sequence[Layer], inputs: torch.Tensor) -> list[torch.Tensor]:
    """Return one input's activations in each layer, as (y, x, channel)."""
    calls: list[list[torch.Tensor]] = [[] for _ in layers]

    def note(position: int, _part: nn.Module, _inputs: Any, output: Any) -> None:
        layer, own = layers[position], calls[position]
        is_wanted = len(own) + 1 == layer.call
        own.append(layer.as_grid(main_tensor(output))[0].clone() if is_wanted else inputs)

    with ExitStack() as hooks:
        for position, layer in enumerate(layers):
            part = module.get_submodule(layer.module)
            hooks.enter_context(part.register_forward_hook(partial(note, position)))
        run_once(module, inputs)
    return [own[layer.call - 1] for own, layer in zip(calls, layers, strict=True)]
