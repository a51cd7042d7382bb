"""What a method of concept extraction provides: concepts, their importances, and their masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from eclad_rapids.execution.batching import Batching
from eclad_rapids.execution.journal import Record
from eclad_rapids.execution.pools import BlockRunner, Pool, Task
from eclad_rapids.execution.timing import Stopwatch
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
            self.runner.run(CAPTURE_STAGE, "Running the network", task)
            if kept := self.store.attributes.get("kept_blocks", 0):
                self.runner.over(kept).run(REDRAW_STAGE, "Sampling again", redraw or _draw_nothing)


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
