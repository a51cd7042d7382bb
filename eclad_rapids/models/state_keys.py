"""Matching a state dict's keys to a model's, whatever the training code wrapped around it."""

import re
from pathlib import Path

import torch
from torch import nn

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.models.checkpoints import (
    StateDict,
    announce_ema,
    is_ema,
    prefixes_of,
    several_models_error,
    under,
)

_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")
_BOOKKEEPING = re.compile(
    r"(^|[._])(loss|criterion|metrics?|total_ops|total_params|n_averaged|num_batches_tracked)([._]|$)"
)


def without_wrapper_prefixes(state: StateDict) -> StateDict:
    """Drop what DataParallel, torch.compile and Lightning put before every key."""
    for prefix in _WRAPPER_PREFIXES:
        if all(key.startswith(prefix) for key in state) and state:
            return without_wrapper_prefixes(under(prefix, state))
    return {key.replace("._orig_mod.", "."): value for key, value in state.items()}


def matched_state(module: nn.Module, state: StateDict, path: Path) -> tuple[StateDict, list[str]]:
    """Return the model's part of a state dict under the model's own names, and any warnings.

    Keys that would have changed what the model computes are kept, for `load_state` to refuse.
    """
    wanted = without_wrapper_prefixes(module.state_dict())
    state = {key.replace("._orig_mod.", "."): value for key, value in state.items()}
    aliases = _aliases(wanted)
    prefix, copies = _best_prefix(list(wanted), next(iter(aliases.values()), []), state, path)
    children = {key.partition(".")[0] for key in wanted}
    children |= {name for name, _ in module.named_children()}
    matched: StateDict = {}
    ignored = []
    for key, value in state.items():
        name = key.removeprefix(prefix)
        is_inside = key.startswith(prefix) and name.partition(".")[0] in children
        is_layer = value.ndim > 1 and value.numel() > 3
        if is_inside and name in wanted:
            matched[name] = value
        elif _BOOKKEEPING.search(key) or not (is_inside or is_layer or _is_bias(key, state)):
            ignored.append(key)
        elif is_inside or not key.startswith(copies):
            # A layer outside the model may have the name of one inside it.
            matched[f"(outer) {key}" if key in wanted else key] = value
    ignored = [key for key in ignored if not key.startswith(copies)]
    if ignored:
        log.info("No part of the model, and so left out of %s: %s", path, some_of(ignored))
    for names in aliases.values():  # A file may keep only one of a tensor's names.
        if saved := [name for name in names if name in matched]:
            matched = dict.fromkeys(names, matched[saved[0]]) | matched
    matched, warnings = _with_replaced_head(wanted, matched)
    if unknown := [key for key in ignored if not _BOOKKEEPING.search(key)]:
        warnings.append(
            f"The model has no place for the checkpoint's {some_of(unknown)}. If training applied "
            "them, as it would a mean or a std, give --mean and --std, or --model file.py:function."
        )
    return matched, warnings


def _aliases(state: StateDict) -> dict[object, list[str]]:
    """Group a state dict's keys by the tensor that they name."""
    found: dict[object, list[str]] = {}
    for key, value in state.items():
        is_stored = isinstance(value, torch.Tensor) and value.numel()
        found.setdefault((value.data_ptr(), value.shape) if is_stored else key, []).append(key)
    return found


def _is_bias(key: str, state: StateDict) -> bool:
    return key.endswith(".bias") and key.removesuffix("bias") + "weight" in state


def _best_prefix(
    wanted: list[str], first: list[str], state: StateDict, path: Path
) -> tuple[str, tuple[str, ...]]:
    """Find the prefix under which most of the keys are, and those of other copies of the model.

    `first` has the names of the model's first tensor.
    """
    prefixes = [prefix for name in first for prefix in prefixes_of(name, state)]
    counts = {prefix: sum(prefix + key in state for key in wanted) for prefix in prefixes}
    best = [prefix for prefix in counts if counts[prefix] == max(counts.values())] or [""]
    averaged = [prefix for prefix in best if is_ema(prefix)]
    plain_names = [prefix.removesuffix(".") for prefix in best if prefix not in averaged]
    if len(plain_names) > 1 or len(averaged) > 1:
        raise several_models_error(path, [prefix.removesuffix(".") for prefix in best])
    if averaged and plain_names:
        announce_ema(path, averaged[0].removesuffix("."), plain_names[0])
    chosen = (averaged or best)[0]
    return chosen, tuple(prefix for prefix in best if prefix != chosen)


def _with_replaced_head(wanted: StateDict, given: StateDict) -> tuple[StateDict, list[str]]:
    """Rename one unknown linear layer to the model's last, if only that is missing and it fits."""
    missing = _missing(wanted, given)
    unknown = [key for key in given if key not in wanted]
    layers = [{key.rpartition(".")[0] for key in keys} for keys in (missing, unknown)]
    if [len(names) for names in layers] != [1, 1] or list(wanted)[-1] not in missing:
        return given, []
    (ours,), (theirs,) = layers
    renamed = {
        key.replace(theirs, ours, 1) if key in unknown else key: v for key, v in given.items()
    }
    new, old = (state.get(f"{ours}.weight") for state in (renamed, wanted))
    if new is None or old is None or new.shape[1:] != old.shape[1:] or old.ndim != 2:
        return given, []
    return renamed, [
        f"The weights' last layer is {theirs}, which was loaded as the model's {ours}. That is "
        "right if only dropout comes before it. Otherwise build the model in a function, and "
        "give --model file.py:function."
    ]


def _missing(wanted: StateDict, given: StateDict) -> list[str]:
    # Old checkpoints lack BatchNorm's step counter, which plays no part in evaluation.
    return [k for k in wanted if k not in given and not k.endswith("num_batches_tracked")]


def misshapen_keys(module: nn.Module, given: StateDict) -> list[str]:
    """Return the keys whose tensors have another shape than the model's."""
    wanted = without_wrapper_prefixes(module.state_dict())
    return [key for key in wanted if key in given and given[key].shape != wanted[key].shape]


def load_state(module: nn.Module, given: StateDict, path: Path, model_name: str) -> None:
    """Load every key of a `matched_state`, or name those that do not fit."""
    own = module.state_dict()
    wanted = without_wrapper_prefixes(own)
    problems = {
        "missing": _missing(wanted, given),
        "unexpected": [key for key in given if key not in wanted],
        "of another shape": misshapen_keys(module, given),
    }
    if any(problems.values()):
        listed = "; ".join(f"{kind}: {some_of(keys, 3)}" for kind, keys in problems.items() if keys)
        raise InputError(
            f"The weights in {path} do not fit {model_name} ({listed}). Give the --model that "
            "they were trained with. If that had layers added or changed, build it in a "
            "function, and give --model file.py:function."
        )
    try:
        module.load_state_dict(dict(zip(own, (wanted | given).values(), strict=True)))
    except RuntimeError as error:
        raise InputError(f"Cannot load {path} into {model_name}: {first_line(error)}.") from error
