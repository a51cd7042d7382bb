"""A finished run, read from its store."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._files import StrPath
from eclad_rapids.errors import InputError, require_range, some_of
from eclad_rapids.options.extraction import ExplainOptions
from eclad_rapids.options.signatures import method_takes_options
from eclad_rapids.runs.examples import dimmed
from eclad_rapids.runs.explanation import Explanation
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store import dense


def open_run(path: StrPath) -> "Run":
    """Open a finished run. No code that the store names is run."""
    return Run(path)


def read_afresh(run: "Run | StrPath") -> StoredRun:
    """Open a run's store again, so that it has any validation or audit that was added meanwhile."""
    if isinstance(run, Run):
        run._stored.store.require_same_run()
        return StoredRun.open(run.path)
    return StoredRun.open(run)


class Run:
    """The concepts of one extraction. `extract` and `open_run` return one."""

    def __init__(self, path: StrPath) -> None:
        self._stored = StoredRun.open(path)

    def __repr__(self) -> str:
        plan = self._stored.plan
        return (
            f"<Run {self.path}: {self._stored.n_concepts} concepts, {plan.n_images} images, "
            f"{plan.n_classes} classes>"
        )

    @property
    def path(self) -> Path:
        return self._stored.store.path

    @property
    def attributes(self) -> dict[str, Any]:
        """The store's attributes, as stores/README.md lists them."""
        return copy.deepcopy(self._stored.store.attributes)

    @property
    def settings(self) -> dict[str, Any]:
        """The options that decided the result."""
        return self._stored.settings

    @property
    def class_names(self) -> list[str]:
        return list(self._stored.plan.class_names)

    @property
    def layers(self) -> list[str]:
        return [layer.name for layer in self._stored.plan.layers]

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the result."""
        return list(self._stored.store.attributes["warnings"])

    @property
    def fallbacks(self) -> list[dict[str, str]]:
        """Where another way took the place of the usual one, each with a `kind` and a `message`."""
        return self.attributes.get("fallbacks", [])

    @property
    def concepts(self) -> pd.DataFrame:
        """One row per concept, the most important first.

        The columns are `importance` (RI), `evidence_for`, `area` and `presence`; then, for each
        class, `area[class]`, `presence[class]`, `sensitivity[class]` and
        `contrastive_sensitivity[class]`. In place of the last two, ACE has `class`, `tcav` and
        `p_value`, and ConceptSHAP has `shapley_value`.
        """
        return self._stored.summary.table()

    @property
    def images(self) -> pd.DataFrame:
        """One row per image: `name`, `class`, the `predicted` output, and `correct`.

        A manifest's other columns follow, as text. One with such a name gets `_manifest` after it.
        Last come `predicted_name`, which compares with `class`, and `confidence`, the prediction's
        probability. If the manifest has such a column, these get `_model` after their names.
        """
        return self._stored.images()

    @property
    def accuracy(self) -> float:
        """The share of images whose class is the highest of all the model's outputs."""
        return self._stored.accuracy

    def read(self, name: str) -> np.ndarray:
        """One of the store's arrays, whole and checked, such as "centroids"."""
        if name not in self._stored.store and name not in self._stored.store.attributes["arrays"]:
            known = some_of(self._stored.store.array_names(), 15)
            raise InputError(f"The run has no array {name!r}. It has {known}.")
        return self._stored.store.read(name)

    def verify(self) -> None:
        """Read every chunk, and raise StoreError if one is missing or damaged."""
        self._stored.store.verify(checksums=True)

    def labels(self) -> Any:
        """Each pixel's concept, as a lazy (image, y, x) dask array."""
        if self._stored.traits.overlapping:
            raise self._method_has_no("labels")
        return dense.lazy(self._stored.store, "labels")

    def masks(self) -> Any:
        """Where each concept is, as a lazy boolean (image, concept, y, x) dask array."""
        regions = dense.lazy(self._stored.store, self._stored.traits.region_array)
        concepts = np.arange(self._stored.n_concepts)[:, None, None]
        return regions[:, None] == concepts if regions.ndim == 3 else regions != 0

    def lads(self) -> Any:
        """The dense LADs, as a lazy (image, y, x, channel) dask array."""
        self._require_descriptors()
        return dense.upsampled(self._stored.store, "lads", self.layers)

    def gradients(self, class_: str | int) -> Any:
        """The dense gradients for a class, by name or position, shaped like `lads()`."""
        self._require_descriptors()
        if not self._stored.plan.stores_gradients:
            raise InputError(
                "This run was scored in forward mode, which computes no gradients. "
                "Extract again with --scoring backward to store them."
            )
        names = self.class_names
        if class_ not in names and class_ not in range(len(names)):
            raise InputError(f"No class {class_!r}. Give one of {some_of(names)}, or its position.")
        position = names.index(class_) if isinstance(class_, str) else int(class_)
        return dense.upsampled(self._stored.store, "gradients", self.layers, position)

    def _method_has_no(self, what: str) -> InputError:
        method = self._stored.plan.settings.method
        return InputError(f"A run of --method {method} has no {what}. Its masks() may overlap.")

    def _require_descriptors(self) -> None:
        if not self._stored.traits.uses_lads:
            raise self._method_has_no("LADs or gradients")
        if not self._stored.plan.stores_lads:
            raise InputError(
                "This run was made with --descriptors recompute, so it holds no LADs or "
                "gradients. Extract again with --descriptors store."
            )

    def examples(self, concept: int, *, attenuation: float = 0.5) -> dict[str, np.ndarray]:
        """A concept's typical images by name, as (y, x, 3) uint8 with the rest dimmed (Eq. 3)."""
        require_range("concept", concept, 0, self._stored.n_concepts - 1)
        require_range("attenuation", attenuation, 0, 1)
        names = self.read("image_name")
        return {
            str(names[image]): dimmed(pixels, masks[concept], attenuation)
            for image, pixels, masks in self._stored.examples().of(concept)
        }

    @method_takes_options(ExplainOptions)
    def explain(self, options: ExplainOptions) -> list[Explanation]:
        """Locate the concepts in new images, and score them there."""
        from eclad_rapids.methods.explain import explain_images, named_images

        named = named_images(options.images, options.pattern)
        return list(explain_images(self._stored, options, named))
