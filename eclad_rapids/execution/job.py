"""A description of work that travels to each worker, and the state that the worker makes of it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from eclad_rapids.backend.device import open_device
from eclad_rapids.execution.batching import Batching
from eclad_rapids.execution.kept_images import KeptImages
from eclad_rapids.models.loading import SharedModel
from eclad_rapids.sources.source import Source
from eclad_rapids.store.group import Store


class Worker:
    """One process's state for a job, which every task receives as its first argument.

    A command whose tasks need more, such as a network or a cache, adds that in a subclass.
    """

    def __init__(self, job: "Job", device: str) -> None:
        self.job = job
        self.device = open_device(device, job.precision)
        self.batching = Batching(self.device, job.batch_size)

    @cached_property
    def store(self) -> Store:
        return Store(self.job.path, writable=self.job.writes)

    @property
    def images(self) -> Source:
        assert self.job.images is not None
        return self.job.images

    def load_model(self) -> nn.Module:
        assert self.job.model is not None
        return self.job.model.load()

    def close(self) -> None:
        self.device.close()


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the workers of one command need. It is pickled and sent to each of them once."""

    command: str
    path: Path  # of the store or folder that the command works on
    worker: type[Worker] = Worker
    model: SharedModel | None = None
    images: Source | None = None
    extra: Any = None  # whatever else the command's tasks share
    kept: KeptImages | None = None  # for images that this job or the next will need again
    batch_size: int = 1
    precision: str | None = None  # None leaves PyTorch's own settings in force
    writes: bool = False  # whether tasks write to the store
    runs_concurrently: bool = True  # whether a worker gains from running several tasks at once
    has_even_tasks: bool = True  # whether one that takes far longer than its like must hang

    def start(self, device: str) -> Worker:
        """Build the job's state in this process, on that kind of device."""
        return self.worker(self, device)
