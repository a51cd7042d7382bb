"""Reproducing a Hugging Face model's image processor, by measuring what it does."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from eclad_rapids.errors import InputError, first_line
from eclad_rapids.sources.preprocessing import Preprocessing, normalise
from eclad_rapids.sources.windows import Size

_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
# The colours of a test picture's four quarters.
_QUARTERS = [[(200, 40, 90), (30, 160, 60)], [(70, 90, 220), (128, 128, 128)]]
_PROBES = ((96, 192), (64, 64))  # the sizes of a wide and a square picture


def is_missing(module: Any) -> bool:
    """Say whether the model was made in memory, or saved without its processor."""
    name = module.config.name_or_path
    return not name or (Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")))


def processor_of(module: Any) -> Any:
    from transformers import AutoImageProcessor

    name = module.config.name_or_path
    try:
        return AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(
            f"Cannot load the image processor of {name}: {first_line(error)}. Check the "
            "connection, or save the model in a folder and give that."
        ) from error


def preprocessing(module: Any, *, sets_colours: bool) -> Preprocessing:
    """Return the preprocessing that matches the model's image processor.

    A processor that cannot be matched is refused, unless the user `sets_colours` (mean and std).
    """
    if is_missing(module):
        return Preprocessing().overridden(getattr(module.config, "image_size", None))
    name, processor = module.config.name_or_path, processor_of(module)
    quarters = Image.fromarray(np.array(_QUARTERS, np.uint8).repeat(32, 0).repeat(32, 1))
    pictures = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    pictures.append(quarters)
    inputs = processor(pictures, return_tensors="pt")["pixel_values"].double().numpy()
    described = _measure_preprocessing(processor, inputs[:3])
    if described is not None and _agrees(described, quarters, inputs[3]):
        return described
    if sets_colours:
        return Preprocessing().overridden(inputs.shape[2:])
    raise InputError(
        f"The image processor of {name} does more than resize and rescale in the usual ways, so "
        "the model would get other inputs than it was trained on. In Python, pass "
        "transform=lambda image: processor(image, return_tensors='pt').pixel_values[0]. Or give "
        "--mean and --std to use in its place."
    )


def with_proportions(
    module: Any, described: Preprocessing, sizes: Callable[[], Sequence[Size]]
) -> Preprocessing:
    """Fit a preprocessing to images of some `sizes`, if the processor keeps their proportions."""
    processor = processor_of(module)
    (wide, scaled_wide), (_, scaled_square) = (_processed_white(processor, x) for x in _PROBES)
    if scaled_wide == scaled_square:
        return described
    inputs, scaled = zip(*(_processed_white(processor, size) for size in set(sizes())), strict=True)
    height, width = np.max([each.shape[1:] for each in inputs], axis=0).tolist()
    is_padded = not np.array_equal(wide[:, 0, 0], wide[:, -1, -1])
    fill = (wide[:, -1, -1] * is_padded * described.std + described.mean).clip(0, 1)
    takes_mask = "pixel_mask" in inspect.signature(module.forward).parameters
    probed = (scaled_wide, scaled_square)  # These show the rule for shapes that `sizes` lacks.
    described = replace(
        described, masks_fill=takes_mask and not is_padded, keeps_scale=probed == _PROBES
    )
    return described.keeping_proportions([*scaled, *probed], (height, width), fill.tolist())


def _processed_white(processor: Any, size: Size) -> tuple[np.ndarray, Size]:
    """Return the input that a white picture becomes, and its size without any padding."""
    picture = Image.new("RGB", size[::-1], "white")
    inputs = processor(picture, return_tensors="pt")["pixel_values"][0].numpy()
    is_white = inputs.sum(axis=0) >= inputs.sum(axis=0).max() - 0.1
    return inputs, (int(is_white.any(axis=1).sum()), int(is_white.any(axis=0).sum()))


def _measure_preprocessing(processor: Any, inputs: np.ndarray) -> Preprocessing | None:
    """Read the size, scale and channel order from the processed black, white and red pictures.

    They are measured because processors give these settings different names.
    """
    height, width = inputs.shape[2:]
    colours = inputs[:, :, height // 2, width // 2]
    flips = bool(abs(colours[2] - colours[0]).argmax())
    black, white, _ = colours[:, ::-1] if flips else colours
    contrast = white - black
    resample = getattr(processor, "resample", None)
    interpolation = "bilinear" if resample is None else _INTERPOLATIONS.get(int(resample))
    if not (contrast > 0).all() or white.min() < 0 or interpolation is None:
        return None
    mean = _as_declared(-black / contrast, getattr(processor, "image_mean", None))
    std = _as_declared(1 / contrast, getattr(processor, "image_std", None))
    described = Preprocessing().overridden((height, width), mean, std, interpolation=interpolation)
    return replace(described, flip_channels=flips)


def _agrees(described: Preprocessing, picture: Image.Image, theirs: np.ndarray) -> bool:
    """Compare our input with the processor's inside each quarter, which any centre crop keeps."""
    ours = normalise(described, torch.tensor(described.resize(picture))[None])[0].numpy()
    y, x = (np.array([side // 4, 3 * side // 4]) for side in described.size)
    gaps = np.abs(ours - theirs)[:, y[:, None], x]
    return bool(gaps.max() * min(described.std) < 0.01)


def _as_declared(measured: np.ndarray, declared: Any) -> Any:
    """Return the processor's own numbers if they are the measured ones, which carry rounding."""
    if declared is not None and np.allclose(measured, declared, rtol=1e-5, atol=1e-7):
        return declared
    return [float(f"{value:.6g}") + 0 for value in measured]  # Adding 0 turns −0.0 into 0.0.
