"""The worker that runs a finished run's model again, on images as they are or edited."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from eclad_rapids.audits.expected_region import ExpectedRegion
from eclad_rapids.backend.device import slices
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.batching import retry_on_out_of_memory
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.journal import Journal
from eclad_rapids.methods.base.worker import RunWorker
from eclad_rapids.methods.eclad.engine import Engine

SCAN_STAGE = "scan"

Edit = Callable[..., torch.Tensor]
"""Makes (row, variant, y, x, channel) images from (row, role, y, x, channel) ones."""


class AuditEngine(Engine):
    """Extends ECLAD's engine with the forward passes that experiments need."""

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return the (image, output) logits, on the device. The caller holds the device."""
        batches = slices(len(pixels), self.batching.batch_size)
        return torch.cat(
            [self.network.forward(pixels[b], differentiate=False).logits for b in batches]
        )

    @retry_on_out_of_memory
    def log_odds(self, pixels: torch.Tensor, output: int) -> np.ndarray:
        """Return the log-odds of one output against all others, for each image."""
        logits = self.logits(pixels)
        outputs = torch.full((len(logits),), output, device=logits.device)
        return log_odds(logits, outputs).cpu().numpy()


def log_odds(logits: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    """Return the log-odds of each row's output against all others, which do not saturate."""
    own = outputs[:, None]
    return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).logsumexp(dim=1)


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
        self, positions: np.ndarray, outputs: np.ndarray, edit: Edit, *arrays: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run the model on edited images, and return its (row, variant) log-odds and top outputs.

        Each row of `positions` names the images that one edit needs, and the log-odds are those of
        the row's entry in `outputs`. `edit` gets some rows' images, and their part of `arrays`.
        """
        needed, places = np.unique(positions, return_inverse=True)
        pixels, inputs = self.pixels(needed), (places.reshape(positions.shape), outputs, *arrays)

        def run_batches() -> np.ndarray:
            images, results = self.device.send(pixels), []
            for part in slices(len(positions), self.batching.batch_size):
                place, output, *rest = (torch.tensor(a[part]).to(images.device) for a in inputs)
                edited = edit(images[place].float(), *rest)
                logits = self.engine.logits(edited.flatten(0, 1))
                odds = log_odds(logits, output.repeat_interleave(edited.shape[1]))
                results.append(torch.stack([odds, logits.argmax(dim=1)]).view(2, len(place), -1))
            return torch.cat(results, dim=1).cpu().numpy()

        odds, top = self.batching.retrying(run_batches)
        return odds, top.astype(int)
