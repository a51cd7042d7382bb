"""From `--model` and `--weights`, or a module in memory, to a network that is ours to change."""

import copy
import runpy
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import split_model_name_tag
from torch import nn

from eclad_rapids._files import StrPath
from eclad_rapids.errors import InputError, did_you_mean, first_line
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.models.weights import (
    ModelCard,
    StateDict,
    fingerprint,
    load_state,
    read_weights,
    without_wrapper_prefixes,
)

_CARD_ATTRIBUTE = "_eclad_card"


def load_model(model: str | None = None, weights: StrPath | None = None) -> nn.Module:
    """Build a model as the command line does, in evaluation mode.

    `model` is a timm name, pretrained unless `weights` is given, or `file.py:function`. It may be
    left out for weights from `train`, whose class names and preprocessing stay with the module.
    """
    state, card = (None, None) if weights is None else read_weights(Path(weights))
    if model is None:
        # A file may name a timm architecture, but never code to run.
        if card is None or not is_timm_name(card.name):
            raise InputError("Name the model with --model: a timm name, or file.py:function.")
        model = card.name
    module = build_model(model, state, pretrained=state is None)
    card = replace(card, name=model) if card else ModelCard(model)
    if weights is not None and state is not None:
        load_state(module, state, Path(weights), model)
        card = replace(card, weights=str(Path(weights).resolve()))
    setattr(module, _CARD_ATTRIBUTE, card)
    return module.eval()


def is_timm_name(name: str) -> bool:
    return ":" not in name and timm.is_model(name.removeprefix("timm/"))


def build_model(
    name: str, state: StateDict | None = None, *, pretrained: bool, n_classes: int | None = None
) -> nn.Module:
    """The architecture alone, shaped to take `state` or to tell `n_classes` apart."""
    file, _, function = name.rpartition(":")
    if file.endswith(".py") or name.endswith(".py"):
        return _from_file(Path(file or name), function if file else "")
    if not is_timm_name(name):
        raise InputError(
            f"Unknown model {name!r}.{did_you_mean(name, timm.list_models())} "
            "Give a name from timm.list_models(), or file.py:function."
        )
    name = name.removeprefix("timm/")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = timm.list_pretrained(split_model_name_tag(name)[0] + ".*")
        raise InputError(
            f"timm has no weights named {name!r}.{did_you_mean(name, tags)}"
        ) from error
    shape = {"num_classes": n_classes} if state is None else _shape_of(state, config)
    if not pretrained:
        return timm.create_model(name, **shape)
    try:
        return timm.create_model(name, pretrained=True, **shape)
    except Exception as error:  # The hub's client has many error types of its own.
        raise InputError(
            f"Cannot get pretrained weights for {name}: {first_line(error)}. Check the connection "
            "to huggingface.co, or give --weights (for `eclad train`: --from-scratch)."
        ) from error


def _shape_of(state: StateDict, config: Any) -> dict[str, int | None]:
    """The numbers of outputs and input channels, read from the head and the first layer."""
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
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path given to --model.")
    # As for a script, the file's neighbours can be imported.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        build = runpy.run_path(str(path)).get(function)
        module = build() if callable(build) else None
    except Exception as error:
        raise InputError(
            f"{path} raised {type(error).__name__}: {first_line(error)}. Fix it and run again."
        ) from error
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{path} has no function {function!r} that returns a torch.nn.Module. "
            f"Write --model {path}:FUNCTION, naming one that takes no arguments."
        )
    return module


@dataclass(frozen=True)
class ModelSource:
    """A module, or the name and weights to build it from."""

    model: nn.Module | str | None
    weights: StrPath | None = None

    def load(self) -> tuple[nn.Module, ModelCard]:
        """A frozen private copy in evaluation mode, so that the caller's module stays as it is."""
        with torch.inference_mode(False):
            if isinstance(self.model, nn.Module):
                if self.weights is not None:
                    raise InputError(
                        "`weights` goes with a model's name. Load them into the module."
                    )
                module = _copy_of(_unwrapped(self.model))
            elif self.model is None or isinstance(self.model, str):
                module = load_model(self.model, self.weights)
            else:
                kind = type(self.model).__name__
                raise InputError(f"The model must be a torch.nn.Module or a name, not a {kind}.")
            # Half precision overflows in the sums over channels.
            if input_dtype(module) != torch.float64:
                module.float()
        return module.eval().requires_grad_(False), card_of(module)

    def for_workers(self, loaded: nn.Module, *, same_process: bool) -> "SharedModel":
        """Other processes build a named model themselves, and are sent any other."""
        if same_process or isinstance(self.model, nn.Module):
            return SharedModel(loaded)
        model = self.model
        if model is not None and not is_timm_name(model):
            file, _, function = model.rpartition(":")
            model = f"{Path(file).resolve()}:{function}"
        source = ModelSource(model, self.weights and Path(self.weights).resolve())
        return SharedModel(source, fingerprint(loaded))


@dataclass(frozen=True)
class SharedModel:
    """What travels to a worker: a frozen module, or its source and the weights to expect."""

    model: nn.Module | ModelSource
    fingerprint: str | None = None

    def frozen(self) -> nn.Module:
        if isinstance(self.model, nn.Module):
            return self.model
        module, card = self.model.load()
        if fingerprint(module) != self.fingerprint:
            raise InputError(
                f"On a worker, {card.name} has other weights than here. "
                "Give --weights, in a file that every worker sees."
            )
        return module


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = getattr(module, "_orig_mod", None)
    return module if compiled is None else _unwrapped(compiled)


def _copy_of(module: nn.Module) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("A TorchScript module's layers cannot be tapped. Pass the Python model.")
    # Tensors left over from a training step cannot be deep-copied while they have a history.
    leftovers = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(module, leftovers)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"Cannot copy the model: {first_line(error)}. "
            "Remove what copy.deepcopy cannot handle, or pass it as 'file.py:function'."
        ) from error


def input_dtype(module: nn.Module) -> torch.dtype:
    floats = (value.dtype for value in module.parameters() if value.is_floating_point())
    return next(floats, torch.float32)


def card_of(module: nn.Module) -> ModelCard:
    name = architecture_of(module) or type(module).__name__
    return getattr(module, _CARD_ATTRIBUTE, ModelCard(name))


def architecture_of(module: nn.Module) -> str | None:
    """timm's name for the model, if it is one of timm's."""
    return getattr(module, "pretrained_cfg", {}).get("architecture")


def preprocessing_of(module: nn.Module) -> Preprocessing:
    """That of the weights file, else timm's for the architecture, else ImageNet's at 224 px."""
    if (recorded := card_of(module).preprocessing) is not None:
        return recorded
    config = getattr(module, "pretrained_cfg", {})
    usual = Preprocessing()
    size = tuple(config.get("input_size", (3, *usual.size))[1:])
    mean, std = tuple(config.get("mean", usual.mean)), tuple(config.get("std", usual.std))
    first = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)
    if first is not None and first.in_channels == 1:
        mean, std = (round(sum(mean) / len(mean), 4),), (round(sum(std) / len(std), 4),)
    return Preprocessing(size, mean, std)
