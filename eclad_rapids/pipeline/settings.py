"""The options that decide a run's result."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from eclad_rapids.backend.precision import PRECISIONS
from eclad_rapids.errors import InputError, require_choice, require_range
from eclad_rapids.models.interpolation import MODES
from eclad_rapids.models.network import TARGETS

METHODS = ("eclad", "ace", "conceptshap")
MAX_CONCEPTS = 4096
MAX_CLASSES = 32_768

_COMMON = ("method", "n_concepts", "max_per_class", "seed", "precision")
_OWN = {
    "eclad": (
        *("target", "upsample", "align_corners", "standardize", "focus"),
        *("clusterer", "max_passes", "descriptors", "scoring", "jpeg_decoder"),
    ),
    "ace": ("target",),
    "conceptshap": ("retrain",),
}
_NOT_WITH_FOCUS = ("align_corners", "clusterer", "max_passes")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the option of `extract` with the same name."""

    method: str
    n_concepts: int
    max_per_class: int | None
    seed: int
    target: str = "logit"
    upsample: str = "bilinear"
    align_corners: bool = False
    standardize: bool = False
    focus: bool = False
    clusterer: str = "kmeans"
    max_passes: int = 5
    descriptors: str = "store"
    scoring: str = "auto"
    precision: str = "auto"  # A store holds what ran, which is never auto.
    jpeg_decoder: str = "host"
    retrain: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), np.generic):  # which is not JSON
                object.__setattr__(self, field.name, value.item())

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Settings":
        """Read a store's settings as they are. Today's defaults and limits have no say."""
        stored = {"jpeg_decoder": "host", **stored}  # which is what ran before it was an option
        return cls(**{field.name: stored[field.name] for field in fields(cls)})

    def check(self) -> None:
        """Refuse settings that a new run cannot have."""
        require_choice("--method", self.method, METHODS)
        require_range("--n-concepts", self.n_concepts, 1, MAX_CONCEPTS)
        require_range("--max-per-class", self.max_per_class, 1)
        require_range("--max-passes", self.max_passes, 0)
        require_range("--seed", self.seed, 0)
        require_choice("--upsample", self.upsample, MODES)
        require_choice("--target", self.target, TARGETS)
        require_choice("--clusterer", self.clusterer, ("kmeans", "minibatch"))
        require_choice("--descriptors", self.descriptors, ("store", "recompute"))
        require_choice("--scoring", self.scoring, ("auto", "backward", "forward"))
        require_choice("--precision", self.precision, PRECISIONS)
        require_choice("--jpeg-decoder", self.jpeg_decoder, ("host", "device"))
        if self.align_corners and self.upsample == "nearest":
            raise InputError(
                "--align-corners has no meaning with --upsample nearest. Drop one of the two."
            )
        if self.precision == "bf16" and self.method != "eclad":
            raise InputError(
                f"--precision bf16 is for ECLAD only. Drop it for --method {self.method}."
            )
        used = self.in_use()
        for field in fields(self):
            if field.name not in used and getattr(self, field.name) != field.default:
                mode = "--focus" if field.name in _OWN[self.method] else f"--method {self.method}"
                raise InputError(f"{flag(field.name)} has no effect on {mode}. Drop it.")

    def in_use(self) -> dict[str, Any]:
        """Those that the method reads."""
        names = {*_COMMON, *_OWN[self.method]} - set(_NOT_WITH_FOCUS if self.focus else ())
        return {name: value for name, value in asdict(self).items() if name in names}


def usual_concepts(method: str) -> int:
    """ACE's is the number of clusters for each class."""
    return 25 if method == "ace" else 10


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
