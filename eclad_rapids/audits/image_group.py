"""The images of a few classes, in which things are sought together."""

import numpy as np
import pandas as pd
import torch

from eclad_rapids.backend.device import slices
from eclad_rapids.experiments.suspects import Suspect
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.references.networks import as_photographs
from eclad_rapids.runs.things import (
    GRID,
    UNKNOWN,
    Outlines,
    Thing,
)
from eclad_rapids.sources.padding import is_padding, mirrored

AT_ONCE = 16  # images


class ImageGroup:
    """Holds the images of some classes with their tokens, on a worker's device."""

    def __init__(self, worker: ExperimentWorker, table: pd.DataFrame) -> None:
        self.worker, self.seed = worker, worker.plan.settings.seed
        turns = table.groupby("target").cumcount().to_numpy()
        # With the classes in turn, any first few images are a fair sample.
        self.images = pd.unique(table["image"].to_numpy()[np.argsort(turns, kind="stable")])
        self.targets = [target for target in table["target"].unique().tolist() if target >= 0]
        self.labels = worker.run.groups()[self.images][:, self.targets].toarray().T > 0
        self.answers = worker.given[self.images][:, self.targets].toarray().T > 0
        self.photographs = self.photographs_of(self.images)
        self.tokens = worker.references.patch_tokens(self.photographs)
        with worker.device.computing():
            extents = worker.upload(worker.extents(self.images, (GRID, GRID)))
            self.is_padding = is_padding(extents, (GRID, GRID))

    def photographs_of(self, images: np.ndarray, suspect: Suspect | None = None) -> torch.Tensor:
        found = []
        for some in (images[rows] for rows in slices(len(images), AT_ONCE)):
            pixels = self.worker.pixels(some)
            with self.worker.device.computing():
                pixels = suspect.added(pixels, self.worker.placements(some)) if suspect else pixels
                if self.worker.is_padded:  # Its edge would look like a mark.
                    extents = self.worker.extents(some, pixels.shape[1:3])
                    pixels = mirrored(pixels, self.worker.upload(extents))
                found.append(as_photographs(pixels))
        with self.worker.device.computing():
            return torch.cat(found)

    def thing(self, kind: str, target: int | None, masks: np.ndarray, role: str = UNKNOWN) -> Thing:
        outlines = Outlines.of(self.images, masks)
        return Thing(
            kind=kind, target=target, role=role, outlines=outlines, searched=np.sort(self.images)
        )
