"""The options that decide a run's result."""

from dataclasses import dataclass

from eclad_rapids.errors import InputError, require_choice, require_range
from eclad_rapids.models.interpolation import MODES
from eclad_rapids.models.network import TARGETS

METHODS = ("eclad",)
MAX_CONCEPTS = 4096
MAX_CLASSES = 32_768


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the option of `extract` with the same name."""

    n_concepts: int
    max_per_class: int | None
    upsample: str
    align_corners: bool
    target: str
    standardize: bool
    clusterer: str
    max_passes: int
    descriptors: str
    scoring: str
    seed: int

    def __post_init__(self) -> None:
        require_range("--n-concepts", self.n_concepts, 1, MAX_CONCEPTS)
        require_range("--max-per-class", self.max_per_class, 1)
        require_range("--max-passes", self.max_passes, 0)
        require_range("--seed", self.seed, 0)
        require_choice("--upsample", self.upsample, MODES)
        require_choice("--target", self.target, TARGETS)
        require_choice("--clusterer", self.clusterer, ("kmeans", "minibatch"))
        require_choice("--descriptors", self.descriptors, ("store", "recompute"))
        require_choice("--scoring", self.scoring, ("auto", "backward", "forward"))
        if self.align_corners and self.upsample == "nearest":
            raise InputError(
                "--align-corners has no meaning with --upsample nearest. Drop one of the two."
            )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
