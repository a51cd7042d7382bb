"""Segmenters that segmentation_models.pytorch has saved in a folder."""

import json
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from eclad_rapids.errors import InputError, first_line
from eclad_rapids.models.state_keys import load_state
from eclad_rapids.models.weights import WeightsFile

_CLASS_KEY = "_model_class"


def config_in(name: str) -> dict[str, Any] | None:
    """Return the configuration in a folder, if that library has written it."""
    with suppress(
        OSError, ValueError, TypeError
    ):  # transformers says what is wrong with any other.
        if _CLASS_KEY in (config := json.loads(Path(name, "config.json").read_bytes())):
            return config
    return None


def build(name: str, config: dict[str, Any], *, pretrained: bool) -> nn.Module:
    """Build the model that a folder describes, and if it is `pretrained` load its weights."""
    if find_spec("segmentation_models_pytorch") is None:
        raise InputError(f"{name} needs `pip install segmentation-models-pytorch`.")
    import segmentation_models_pytorch as smp

    arguments = {key: value for key, value in config.items() if key != _CLASS_KEY}
    try:
        module = smp.create_model(config[_CLASS_KEY], **arguments | {"encoder_weights": None})
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot build the model in {name}: {first_line(error)}. Build it in a function, and "
            "give --model file.py:function."
        ) from error
    if pretrained:
        path = Path(name, "model.safetensors")
        load_state(module, WeightsFile.read(path).state(), path, name)
    return module
