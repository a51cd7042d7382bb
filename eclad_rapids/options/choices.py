"""The values that options can take."""

from typing import Literal, get_args

# The registry of methods. Each name is a folder in `eclad_rapids/methods/`.
MethodName = Literal["eclad", "evidence", "ace", "conceptshap"]

DatasetName = Literal["AB", "ABplus", "BigSmall", "CO", "colorGB", "isA"]
DeviceName = Literal["auto", "cpu", "cuda"]
# The registry of tasks. Each name is a file in `eclad_rapids/tasks/`.
TaskName = Literal[
    "classification", "multilabel", "regression", "segmentation", "detection", "embedding"
]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]

NO_METHOD = "none"  # that of `check-data`, which no option offers
METHODS: tuple[str, ...] = get_args(MethodName)
DEVICES: tuple[str, ...] = get_args(DeviceName)
TASKS: tuple[str, ...] = get_args(TaskName)
INTERPOLATIONS: tuple[str, ...] = get_args(Interpolation)

DEFAULT_MIN_CONFIDENCE = 0.5
MAX_CONCEPTS = 4096
MAX_CLASSES = 32_768
WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")  # that `repair` writes
