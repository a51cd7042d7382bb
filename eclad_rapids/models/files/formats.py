"""Telling the format of a model's file, and loading it with the reader of that."""

from importlib import import_module
from pathlib import Path

from torch import nn

from eclad_rapids._remote import as_path, local_file
from eclad_rapids.errors import InputError

_READERS = {".onnx": "onnx_files", ".pt2": "pt2_files", ".pt": "ultralytics_files"}


def is_model_file(name: str) -> bool:
    """Say whether a model's name is that of a file with both its architecture and its weights."""
    return Path(name).suffix.lower() in _READERS and ".py:" not in name


def is_only_data(name: str) -> bool:
    """Say whether a name is of a file that holds no program, which a store may therefore name."""
    return is_model_file(name) and Path(name).suffix.lower() != ".pt2"


def load_model_file(name: str) -> nn.Module:
    if not (path := local_file(name)).is_file():
        raise InputError(f"There is no file {as_path(name)}. Check --model.")
    return import_module(f"{__package__}.{_READERS[path.suffix.lower()]}").load(path)


def refuse_model_file(name: object, command: str) -> None:
    """Refuse a model's file for a command that writes weights."""
    if isinstance(name, str) and is_model_file(name):
        raise InputError(
            f"`eclad {command}` writes weights, and cannot write those of {Path(name).name}. Give "
            "the PyTorch model that the file was made from, with --model and --weights."
        )
