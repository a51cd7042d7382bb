"""Loading a private copy of a model, from `--model` and `--weights` or from a module in memory."""

import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from eclad_rapids._files import StrPath
from eclad_rapids._progress import log
from eclad_rapids._remote import as_path
from eclad_rapids.errors import InputError, first_line
from eclad_rapids.models import hugging_face, image_processors, torchvision_models
from eclad_rapids.models.architectures import absolute_name, build_model, library_of
from eclad_rapids.models.checkpoints import StateDict
from eclad_rapids.models.files.formats import is_model_file
from eclad_rapids.models.files.graph_network import GraphNetwork
from eclad_rapids.models.files.yolo import Yolo
from eclad_rapids.models.inner_models import handed_the_input, own_scaling
from eclad_rapids.models.state_keys import load_state, matched_state, misshapen_keys
from eclad_rapids.models.weights import (
    CARD_ATTRIBUTE,
    ModelCard,
    WeightsFile,
    fingerprint,
    require_finite_weights,
)
from eclad_rapids.sources.preprocessing import Preprocessing

_CHECKPOINTING_FLAGS = (
    "grad_checkpointing",
    "gradient_checkpointing",
    "use_checkpoint",
    "memory_efficient",
)


def load_model(model: str | None = None, weights: StrPath | None = None) -> nn.Module:
    """Build a model as the commands do, in evaluation mode.

    Parameters
    ----------
    model : str, default=None
        A timm name, torchvision/NAME, a Hugging Face OWNER/NAME or folder, file.py:function, or a
        file of ONNX, torch.export or Ultralytics.
        A library's model is pretrained unless `weights` is given. It may be left out for a file
        from `train`.
    weights : str or PathLike, default=None
        A .safetensors file or a PyTorch checkpoint. The class names and preprocessing in a file
        from `train` stay with the module.

    Returns
    -------
    torch.nn.Module
        The model.

    Examples
    --------
    >>> result = eclad.train(
    ...     "resnet10t", data, out="letters.safetensors", from_scratch=True, size=48, epochs=1,
    ...     overwrite=True,
    ... )
    >>> eclad.load_model(weights=result.weights).num_classes
    2
    """
    module = _build_and_load(model, weights)
    for warning in card_of(module).warnings:
        log.warning("%s", warning)
    return module


def _build_and_load(model: str | None, weights: StrPath | None) -> nn.Module:
    """Build the model, load any weights into it, and attach its `ModelCard`."""
    if weights is not None and model is not None and is_model_file(model):
        raise InputError(f"{as_path(model)} holds its own weights. Drop --weights.")
    if weights is not None and Path(weights).suffix.lower() in (".onnx", ".pt2"):
        raise InputError(
            f"{as_path(weights)} is a whole model. Give it as --model, with no --weights."
        )
    file = None if weights is None else WeightsFile.read(as_path(weights))
    state, card = (file.state(), file.card) if file else (None, None)
    if model is None:
        # A file may name a library's architecture, but never code to run.
        if card is None or library_of(card.name) is None:
            raise InputError("Name the model with --model, such as resnet18 or file.py:function.")
        model = card.name
    if weights is None or state is None:
        module, warnings = build_model(model, pretrained=True), list[str]()
    else:
        module, warnings = _with_weights(model, state, as_path(weights))
    card = replace(card, name=card_of(module).name) if card else card_of(module)
    if weights is not None and file is not None:
        warnings = [*card.warnings, *warnings, *file.warnings()]
        card = replace(card, warnings=tuple(warnings), repairs=file.repairs, record=file.record)
        card = replace(card, weights=str(as_path(weights).resolve()))
    setattr(module, CARD_ATTRIBUTE, card)
    module.eval()  # A model's own `train` may return nothing.
    return module


def _with_weights(name: str, state: StateDict, path: Path) -> tuple[nn.Module, list[str]]:
    """Build a model to fit a state dict and load that. Also return any warnings."""
    module = build_model(name, state, pretrained=False)
    try:
        given = (
            hugging_face.with_current_keys(module, state)
            if hugging_face.is_model(module)
            else state
        )
        given, warnings = matched_state(module, given, path)
        if misshapen_keys(module, given) and library_of(name) is not None:
            module = build_model(name, given, pretrained=False)  # now that its head is known
        load_state(module, given, path, name)
    except InputError:
        if library_of(name) == "timm" and name in torchvision_models.names():
            with suppress(InputError):  # Both libraries have this name, and the weights say which.
                found = _with_weights(torchvision_models.PREFIX + name, state, path)
                log.info("The weights are those of %s%s", torchvision_models.PREFIX, name)
                return found
        raise
    return module, warnings


