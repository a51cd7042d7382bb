"""From `--device`, `--workers` and `--scheduler` to a pool."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from eclad_rapids.backend.device import DEVICES, choose_device
from eclad_rapids.errors import require_choice, require_range
from eclad_rapids.execution.pools import InProcess, Pool


def default_workers(device: str) -> int:
    """One per GPU if there are several. Otherwise none: the work stays in this process."""
    n_gpus = torch.cuda.device_count() if device == "cuda" else 0
    return n_gpus if n_gpus > 1 else 0


def open_pool(device: str, workers: int | None, scheduler: Any) -> AbstractContextManager[Pool]:
    require_choice("--device", device, DEVICES)
    require_range("--workers", workers, 0)
    if scheduler is not None:
        from eclad_rapids.execution.cluster import join_cluster

        return join_cluster(scheduler, device, workers)
    device = choose_device(device)
    workers = default_workers(device) if workers is None else workers
    if workers == 0:
        return nullcontext(InProcess(device))
    from eclad_rapids.execution.cluster import start_cluster

    return start_cluster(device, workers)
