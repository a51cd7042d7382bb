"""Saving new weights under the old ones' keys, so that any code that loads those loads these."""

import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from eclad_rapids._progress import log, quiet
from eclad_rapids.errors import some_of
from eclad_rapids.models import hugging_face
from eclad_rapids.models.checkpoints import Placeholder, StateDict, is_ema, prefixes_of
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.models.state_keys import matched_state, without_wrapper_prefixes
from eclad_rapids.models.training_record import write_record
from eclad_rapids.models.weights import (
    ModelCard,
    WeightsFile,
    card_metadata,
    is_safetensors,
    write_checkpoint,
)


@dataclass(frozen=True)
class WeightsLayout:
    """Holds an old checkpoint, and which of the model's tensors goes into each of its places."""

    checkpoint: Mapping[str, Any]
    names: dict[str, str]  # the model's name for the tensor at each dotted path
    metadata: dict[str, str]
    key: str | None = None  # that must follow the path to choose the model, as in `FILE:KEY`
    is_converted: bool = False  # whether the names are those of Hugging Face's files

    @classmethod
    def of(cls, source: ModelSource, module: nn.Module, out: Path) -> "WeightsLayout":
        """Read the layout of the weights that `module` was loaded from."""
        is_hugging_face = hugging_face.is_model(module)
        if source.weights is None and is_hugging_face and not isinstance(source.model, nn.Module):
            state = hugging_face.as_saved(module)
            return cls(state, {key: key for key in state}, {"format": "pt"}, is_converted=True)
        if source.weights is None:
            given = source.model if isinstance(source.model, nn.Module) else module
            state = given.state_dict()
            names = dict(zip(state, without_wrapper_prefixes(module.state_dict()), strict=True))
            return cls(state, names, {"format": "pt"})  # transformers asks for that entry.
        file = WeightsFile.read(Path(source.weights))
        with quiet():  # Loading the model has said all this.
            state = saved = file.state()
            if is_hugging_face:
                state = hugging_face.with_current_keys(module, saved)
            matched, _ = matched_state(module, state, file.path)
        if converted := state is not saved and _under_file_keys(module, saved):
            state, matched = saved, converted
        elif state is not saved:
            log.warning("%s will have the keys of today's transformers, and not the old ones.", out)
        is_flat = all(map(torch.is_tensor, file.checkpoint.values()))
        is_whole = state is saved and (is_flat or not is_safetensors(out))
        checkpoint = file.checkpoint if is_whole else state
        if not is_flat and is_safetensors(out):
            log.warning(
                "%s will hold the state dict alone. To keep the rest of %s, end --out in %s.",
                out,
                file.path.name,
                file.path.suffix,
            )
        leaves: dict[str, Any] = {}
        _mapped(leaves.__setitem__, checkpoint)
        if objects := [path for path, value in leaves.items() if isinstance(value, Placeholder)]:
            log.warning("%s will hold None for these objects: %s.", out, some_of(objects))
        names = _names_by_path(leaves, matched)
        return cls(
            checkpoint, names, file.metadata, file.key if is_whole else None, bool(converted)
        )

    def weights(self, path: Path) -> Path:
        """Return what to give `--weights` to load a new file."""
        return path if self.key is None else Path(f"{path}:{self.key}")

    def write(self, out: Path, module: nn.Module, card: ModelCard) -> None:
        """Write a module's weights in place of the old ones, and in their number formats."""
        state = without_wrapper_prefixes(module.state_dict())
        state = hugging_face.as_saved(module) if self.is_converted else state

        def new(path: str, old: Any) -> Any:
            if path in self.names and torch.is_tensor(old):
                return state[self.names[path]].to("cpu", old.dtype)
            return None if isinstance(old, Placeholder) else old

        metadata = self.metadata | card_metadata(card)
        write_checkpoint(out, _mapped(new, self.checkpoint), metadata)
        write_record(out, card.record)


def _under_file_keys(module: nn.Module, saved: StateDict) -> StateDict:
    """Return a checkpoint's tensors by the keys that Hugging Face saves, if it has them all."""
    keys = list(hugging_face.as_saved(module))
    fitting = (p for p in prefixes_of(keys[0], saved) if all(p + key in saved for key in keys))
    return {key: saved[prefix + key] for prefix in list(fitting)[:1] for key in keys}


def _names_by_path(leaves: dict[str, Any], matched: StateDict) -> dict[str, str]:
    """Find the loaded tensors in a checkpoint, and also any copy, moving average or plain twin.

    The user's own code may load any of them, and must not get the old weights.
    """
    by_identity = {id(value): name for name, value in matched.items()}
    names = {path: by_identity[id(v)] for path, v in leaves.items() if id(v) in by_identity}
    shared = os.path.commonprefix([path.split(".")[:-1] for path in names])  # noqa: RUF071
    prefix = "".join(f"{key}." for key in shared)
    inside = {path.removeprefix(prefix): name for path, name in names.items()}
    for other in prefixes_of(next(iter(inside), ""), leaves):
        pairs = ((leaves.get(other + key), matched[name]) for key, name in inside.items())
        is_copy = all(
            torch.is_tensor(theirs) and torch.equal(theirs, ours) for theirs, ours in pairs
        )
        if is_copy or is_ema(other) != is_ema(prefix):
            for key, name in inside.items():
                if getattr(leaves.get(other + key), "shape", None) == matched[name].shape:
                    names[other + key] = name
    return names


def _mapped(function: Callable[[str, Any], Any], value: Any, path: str = "") -> Any:
    """Copy nested containers, with `function(dotted path, leaf)` in place of each leaf."""
    if isinstance(value, Mapping):
        items = {key: _mapped(function, item, f"{path}{key}.") for key, item in value.items()}
        if not isinstance(value, OrderedDict):
            return items
        ordered = OrderedDict(items)
        vars(ordered).update(vars(value))  # A state dict keeps its layers' versions there.
        return ordered
    if isinstance(value, list) or type(value) is tuple:
        return type(value)(_mapped(function, item, f"{path}{i}.") for i, item in enumerate(value))
    return function(path.removesuffix("."), value)
