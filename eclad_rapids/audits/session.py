"""What all the parts of one audit share, and what they hand back."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from eclad_rapids._progress import track
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.journal import Journal
from eclad_rapids.execution.pools import Pool, Session, Task
from eclad_rapids.experiments.rounds import Experiments
from eclad_rapids.experiments.worker import ExperimentWorker, Setup
from eclad_rapids.pipeline.budget import default_batch_size
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.source import Source
from eclad_rapids.store.locks import hidden_sibling

Result = TypeVar("Result")
_USUAL_IMAGES = 200

Arrays = dict[str, tuple[np.ndarray, tuple[str, ...]]]
"""Arrays to store, each with the names of its dimensions."""


class Picture(NamedTuple):
    """Holds one picture that goes with a finding."""

    topic: str  # that of the finding's test, or else the finding's kind
    caption: str
    pixels: np.ndarray  # (y, x, 3) uint8, at the size of a preview
    about: str | None = None  # a class
    probability: float | None = None  # of that class
    wins: bool | None = None  # whether the model gives that class
    mask: np.ndarray | None = None  # (y, x) uint8, where the tested thing is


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
        names = ("topic", "caption", "about", "probability", "wins")
        return {"figures": [{name: getattr(p, name) for name in names} for p in self.pictures]}

    def picture_arrays(self) -> Arrays:
        if not self.pictures:
            return {}
        pixels = np.stack([picture.pixels for picture in self.pictures])
        blank = np.zeros(pixels.shape[1:3], np.uint8)
        masks = np.stack([blank if each.mask is None else each.mask for each in self.pictures])
        return {
            "figure_pixels": (pixels, ("figure", "y", "x", "colour")),
            "figure_mask": (masks, ("figure", "y", "x")),
        }


def _with_run(worker: ExperimentWorker, function: Callable[..., Result], *args: Any) -> Result:
    return function(worker.run, *args)


@dataclass(frozen=True)
class AuditSession:
    """Holds a run and its images, and runs tasks on `ExperimentWorker`s that have both."""

    workers: Session
    run: StoredRun
    images: Source  # all of the run's
    setup: Setup
    experiments: Experiments

    def on_worker(self, function: Callable[..., Result], *args: Any) -> Result:
        """Return `function(run, *args)` from a worker. This is for work that reads many rows."""
        return self.workers.call(_with_run, function, *args)

    def by_block(self, description: str, task: Task, positions: Any, *args: Any) -> list[Any]:
        """Return `task(worker, block, *args)` for each block with an image at `positions`."""
        if not (blocks := self.run.plan.blocks_holding(np.asarray(positions))):
            return []
        return list(track(self.workers.map(task, blocks, *args), description, len(blocks)))


class Opened(NamedTuple):
    """Holds a run's model and images, and the workers, while they are still open."""

    inputs: Inputs
    pool: Pool


def usual_per_class(run: StoredRun) -> int:
    """Return how many images of each class are in the sample, unless the user says otherwise."""
    return max(2, _USUAL_IMAGES // len(np.unique(run.classes())))


def journal_folder(run: StoredRun) -> Path:
    """Return where finished trials wait: beside the store, which must stay whole meanwhile."""
    return hidden_sibling(run.path.resolve(), "trials")


def journal_for(run: StoredRun, request: object) -> Journal:
    key = hashlib.sha256(json.dumps([run.store.identity, request]).encode()).hexdigest()
    return Journal(journal_folder(run) / key[:16])


@contextmanager
def experimenting(
    run: StoredRun,
    opened: Opened,
    setup: Setup,
    journal: Journal,
    n_tests: int,
    batch_size: int | None,
) -> Iterator[AuditSession]:
    """Give the workers a run's model and images, for tests that share the false alarms."""
    inputs, pool = opened
    # Without labels, the experiments go by the classes that the model has given.
    images = replace(inputs.images, classes=run.classes())
    job = Job(
        command="audit",
        path=run.path,
        worker=ExperimentWorker,
        # A worker modifies its module, and the check of stability needs the original.
        model=replace(inputs, module=copy.deepcopy(inputs.module)).model_for(pool),
        images=images,
        extra=setup,
        kept=inputs.kept,
        batch_size=batch_size or default_batch_size(pool.device, run.plan.n_pixels),
        precision=run.plan.settings.precision,
    )
    with pool.session(job) as workers:
        chance = setup.limits.chance_for_each(n_tests)
        experiments = Experiments(workers, journal, setup.draw(run), chance, job.batch_size)
        yield AuditSession(workers, run, images, setup, experiments)
