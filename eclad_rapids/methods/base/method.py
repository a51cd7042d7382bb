"""What a method of concept extraction provides: concepts, their importances, and their masks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from eclad_rapids.execution.batching import Batching
from eclad_rapids.execution.journal import Record
from eclad_rapids.execution.pools import BlockRunner, Pool, Task
from eclad_rapids.execution.timing import Stopwatch
from eclad_rapids.lads.assignment import label_dtype
from eclad_rapids.lads.importance import mean_or_zero
from eclad_rapids.methods.base.engine import Located
from eclad_rapids.methods.base.worker import ExtractionWorker
from eclad_rapids.models.layers import Layer
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.resume import CAPTURE_STAGE, REDRAW_STAGE
from eclad_rapids.pipeline.settings import Settings
from eclad_rapids.pipeline.traits import import_from_method
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.group import Store

Locator = Callable[[torch.Tensor, float], Located]
"""A function that finds concepts, given pixels and `novel_beyond`, which only ECLAD uses."""


@dataclass(frozen=True)
class Extraction:
    """A run in progress, as the process that drives it sees it."""

    plan: Plan
    store: Store
    pool: Pool
    runner: BlockRunner
    watch: Stopwatch

    def capture(self, task: Task, redraw: Task | None = None) -> None:
        """Run the capture stage, and `redraw` for the blocks kept from another list of images."""
        with self.watch.stage("capture"):
            self.runner.run(
                CAPTURE_STAGE,
                "Running the network" if self.plan.task.has_model else "Reading the images",
                task,
            )
            if kept := self.store.attributes.get("kept_blocks", 0):
                self.runner.over(kept).run(REDRAW_STAGE, "Sampling again", redraw or _draw_nothing)

    @property
    def grid(self) -> dict[str, int]:
        """The axes of an array that has a value for each pixel."""
        return dict(zip("yx", self.plan.preprocessing.size, strict=True))

    def declare(self, name: str, dtype: str, axes: Mapping[str, int] | None = None) -> None:
        """Declare an array that has a row for each image, and a chunk for each block."""
        dimensions = {"image": self.plan.n_images, **(axes or {})}
        self.store.declare(name, dimensions, dtype, [self.plan.block_size])

    def declare_regions(self, n_concepts: int) -> None:
        """Declare the concepts' areas, and their masks if they may overlap, or else the labels."""
        concepts = {"concept": n_concepts}
        self.declare("pixel_count", "int64", concepts)
        if self.plan.traits.overlapping:
            self.declare("masks", "uint8", concepts | self.grid)
        else:
            self.declare("labels", label_dtype(n_concepts), self.grid)

    def locate(self, n_concepts: int, task: Task, *args: Any) -> None:
        """Run the stage in which `task` writes each block's masks."""
        with self.watch.stage("locate"):
            self.declare_regions(n_concepts)
            self.runner.run("locate", "Locating the concepts", task, *args)

    def put_importance(self, values: np.ndarray) -> None:
        """Store the concepts' importances, also as shares of the largest in magnitude."""
        self.store.put("importance", values, "concept")
        relative = mean_or_zero(values, np.abs(values).max(initial=0))
        self.store.put("relative_importance", relative, "concept")


def _draw_nothing(_worker: ExtractionWorker, _block: int) -> Record:
    return {}


@dataclass(frozen=True)
class Method:
    """The parts that a method provides. Each method's `stages.py` has one, named `METHOD`."""

    prepare: Callable[[Inputs, Settings, Sequence[str] | None], tuple[tuple[Layer, ...], str]]
    """Refuses inputs that the method cannot use. Gives the layers to tap and the way to score."""
    worker: type[ExtractionWorker]
    find_concepts: Callable[[Extraction], dict[str, Any]]
    """Fills the store's arrays, and gives the attributes to add, perhaps with `warnings`."""
    locator: Callable[[StoredRun, nn.Module, Batching], Locator]
    """Finds a finished run's concepts in new images."""


def method_named(name: str) -> Method:
    return import_from_method(name, "stages").METHOD
