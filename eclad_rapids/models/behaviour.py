"""Checks that refuse a model whose concepts would be meaningless, or warn if they are partial."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from eclad_rapids.backend.device import OUT_OF_MEMORY
from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.models.detectors import box_logits, is_faster_rcnn
from eclad_rapids.models.layer_choice import encoder_layers
from eclad_rapids.models.layers import Layer
from eclad_rapids.models.logit_search import embedding_error
from eclad_rapids.models.logits import run_for_logits
from eclad_rapids.models.tracing import (
    Trace,
    probe_input,
    trace,
    trial_out_of_memory_error,
    without_autocast,
)
from eclad_rapids.models.wiring import IMAGES, LOGITS
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.tasks.logit_location import LogitLocation

_ROUNDING_TOLERANCE = 1e-3  # as a share of the largest logit; wide enough for TF32
_REPEATS = 12  # A 50:50 random choice in each pass then goes unnoticed once in 4,000 checks.
_MAX_UNEXPLAINED_OUTPUTS = 32
_DISPLACEMENT_REMEDY = (
    "Take that out of forward, and use --crop or transform=... if the model needs it."
)


def _random_state() -> tuple[Any, ...]:
    """Return a value that changes when torch, NumPy or Python draws a random number."""
    _, keys, position, *_ = np.random.get_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    generators = [state.numpy().tobytes() for state in (torch.get_rng_state(), *gpus)]
    return (*generators, bytes(keys), position, random.getstate())  # type: ignore[arg-type]


def checked_trace(
    module: nn.Module,
    preprocessing: Preprocessing,
    n_classes: int | None = None,
    task: str | None = "classification",
    **wanted: Any,
) -> Trace:
    """Trace a model as `trace` does, and refuse one that is random or depends on its batch."""
    if task == "classification" and is_faster_rcnn(module):  # The scores see it as a classifier.
        return trace(module, preprocessing, partial(box_logits, module), location=LogitLocation())
    state_before = _random_state()
    traced = trace(module, preprocessing, n_classes=n_classes, task=task, **wanted)
    probe = probe_input(module, preprocessing)

    def first_logits(pictures: list[int]) -> np.ndarray:
        """Run a batch of these test pictures, and return the first one's logits."""
        try:
            with torch.no_grad(), without_autocast(probe):
                logits = run_for_logits(traced.logit_location, module, probe[pictures])
                return logits[0].cpu().double().numpy()
        except OUT_OF_MEMORY as error:
            raise trial_out_of_memory_error(error) from error
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(
                f"The model depends on the batch, and fails on a single image: "
                f"{first_line(error)}. Look for BatchNorm in training mode, and for squeeze() "
                "without an axis."
            ) from error

    alone = first_logits([0])
    scale = np.abs(alone).max()
    tolerance = _ROUNDING_TOLERANCE * scale
    differs = np.abs(alone - traced.logits).max() > tolerance
    if differs:  # Another batch size also rounds differently, which some models amplify.
        differs = np.abs(first_logits([0, 0]) - first_logits([0, 1])).max() > tolerance
    repeats = _REPEATS if differs or _random_state() != state_before else 0
    if any(np.abs(first_logits([0]) - alone).max() > 1e-5 * scale for _ in range(repeats)):
        raise InputError(
            "The model is random: it gives another answer each time for the same image, in "
            "evaluation mode too. Look in its forward for noise, augmentation, or dropout "
            "without training=self.training, and switch that off."
        )
    if differs:
        raise InputError(
            "The model's answer for an image depends on the other images in the batch. Look for "
            "BatchNorm without running statistics or kept in training mode, and for a mean, "
            "softmax or attention along the first axis. Make it treat each image alone."
        )
    return traced


def output_warnings(traced: Trace, *, is_width_explained: bool) -> list[str]:
    """Return warnings about the logits, and refuse an output that is most likely an embedding.

    `is_width_explained` says that the classes or a class map account for the number of outputs.
    """
    found = traced.logit_location.warnings()
    if traced.found.rivals:
        found.append(
            "The model's output has several parts that could be its logits. The first is "
            f"explained, and not part {some_of(traced.found.rivals)}. --output chooses one."
        )
    if traced.found.ends_like_features and not is_width_explained:
        sign = "no linear layer follows its last activation or normalisation"
        if traced.n_outputs > _MAX_UNEXPLAINED_OUTPUTS:
            error = embedding_error(traced.n_outputs, sign)
            raise InputError(f"{error} If they are class scores, name them with --class-map.")
        found.append(f"The model may return an embedding and not class scores: {sign}.")
    return found


def aligned_layers(traced: Trace, names: Sequence[str] | None = None) -> tuple[Layer, ...]:
    """Return the layers whose cells lie where the image's pixels do. `names` must be among them."""
    wiring = traced.wiring
    layers = tuple(layer for layer in traced.layers if layer.name not in wiring.displaced)
    problem = "flipped, turned, cropped or padded, so concepts would be drawn in the wrong place"
    if wiring.displaced and all(layer.name in wiring.weightless for layer in layers):
        raise InputError(f"Inside the model, the image is {problem}. {_DISPLACEMENT_REMEDY}")
    if displaced := [name for name in names or () if name in wiring.displaced]:
        raise InputError(
            f"For {some_of(displaced)} the image is {problem}. Choose other --layers from those "
            "that `eclad layers` lists."
        )
    return layers


def layers_to_choose_from(traced: Trace, names: Sequence[str] | None = None) -> tuple[Layer, ...]:
    """Return the `aligned_layers`, or without `names` those that may be chosen by default."""
    layers, wiring = aligned_layers(traced, names), traced.wiring
    if names is not None:
        return layers
    layers = tuple(each for each in layers if each.name not in wiring.enlarging) or layers
    if not traced.logit_location.is_spatial:
        return layers
    # An encoding of the positions is a map too, and so is a head that only training reads.
    used = wiring.before([LOGITS])
    return encoder_layers([each for each in layers if each.name in used] or layers, wiring)


def coverage_warnings(traced: Trace, chosen: Sequence[Layer]) -> list[str]:
    """Return a warning if the chosen layers miss part of the path from image to logits."""
    names = [layer.name for layer in chosen]
    if not set(names) <= set(traced.wiring.sources):
        return []
    if not (bypasses := traced.wiring.bypasses(names)):
        displaced = traced.wiring.displaced
        # A map that covers only a part has been measured, and its decoder is not on the tiling.
        if any(traced.logit_location.margins):
            return []
        if not displaced or not traced.wiring.sources[LOGITS] <= displaced:
            return []
        first = next(layer.name for layer in traced.layers if layer.name in displaced)
        return [
            f"From {first} on, the model sees the image flipped, turned or cropped, so the "
            f"concepts come from the layers before it alone. {_DISPLACEMENT_REMEDY}"
        ]
    problem = (
        "The chosen layers cover only part of the model, so the concepts miss whatever the rest "
        "of it uses."
    )
    if IMAGES not in bypasses and traced.logit_location.is_spatial:  # as a U-Net's first skip does
        return [f"{problem} To cover it all, take a layer of its first stage into --layers."]
    if IMAGES not in bypasses and traced.wiring.displaced.isdisjoint(bypasses):
        return [f"{problem} To cover it all, take {','.join(bypasses)} into --layers."]
    if IMAGES in bypasses:
        return [f"{problem} That part reads the pixels through no layer that could be chosen."]
    return [
        f"{problem} It looks at the image more than once, and {some_of(bypasses)} gets a flipped "
        "or cropped copy. Explain the network that gets the image as it is."
    ]
