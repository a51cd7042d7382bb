"""Weights files: reading checkpoints safely, and writing ones that describe themselves."""

import hashlib
import json
import pickle
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from eclad_rapids._files import replacing
from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.images.preprocessing import Preprocessing

CARD_ATTRIBUTE = "_eclad_card"
_CARD_KEY = "eclad_rapids"
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")

StateDict = dict[str, torch.Tensor]


@dataclass(frozen=True)
class ModelCard:
    """What is known about a model besides its weights."""

    name: str
    preprocessing: Preprocessing | None = None
    class_names: tuple[str, ...] | None = None
    weights: str | None = None


def write_weights(path: Path, module: nn.Module, card: ModelCard) -> None:
    state = {
        key: value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, value in module.state_dict().items()
    }
    fields = {name: value for name, value in asdict(card).items() if name != "weights"}
    with replacing(path) as partial:
        partial.write_bytes(save(state, metadata={_CARD_KEY: json.dumps(fields)}))


def read_weights(path: Path) -> tuple[StateDict, ModelCard | None]:
    if not path.is_file():
        raise InputError(f"There is no weights file {path}. Check the path given to --weights.")
    try:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, OSError, EOFError) as error:
        raise InputError(
            f"Cannot load {path} as plain weights. It is damaged, or it holds pickled objects such "
            "as a whole model, which could run code. Save the weights alone, with "
            "torch.save(model.state_dict(), path)."
        ) from error
    return _state_dict_in(checkpoint, path), None


def _read_safetensors(path: Path) -> tuple[StateDict, ModelCard | None]:
    with safe_open(path, framework="pt") as file:
        state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        text = (file.metadata() or {}).get(_CARD_KEY)
    if text is None:
        return state, None
    fields = json.loads(text)
    preprocessing = Preprocessing.from_json(fields["preprocessing"])
    return state, ModelCard(fields["name"], preprocessing, tuple(fields["class_names"]))


def _state_dict_in(checkpoint: Any, path: Path) -> StateDict:
    if isinstance(checkpoint, Mapping):
        for key in _WRAPPER_KEYS:
            if isinstance(checkpoint.get(key), Mapping):
                return _state_dict_in(checkpoint[key], path)
        if checkpoint and all(isinstance(value, torch.Tensor) for value in checkpoint.values()):
            return dict(checkpoint)
    raise InputError(
        f"{path} holds no state dict, neither at its top nor under {some_of(_WRAPPER_KEYS)}. "
        "Save one with torch.save(model.state_dict(), path)."
    )


def without_wrapper_prefixes(state: StateDict) -> StateDict:
    """Drop what DataParallel, torch.compile and Lightning put before every key."""
    for prefix in _WRAPPER_PREFIXES:
        if all(key.startswith(prefix) for key in state) and state:
            return without_wrapper_prefixes({k.removeprefix(prefix): v for k, v in state.items()})
    return state


def load_state(module: nn.Module, state: StateDict, path: Path, model_name: str) -> None:
    """Load every key, or name those that do not fit."""
    own = module.state_dict()
    given, wanted = without_wrapper_prefixes(state), without_wrapper_prefixes(own)
    # Old checkpoints lack BatchNorm's step counter, which plays no part in evaluation.
    missing = [k for k in wanted if k not in given and not k.endswith("num_batches_tracked")]
    problems = {
        "missing": missing,
        "unexpected": [key for key in given if key not in wanted],
        "of another shape": [k for k in wanted if k in given and given[k].shape != wanted[k].shape],
    }
    if any(problems.values()):
        listed = "; ".join(f"{kind}: {some_of(keys, 3)}" for kind, keys in problems.items() if keys)
        raise InputError(
            f"The weights in {path} do not fit {model_name} ({listed}). "
            "Give the --model that they were trained with."
        )
    try:
        module.load_state_dict(dict(zip(own, (wanted | given).values(), strict=True)))
    except RuntimeError as error:
        raise InputError(f"Cannot load {path} into {model_name}: {first_line(error)}.") from error


def require_finite_weights(module: nn.Module) -> None:
    # Buffers may hold infinities on purpose, as attention masks do.
    found = [name for name, value in module.named_parameters() if not value.sum().isfinite()]
    if found := found + [name for name, value in module.named_buffers() if value.isnan().any()]:
        raise InputError(
            f"The model has NaN or infinite weights in {some_of(found, 3)}. "
            "Its training probably diverged: use an earlier checkpoint."
        )


def fingerprint(module: nn.Module) -> str:
    """SHA-256 over the names and values of the weights, whatever their device or layout."""
    sha = hashlib.sha256()
    for key, value in module.state_dict().items():
        if isinstance(value, torch.Tensor) and not key.endswith("num_batches_tracked"):
            sha.update(key.encode())
            flat = value.detach().cpu().reshape(-1).contiguous()
            sha.update(flat.view(torch.uint8).numpy().data)
    return sha.hexdigest()
