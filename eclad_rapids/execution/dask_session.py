"""Submitting tasks to dask workers, and waiting for them without hanging for ever."""

import inspect
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import dask.array as da
import numpy as np
import torch
from distributed import KilledWorker, get_worker
from distributed import wait as wait_for_dask

from eclad_rapids._fallbacks import Fallback, collecting_fallbacks, report_fallback
from eclad_rapids.errors import RunError, first_line
from eclad_rapids.execution.pools import Session, Task, WorkerKilledError

PATIENCE_SECONDS = 120  # how long to wait for workers to start or come back
# A task hangs if others of its kind have ended, and it takes this long and this many times longer.
_HUNG_SECONDS, _HUNG_FACTOR = 1800, 20
_GRACE_SECONDS = 15  # how long to wait for running tasks to end
_POLL_SECONDS = 5
_RESUME_ADVICE = "Run the same command again to resume."


def _on_worker(plugin: str, task: Task, args: tuple[Any, ...]) -> Any:
    """Run a task with the state that the named plugin holds on this worker."""
    return task(get_worker().plugins[plugin].state(), *args)


def _on_worker_with_fallbacks(
    plugin: str, task: Task, args: tuple[Any, ...]
) -> tuple[Any, list[Fallback]]:
    """Run a task, and return its fallbacks with its result. Nobody reads a worker's log."""
    with collecting_fallbacks(pass_on=False) as fallbacks:
        return _on_worker(plugin, task, args), fallbacks


def _is_idle() -> bool:
    """Say whether nothing else runs on this worker. If its GPU is stuck, this never returns."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return len(get_worker().active_threads) == 1


def _wait_briefly(futures: list[Any]) -> None:
    """Wait until the futures are done, for at most `_GRACE_SECONDS`."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while not all(future.done() for future in futures) and time.monotonic() < deadline:
        time.sleep(0.05)


def _is_done_soon(future: Any) -> bool:
    """Wait a few seconds for a future, without fetching its result."""
    if not future.done():
        with suppress(TimeoutError, CancelledError), future.client.as_current():
            wait_for_dask([future], timeout=_POLL_SECONDS)
    return future.done()


