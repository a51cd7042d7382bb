"""A finished run, read from its store."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from eclad_rapids._files import StrPath
from eclad_rapids.errors import InputError, require_range, some_of
from eclad_rapids.images.transforms import Transform
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.runs.examples import Examples, dimmed
from eclad_rapids.runs.explanation import Explanation
from eclad_rapids.runs.regions import region_array
from eclad_rapids.runs.summary import Summary, class_positions
from eclad_rapids.store import dense
from eclad_rapids.store.columns import read_columns
from eclad_rapids.store.group import Store


def open_run(path: StrPath) -> "Run":
    """Open a finished run. No code that the store names is run."""
    return Run(path)


def as_run(run: "Run | StrPath") -> "Run":
    """Open a run afresh, so that it has any validation or audit that was added meanwhile."""
    if isinstance(run, Run):
        run._store.require_same_run()
    return Run(run.path if isinstance(run, Run) else run)


class Run:
    """The concepts of one extraction. `extract` and `open_run` return one."""

    def __init__(self, path: StrPath) -> None:
        self._store = Store.open_finished(Path(path).absolute())
        with self._store.parsing_attributes():
            self._plan = Plan.from_attributes(self._store.attributes)

    def __repr__(self) -> str:
        plan = self._plan
        return (
            f"<Run {self.path}: {len(self.concepts)} concepts, {plan.n_images} images, "
            f"{plan.n_classes} classes>"
        )

    @property
    def path(self) -> Path:
        return self._store.path

    @property
    def attributes(self) -> dict[str, Any]:
        """The store's attributes, as stores/README.md lists them."""
        return copy.deepcopy(self._store.attributes)

    @property
    def settings(self) -> dict[str, Any]:
        """The options that decided the result."""
        plan = self._plan
        return plan.settings.in_use() | plan.preprocessing.in_use() | {"layers": self.layers}

    @property
    def class_names(self) -> list[str]:
        return list(self._plan.class_names)

    @property
    def layers(self) -> list[str]:
        return [layer.name for layer in self._plan.layers]

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the result."""
        return list(self._store.attributes["warnings"])

    @property
    def fallbacks(self) -> list[dict[str, str]]:
        """Where another way took the place of the usual one, each with a `kind` and a `message`."""
        return self.attributes.get("fallbacks", [])

    @cached_property
    def _summary(self) -> Summary:
        return Summary.read(self._store, self._plan)

    @property
    def concepts(self) -> pd.DataFrame:
        """One row per concept, the most important first.

        The columns are `importance` (RI), `evidence_for`, `area` and `presence`; then, for each
        class, `area[class]`, `presence[class]`, `sensitivity[class]` and
        `contrastive_sensitivity[class]`. In place of the last two, ACE has `class`, `tcav` and
        `p_value`, and ConceptSHAP has `shapley_value`.
        """
        return self._summary.table(self._plan.class_names)

    @property
    def images(self) -> pd.DataFrame:
        """One row per image: `name`, `class`, the `predicted` output, and `correct`.

        A manifest's other columns follow, as text. One with such a name gets `_manifest` after it.
        Last come `predicted_name`, which compares with `class`, and `confidence`, the prediction's
        probability. If the manifest has such a column, these get `_model` after their names.
        """
        predicted = self.read("predicted_class")
        columns = {
            "name": self.read("image_name").tolist(),
            "class": np.array(self.class_names, object)[class_positions(self._store, self._plan)],
            "predicted": predicted,
            "correct": predicted == self.read("image_class"),
        }
        kept = read_columns(self._store).rename(columns={n: f"{n}_manifest" for n in columns})
        has_confidence = "confidence" in self._store.attributes["arrays"]
        added = {
            "predicted_name": [self._plan.output_name(output) for output in predicted.tolist()],
            "confidence": self.read("confidence") if has_confidence else np.nan,
        }
        added = {f"{name}_model" if name in kept else name: added[name] for name in added}
        return pd.DataFrame(columns | dict(kept.items()) | added).rename_axis("image")

    def _manifest_column(self, title: str, option: str) -> pd.Series:
        if title not in (table := read_columns(self._store)):
            has = f"It has {some_of(table, 20)}" if len(table) else "Extract from a manifest CSV"
            raise InputError(
                f"{option} takes a manifest's column, and the run has no {title!r}. {has}."
            )
        return table[title]

    @property
    def accuracy(self) -> float:
        """The share of images whose class is the highest of all the model's outputs."""
        return float((self.read("predicted_class") == self.read("image_class")).mean())

    def read(self, name: str) -> np.ndarray:
        """One of the store's arrays, whole and checked, such as "centroids"."""
        if name not in self._store and name not in self._store.attributes["arrays"]:
            known = some_of(self._store.array_names(), 15)
            raise InputError(f"The run has no array {name!r}. It has {known}.")
        return self._store.read(name)

    def verify(self) -> None:
        """Read every chunk, and raise StoreError if one is missing or damaged."""
        self._store.verify(checksums=True)

    def labels(self) -> Any:
        """Each pixel's concept, as a lazy (image, y, x) dask array."""
        self._require_eclad("labels")
        return dense.lazy(self._store, "labels")

    def masks(self) -> Any:
        """Where each concept is, as a lazy boolean (image, concept, y, x) dask array."""
        regions = dense.lazy(self._store, region_array(self._store))
        concepts = np.arange(len(self._summary.importance))[:, None, None]
        return regions[:, None] == concepts if regions.ndim == 3 else regions != 0

    def lads(self) -> Any:
        """The dense LADs, as a lazy (image, y, x, channel) dask array."""
        self._require_descriptors()
        return dense.upsampled(self._store, "lads", self.layers)

    def gradients(self, class_: str | int) -> Any:
        """The dense gradients for a class, by name or position, shaped like `lads()`."""
        self._require_descriptors()
        if not self._plan.stores_gradients:
            raise InputError(
                "This run was scored in forward mode, which computes no gradients. "
                "Extract again with --scoring backward to store them."
            )
        names = self.class_names
        if class_ not in names and class_ not in range(len(names)):
            raise InputError(f"No class {class_!r}. Give one of {some_of(names)}, or its position.")
        position = names.index(class_) if isinstance(class_, str) else int(class_)
        return dense.upsampled(self._store, "gradients", self.layers, position)

    def _require_eclad(self, what: str) -> None:
        if (method := self._plan.settings.method) != "eclad":
            raise InputError(f"A run of --method {method} has no {what}. Its masks() may overlap.")

    def _require_descriptors(self) -> None:
        self._require_eclad("LADs or gradients")
        if not self._plan.stores_lads:
            raise InputError(
                "This run was made with --descriptors recompute, so it holds no LADs or "
                "gradients. Extract again with --descriptors store."
            )

    def examples(self, concept: int, *, attenuation: float = 0.5) -> dict[str, np.ndarray]:
        """A concept's typical images by name, as (y, x, 3) uint8 with the rest dimmed (Eq. 3)."""
        require_range("concept", concept, 0, len(self._summary.importance) - 1)
        require_range("attenuation", attenuation, 0, 1)
        names = self.read("image_name")
        return {
            str(names[image]): dimmed(pixels, masks[concept], attenuation)
            for image, pixels, masks in Examples(self._store).of(concept)
        }

    def explain(
        self,
        model: nn.Module | str | None,
        images: Any,
        *,
        weights: StrPath | None = None,
        pattern: str | None = None,
        transform: Transform | None = None,
        novel_beyond: float = 1.25,
        device: str = "auto",
        batch_size: int | None = None,
    ) -> list[Explanation]:
        """Locate the concepts in new images, and score them there.

        `model` must be the run's. With None, a named model is rebuilt from the store's record.
        `images` is a file, a folder, a manifest, a PIL image, a uint8 array or a tensor, or a list
        of those. A float tensor is taken as the model's input, already normalised. A run that was
        made with a `transform`, or from a Dataset's tensors, needs that transform for other images.
        A pixel is novel at over `novel_beyond` times its nearest concept's radius.
        """
        from eclad_rapids.methods.explain import named_images

        source, named = ModelSource(model, weights), named_images(images, pattern)
        return list(self._explanations(source, named, novel_beyond, device, batch_size, transform))

    def _explanations(
        self,
        source: ModelSource,
        named: Sequence[tuple[str, Any]],
        novel_beyond: float,
        device: str,
        batch_size: int | None,
        transform: Transform | None = None,
    ) -> Iterator[Explanation]:
        from eclad_rapids.methods.explain import explain_images

        return explain_images(
            self._store, self._plan, source, named, transform, novel_beyond, device, batch_size
        )
