"""The package's internal reader of a run's store. `Run` wraps it for users."""

from collections.abc import Iterator
from dataclasses import replace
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
from eclad_rapids.runs.layout import Layout
from eclad_rapids.runs.outcomes import read_outcomes
from eclad_rapids.runs.schema import read_plan
from eclad_rapids.runs.summary import Summary, is_present
from eclad_rapids.store.columns import read_columns
from eclad_rapids.store.group import Store

_COUNTS_AT_ONCE = 2**22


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

    def rows_of(self, name: str, images: np.ndarray) -> np.ndarray:
        """Read an array's rows for the images at these positions, which ascend from block to block.

        Only the blocks that hold them are read.
        """
        plan, parts = self.plan, []
        for block in plan.blocks_holding(images):
            rows = plan.rows(block)
            here = images[images // plan.block_size == block]
            parts.append(self.store.read(name, rows)[here - rows.start])
        return np.concatenate(parts)

    def pixel_counts(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield runs of rows with their (image, concept) areas, a bounded number at a time."""
        plan = self.plan
        blocks = max(1, _COUNTS_AT_ONCE // max(1, self.n_concepts) // plan.block_size)
        for start in range(0, plan.n_images, blocks * plan.block_size):
            rows = slice(start, min(start + blocks * plan.block_size, plan.n_images))
            yield rows, self.store.read("pixel_count", rows)

    @property
    def no_local_evidence(self) -> list[str]:
        """The classes in whose images no region stands out. Only the evidence method finds any."""
        return list(self.attributes.get("no_local_evidence", []))

    @cached_property
    def summary(self) -> Summary:
        """All that is known about the concepts of a finished run."""
        layout = Layout(self.examples(), self.classes())
        return replace(
            self.measure_concepts(), layout=layout, experiments=read_outcomes(self.store)
        )

    def measure_concepts(self) -> Summary:
        """Sum up the method's own arrays, without the examples or an audit."""
        groups = self.groups()
        class_sizes = groups.sum(axis=0)
        pixels, images = np.zeros((2, self.n_concepts, self.plan.n_classes))
        for rows, counts in self.pixel_counts():
            pixels += (groups[rows].T @ counts).T
            images += (groups[rows].T @ is_present(counts, self.plan)).T
        presence = images / class_sizes
        support, columns = self.traits.read_scores(self.store, self.plan.class_names, presence)
        return Summary(
            traits=self.traits,
            class_names=self.plan.class_names,
            class_sizes=class_sizes,
            importance=self.store.read("relative_importance"),
            area=pixels / class_sizes / self.plan.n_pixels,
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
