"""The package's internal reader of a run's store. `Run` wraps it for users."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from eclad_rapids._files import StrPath
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.pipeline.settings import settings_in_use
from eclad_rapids.runs.examples import Examples
from eclad_rapids.runs.schema import read_plan
from eclad_rapids.runs.summary import Summary, is_present
from eclad_rapids.store.columns import read_columns
from eclad_rapids.store.group import Store


class StoredRun:
    """Reads a run's plan, concepts and images from its store."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.plan = read_plan(store)
        self.traits = self.plan.traits

    @classmethod
    def open(cls, path: StrPath) -> "StoredRun":
        """Open a finished run."""
        return cls(Store.open_finished(Path(path).absolute()))

    @property
    def path(self) -> Path:
        return self.store.path

    @property
    def attributes(self) -> dict[str, Any]:
        return self.store.attributes

    @property
    def settings(self) -> dict[str, Any]:
        """The options that decided the result."""
        layers = {"layers": [layer.name for layer in self.plan.layers]}
        return settings_in_use(self.plan.settings) | self.plan.preprocessing.in_use() | layers

    @cached_property
    def n_concepts(self) -> int:
        """How many concepts the run has, which may differ from the number that was asked for."""
        return int(self.store.array("relative_importance").shape[0])

    @property
    def accuracy(self) -> float:
        return float((self.store.read("predicted_class") == self.store.read("image_class")).mean())

    def classes(self) -> np.ndarray:
        """Return each image's position along the `class` axis."""
        return self.plan.class_positions(self.store.read("image_class"))

    def groups(self) -> sparse.csr_array:
        """Return a sparse (image, class) matrix with a one at each image's class."""
        n_images = self.plan.n_images
        shape = (n_images, self.plan.n_classes)
        return sparse.csr_array((np.ones(n_images), (np.arange(n_images), self.classes())), shape)

    def regions(self, rows: slice) -> np.ndarray:
        """Return the labels or the masks of some images, whichever the method has."""
        return self.store.read(self.traits.region_array, rows)

    @cached_property
    def summary(self) -> Summary:
        counts = self.store.read("pixel_count")
        groups = self.groups()
        class_sizes = groups.sum(axis=0)

        def class_means(values: np.ndarray) -> np.ndarray:
            return (groups.T @ values).T / class_sizes

        presence = class_means(is_present(counts, self.plan))
        support, columns = self.traits.read_scores(self.store, self.plan.class_names, presence)
        return Summary(
            traits=self.traits,
            class_names=self.plan.class_names,
            class_sizes=class_sizes,
            importance=self.store.read("relative_importance"),
            area=class_means(counts) / self.plan.n_pixels,
            presence=presence,
            support=support,
            columns=columns,
        )

    def examples(self) -> Examples:
        return Examples(self.store, self.traits.region_array, self.n_concepts)

    def images(self) -> pd.DataFrame:
        """Return the table that `Run.images` describes."""
        read = self.store.read
        predicted = read("predicted_class")
        columns = {
            "name": read("image_name").tolist(),
            "class": np.array(self.plan.class_names, object)[self.classes()],
            "predicted": predicted,
            "correct": predicted == read("image_class"),
        }
        manifest = read_columns(self.store).rename(columns={n: f"{n}_manifest" for n in columns})
        has_confidence = "confidence" in self.attributes["arrays"]
        added = {
            "predicted_name": [self.plan.output_name(output) for output in predicted.tolist()],
            "confidence": read("confidence") if has_confidence else np.nan,
        }
        added = {f"{name}_model" if name in manifest else name: added[name] for name in added}
        return pd.DataFrame(columns | dict(manifest.items()) | added).rename_axis("image")

    def manifest_column(self, title: str, option: str) -> pd.Series:
        """Return the manifest's column `title`. If there is none, the error names `option`."""
        if title not in (table := read_columns(self.store)):
            hint = f"It has {some_of(table, 20)}" if len(table) else "Extract from a manifest CSV"
            raise InputError(
                f"{option} takes a manifest's column, and the run has no {title!r}. {hint}."
            )
        return table[title]
