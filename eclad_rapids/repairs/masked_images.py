"""Images that are read a batch at a time, with the outlines of the causes to remove."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from eclad_rapids.backend.device import Device
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import GRID, OUTLINE_BYTES, unpacked
from eclad_rapids.sources.label_tables import labelled_groups
from eclad_rapids.sources.source import Source
from eclad_rapids.tasks.task import Task

SUBJECTS, KEPT = -2, -1
"""An image's last masks: its class's subject if that is known, and its other evidence."""


class Scenes(NamedTuple):
    """Holds some images, with a mask of each cause, of the `SUBJECTS` and of what is `KEPT`."""

    pixels: torch.Tensor  # (image, y, x, channel)
    masks: torch.Tensor  # (image, mask, GRID, GRID)
    geometry: np.ndarray  # (image, 6): its own size, and the window of it that the model sees

    def at(self, rows: np.ndarray | slice) -> "Scenes":
        return Scenes(self.pixels[rows], self.masks[rows], self.geometry[rows])

    def on(self, device: Device) -> "Scenes":
        return Scenes(device.send(self.pixels), device.send(self.masks), self.geometry)


@dataclass(frozen=True)
class MaskedImages:
    """Holds a source of images, and the outlines in those at some of its ascending positions."""

    source: Source  # whose classes are the run's
    positions: np.ndarray
    outlines: np.ndarray  # (image, mask, OUTLINE_BYTES)

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def classes(self) -> np.ndarray:
        return self.source.classes[self.positions]

    @cached_property
    def areas(self) -> np.ndarray:
        """The (image, mask) shares."""
        return np.bitwise_count(self.outlines).sum(axis=2) / GRID**2

    def only(self, chosen: np.ndarray) -> "MaskedImages":
        return MaskedImages(self.source, self.positions[chosen], self.outlines[chosen])

    def are_of(self, task: Task, position: int) -> np.ndarray:
        """Say which of the images are labelled with the class at some position."""
        if task.is_exclusive:
            return self.classes == position
        return labelled_groups(task, self.source, self.positions)[:, position]

    def read(self, rows: np.ndarray | slice, device: Device) -> Scenes:
        """Read some of the images into the host's memory."""
        batch = self.source.read_many(self.positions[rows].tolist(), device)
        masks = torch.from_numpy(unpacked(self.outlines[rows]))
        return Scenes(batch.pixels, masks, np.hstack([batch.sizes, batch.windows]))

    def read_ahead(self, batches: Iterable[np.ndarray | slice], device: Device) -> Iterator[Scenes]:
        """Yield batches of images, each while the next is being decoded."""
        with ThreadPoolExecutor(1) as reader:
            waiting = []
            for rows in batches:
                waiting.append(reader.submit(self.read, rows, device))
                if len(waiting) > 1:
                    yield waiting.pop(0).result()
            yield from (last.result() for last in waiting)


def without_outlines(source: Source, positions: np.ndarray, n_causes: int) -> MaskedImages:
    shape = (len(positions), n_causes + 2, OUTLINE_BYTES)
    return MaskedImages(source, positions, np.broadcast_to(np.uint8(0), shape))


def pinned(images: Source, run: StoredRun) -> Source:
    """Make a run's images refuse to be read if they have changed, since their masks would not."""
    return replace(images, digests=run.store.read("image_digest"))
