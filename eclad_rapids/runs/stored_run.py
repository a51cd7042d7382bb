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
from eclad_rapids._remote import as_path
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.pipeline.settings import settings_in_use
from eclad_rapids.runs.examples import Examples, Layout
from eclad_rapids.runs.outcomes import read_outcomes, tested_in
from eclad_rapids.runs.regions import merge_regions, merge_totals
from eclad_rapids.runs.review import Review
from eclad_rapids.runs.schema import read_plan
from eclad_rapids.runs.summary import Overall, Summary, is_present
from eclad_rapids.runs.things import Thing, read_things
from eclad_rapids.sources.factory import loose_images, reopen_source
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.splits import in_training_split, is_training_folder, split_column
from eclad_rapids.sources.tiles import image_names, tiled
from eclad_rapids.sources.windows import resize_labels
from eclad_rapids.store.columns import read_columns
from eclad_rapids.store.group import CONCEPT_TESTS, Store
from eclad_rapids.store.uploads import store_at
from eclad_rapids.tasks.answers import Answers

_COUNTS_AT_ONCE = 2**22


class StoredRun:
    """Reads a run's plan, concepts and images from its store.

    It gives the concepts as they were found and tested. `merged` gives them as users see them.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.plan = read_plan(store)
        self.traits = self.plan.traits

    @classmethod
    def open(cls, path: StrPath) -> "StoredRun":
        """Open a finished run."""
        return cls(Store.open_finished(store_at(path).absolute()))

    @property
    def path(self) -> Path:
        return self.store.path

    @property
    def attributes(self) -> dict[str, Any]:
        return self.store.attributes

    @property
    def is_audited(self) -> bool:
        """Whether an audit has run experiments on the model."""
        return tested_in(self.store) == "audit"

    @cached_property
    def review(self) -> Review:
        return Review.of(self.store)

    @cached_property
    def things(self) -> list[Thing]:
        return read_things(self.store)

    @cached_property
    def suggested_names(self) -> dict[int, str]:
        """The audit's name for each concept."""
        named = (self.attributes.get("audit") or {}).get("concept_names", {})
        return {int(concept): each["name"] for concept, each in named.items()}

    def concept_name(self, concept: int) -> str:
        """Return a person's name for a concept, or else ours. Its number holds in no other run."""
        if given := self.review.name(concept):
            return f"“{given}”"
        return self.suggested_names.get(concept) or self.review.label(concept)

    def concept_label(self, concept: int) -> str:
        """Return what a verdict calls a concept. A person's name for it comes with its number."""
        return (
            self.review.label(concept) if self.review.name(concept) else self.concept_name(concept)
        )

    @cached_property
    def merged(self) -> "StoredRun":
        """The run with the review's merges applied."""
        return _MergedRun(self) if self.review.merges else self

    @property
    def image_root(self) -> Path | None:
        """The folder that the images' names start at, or None if they came from a Dataset."""
        root = self.attributes["data"]["root"]
        return None if root is None else as_path(root)

    @property
    def annotations(self) -> Path | None:
        """The file or folder with the boxes that the labels came from, if they did."""
        path = self.attributes["data"].get("annotations")
        return path and as_path(path)

    def source(self, data: Any = None) -> Source:
        """Return the run's images. `data` is where they are now, or the Dataset that they were."""
        names, columns = self.store.read("image_name").tolist(), read_columns(self.store)
        is_labelled, has_rows = self.plan.task.is_labelled, not self.plan.task.is_exclusive
        return reopen_source(
            self.attributes["data"]["root"],
            data,
            names=names,
            class_names=self.plan.class_names,
            classes=self.classes() if is_labelled else np.zeros(len(names), int),
            preprocessing=self.plan.preprocessing,
            columns=None if columns.empty else columns.set_axis(names),
            labels=self.store.read("image_label") if is_labelled and has_rows else None,
        )

    def new_images(self, images: Any, pattern: str | None) -> Source:
        """List the images that `explain` takes, and cut them into tiles if the run's were."""
        listed, used = loose_images(images, pattern), self.plan.preprocessing
        return tiled(replace(listed, preprocessing=used, labels=None)) if used.tile else listed

    @property
    def settings(self) -> dict[str, Any]:
        """The options that decided the result."""
        layers = {"layers": [layer.name for layer in self.plan.layers]}
        settings = settings_in_use(self.plan.settings) | self.plan.preprocessing.in_use() | layers
        task = self.plan.task
        if task.takes_min_confidence:
            settings["min_confidence"] = task.min_confidence
        return settings if task.has_accuracy else {"task": task.name} | settings

    @cached_property
    def n_concepts(self) -> int:
        """How many concepts the run has, which may differ from the number that was asked for."""
        return int(self.store.array("relative_importance").shape[0])

    @cached_property
    def answers(self) -> Answers:
        return self.plan.task.answers_in(self.store, self.plan)

    @property
    def accuracy(self) -> float:
        self.require_accuracy()
        return float((~self.is_wrong()).mean())

    def require_model(self) -> None:
        if not self.plan.task.has_model:
            raise InputError(f"{self.path} is a check of the data alone. Give a model's run.")

    def require_accuracy(self) -> None:
        if not self.plan.task.has_accuracy:
            raise InputError(
                f"A run of {self.plan.task.title} has no accuracy. `Run.performance` has its own "
                "measures."
            )

    def classes(self) -> np.ndarray:
        return self.answers.classes()

    def copies(self) -> list[np.ndarray]:
        """Number the images by their content, and in a run on tiles also by their whole image."""
        found = [self.store.read("image_digest")]
        if self.plan.preprocessing.tile:
            names = image_names(self.store.read("image_name").tolist(), self.plan.preprocessing)
            found.append(pd.factorize(pd.Series(names))[0])
        return found

    def splits(self) -> pd.Series | None:
        """Return each image's split, if the manifest has that column."""
        return split_column(read_columns(self.store))

    def is_said_to_be_for_training(self) -> bool:
        """Say whether a split, or else the folder's name, marks some of the images for training."""
        if (splits := self.splits()) is not None:
            return bool(in_training_split(splits).any())
        return self.image_root is not None and is_training_folder(self.image_root)

    def is_wrong(self) -> np.ndarray:
        return self.answers.is_wrong()

    def groups(self) -> sparse.csr_array:
        return self.answers.groups()

    def regions(self, rows: slice) -> np.ndarray:
        """Return the labels or the masks of some images, whichever the method has."""
        return self.store.read(self.traits.region_array, rows)

    def regions_of(self, images: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the images at some ascending positions with their regions, a block at a time."""
        for block in self.plan.blocks_holding(images):
            rows = self.plan.rows(block)
            regions = self.regions(rows)
            for image in images[self.plan.indices_in_block(block, images)].tolist():
                yield image, regions[image - rows.start]

    def rows_of(self, name: str, images: np.ndarray) -> np.ndarray:
        """Read an array's rows for some images, from only the blocks that hold them."""
        plan, order = self.plan, np.argsort(images, kind="stable")
        parts, ranked = [], images[order]
        for block in plan.blocks_holding(images):
            rows, here = plan.rows(block), ranked[plan.indices_in_block(block, ranked)]
            parts.append(self.store.read(name, rows)[here - rows.start])
        return np.concatenate(parts)[np.argsort(order)]

    def found_classes(self, images: np.ndarray) -> np.ndarray:
        """Return the class that a segmenter or detector finds at each (image, y, x), or −1."""
        stored = self.rows_of("found_class", images)
        return resize_labels(stored, self.plan.preprocessing.size).astype(int) - 1

    def pixel_counts(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield runs of rows with their (image, concept) areas, a bounded number at a time."""
        plan = self.plan
        blocks = max(1, _COUNTS_AT_ONCE // max(1, self.n_concepts) // plan.block_size)
        for start in range(0, plan.n_images, blocks * plan.block_size):
            rows = slice(start, min(start + blocks * plan.block_size, plan.n_images))
            yield rows, self.store.read("pixel_count", rows)

    def areas(self) -> Iterator[tuple[slice, sparse.csr_array]]:
        """Yield what `pixel_counts` does as sparse matrices, and from far less data if possible."""
        if "regions/area" in self.store:
            return iter([(slice(0, self.plan.n_images), self._areas_of_regions)])
        return self._areas_of_counts()

    def areas_of(self, concept: int) -> np.ndarray:
        """Count a concept's pixels in each image."""
        return np.concatenate([part[:, [concept]].toarray()[:, 0] for _, part in self.areas()])

    def holds(self, concept: int) -> np.ndarray:
        return is_present(self.areas_of(concept), self.plan)

    def _areas_of_counts(self) -> Iterator[tuple[slice, sparse.csr_array]]:
        return ((rows, sparse.csr_array(counts)) for rows, counts in self.pixel_counts())

    @cached_property
    def _areas_of_regions(self) -> sparse.csr_array:
        concepts, areas = (self.store.read(f"regions/{name}") for name in ("concept", "area"))
        is_found = (concepts >= 0) & (areas > 0)
        entries = (areas[is_found], (is_found.nonzero()[0], concepts[is_found]))
        return sparse.csr_array(entries, (self.plan.n_images, self.n_concepts))

    @property
    def no_local_evidence(self) -> list[str]:
        """The classes in whose images no region stands out. Only the evidence method finds any."""
        return list(self.attributes.get("no_local_evidence", []))

    @cached_property
    def summary(self) -> Summary:
        """All that is known about the concepts of a finished run."""
        return replace(
            self.measure_concepts(),
            layout=Layout(self.examples(), self.classes()),
            experiments=read_outcomes(self.store),
            review=self.review,
        )

    def measure_concepts(self) -> Summary:
        """Sum up the method's own arrays, without the examples or an audit."""
        groups = self.groups()
        class_sizes = groups.sum(axis=0)
        pixels, images = np.zeros((2, self.n_concepts, self.plan.n_classes))
        anywhere = np.zeros((2, self.n_concepts))
        for rows, counts in self.areas():
            present = is_present(counts, self.plan)
            pixels += (counts.T @ groups[rows]).toarray()
            images += (present.T @ groups[rows]).toarray()
            anywhere += counts.sum(axis=0) / self.plan.n_pixels, present.sum(axis=0)
        presence = images / class_sizes.clip(1)
        support, columns = self.traits.read_scores(self.store, self.plan.class_names, presence)
        importance = self.store.read("relative_importance")
        if not self.plan.task.has_answers:
            importance, support, columns = importance * np.nan, np.zeros_like(support), {}
        return Summary(
            traits=self.traits,
            task=self.plan.task,
            class_names=self.plan.class_names,
            class_sizes=class_sizes,
            overall=Overall(self.plan.n_images, *anywhere / self.plan.n_images),
            importance=importance,
            area=pixels / class_sizes.clip(1) / self.plan.n_pixels,
            presence=presence,
            support=support,
            columns=columns,
        )

    def concepts(self) -> pd.DataFrame:
        """Return the table that `Run.concepts` describes. An older store keeps its order."""
        summary, is_older = self.summary, CONCEPT_TESTS not in self.attributes
        return summary.table(summary.ranking if is_older else summary.report_order)

    def examples(self) -> Examples:
        return Examples(self.store, self.traits.region_array, self.n_concepts, {})

    def images(self) -> pd.DataFrame:
        """Return the table that `Run.images` describes."""
        columns = {"name": self.store.read("image_name").tolist()} | self.answers.columns()
        manifest = read_columns(self.store).rename(columns={n: f"{n}_manifest" for n in columns})
        added = self.answers.last_columns()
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


class _MergedRun(StoredRun):
    """A run in which merged concepts are one. Their parts keep their numbers, and have no pixels.

    Areas are those of the union. No importance or experiment was measured on the union, so those
    are the strongest part's.
    """

    def __init__(self, found: StoredRun) -> None:
        super().__init__(found.store)
        self._found = found
        self._merges = found.review.merges

    @cached_property
    def merged(self) -> StoredRun:
        return self

    def regions(self, rows: slice) -> np.ndarray:
        return merge_regions(super().regions(rows), self._merges)

    def pixel_counts(self) -> Iterator[tuple[slice, np.ndarray]]:
        if self.traits.overlapping:
            yield slice(0, self.plan.n_images), self._overlapping_counts
        else:
            for rows, counts in super().pixel_counts():
                yield rows, merge_totals(counts, self._merges)

    def areas(self) -> Iterator[tuple[slice, sparse.csr_array]]:
        return self._areas_of_counts()

    @cached_property
    def _overlapping_counts(self) -> np.ndarray:
        """Each (image, concept) area, from the masks, since overlapping areas do not add up."""
        blocks = (self.regions(self.plan.rows(block)) for block in range(self.plan.n_blocks))
        return np.concatenate([np.count_nonzero(masks, axis=(2, 3)) for masks in blocks])

    def examples(self) -> Examples:
        return Examples(self.store, self.traits.region_array, self.n_concepts, self._merges)

    @cached_property
    def summary(self) -> Summary:
        found = self._found.summary
        strongest = np.arange(self.n_concepts)
        for concept in found.report_order[::-1].tolist():
            strongest[self.review.whole(concept)] = concept
        experiments = found.experiments
        if experiments is not None:
            experiments = experiments.iloc[strongest].set_axis(experiments.index)
        return replace(
            self.measure_concepts(),
            importance=found.importance[strongest],
            support=found.support[strongest],
            columns={title: values[strongest] for title, values in found.columns.items()},
            layout=Layout(self.examples(), self.classes()),
            experiments=experiments,
            review=self.review,
            strongest_part=strongest,
        )
