"""Ultralytics' `.pt` files, which are pickles. Only its own and PyTorch's layers are let in."""

import os
import pickle
import re
import zipfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch
from uuid import uuid4

import numpy as np
import torch
from PIL import Image
from torch import nn

from eclad_rapids.errors import InputError, first_line, missing_extra, some_of
from eclad_rapids.models.checkpoints import Placeholder, is_hostile
from eclad_rapids.models.files import yolo

_HOMES_OF_LAYERS = re.compile(r"torch\.nn\.modules\.\w+|ultralytics\.nn\.(modules(\.\w+)?|tasks)")
_OLD_NAMES = {
    "ultralytics.nn.modules.block.Silence": "torch.nn.modules.linear.Identity",
    "ultralytics.nn.tasks.YOLOv10DetectionModel": "ultralytics.nn.tasks.DetectionModel",
}
_MODELS = {
    "DetectionModel": "detect",
    "SegmentationModel": "segment",
    "ClassificationModel": "classify",
}


def load(path: Path) -> nn.Module:
    try:
        names = (
            torch.serialization.get_unsafe_globals_in_checkpoint(path)
            if zipfile.is_zipfile(path)
            else []
        )
    except (ValueError, RuntimeError, pickle.PickleError):
        names = []
    if not any(name.startswith("ultralytics.") for name in names):
        raise InputError(
            f"{path} is no model of Ultralytics, and --model names an architecture. Give the file "
            "as --weights, with a --model such as resnet18 or file.py:function."
        )
    if hostile := list(filter(is_hostile, names)):
        raise InputError(
            f"{path} would run {some_of(hostile)}, and so is not loaded. Do not use it."
        )
    _import_library()
    try:
        with torch.serialization.safe_globals(list(_allowed(names))):
            checkpoint = torch.load(path, "cpu", weights_only=True)
        network = checkpoint.get("ema") or checkpoint["model"]
        foreign = [type(x).__name__ for x in network.modules() if not isinstance(x, nn.Module)]
    except (pickle.PickleError, RuntimeError, AttributeError, LookupError, TypeError) as error:
        raise InputError(
            f"Cannot load {path} with only Ultralytics' and PyTorch's layers: {first_line(error)}. "
            "Export it to ONNX, and give that."
        ) from error
    if foreign:
        raise InputError(f"{path} has the unknown layer {some_of(foreign)}. Export it to ONNX.")
    kind = type(network).__name__
    size = checkpoint.get("train_args", {}).get("imgsz", 224 if kind.startswith("Class") else 640)
    for name in ("args", "criterion", "transforms"):  # These are placeholders.
        vars(network).pop(name, None)
    is_decoded = bool(getattr(network.model[-1], "end2end", False))
    task, stride = _MODELS.get(kind, kind), int(max(network.stride))
    known = network.names if isinstance(network.names, dict) else dict(enumerate(network.names))
    return yolo.wrapped(network.float(), task, known, size, stride, is_decoded)


def _import_library() -> None:
    """Import Ultralytics, without its use of the network or its changes to other libraries."""
    opener, saver = Image.open, torch.save
    with (
        patch.dict(os.environ, YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false"),
        np.printoptions(),
    ):
        try:
            import_module("ultralytics.nn.tasks")
        except ModuleNotFoundError as error:
            raise missing_extra("ultralytics", "A model of Ultralytics") from error
        except ImportError as error:  # Its OpenCV needs the system's libGL.
            raise InputError(
                f"Ultralytics cannot start: {first_line(error)}. Install that."
            ) from error
        finally:
            Image.open, torch.save = opener, saver


def _allowed(names: list[str]) -> Iterator[tuple[Any, str]]:
    """Yield what each name in a pickle may stand for: a layer, or else an empty placeholder."""
    for name in names:
        home, _, own = _OLD_NAMES.get(name, name).rpartition(".")
        if name == "builtins.getattr":
            yield _forward_of, name
        elif _HOMES_OF_LAYERS.fullmatch(home) and (layer := _layer_class(home, own)):
            yield _without_constructor(layer), name
            yield layer, f"unnamed.{uuid4().hex}"  # Its instances may be filled in.
        else:
            yield type(own, (Placeholder,), {}), name


def _without_constructor(layer: type) -> type:
    """Return a class that makes only empty layers. The library's constructors evaluate text."""
    return type(layer.__name__, (layer,), {"__new__": lambda *_, **__: object.__new__(layer)})


def _layer_class(home: str, name: str) -> type | None:
    try:
        found = getattr(import_module(home), name, None)
    except ImportError:
        return None
    return found if isinstance(found, type) and issubclass(found, nn.Module) else None


def _forward_of(owner: Any, name: str) -> Any:
    """Stand in for getattr, by which some heads keep a layer's `forward`."""
    kind = owner if isinstance(owner, type) else type(owner)
    is_method = issubclass(kind, nn.Module) and name in ("forward", "forward_fuse")
    return getattr(owner, name) if is_method else None