class DaskSession(Session):
    """A `Session` whose tasks run on dask workers."""

    def __init__(
        self, client: Any, plugin: str, concurrency: int, *, has_deadline: bool = True
    ) -> None:
        self._has_deadline = has_deadline
        self._kinds: WeakKeyDictionary[Any, Hashable] = WeakKeyDictionary()
        self._longest_wait: dict[Hashable, float] = {}
        self.client = client
        self._plugin = plugin
        self.workers = sorted(client.nthreads())
        self.window = (concurrency + 1) * len(self.workers)

    def submit(self, slot: int, task: Task, *args: Any) -> Any:
        future = self._submit(_on_worker_with_fallbacks, slot, task, args)
        self._kinds[future] = tuple(each for each in (task, *args) if inspect.isfunction(each))
        return future

    def together(self, most: int, task: Task, *args: Any) -> list[Any]:
        chosen = self.workers[:most]
        calls = enumerate((rank, len(chosen), *args) for rank in range(len(chosen)))
        runner = _on_worker_with_fallbacks
        futures = [self._submit(runner, rank, task, own, is_loose=False) for rank, own in calls]
        try:
            # The others would wait for one that has failed, so look at all of them.
            while waiting := [each for each in futures if each.status != "finished"]:
                if ended := [each for each in waiting if each.done()]:
                    self.result(ended[0])
                elif not {*chosen} <= self.client.nthreads().keys():
                    raise RunError(f"A worker was lost. {_RESUME_ADVICE}")
                else:
                    _is_done_soon(waiting[0])
            return list(map(self.result, futures))
        finally:
            self.abandon([each for each in futures if not each.done()])

    def _submit(
        self, runner: Task, slot: int, task: Task, args: tuple[Any, ...], *, is_loose: bool = True
    ) -> Any:
        # With a loose preference, the tasks of a lost worker go to the others.
        worker = self.workers[slot % len(self.workers)]
        return self.client.submit(
            runner,
            self._plugin,
            task,
            args,
            workers=[worker],
            allow_other_workers=is_loose,
            pure=False,
        )

    def result(self, future: Any) -> Any:
        value, fallbacks = self._wait(future)
        for fallback in fallbacks:
            report_fallback(*fallback)
        return value

    def _wait(self, future: Any) -> Any:
        """Wait for a future's result while the cluster has workers and the task does not hang."""
        start = last_seen = time.monotonic()
        kind = self._kinds.pop(future, None)
        # A timeout on `result` would also cut off, and then restart, a slow transfer.
        while not _is_done_soon(future):
            if self.client.status == "running" and self.client.nthreads():
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > PATIENCE_SECONDS:
                raise RunError(
                    f"The cluster has had no worker for {PATIENCE_SECONDS} s. {_RESUME_ADVICE}"
                )
            if self._hangs(kind, waited := time.monotonic() - start):
                raise RunError(
                    f"A task has run for {waited / 60:.0f} minutes, far longer than its like. "
                    "Check its worker's GPU and the file system, and start that worker again. "
                    f"{_RESUME_ADVICE}"
                )
        self._longest_wait[kind] = max(self._longest_wait.get(kind, 0), time.monotonic() - start)
        try:
            return future.result()
        except KilledWorker as error:
            raise WorkerKilledError(
                "Workers keep dying on the same task, most likely for lack of memory. "
                f"Lower --batch-size or --cache-size. {_RESUME_ADVICE}"
            ) from error
        except CancelledError as error:
            raise RunError(f"The connection to the scheduler was lost. {_RESUME_ADVICE}") from error

    def _hangs(self, kind: Hashable, waited: float) -> bool:
        longest = self._longest_wait.get(kind, 0)
        if not self._has_deadline or waited < max(_HUNG_SECONDS, _HUNG_FACTOR * longest):
            return False
        others = (future for future, its_kind in self._kinds.items() if its_kind == kind)
        return kind in self._longest_wait or any(future.done() for future in others)

    def abandon(self, futures: list[Any]) -> None:
        # Dask cannot stop a running task, and none may write once the store's lock is released.
        _wait_briefly(futures)
        if futures and self.client.status == "running":
            self.client.cancel(futures)

    def spread_rows(self, shape: tuple[int, int], meta: Any, task: Task, *args: Any) -> Any:
        """Build a dask array with one part per worker, made there by `task(state, rows, *args)`."""
        edges = np.linspace(0, shape[0], len(self.workers) + 1).astype(int).tolist()
        parts = [
            da.from_delayed(
                self._submit(_on_worker, slot, task, (slice(start, stop), *args)),
                (stop - start, shape[1]),
                meta=meta,
            )
            for slot, (start, stop) in enumerate(pairwise(edges))
        ]
        return da.concatenate(parts)

    def collectively(self, work: Callable[[], Any], seconds: float) -> Any:
        """Run `work`, which makes the workers wait for each other, for at most `seconds`.

        If it fails or runs out of time, the workers that it left stuck are restarted.
        """
        outcome: Future[Any] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        # A daemon thread, since a hung call can be neither stopped nor waited for.
        threading.Thread(target=attempt, daemon=True).start()
        if wait([outcome], seconds).done and outcome.exception() is None:
            return outcome.result()
        error = outcome.exception() if outcome.done() else None
        self._restart_stuck_workers()
        raise error or TimeoutError(f"it gave no answer in {seconds:g} s")

    def _restart_stuck_workers(self) -> None:
        probes = {w: self.client.submit(_is_idle, workers=[w], pure=False) for w in self.workers}
        _wait_briefly(list(probes.values()))
        alive = self.client.nthreads()
        idle = {w for w, probe in probes.items() if probe.status == "finished" and probe.result()}
        self.client.cancel(list(probes.values()))
        if stuck := [w for w in self.workers if w in alive and w not in idle]:
            try:
                self.client.restart_workers(stuck, timeout=PATIENCE_SECONDS)
            except (ValueError, OSError) as error:  # As for workers started with --no-nanny.
                raise RunError(
                    f"Workers are stuck and cannot be restarted: {first_line(error)}. "
                    f"Start them again. {_RESUME_ADVICE}"
                ) from error
        self.workers = sorted(self.client.nthreads()) or self.workers
