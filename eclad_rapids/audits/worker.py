"""The worker that runs a finished run's model again, on some of the run's images."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from eclad_rapids.backend.device import slices
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.batching import retry_on_out_of_memory
from eclad_rapids.execution.job import Job
from eclad_rapids.methods.base.worker import RunWorker
from eclad_rapids.methods.eclad.engine import Engine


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


class AuditWorker(RunWorker):
    """Runs the model on some of a run's images.

    Those are the job's images, and its `extra` holds their sorted positions in the run.
    """

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.positions: np.ndarray = job.extra
        self.engine = AuditEngine(self.load_model(), self.plan, self.batching)

    @cached_property
    def _digests(self) -> np.ndarray:
        return self.store.read("image_digest")[self.positions]

    def in_block(self, block: int) -> range:
        """Return the indices in the job of a block's images."""
        return self.plan.indices_in_block(block, self.positions)

    def pixels(self, indices: Sequence[int]) -> torch.Tensor:
        """Read some of the job's images, and refuse those that have changed since the run."""
        batch = self.images.read_many(indices, self.device)
        differs = batch.digests != self._digests[list(indices)]
        if changed := [self.images.names[i] for i in np.compress(differs, indices)]:
            raise InputError(f"{some_of(changed)} changed since the run. Give its own --data.")
        return batch.pixels

    def stored(self, name: str, indices: Sequence[int]) -> np.ndarray:
        """Read an array's rows for some of the job's images, all of which are in one block."""
        return self.run.rows_of(name, self.positions[list(indices)])

    def regions(self, indices: Sequence[int]) -> np.ndarray:
        return self.stored(self.run.traits.region_array, indices)
