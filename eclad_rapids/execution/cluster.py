"""Pools of dask workers: started here, or joined by address, scheduler file or Client."""

import hashlib
import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cloudpickle
import dask.array as da
import numpy as np
import torch
from dask.system import CPU_COUNT
from distributed import Client, KilledWorker, LocalCluster, WorkerPlugin, get_worker

from eclad_rapids._version import __version__
from eclad_rapids.backend.device import INSTALL_GPU_EXTRA, choose_device
from eclad_rapids.errors import InputError, RunError, first_line
from eclad_rapids.execution.pools import DeadlyTaskError, Job, Session, Task, lanes_for

_PATIENCE_SECONDS, _GRACE_SECONDS = 120, 15
_RESUME = "Run the same command again to resume."


def cluster_options(device: str, n_workers: int) -> dict[str, Any]:
    return {
        "n_workers": n_workers,
        "threads_per_worker": lanes_for(device),
        "host": "127.0.0.1",
        # None would still open port 8787, on every interface.
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
        # The cache is bounded by --cache-size. Dask cannot spill it, and would pause for ever.
        "memory_limit": 0,
        "silence_logs": logging.CRITICAL,
    }


@contextmanager
def start_cluster(device: str, n_workers: int) -> Iterator["DaskPool"]:
    kind = LocalCluster
    if device == "cuda":
        if n_workers > (n_gpus := torch.cuda.device_count()):
            raise InputError(f"--workers is {n_workers}, but there is one per GPU, and {n_gpus}.")
        if find_spec("dask_cuda") is None:
            raise InputError(
                f"Workers on GPUs need dask-cuda. Run {INSTALL_GPU_EXTRA}, "
                "or stay on one GPU with --workers 0."
            )
        from dask_cuda import LocalCUDACluster as kind  # type: ignore[no-redef]

    # NCCL, which cuml.dask starts, opens sockets of its own.
    with (
        patch.dict(os.environ, NCCL_SOCKET_IFNAME="lo"),
        kind(**cluster_options(device, n_workers)) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.wait_for_workers(n_workers, timeout=_PATIENCE_SECONDS)
        yield DaskPool(client, device, cores=max(1, CPU_COUNT // n_workers))


@contextmanager
def join_cluster(scheduler: Any, device: str, n_workers: int | None) -> Iterator["DaskPool"]:
    """Wait for `n_workers`, or for one. A Client that was passed in stays open."""
    client = scheduler if isinstance(scheduler, Client) else _connect(os.fspath(scheduler))
    try:
        try:
            client.wait_for_workers(n_workers or 1, timeout=_PATIENCE_SECONDS)
        except TimeoutError as error:
            raise RunError(
                f"The scheduler has {len(client.nthreads())} of {n_workers or 1} workers after "
                f"{_PATIENCE_SECONDS} s. Start them with `dask cuda worker` or `dask worker`."
            ) from error
        yield DaskPool(client, device)
    finally:
        if client is not scheduler:
            client.close()


def _connect(scheduler: str) -> Any:
    address = scheduler
    if ":" not in scheduler or Path(scheduler).is_file():
        try:
            address = json.loads(Path(scheduler).read_bytes())["address"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{scheduler} is neither an address such as tcp://host:8786 nor a scheduler file. "
                "Wait until `dask scheduler --scheduler-file` has written it."
            ) from error
    try:
        return Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No dask scheduler answers at {address}: {first_line(error)}. Check --scheduler."
        ) from error


def _describe_worker(requested_device: str) -> tuple[str, str]:
    return choose_device(requested_device), __version__


class DaskPool:
    def __init__(self, client: Any, device: str, cores: int | None = None) -> None:
        self._client = client
        self._cores = cores
        devices, versions = zip(*client.run(_describe_worker, device).values(), strict=True)
        if len(set(devices)) > 1:
            raise InputError("Only some workers have a GPU. Stop the others, or use --device cpu.")
        if set(versions) != {__version__}:
            raise InputError(f"Install eclad-rapids {__version__} on every worker, as it is here.")
        self.device: str = devices[0]
        self.size = len(devices)
        self.is_here = cores is not None

    @contextmanager
    def session(self, job: Job) -> Iterator[Session]:
        # A second attempt takes the name over, and so frees what a killed one left on the workers.
        name = "eclad-" + hashlib.sha256(job.key.encode()).hexdigest()[:16]
        try:
            payload = cloudpickle.dumps(job)
        except (TypeError, RuntimeError, AttributeError) as error:
            raise InputError(
                f"Cannot send the model or dataset to workers: {first_line(error)}. "
                "Give a model's name and a folder, or run with workers=0."
            ) from error
        self._client.register_plugin(_JobPlugin(payload, self.device, self._cores), name=name)
        try:
            yield DaskSession(self._client, name, lanes_for(self.device) if job.overlaps else 1)
        finally:
            with suppress(OSError, RuntimeError):  # The cluster may be gone.
                if self._client.status == "running":
                    self._client.unregister_worker_plugin(name)


class _JobPlugin(WorkerPlugin):
    """Holds a job's state on each worker, also on those that join or restart later."""

    def __init__(self, payload: bytes, device: str, cores: int | None) -> None:
        self._payload, self._device, self._cores = payload, device, cores

    def setup(self, worker: Any) -> None:
        self._state: Any = None
        self._lock = threading.Lock()

    def state(self) -> Any:
        # Built by the first task, so that an error reaches the caller and the event loop is free.
        with self._lock:
            if self._cores is not None:
                torch.set_num_threads(self._cores)
            if self._state is None:
                self._state = cloudpickle.loads(self._payload).start(self._device)
        return self._state

    def teardown(self, worker: Any) -> None:
        if self._state is not None:
            self._state.close()
        self._state = None


def _on_worker(plugin: str, task: Task, args: tuple[Any, ...]) -> Any:
    return task(get_worker().plugins[plugin].state(), *args)


class DaskSession(Session):
    def __init__(self, client: Any, plugin: str, lanes: int) -> None:
        self.client = client
        self._plugin = plugin
        self.workers = sorted(client.nthreads())
        self.window = (lanes + 1) * len(self.workers)

    def submit(self, slot: int, task: Task, *args: Any) -> Any:
        # The preference is loose, so the tasks of a lost worker go to the others.
        worker = self.workers[slot % len(self.workers)]
        return self.client.submit(
            _on_worker,
            self._plugin,
            task,
            args,
            workers=[worker],
            allow_other_workers=True,
            pure=False,
        )

    def result(self, future: Any) -> Any:
        last_seen = time.monotonic()
        while time.monotonic() - last_seen < _PATIENCE_SECONDS:
            try:
                return future.result(timeout=5)
            except TimeoutError:
                if future.status == "error":
                    raise
                if self.client.status == "running" and self.client.nthreads():
                    last_seen = time.monotonic()
            except KilledWorker as error:
                raise DeadlyTaskError(
                    "Workers keep dying on the same task, most likely for lack of memory. "
                    f"Lower --batch-size or --cache-size. {_RESUME}"
                ) from error
            except CancelledError as error:
                raise RunError(f"The connection to the scheduler was lost. {_RESUME}") from error
        raise RunError(f"The cluster has had no worker for {_PATIENCE_SECONDS} s. {_RESUME}")

    def abandon(self, futures: list[Any]) -> None:
        # Dask cannot stop a task that has begun, and it must not write after the lock is gone.
        deadline = time.monotonic() + _GRACE_SECONDS
        while not all(future.done() for future in futures) and time.monotonic() < deadline:
            time.sleep(0.05)
        if futures and self.client.status == "running":
            self.client.cancel(futures)

    def spread_rows(self, shape: tuple[int, int], meta: Any, task: Task, *args: Any) -> Any:
        """A dask array with one part per worker, each made there by `task(state, rows, *args)`."""
        edges = np.linspace(0, shape[0], len(self.workers) + 1).astype(int).tolist()
        parts = [
            da.from_delayed(
                self.submit(slot, task, slice(start, stop), *args),
                (stop - start, shape[1]),
                meta=meta,
            )
            for slot, (start, stop) in enumerate(pairwise(edges))
        ]
        return da.concatenate(parts)
