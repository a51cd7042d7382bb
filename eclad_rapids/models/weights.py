"""Weights files: reading checkpoints safely, and writing ones that describe themselves."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from eclad_rapids._files import replacing
from eclad_rapids._remote import local_file
from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.models.checkpoints import StateDict, load_checkpoint, state_dict_in
from eclad_rapids.models.training_record import TrainingRecord, read_record
from eclad_rapids.sources.preprocessing import Preprocessing

CARD_ATTRIBUTE = "_eclad_card"
_CARD_KEY, _REPAIRS_KEY = "eclad_rapids", "eclad_repairs"
_DIGESTS, _PROVEN = "trained_on", ("repaired", "unused")
# A PyTorch checkpoint has no metadata, and one more key would break `load_state_dict`.
_METADATA_ATTRIBUTE = "eclad_metadata"


@dataclass(frozen=True)
class ModelCard:
    """Holds what is known about a model besides its weights."""

    name: str
    preprocessing: Preprocessing | None = None
    class_names: tuple[str, ...] | None = None
    weights: str | None = None
    warnings: tuple[str, ...] = ()  # about what had to be assumed in order to load it
    record: TrainingRecord = field(default_factory=TrainingRecord)  # never put into the weights
    repairs: tuple[dict[str, Any], ...] = ()  # what `repair` has done to the weights, in order

    @property
    def is_trained_here(self) -> bool:
        """Whether it knows both the preprocessing and the classes, as weights from `train` do."""
        return self.preprocessing is not None and self.class_names is not None


def card_metadata(card: ModelCard) -> dict[str, str]:
    """Return what a weights file records of a card."""
    metadata = {_REPAIRS_KEY: json.dumps(card.repairs)} if card.repairs else {}
    if card.is_trained_here:
        kept = ("name", "preprocessing", "class_names")
        if card.name.rpartition(":")[0].endswith(".py") or Path(card.name).is_absolute():
            card = replace(card, name=Path(card.name).name)  # Paths name users.
        metadata[_CARD_KEY] = json.dumps({k: v for k, v in asdict(card).items() if k in kept})
    return metadata


def is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def write_weights(path: Path, module: nn.Module, card: ModelCard) -> None:
    """Write a module's weights, with what its card says about the model as metadata."""
    write_checkpoint(path, module.state_dict(), card_metadata(card))


def write_checkpoint(path: Path, checkpoint: Mapping[str, Any], metadata: dict[str, str]) -> None:
    """Write tensors as safetensors, or tensors in plain containers as a PyTorch checkpoint."""
    with replacing(path) as partial:
        if is_safetensors(path):
            state = {
                key: value.detach().cpu().clone(memory_format=torch.contiguous_format)
                for key, value in checkpoint.items()
            }
            partial.write_bytes(save(state, metadata=metadata))
        else:
            described = OrderedDict(checkpoint)
            attributes = getattr(checkpoint, "__dict__", {}) | {_METADATA_ATTRIBUTE: metadata}
            vars(described).update(attributes)
            with partial.open("wb") as file:
                torch.save(described, file)


class WeightsFile(NamedTuple):
    """Holds all that a weights file contains."""

    path: Path
    key: str | None  # from `FILE:KEY`, which chooses one of several state dicts
    checkpoint: Any
    metadata: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "WeightsFile":
        file, key = local_file(path), None
        if not file.exists() and ":" in path.name:
            name, _, key = path.name.rpartition(":")
            file = local_file(path.with_name(name or path.name))
        if not file.is_file():
            problem = f"{file} is a folder" if file.is_dir() else f"There is no weights file {file}"
            raise InputError(f"{problem}. Give the file's own path to --weights.")
        if is_safetensors(file):
            return cls(file, key, *_read_safetensors(file))
        checkpoint = load_checkpoint(file)
        return cls(file, key, checkpoint, getattr(checkpoint, _METADATA_ATTRIBUTE, {}))

    def state(self) -> StateDict:
        return state_dict_in(self.checkpoint, self.path, self.key)

    @property
    def card(self) -> ModelCard | None:
        """What `train` has recorded, if it wrote these weights or their original."""
        if _CARD_KEY not in self.metadata:
            return None
        fields = json.loads(self.metadata[_CARD_KEY])
        preprocessing = Preprocessing.from_json(fields["preprocessing"])
        return ModelCard(fields["name"], preprocessing, tuple(fields["class_names"]))

    @property
    def repairs(self) -> tuple[dict[str, Any], ...]:
        return tuple({k: v for k, v in each.items() if k != _DIGESTS} for each in self._repairs)

    @property
    def _repairs(self) -> list[dict[str, Any]]:
        return json.loads(self.metadata.get(_REPAIRS_KEY, "[]"))

    @property
    def record(self) -> TrainingRecord:
        """The record beside the file, or else the one that earlier releases put into it."""
        digests = json.loads(self.metadata.get(_CARD_KEY, "{}")).get(_DIGESTS)
        repaired_on = tuple(digest for each in self._repairs for digest in each.get(_DIGESTS, ()))
        return read_record(self.path) or TrainingRecord(digests and tuple(digests), repaired_on)

    def warnings(self) -> list[str]:
        """Warn if the weights are from a repair that has not passed its proof."""
        outcome = self.repairs[-1]["outcome"] if self.repairs else _PROVEN[0]
        state = "was never tested" if outcome is None else f"has failed, as “{outcome}”"
        text = f"The weights are from a repair that {state}. Do not use them as a repaired model."
        return [] if outcome in _PROVEN else [text]


def _read_safetensors(path: Path) -> tuple[StateDict, dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            return state, file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"Cannot load {path} as plain weights: {first_line(error)}. It is damaged, or no "
            "safetensors file. Copy it again, or save it with torch.save(model.state_dict(), path)."
        ) from error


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
