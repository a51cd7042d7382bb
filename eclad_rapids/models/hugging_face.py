"""Image classifiers of the transformers library, which is optional. No remote code is run."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image
from torch import nn

from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.models.weights import StateDict

_SAFE = {"trust_remote_code": False}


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
    """The size, mean and std of the image processor that was saved with the model."""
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
    size = processor(Image.new("RGB", (64, 64)), return_tensors="pt")["pixel_values"].shape[2:]
    if not getattr(processor, "do_normalize", False):
        return usual.overridden(size, 0, 1)
    return usual.overridden(size, processor.image_mean, processor.image_std)
