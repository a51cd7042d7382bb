"""Images that are read a batch at a time, with the places of the concepts to remove."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from eclad_rapids._progress import track
from eclad_rapids.backend.device import Device, slices
from eclad_rapids.execution.batching import Batching
from eclad_rapids.methods.base.method import method_named
from eclad_rapids.pipeline.budget import default_batch_size
from eclad_rapids.repairs.causes import Cause
from eclad_rapids.runs.regions import NO_CONCEPT, masks_of, merge_regions, union_of
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.label_tables import labelled_groups
from eclad_rapids.sources.source import Source
from eclad_rapids.tasks.task import Task

KEPT = -1  # the last of an image's masks: its other evidence, which no edit should touch


class Scenes(NamedTuple):
    """Holds some images, and a mask of each concept to remove and of what is `KEPT`."""

    pixels: torch.Tensor  # (image, y, x, channel)
    masks: torch.Tensor  # (image, mask, y, x)

    def at(self, rows: np.ndarray | slice) -> "Scenes":
        return Scenes(self.pixels[rows], self.masks[rows])

    def on(self, device: Device) -> "Scenes":
        return Scenes(*map(device.send, self))


@dataclass(frozen=True)
class MaskedImages:
    """Holds a source of images, and the compressed masks of those at some of its positions."""

    source: Source  # whose classes are the run's
    positions: np.ndarray
    masks: dict[int, bytes]  # by position
    areas: np.ndarray  # (position, mask), in pixels

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def classes(self) -> np.ndarray:
        return self.source.classes[self.positions]

    def are_of(self, task: Task, position: int) -> np.ndarray:
        """Say which of the images are labelled with the class at some position."""
        if task.is_exclusive:
            return self.classes == position
        return labelled_groups(task, self.source, self.positions)[:, position]

    def masks_at(self, position: int) -> np.ndarray:
        shape = (-1, *self.source.preprocessing.size)
        return np.frombuffer(zlib.decompress(self.masks[position]), bool).reshape(shape)

    def read(self, positions: np.ndarray, device: Device) -> Scenes:
        """Read the images at some positions into the host's memory."""
        pixels = self.source.read_many(positions.tolist(), device).pixels
        return Scenes(pixels, torch.from_numpy(np.stack(list(map(self.masks_at, positions)))))

    def read_ahead(self, batches: Iterable[np.ndarray], device: Device) -> Iterator[Scenes]:
        """Yield batches of images, each while the next is being decoded."""
        with ThreadPoolExecutor(1) as reader:
            waiting = []
            for positions in batches:
                waiting.append(reader.submit(self.read, positions, device))
                if len(waiting) > 1:
                    yield waiting.pop(0).result()
            yield from (last.result() for last in waiting)


def pinned(images: Source, run: StoredRun) -> Source:
    """Make a run's images refuse to be read if they have changed, since their masks would not."""
    return replace(images, digests=run.store.read("image_digest"))


def with_stored_masks(
    run: StoredRun, causes: Sequence[Cause], images: Source, positions: np.ndarray
) -> MaskedImages:
    """Take the masks of the run's own images at some ascending positions from its store."""
    return _masked(run, causes, images, positions, run.merged.regions_of(positions))


def with_located_masks(
    run: StoredRun,
    causes: Sequence[Cause],
    images: Source,
    positions: np.ndarray,
    load_model: Callable[[], nn.Module],
    device: Device,
) -> MaskedImages:
    """Find the run's concepts in other images, with a copy of its model that may be changed."""

    def located() -> Iterator[tuple[int, np.ndarray]]:
        if not any(cause.is_concept for cause in causes):
            nothing = np.full(run.plan.preprocessing.size, NO_CONCEPT)
            yield from ((position, nothing) for position in positions.tolist())
            return
        batch_size = default_batch_size(device.kind, run.plan.n_pixels)
        locate = method_named(run.plan.settings.method).locator(
            run, load_model(), Batching(device, batch_size)
        )
        parts = slices(len(positions), batch_size)
        for part in track(parts, "Locating the concepts", len(parts)):
            chosen = positions[part].tolist()
            regions = locate(images.read_many(chosen, device).pixels, math.inf).regions
            yield from zip(chosen, merge_regions(regions, run.review.merges), strict=True)

    return _masked(run, causes, images, positions, located())


def _masked(
    run: StoredRun,
    causes: Sequence[Cause],
    images: Source,
    positions: np.ndarray,
    regions: Iterator[tuple[int, np.ndarray]],
) -> MaskedImages:
    summary = run.merged.summary
    removed = [int(cause.subject) for cause in causes if cause.is_concept]
    others = (concept for concept in summary.ranking.tolist() if concept not in removed)
    kept = np.array([c for c in others if summary.evidence_for(c) is not None], int)
    masks, areas = {}, np.zeros((len(images), len(removed) + 1), np.int32)
    for position, own in regions:
        stacked = np.vstack([masks_of(own, removed), union_of(own, kept)[None]])
        masks[position] = zlib.compress(stacked.tobytes(), level=1)
        areas[position] = np.count_nonzero(stacked, axis=(1, 2))
    return MaskedImages(images, positions, masks, areas)
