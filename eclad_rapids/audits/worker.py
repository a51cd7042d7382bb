"""The worker that runs a finished run's model again, on images as they are or edited."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from eclad_rapids.audits.expected_region import ExpectedRegion
from eclad_rapids.backend.device import slices
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.batching import retry_on_out_of_memory
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.journal import Journal
from eclad_rapids.methods.base.worker import RunWorker
from eclad_rapids.methods.eclad.engine import Engine
from eclad_rapids.models.spatial_heads import SpatialHead
from eclad_rapids.runs.answers import LACKS

SCAN_STAGE = "scan"

Edit = Callable[..., torch.Tensor]
"""Makes (row, variant, y, x, channel) images from (row, role, y, x, channel) ones."""


class AuditEngine(Engine):
    """Extends ECLAD's engine with the forward passes that experiments need."""

    def answers(
        self, variants: torch.Tensor, outputs: torch.Tensor, *, in_place: bool
    ) -> torch.Tensor:
        """Return the odds of each row's output, and the top outputs, as (2, row, variant).

        `variants` is (row, variant, y, x, channel). Where an image can have several classes, the
        top output is the row's own or `LACKS`. With `in_place`, a segmenter or a detector is asked
        only about the place in which it finds the class in the row's first variant. The caller
        holds the device.
        """
        head, shape = self.network.head, variants.shape[:2]
        pixels, asked = variants.flatten(0, 1), outputs.repeat_interleave(shape[1])
        read = head.odds_map if in_place and isinstance(head, SpatialHead) else head.odds
        found, tops = [], []
        for batch in slices(len(pixels), self.batching.batch_size):
            logits = self.network.forward(pixels[batch], differentiate=False).logits
            found.append(read(logits, asked[batch]))
            if head.task.is_exclusive:
                tops.append(logits.argmax(dim=1))
        odds = torch.cat(found).unflatten(0, shape)
        if odds.ndim > 2:
            place = odds[:, :1] > 0
            odds = odds.where(place, 0).sum(dim=(2, 3)) / place.sum(dim=(2, 3)).clamp(min=1)
        top = torch.cat(tops).view(shape) if tops else outputs[:, None].where(odds > 0, LACKS)
        return torch.stack([odds, top])

    @retry_on_out_of_memory
    def odds(self, variants: torch.Tensor, outputs: np.ndarray) -> np.ndarray:
        """Return the (row, variant) odds of the `answers` in place, for variants on the host."""
        asked = torch.as_tensor(outputs, device=self.device.torch)
        return self.answers(variants, asked, in_place=True)[0].cpu().numpy()


class Shared(NamedTuple):
    """Holds what an audit's job sends to each worker, as its `extra`."""

    scan: Journal
    region: ExpectedRegion | None


class AuditWorker(RunWorker):
    """Runs a finished run's model on its images, which tasks name by their positions in the run."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.shared: Shared = job.extra
        self.engine = AuditEngine(self.load_model(), self.plan, self.batching)

    @property
    def region(self) -> ExpectedRegion:
        assert self.shared.region is not None
        return self.shared.region

    @cached_property
    def scanned(self) -> dict[str, np.ndarray]:
        """What the finished scan has recorded about every image."""
        names = (f"{SCAN_STAGE}/{block}" for block in range(self.plan.n_blocks))
        records = list(map(self.shared.scan.load, names))
        return {name: np.concatenate([record[name] for record in records]) for name in records[0]}

    @cached_property
    def _digests(self) -> np.ndarray:
        return self.store.read("image_digest")

    @cached_property
    def given(self) -> sparse.csr_array:
        """The classes that the model gives each image."""
        return self.run.answers.given()

    def in_block(self, block: int, positions: np.ndarray) -> np.ndarray:
        """Return those of some sorted positions that lie in a block."""
        return positions[self.plan.indices_in_block(block, positions)]

    def pixels(self, positions: np.ndarray) -> torch.Tensor:
        """Read some images, and refuse those that have changed since the run."""
        batch = self.images.read_many(positions.tolist(), self.device)
        differs = batch.digests != self._digests[positions]
        if changed := [self.images.names[i] for i in positions[differs]]:
            raise InputError(f"{some_of(changed)} changed since the run. Give its own --data.")
        return batch.pixels

    def regions(self, positions: np.ndarray) -> np.ndarray:
        """Read the labels or masks of the images at some sorted positions."""
        return self.run.rows_of(self.run.traits.region_array, positions)

    def answers(
        self,
        positions: np.ndarray,
        outputs: np.ndarray,
        edit: Edit,
        *arrays: np.ndarray,
        in_place: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run the model on edited images, and return its (row, variant) log-odds and top outputs.

        Each row of `positions` names the images that one edit needs, and the log-odds are those of
        the row's entry in `outputs`. `edit` gets some rows' images, and their part of `arrays`.
        `in_place` is as for `AuditEngine.answers`.
        """
        needed, places = np.unique(positions, return_inverse=True)
        pixels, inputs = self.pixels(needed), (places.reshape(positions.shape), outputs, *arrays)

        def run_batches() -> np.ndarray:
            images, results = self.device.send(pixels), []
            for part in slices(len(positions), self.batching.batch_size):
                place, output, *rest = (torch.tensor(a[part]).to(images.device) for a in inputs)
                edited = edit(images[place].float(), *rest)
                results.append(self.engine.answers(edited, output, in_place=in_place))
            return torch.cat(results, dim=1).cpu().numpy()

        odds, top = self.batching.retrying(run_batches)
        return odds, top.astype(int)
