"""The choice of a pool from `--device`, `--workers` and `--scheduler`."""

from contextlib import AbstractContextManager, nullcontext

import torch

from eclad_rapids.backend.device import choose_device
from eclad_rapids.execution.pools import InProcess, Pool
from eclad_rapids.options.shared import WorkerOptions


def default_workers(device: str) -> int:
    """Return one worker per GPU if there are several, or else 0 to stay in this process."""
    n_gpus = torch.cuda.device_count() if device == "cuda" else 0
    return n_gpus if n_gpus > 1 else 0


def open_pool(options: WorkerOptions) -> AbstractContextManager[Pool]:
    """Return a context that joins a cluster, starts one, or runs tasks in this process."""
    device, workers, scheduler = options.device, options.workers, options.scheduler
    if scheduler is not None:
        from eclad_rapids.execution.cluster import join_cluster

        return join_cluster(scheduler, device, workers)
    kind = choose_device(device)
    workers = default_workers(kind) if workers is None else workers
    if workers == 0:
        return nullcontext(InProcess(kind))
    from eclad_rapids.execution.cluster import start_cluster

    return start_cluster(kind, workers)
