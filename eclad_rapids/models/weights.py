"""Weights files: reading checkpoints safely, and writing ones that describe themselves."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from eclad_rapids._files import replacing
from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.models.checkpoints import StateDict, load_checkpoint, state_dict_in

CARD_ATTRIBUTE = "_eclad_card"
_CARD_KEY = "eclad_rapids"


@dataclass(frozen=True)
class ModelCard:
    """Holds what is known about a model besides its weights."""

    name: str
    preprocessing: Preprocessing | None = None
    class_names: tuple[str, ...] | None = None
    weights: str | None = None
    warnings: tuple[str, ...] = ()  # about what had to be assumed in order to load it
    trained_on: tuple[int, ...] | None = None  # the digests of the training images, if known


def write_weights(path: Path, module: nn.Module, card: ModelCard) -> None:
    """Write a safetensors file with what its card says about the model as metadata."""
    state = {
        key: value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, value in module.state_dict().items()
    }
    kept = ("name", "preprocessing", "class_names", "trained_on")
    fields = {name: value for name, value in asdict(card).items() if name in kept}
    with replacing(path) as partial:
        partial.write_bytes(save(state, metadata={_CARD_KEY: json.dumps(fields)}))


def read_weights(path: Path, *, prefers_ema: bool = True) -> tuple[StateDict, ModelCard | None]:
    """Read a file's state dict. `FILE:KEY` chooses one of several, by its key or its prefix."""
    file, key = path, None
    if not path.exists() and ":" in path.name:
        name, _, key = path.name.rpartition(":")
        file = path.with_name(name or path.name)
    if not file.is_file():
        problem = f"{file} is a folder" if file.is_dir() else f"There is no weights file {file}"
        raise InputError(f"{problem}. Give the file's own path to --weights.")
    if file.suffix.lower() == ".safetensors":
        checkpoint, card = _read_safetensors(file)
    else:
        checkpoint, card = load_checkpoint(file), None
    return state_dict_in(checkpoint, file, key, prefers_ema=prefers_ema), card


def _read_safetensors(path: Path) -> tuple[StateDict, ModelCard | None]:
    try:
        with safe_open(path, framework="pt") as file:
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            text = (file.metadata() or {}).get(_CARD_KEY)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"Cannot load {path} as plain weights: {first_line(error)}. It is damaged, or no "
            "safetensors file. Copy it again, or save it with torch.save(model.state_dict(), path)."
        ) from error
    if text is None:
        return state, None
    fields = json.loads(text)
    preprocessing = Preprocessing.from_json(fields["preprocessing"])
    class_names, digests = tuple(fields["class_names"]), fields.get("trained_on")
    trained_on = None if digests is None else tuple(digests)
    return state, ModelCard(fields["name"], preprocessing, class_names, trained_on=trained_on)


def require_finite_weights(module: nn.Module) -> None:
    # Buffers may hold infinities on purpose, as attention masks do.
    found = [name for name, value in module.named_parameters() if not value.sum().isfinite()]
    found += [name for name, value in module.named_buffers() if value.isnan().any()]
    if found:
        raise InputError(
            f"The model has NaN or infinite weights in {some_of(found, 3)}. "
            "Its training probably diverged: use an earlier checkpoint."
        )


def fingerprint(module: nn.Module) -> str:
    """Return the SHA-256 of the weights' names and values, whatever their device or layout."""
    sha = hashlib.sha256()
    for key, value in module.state_dict().items():
        if isinstance(value, torch.Tensor) and not key.endswith("num_batches_tracked"):
            sha.update(key.encode())
            flat = value.detach().cpu().reshape(-1).contiguous()
            sha.update(flat.view(torch.uint8).numpy().data)
    return sha.hexdigest()
