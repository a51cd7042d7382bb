"""Building a model by name, from timm, torchvision, Hugging Face or the user's own file."""

import math
from pathlib import Path
from typing import Any

import timm
from timm.models import split_model_name_tag
from torch import nn

from eclad_rapids._progress import log
from eclad_rapids._remote import RemotePath, as_path
from eclad_rapids._user_code import blaming, defined_in
from eclad_rapids.errors import InputError, did_you_mean, first_line
from eclad_rapids.models import hugging_face, smp_models, torchvision_models
from eclad_rapids.models.checkpoints import StateDict
from eclad_rapids.models.files.formats import is_model_file, load_model_file
from eclad_rapids.models.state_keys import without_wrapper_prefixes
from eclad_rapids.models.weights import CARD_ATTRIBUTE, ModelCard


def library_of(name: str) -> str | None:
    """Return the library that has this model, or None if none does, as for the user's own code."""
    if ":" in name or name.endswith(".py") or is_model_file(name):
        return None
    if name.startswith("timm/") or timm.is_model(name):
        return "timm"
    if name.startswith(torchvision_models.PREFIX) or name in torchvision_models.names():
        return "torchvision"
    return "hugging face" if hugging_face.is_name(name) else None


def absolute_name(name: str, folder: Path = Path()) -> str:
    """Make any path in a model's name absolute, so that it works from any directory."""
    if is_model_file(name):
        return str(
            (path if isinstance(path := as_path(name), RemotePath) else folder / path).resolve()
        )
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        return f"{(folder / file).resolve()}:{function}"
    is_saved = library_of(name) in (None, "hugging face") and (folder / name).is_dir()
    return str((folder / name).resolve()) if is_saved else name


def build_model(
    name: str, state: StateDict | None = None, *, pretrained: bool, n_classes: int | None = None
) -> nn.Module:
    """Build the named architecture, shaped to fit `state` or to have `n_classes` outputs."""
    library, card = library_of(name), ModelCard(name)
    if library in (None, "hugging face") and not is_model_file(name):
        _refuse_saved_weights(name)
    if is_model_file(name):
        module = load_model_file(name)
        card = ModelCard(absolute_name(name), None, getattr(module, "class_names", None))
    elif library == "timm":
        module = _from_timm(name.removeprefix("timm/"), state, pretrained, n_classes)
    elif library == "torchvision":
        bare = name.removeprefix(torchvision_models.PREFIX)
        module = torchvision_models.build(bare, state, pretrained, n_classes)
        card = torchvision_models.card(name, module, has_own_weights=state is not None)
    elif library == "hugging face" and (config := smp_models.config_in(name)):
        module = smp_models.build(name, config, pretrained=pretrained)
        card = ModelCard(absolute_name(name))
    elif library == "hugging face":
        module = hugging_face.build(name, state, pretrained, n_classes)
        card = ModelCard(absolute_name(name), None, hugging_face.class_names(module))
    elif (file := name.rpartition(":")[0] or name).endswith(".py"):
        module = _from_file(Path(file), name[len(file) + 1 :])
    else:
        raise _unknown_model_error(name)
    setattr(module, CARD_ATTRIBUTE, card)
    return module


def _refuse_saved_weights(name: str) -> None:
    """Refuse a path that holds weights without the architecture to put them in."""
    if isinstance(path := as_path(name), RemotePath):
        raise InputError(
            "A URL in --model must end in .onnx, .pt2 or .pt. Download any other model."
        )
    if path.is_file() and path.suffix != ".py":
        raise InputError(
            f"{name} is a file, and --model names an architecture. Give the file as --weights, "
            "with a --model such as resnet18 or file.py:function."
        )
    if (path / "adapter_config.json").is_file() and not (path / "config.json").is_file():
        raise InputError(
            f"{name} holds a PEFT adapter without its base model. Save the result of "
            "merge_and_unload() with save_pretrained and give that folder, or pass the model in "
            "Python."
        )


def _unknown_model_error(name: str) -> InputError:
    return InputError(
        f"Unknown model {name!r}.{did_you_mean(name, timm.list_models())} Give a name from "
        "timm.list_models(), torchvision/NAME, a Hugging Face OWNER/NAME, or file.py:function."
    )


def _from_timm(
    name: str, state: StateDict | None, pretrained: bool, n_classes: int | None
) -> nn.Module:
    if not timm.is_model(name):
        raise _unknown_model_error(name)
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = timm.list_pretrained(split_model_name_tag(name)[0] + ".*")
        raise InputError(
            f"timm has no weights named {name!r}.{did_you_mean(name, tags)}"
        ) from error
    shape: dict[str, Any] = (
        {"num_classes": n_classes} if state is None else _shape_arguments(state, config)
    )
    if not pretrained:
        return _rebuilt_for_input_size(timm.create_model(name, **shape), name, shape, state or {})
    try:
        return timm.create_model(name, pretrained=True, **shape)
    except Exception as error:  # The hub's client has many error types of its own.
        raise InputError(
            f"Cannot get pretrained weights for {name}: {first_line(error)}. Check the connection "
            "to huggingface.co, or give --weights (for `eclad train`: --from-scratch)."
        ) from error


def _rebuilt_for_input_size(
    module: Any, name: str, shape: dict[str, Any], state: StateDict
) -> nn.Module:
    """Build a transformer again if its position embedding was trained for another input size."""
    own = getattr(module, "pos_embed", None)
    given = without_wrapper_prefixes(state).get("pos_embed")
    patch = getattr(getattr(module, "patch_embed", None), "patch_size", None)
    if patch is None or given is None or getattr(own, "shape", given.shape) == given.shape:
        return module
    side = math.isqrt(given.shape[1:-1].numel()) * patch[0]
    log.warning(
        "The weights are for another input size, taken to be %d × %d. If it was not square, build "
        "the model in a function, and give --model file.py:function.",
        side,
        side,
    )
    size = {"input_size": (shape.get("in_chans", 3), side, side)}
    return timm.create_model(name, img_size=side, pretrained_cfg_overlay=size, **shape)


def _shape_arguments(state: StateDict, config: Any) -> dict[str, int | None]:
    """Read timm's `num_classes` and `in_chans` from the weights of the head and first layer."""
    state = without_wrapper_prefixes(state)
    shape: dict[str, int | None] = {}
    for argument, attribute, axis in (
        ("num_classes", "classifier", 0),
        ("in_chans", "first_conv", 1),
    ):
        names = getattr(config, attribute, None)
        key = f"{names[0] if isinstance(names, tuple | list) else names}.weight"
        if key in state and state[key].ndim > axis:
            shape[argument] = state[key].shape[axis]
    return shape


def _from_file(path: Path, function: str) -> nn.Module:
    """Run the user's Python file, and return the module that its `function` builds."""
    build = defined_in(path, function, "--model")
    with blaming(path):
        module = build() if callable(build) else None
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{path} has no function {function!r} that returns a torch.nn.Module. "
            f"Write --model {path}:FUNCTION, naming one that takes no arguments."
        )
    return module
