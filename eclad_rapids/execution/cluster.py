"""Pools of dask workers: started here, or joined by address, scheduler file or Client."""

import hashlib
import json
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from importlib.util import find_spec
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cloudpickle
import torch
from dask.system import cpu_count
from distributed import Client, LocalCluster, WorkerPlugin

from eclad_rapids._version import source_fingerprint
from eclad_rapids.backend import precision
from eclad_rapids.backend.device import INSTALL_GPU_EXTRA, choose_device, limit_cores
from eclad_rapids.errors import InputError, RunError, first_line
from eclad_rapids.execution.dask_session import PATIENCE_SECONDS, DaskSession
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.pools import Session, blocks_in_flight

_MAIN_GUARD_ADVICE = (
    'Each worker imports your script, so put its work under `if __name__ == "__main__":`. '
    "Or stay in this process with workers=0."
)


def cluster_options(device: str, n_workers: int) -> dict[str, Any]:
    """Return the arguments for a local dask cluster, which listens on loopback only."""
    return {
        "n_workers": n_workers,
        "threads_per_worker": blocks_in_flight(device),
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
    """Start workers on this machine, and stop them on exit."""
    cluster_class = LocalCluster
    if device == "cuda":
        if n_workers > (n_gpus := torch.cuda.device_count()):
            raise InputError(f"--workers is {n_workers}, but there is one per GPU, and {n_gpus}.")
        if find_spec("dask_cuda") is None:
            raise InputError(
                f"Workers on GPUs need dask-cuda. Run {INSTALL_GPU_EXTRA}, "
                "or stay on one GPU with --workers 0."
            )
        from dask_cuda import LocalCUDACluster as cluster_class  # type: ignore[no-redef]

    # True in a worker that is still importing the user's script. Dask would wait there for ever.
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise RunError(f"A worker has run your script again. {_MAIN_GUARD_ADVICE}")
    with ExitStack() as stack:
        # NCCL and Gloo open sockets of their own. Keep those on loopback too.
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        stack.enter_context(
            patch.dict(os.environ, NCCL_SOCKET_IFNAME=loopback, GLOO_SOCKET_IFNAME=loopback)
        )
        try:
            with _shielded_from_ctrl_c():
                cluster = stack.enter_context(cluster_class(**cluster_options(device, n_workers)))
            client = stack.enter_context(Client(cluster, set_as_default=False))
            client.wait_for_workers(n_workers, timeout=PATIENCE_SECONDS)
        except (RuntimeError, OSError) as error:
            raise RunError(
                f"The workers did not start: {first_line(_root_cause(error))}. {_MAIN_GUARD_ADVICE}"
            ) from error
        yield DaskPool(client, device, is_local=True)


@contextmanager
def _shielded_from_ctrl_c() -> Iterator[None]:
    """Block Ctrl-C for good in the threads and processes that are started inside the context.

    A terminal sends it to them all. If only this process gets it, it can stop its workers in order.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # Starting it later would unblock the signal again.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _root_cause(error: BaseException) -> BaseException:
    """Return the error behind dask's own, which says only that something failed to start."""
    return error if error.__cause__ is None else _root_cause(error.__cause__)


@contextmanager
def join_cluster(scheduler: Any, device: str, n_workers: int | None) -> Iterator["DaskPool"]:
    """Join a running cluster, and wait until it has `n_workers` workers (by default, one).

    A Client that was passed in stays open.
    """
    is_given = isinstance(scheduler, Client)
    with nullcontext(scheduler) if is_given else closing(_connect(os.fspath(scheduler))) as client:
        try:
            client.wait_for_workers(n_workers or 1, timeout=PATIENCE_SECONDS)
        except TimeoutError as error:
            raise RunError(
                f"The scheduler has {len(client.nthreads())} of {n_workers or 1} workers after "
                f"{PATIENCE_SECONDS} s. Start them with `dask cuda worker` or `dask worker`."
            ) from error
        yield DaskPool(client, device)


def _connect(scheduler: str) -> Any:
    """Return a Client for a scheduler's address or a scheduler file."""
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


def _core_group() -> str:
    """Identify the cores that this process may use. dask-cuda pins a worker to its GPU's socket."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return f"{socket.gethostname()} {cores}"


def _describe_worker(requested_device: str) -> tuple[str, str, bool, str]:
    """Return this worker's device, code's fingerprint, support for TF32 and group of cores."""
    device = choose_device(requested_device)
    return device, source_fingerprint(), precision.supports_tf32(device), _core_group()


class DaskPool:
    """A `Pool` of the workers of a dask Client."""

    def __init__(self, client: Any, device: str, *, is_local: bool = False) -> None:
        self._client = client
        described = client.run(_describe_worker, device).values()
        devices, versions, have_tf32, core_groups = zip(*described, strict=True)
        if len(set(devices)) > 1:
            raise InputError("Only some workers have a GPU. Stop the others, or use --device cpu.")
        if set(versions) != {source_fingerprint()}:
            raise InputError("Some workers have another eclad-rapids. Install this one on all.")
        self.device: str = devices[0]
        self.size = len(devices)
        self.is_local = is_local
        self.supports_tf32 = all(have_tf32)
        # CPU workers that someone else started keep the threads that they were given.
        self._sharing = Counter(core_groups) if is_local or self.device == "cuda" else None

    @contextmanager
    def session(self, job: Job) -> Iterator[Session]:
        # A rerun gets the same plugin name, and so frees what a killed run left on the workers.
        name = "eclad-" + hashlib.sha256(f"{job.path}/{job.command}".encode()).hexdigest()[:16]
        try:
            payload = cloudpickle.dumps(job)
        except (TypeError, RuntimeError, AttributeError) as error:
            raise InputError(
                f"Cannot send the model or dataset to workers: {first_line(error)}. "
                "Give a model's name and a folder, or run with workers=0."
            ) from error
        self._client.register_plugin(_JobPlugin(payload, self.device, self._sharing), name=name)
        try:
            concurrency = blocks_in_flight(self.device) if job.runs_concurrently else 1
            yield DaskSession(self._client, name, concurrency, has_deadline=job.has_even_tasks)
        finally:
            with suppress(OSError, RuntimeError):  # The cluster may be gone.
                if self._client.status == "running":
                    self._client.unregister_worker_plugin(name)


class _JobPlugin(WorkerPlugin):
    """A plugin that holds a job's state on each worker, even one that joins or restarts later."""

    def __init__(self, payload: bytes, device: str, sharing: Counter[str] | None) -> None:
        """Keep the pickled job. `sharing` counts the workers that run on each group of cores."""
        self._payload, self._device, self._sharing = payload, device, sharing

    def setup(self, worker: Any) -> None:
        self._state: Any = None
        self._cores = 0
        self._lock = threading.Lock()

    def state(self) -> Any:
        # Built by the first task, so that an error reaches the caller and the event loop is free.
        with self._lock:
            if self._sharing is not None:
                self._cores = self._cores or cpu_count() // max(1, self._sharing[_core_group()])
                limit_cores(max(1, self._cores))
            if self._state is None:
                self._state = cloudpickle.loads(self._payload).start(self._device)
        return self._state

    def teardown(self, worker: Any) -> None:
        if self._state is not None:
            self._state.close()
        self._state = None
