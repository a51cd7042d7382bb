"""What a store remembers of its model, data and software."""

import hashlib
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import nn

from eclad_rapids._version import __version__
from eclad_rapids.models.tracing import Trace
from eclad_rapids.models.weights import ModelCard, fingerprint
from eclad_rapids.options.declaration import flag
from eclad_rapids.sources.source import Source
from eclad_rapids.store.group import Store


@dataclass(frozen=True)
class ModelRecord:
    """Identifies a run's model, by its weights and by its outputs on fixed inputs."""

    name: str
    weights: str | None
    fingerprint: str
    n_outputs: int
    probe_scores: list[float]  # outputs on a fixed pattern, which reveal a change of code
    colour_scores: list[float] | None = None  # the same on a coloured picture
    probe_platform: str | None = None  # the software and CPU kernels, which affect rounding

    @classmethod
    def of(cls, module: nn.Module, card: ModelCard, trace: Trace) -> "ModelRecord":
        return cls(
            name=card.name,
            weights=card.weights,
            fingerprint=fingerprint(module),
            n_outputs=trace.n_outputs,
            probe_scores=trace.scores,
            colour_scores=trace.colour_scores,
            probe_platform=_platform_of(module),
        )

    def changes_from(self, old: "ModelRecord") -> list[str]:
        """Describe how this model differs from `old`. The list is empty if it does not."""
        if self.fingerprint != old.fingerprint:
            return [f"the model's weights differ from the run's ({old.weights or old.name})"]
        rounds_alike = self.probe_platform is not None and self.probe_platform == old.probe_platform
        tolerance = 1e-3 if rounds_alike else 0.02
        alike = (
            self.n_outputs == old.n_outputs
            and _are_close(self.probe_scores, old.probe_scores, tolerance)
            and _are_close(self.colour_scores, old.colour_scores, tolerance)
        )
        return [] if alike else ["the model gives other outputs from the same weights"]


def _platform_of(module: nn.Module) -> str | None:
    """Describe the CPU kernels in use, or return None on a GPU, whose rounding depends on flags."""
    if any(not value.is_cpu for value in module.parameters()):
        return None
    kernels = torch.backends.cpu.get_cpu_capability()
    return f"torch {torch.__version__}, {kernels}, {torch.get_num_threads()} threads"


def _are_close(new: list[float] | None, old: list[float] | None, tolerance: float) -> bool:
    if new is None or old is None:  # The first release recorded no colour scores.
        return True
    return np.allclose(new, old, rtol=0, atol=tolerance * np.abs(old).max())


def package_versions() -> dict[str, str]:
    names = ("torch", "timm", "numpy", "zarr", "scikit-learn", "pillow")
    found = {name: metadata.version(name) for name in names}
    return {"eclad-rapids": __version__, "python": platform.python_version(), **found}


def data_fingerprint(store: Store) -> str:
    """Return a hash of the names and contents of a store's images."""
    sha = hashlib.sha256("\0".join(store.read("image_name").tolist()).encode())
    sha.update(store.read("image_digest").astype("<u8").tobytes())
    return sha.hexdigest()


def boxes_fingerprint(images: Source) -> str | None:
    """Return a hash of the boxes that the labels came from, if they did."""
    if images.annotations is None:
        return None
    sha, by_name = hashlib.sha256(), images.annotations.images
    for name in sorted(by_name):
        sha.update(name.encode() + by_name[name].boxes.tobytes())
    return sha.hexdigest()


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Describe each option whose value has changed. A missing option counts as None."""
    changed = [name for name in {**new, **old} if old.get(name) != new.get(name)]
    return [f"{flag(name)} was {old.get(name)}, now {new.get(name)}" for name in changed]