@dataclass(frozen=True)
class ModelSource:
    """Holds a module, or the name and weights to build it from."""

    model: nn.Module | str | None
    weights: StrPath | None = None

    def load(self) -> tuple[nn.Module, ModelCard]:
        """Return a frozen copy in evaluation mode, and its card. The caller's module is intact."""
        with torch.inference_mode(False):
            if isinstance(self.model, nn.Module):
                if self.weights is not None:
                    raise InputError(
                        "`weights` goes with a model's name. Load them into the module."
                    )
                module = _copy_of(_unwrapped(self.model))
            elif self.model is None or isinstance(self.model, str):
                module = _build_and_load(self.model, self.weights)
            else:
                kind = type(self.model).__name__
                raise InputError(f"The model must be a torch.nn.Module or a name, not a {kind}.")
            _refuse_quantized(module)
            # Half precision overflows in the sums over channels.
            if input_dtype(module) != torch.float64:
                module.float()
        require_finite_weights(module)
        _switch_off_checkpointing(module)
        hugging_face.use_image_tower(module)
        module.eval()
        module.requires_grad_(False)
        return module, card_of(module)

    def for_workers(self, loaded: nn.Module, *, same_process: bool) -> "SharedModel":
        """Return the model in the form that workers get.

        Other processes build a named model themselves, and are sent any other.
        """
        if same_process or isinstance(self.model, nn.Module):
            return SharedModel(loaded)
        weights = as_path(self.weights).resolve() if self.weights else None
        source = ModelSource(self.model and absolute_name(self.model), weights)
        return SharedModel(source, fingerprint(loaded))


@dataclass(frozen=True)
class SharedModel:
    """Holds what a worker is sent: a frozen module, or its source and expected fingerprint."""

    model: nn.Module | ModelSource
    fingerprint: str | None = None

    def load(self) -> nn.Module:
        """Return the module. One that is built here must have the expected weights."""
        if isinstance(self.model, nn.Module):
            return self.model
        module, card = self.model.load()
        if fingerprint(module) != self.fingerprint:
            raise InputError(
                f"On a worker, {card.name} has other weights than here. "
                "Give --weights, in a file that every worker sees."
            )
        return module


def _refuse_quantized(module: nn.Module) -> None:
    if any(".quantized" in type(part).__module__ for part in module.modules()):
        raise InputError(
            "The model is quantized, and quantized layers have no gradients. Give the "
            "floating-point model that it was made from."
        )


def _switch_off_checkpointing(module: nn.Module) -> None:
    """Clear the libraries' flags for gradient checkpointing, which changes no result."""
    for part in module.modules():
        for flag in _CHECKPOINTING_FLAGS:
            if getattr(part, flag, None) is True:
                setattr(part, flag, False)


def _unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any DataParallel and torch.compile wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = getattr(module, "_orig_mod", None)
    return module if compiled is None else _unwrapped(compiled)


class _WithoutHistory(TorchFunctionMode):
    """Lets a module be copied that keeps tensors of a training step, wherever it keeps them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _copy_of(module: nn.Module) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("A TorchScript module's layers cannot be tapped. Pass the Python model.")
    try:
        with _WithoutHistory():
            return copy.deepcopy(module)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"Cannot copy the model: {first_line(error)}. "
            "Remove what copy.deepcopy cannot handle, or pass it as 'file.py:function'."
        ) from error


def input_dtype(module: nn.Module) -> torch.dtype:
    floats = (value.dtype for value in module.parameters() if value.is_floating_point())
    return next(floats, torch.float32)


def card_of(module: nn.Module) -> ModelCard:
    """Return the card attached at loading, or else one made from the module itself."""
    classes = hugging_face.class_names(module) if hugging_face.is_model(module) else None
    name = architecture_of(module) or type(module).__name__
    return getattr(module, CARD_ATTRIBUTE, ModelCard(name, class_names=classes))


def architecture_of(module: nn.Module) -> str | None:
    """Return timm's name for the model, if it is one of timm's."""
    return getattr(module, "pretrained_cfg", {}).get("architecture")


def hugging_face_model_in(module: nn.Module) -> nn.Module | None:
    """Return the module if it is that library's, or else one to which it passes the images."""
    if hugging_face.is_model(module):
        return module
    inner = filter(hugging_face.is_model, module.modules())
    return handed_the_input(
        module, [each for each in inner if not image_processors.is_missing(each)]
    )


def preprocessing_of(module: nn.Module, *, sets_colours: bool = True) -> Preprocessing:
    """Return the preprocessing of the weights file, else of the model's library, else ImageNet's.

    A library's preprocessing that cannot be reproduced is refused, unless the user `sets_colours`.
    """
    if (recorded := card_of(module).preprocessing) is not None:
        return recorded
    if isinstance(module, Yolo):
        return module.preprocessing()
    config = getattr(module, "pretrained_cfg", {})
    default = Preprocessing()
    if (inner := hugging_face_model_in(module)) is not None:
        default = image_processors.preprocessing(inner, sets_colours=sets_colours)
    elif not config and (scale := own_scaling(module)) is not None:
        default = default.overridden(mean=0, std=1 / scale)
    if isinstance(module, GraphNetwork):
        default = default.overridden(module.size)
    size = tuple(config.get("input_size", (3, *default.size))[1:])
    mean, std = tuple(config.get("mean", default.mean)), tuple(config.get("std", default.std))
    first = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)
    if (module.channels if isinstance(module, GraphNetwork) else first and first.in_channels) == 1:
        mean, std = (round(sum(mean) / len(mean), 4),), (round(sum(std) / len(std), 4),)
    interpolation = config.get("interpolation", default.interpolation)
    return replace(default, size=size, mean=mean, std=std, interpolation=interpolation)
