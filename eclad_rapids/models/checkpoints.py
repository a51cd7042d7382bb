"""Finding the state dict in a training checkpoint, without running anything that the file names."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, some_of

StateDict = dict[str, torch.Tensor]

_DEFAULT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
_EMA = re.compile(r"(^|[._])ema([._A-Z]|$)|EMA|Ema(?![a-z])")
# These get no placeholder, so a file that names one is refused: no honest checkpoint does.
_HOSTILE = re.compile(r"(builtins\.(eval|exec|open|compile|__import__)|(_?io|subprocess)\..*)")
_SAVE_ALONE = "Save the weights alone, with torch.save(model.state_dict(), path)."


class Placeholder:
    """Stands in for an object saved with the weights, such as a training script's arguments."""

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Any:
        # The weights-only unpickler can add items only to real dicts and lists.
        if "dict" in cls.__name__.lower():
            return OrderedDict()
        return [] if cls.__name__ == "deque" else super().__new__(cls)

    def __setstate__(self, _state: Any) -> None:
        pass


def is_hostile(name: str) -> bool:
    return _HOSTILE.fullmatch(name) is not None


def is_ema(name: str) -> bool:
    """Say whether a key names an exponential moving average of the weights."""
    return _EMA.search(name) is not None


def load_checkpoint(path: Path) -> Any:
    """Load a file's tensors and plain containers. Other objects become empty placeholders."""
    try:
        names = []
        if zipfile.is_zipfile(path):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if any(name.startswith("ultralytics.") for name in names):
            raise InputError(f"{path} is a whole model. Give it as --model, with no --weights.")
        placeholders: list[Any] = [
            (type(name.rpartition(".")[2], (Placeholder,), {}), name)
            for name in names
            if not is_hostile(name)
        ]
        with torch.serialization.safe_globals(placeholders):
            return torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except (
        pickle.PickleError,
        RuntimeError,
        OSError,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
    ) as error:
        raise InputError(
            f"Cannot load {path} as plain weights. It is damaged, or it holds objects "
            f"that cannot be read without running code. {_SAVE_ALONE}"
        ) from error


def state_dict_in(checkpoint: Any, path: Path, key: str | None) -> StateDict:
    """Choose among a checkpoint's state dicts. `key` is the user's choice."""
    found = dict(_state_dicts(checkpoint))
    if not found:
        raise InputError(
            f"{path} holds no state dict. A whole pickled model is not loaded, since it could "
            f"run code. {_SAVE_ALONE}"
        )
    if key:
        return _chosen_by(key, found, path)
    sizes = {name: sum(value.numel() for value in found[name].values()) for name in found}
    large = [name for name in found if 2 * sizes[name] >= max(sizes.values())]
    default = [name for name in found if name and set(name.split(".")) <= set(_DEFAULT_KEYS)]
    default.sort(key=lambda name: _DEFAULT_KEYS.index(name.partition(".")[0]))
    plain = default[:1] or [name for name in large if not is_ema(name)] or large
    if len(plain) > 1:
        raise several_models_error(path, plain)
    (chosen,) = plain
    if key == "":  # `FILE:` asks for the non-EMA weights, where those have no prefix.
        return {name: value for name, value in found[chosen].items() if not is_ema(name)}
    averaged = [
        n for n in large if is_ema(n) and n != chosen and _is_complete(found[n], found[chosen])
    ]
    if averaged:
        announce_ema(path, averaged[0], chosen)
        return found[averaged[0]]
    passed_over = [name for name in checkpoint if is_ema(str(name))] if chosen else []
    if passed_over and not is_ema(chosen):
        log.warning(
            "%s holds EMA entries (%s) that are no whole state dict, so those under %s are used.",
            path,
            some_of(passed_over),
            chosen,
        )
    return found[chosen]


def _chosen_by(key: str, found: dict[str, StateDict], path: Path) -> StateDict:
    """Return the state dict that `key` names, or else the entries that have it as a prefix."""
    if key in found:
        return found[key]
    for name in sorted(found, key=is_ema):
        if inside := under(f"{key}.", found[name]):
            return inside
    prefixes = (name.partition(".")[0] for state in found.values() for name in state)
    known = filter(None, dict.fromkeys([*found, *prefixes]))
    raise InputError(f"{path} has no {key!r}. Choose from {some_of(known, 8)}.")


def _is_complete(averaged: StateDict, plain: StateDict) -> bool:
    """Say whether an average has BatchNorm's statistics too. Some hold the parameters alone."""
    averaged_has_statistics = any(key.endswith("running_var") for key in averaged)
    plain_has_statistics = any(key.endswith("running_var") for key in plain)
    return averaged_has_statistics or not plain_has_statistics


def under(prefix: str, state: StateDict) -> StateDict:
    """Return the entries whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def prefixes_of(name: str, state: StateDict) -> list[str]:
    """List the prefixes under which a state dict holds a key."""
    return [key.removesuffix(name) for key in state if f".{key}".endswith(f".{name}")]


def announce_ema(path: Path, averaged: str, plain: str) -> None:
    log.warning(
        "Using the EMA weights under %s, as timm does. For the others, give --weights %s:%s",
        averaged,
        path,
        plain,
    )


def several_models_error(path: Path, names: list[str]) -> InputError:
    return InputError(
        f"{path} holds the weights of several models: {some_of(names)}. Choose one, as in "
        f"--weights {path}:{names[0]}"
    )


def _state_dicts(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, StateDict]]:
    """Yield each mapping of names to tensors, with the dotted keys that lead to it."""
    if not isinstance(value, Mapping) or depth > 3:
        return
    named = {key: item for key, item in value.items() if isinstance(key, str)}
    if tensors := {key: item for key, item in named.items() if isinstance(item, torch.Tensor)}:
        yield name, tensors
    for key, item in named.items():
        yield from _state_dicts(item, f"{name}.{key}" if name else key, depth + 1)
