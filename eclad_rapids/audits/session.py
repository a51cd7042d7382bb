"""What all the parts of one audit share, and what they hand back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from eclad_rapids._progress import track
from eclad_rapids.execution.pools import Session, Task
from eclad_rapids.experiments.rounds import Experiments
from eclad_rapids.experiments.worker import ExperimentWorker, Setup
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.runs.stored_run import StoredRun

Result = TypeVar("Result")

Arrays = dict[str, tuple[np.ndarray, tuple[str, ...]]]
"""Arrays to store, each with the names of its dimensions."""


class Picture(NamedTuple):
    """Holds one picture that goes with a finding."""

    topic: str  # that of the finding's test, or else the finding's kind
    caption: str
    pixels: np.ndarray  # (y, x, 3) uint8, at the size of a preview
    about: str | None = None  # a class
    probability: float | None = None  # of that class


@dataclass(frozen=True)
class Measured:
    """Holds what some checks measured, as it goes into the store. `|` joins two."""

    details: dict[str, Any]  # for the attribute `audit`
    arrays: Arrays = field(default_factory=dict)
    pictures: list[Picture] = field(default_factory=list)

    def __or__(self, other: "Measured") -> "Measured":
        pictures = self.pictures + other.pictures
        return Measured(self.details | other.details, self.arrays | other.arrays, pictures)

    def picture_details(self) -> dict[str, Any]:
        names = ("topic", "caption", "about", "probability")
        return {"figures": [{name: getattr(p, name) for name in names} for p in self.pictures]}

    def picture_arrays(self) -> Arrays:
        if not self.pictures:
            return {}
        pixels = np.stack([picture.pixels for picture in self.pictures])
        return {"figure_pixels": (pixels, ("figure", "y", "x", "colour"))}


def _with_run(worker: ExperimentWorker, function: Callable[..., Result], *args: Any) -> Result:
    return function(worker.run, *args)


@dataclass(frozen=True)
class AuditSession:
    """Holds a run and its images, and runs tasks on `ExperimentWorker`s that have both."""

    workers: Session
    run: StoredRun
    images: ImageSource  # all of the run's
    setup: Setup
    experiments: Experiments

    def map(self, description: str, task: Task, parts: Sequence[int], *args: Any) -> list[Any]:
        """Return `task(worker, part, *args)` for each part, and show the progress."""
        if not parts:
            return []
        return list(track(self.workers.map(task, parts, *args), description, len(parts)))

    def on_worker(self, function: Callable[..., Result], *args: Any) -> Result:
        """Return `function(run, *args)` from a worker. This is for work that reads many rows."""
        return self.workers.call(_with_run, function, *args)

    def by_block(self, description: str, task: Task, positions: Any, *args: Any) -> list[Any]:
        """Run a task on each block that holds any of the images at `positions`."""
        return self.map(
            description, task, self.run.plan.blocks_holding(np.asarray(positions)), *args
        )
