"""Image classifiers of the transformers library, which is optional. No remote code is run."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.models.weights import StateDict

_SAFE = {"trust_remote_code": False}
_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


def is_name(name: str) -> bool:
    """OWNER/NAME on the hub, or a folder from `save_pretrained`."""
    return ":" not in name and (name.count("/") == 1 or Path(name, "config.json").is_file())


def is_model(module: nn.Module) -> bool:
    return hasattr(module, "save_pretrained") and hasattr(module, "config")


def build(name: str, state: StateDict | None, pretrained: bool, n_classes: int | None) -> nn.Module:
    if find_spec("transformers") is None:
        raise InputError(f"{name} is a Hugging Face model. Run `pip install transformers` for it.")
    from transformers import AutoConfig, AutoModelForImageClassification

    if heads := [v for k, v in (state or {}).items() if "classifier" in k and v.ndim == 2]:
        n_classes = len(heads[-1])
    try:
        config = AutoConfig.from_pretrained(name, **_SAFE)
        config.num_labels = n_classes or config.num_labels
        if not pretrained:
            return AutoModelForImageClassification.from_config(config, **_SAFE)
        module, loading = AutoModelForImageClassification.from_pretrained(
            name,
            config=config,
            use_safetensors=True,
            use_kernels=False,  # These are code from the hub.
            ignore_mismatched_sizes=n_classes is not None,
            output_loading_info=True,
            **_SAFE,
        )
    except Exception as error:  # The hub's client has many error types of its own.
        raise InputError(
            f"Cannot load {name} as a Hugging Face image classifier: {first_line(error)}. Check "
            "the name and the connection. It needs safetensors weights, and no code of its own."
        ) from error
    if loading["missing_keys"] and n_classes is None:
        raise InputError(
            f"{name} has no weights for {some_of(sorted(loading['missing_keys']), 3)}, so it is "
            "not a trained classifier. Train it first, for example with `eclad train`."
        )
    return module


def class_names(module: Any) -> tuple[str, ...] | None:
    """None for the library's placeholders, and for ImageNet, whose synonyms are known anyway."""
    names = tuple(name for _, name in sorted(module.config.id2label.items()))
    is_imagenet = len(names) == 1000 and names[0].startswith("tench")
    return None if len(names) < 2 or names[0] == "LABEL_0" or is_imagenet else names


def preprocessing(module: Any) -> Preprocessing:
    """Describe the image processor that was saved with the model."""
    from transformers import AutoImageProcessor

    usual, name = Preprocessing(), module.config.name_or_path
    if not name or (Path(name).is_dir() and not any(Path(name).glob("*processor_config.json"))):
        return usual.overridden(getattr(module.config, "image_size", None))
    try:
        processor = AutoImageProcessor.from_pretrained(name, **_SAFE)
    except Exception as error:
        raise InputError(
            f"Cannot load the image processor of {name}: {first_line(error)}. Check the "
            "connection, or save the model in a folder and give that."
        ) from error
    return _measured(processor, name)


def _measured(processor: Any, name: str) -> Preprocessing:
    """Read the size, scale and channel order off plain colours. Processors name them variously."""
    pictures = [Image.new("RGB", (64, 64), c) for c in ("black", "white", "red", "gray")]
    inputs = processor(pictures, return_tensors="pt")["pixel_values"].double().numpy()
    height, width = inputs.shape[2:]
    colours = inputs[:, :, height // 2, width // 2]
    flips = bool(abs(colours[2] - colours[0]).argmax())
    black, white, _, grey = colours[:, ::-1] if flips else colours
    contrast = white - black
    is_linear = np.allclose(grey, black + contrast * 128 / 255, atol=abs(contrast).max() / 100)
    resample = getattr(processor, "resample", None)
    interpolation = "bilinear" if resample is None else _INTERPOLATIONS.get(int(resample))
    if contrast.min() <= 0 or white.min() < 0 or not is_linear or interpolation is None:
        log.warning(
            "The image processor of %s does more than resize and rescale in the usual ways, and "
            "only its size is used. Give --mean and --std, or pass it in Python as transform=...",
            name,
        )
        return Preprocessing().overridden((height, width))
    mean = _as_declared(-black / contrast, getattr(processor, "image_mean", None))
    std = _as_declared(1 / contrast, getattr(processor, "image_std", None))
    described = Preprocessing().overridden((height, width), mean, std, interpolation=interpolation)
    return replace(described, flip_channels=flips)


def _as_declared(measured: np.ndarray, declared: Any) -> Any:
    """Return the processor's own numbers if they are the measured ones, which carry rounding."""
    if declared is not None and np.allclose(measured, declared, rtol=1e-5, atol=1e-7):
        return declared
    return [float(f"{value:.6g}") + 0 for value in measured]
