"""What the rest of the package needs to know about a method, without importing PyTorch.

Each method has its `TRAITS` in `methods/<name>/traits.py`. Code outside that folder asks the
traits, and never compares a method's name.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from eclad_rapids.errors import StoreError
from eclad_rapids.options.choices import METHODS, NO_METHOD
from eclad_rapids.store.group import Store

if TYPE_CHECKING:
    from eclad_rapids.pipeline.plan import Plan


class ConceptScores(NamedTuple):
    """Holds what a method has measured about its concepts, besides their importance."""

    support: np.ndarray  # (concept, class): how far it speaks for the class; 0 if that is unknown
    columns: dict[str, np.ndarray]  # for `Run.concepts`, each per concept or (concept, class)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Describes one method."""

    title: str
    importance_note: str
    """A sentence for the report on how to read the importances."""
    read_scores: Callable[[Store, Sequence[str], np.ndarray], ConceptScores]
    """Takes the store, the classes' names, and how often each concept is present in each class."""
    facts: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda _attributes: {}
    """Picks the store's attributes that the report lists among the settings."""

    options: tuple[str, ...] = ()
    """The method-specific options that it reads."""
    unused_with: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a flag among its options, the other options that the flag switches off."""
    default_concepts: int = 10
    """How many concepts it finds by default. 0 means that it chooses the number from the data."""
    supports_bf16: bool = False
    takes_any_task: bool = False
    """Whether it explains other models than classifiers, and images without labels."""

    concepts_per_class: bool = False
    """Whether `n_concepts` is the number for each class, not the total."""
    overlapping: bool = True
    """Whether a pixel can have several concepts. The store then holds `masks`, not `labels`."""
    present_from: float = 0.001
    """The share of an image that a concept must cover to count as present there."""
    uses_lads: bool = False
    """Whether it clusters a sample of LADs, caches them between passes, and can store them."""
    has_sensitivities: bool = False
    """Whether the store holds `sensitivity_sum`."""
    has_evidence_maps: bool = False
    """Whether the store holds each image's `evidence`, and the `regions/` that it was cut into."""
    marks_novelty: bool = False
    """Whether `explain` marks the pixels that are unlike anything in the run's images."""
    measures_accuracy: bool = False
    """Whether importance is a share in the accuracy, and so speaks for no class."""

    block_scale: int = 1
    """How many times the usual number of images a block holds."""
    captured: tuple[str, ...] = ()
    """The arrays of its own that the capture stage fills block by block."""
    captured_bytes: Callable[["Plan"], int] = lambda _plan: 0
    """Estimates the disk that those take for one image."""
    stages: Mapping[str, tuple[str, ...]]
    """Its stages besides the capture, in order, each with the arrays that it fills by block."""
    files_per_class: int = 0
    """How many files and folders its journal needs for each class."""

    @property
    def locates_evidence(self) -> bool:
        """Whether an audit can say how much of an image's evidence lies in each place."""
        return self.has_sensitivities or self.has_evidence_maps

    @property
    def region_array(self) -> str:
        """The name of the store's array that says where the concepts are."""
        return "masks" if self.overlapping else "labels"


def import_from_method(method: str, module: str) -> ModuleType:
    """Import one of a method's modules. A store can name a method, but never choose other code."""
    if method not in (*METHODS, NO_METHOD):
        raise StoreError(f"This eclad-rapids has no method {method!r}. Install a newer release.")
    return import_module(f"eclad_rapids.methods.{method}.{module}")


def traits_of(method: str) -> Traits:
    return import_from_method(method, "traits").TRAITS
