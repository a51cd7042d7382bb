"""Where tasks run. A task is a function of a worker's state and a few small arguments."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol

from eclad_rapids._progress import log, track
from eclad_rapids.backend import precision
from eclad_rapids.errors import RunError, some_of
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.journal import Journal, Record
from eclad_rapids.store.locks import require_locks_held

Task = Callable[..., Any]


class WorkerKilledError(RunError):
    """Raised when one task kills each worker that takes it. The pool itself can go on."""


def blocks_in_flight(device: str) -> int:
    """Return how many blocks a worker handles at once.

    While one block holds a GPU, the others decode, read or write.
    """
    return 4 if device == "cuda" else 1


class Session(ABC):
    """A job, started on a pool."""

    window: int  # the most tasks that `map` has submitted and not yet collected

    @abstractmethod
    def submit(self, slot: int, task: Task, *args: Any) -> Any:
        """Start `task(state, *args)`, and return a future for `result`.

        Tasks with the same `slot` prefer the same worker, so that they can use its cache.
        """

    @abstractmethod
    def result(self, future: Any) -> Any: ...

    @abstractmethod
    def abandon(self, futures: list[Any]) -> None:
        """Stop tasks whose results are no longer wanted."""

    def call(self, task: Task, *args: Any) -> Any:
        """Run one task, and return its result."""
        return self.result(self.submit(0, task, *args))

    def together(self, most: int, task: Task, *args: Any) -> list[Any]:
        """Run `task(state, rank, count, *args)` on each of up to `most` workers, all at once."""
        return [self.call(task, 0, 1, *args)]

    def map(self, task: Task, blocks: Iterable[int], *args: Any) -> Iterator[Any]:
        """Yield each `task(state, block, *args)` in block order, so that sums are repeatable."""
        return self.map_calls(task, ((block, (block, *args)) for block in blocks))

    def map_calls(self, task: Task, calls: Iterable[tuple[int, Sequence[Any]]]) -> Iterator[Any]:
        """Yield each `task(state, *args)` in order, for calls that have a slot and arguments."""
        pending: deque[Any] = deque()
        try:
            for slot, args in calls:
                require_locks_held()
                pending.append(self.submit(slot, task, *args))
                if len(pending) >= self.window:
                    yield self.result(pending.popleft())
            while pending:
                yield self.result(pending.popleft())
        finally:
            self.abandon(list(pending))


class Pool(Protocol):
    """The workers on which a job can be started."""

    device: str  # cpu or cuda
    size: int  # workers
    is_local: bool  # whether they all share this machine's memory
    supports_tf32: bool  # on every worker

    def session(self, job: Job) -> AbstractContextManager[Session]: ...


class InProcess:
    """A `Pool` whose only worker is this process."""

    size = 1
    is_local = True

    def __init__(self, device: str) -> None:
        self.device = device
        self.supports_tf32 = precision.supports_tf32(device)

    @contextmanager
    def session(self, job: Job) -> Iterator[Session]:
        concurrency = blocks_in_flight(self.device) if job.runs_concurrently else 1
        with closing(job.start(self.device)) as state, ThreadPoolExecutor(concurrency) as threads:
            yield _ThreadSession(state, threads, concurrency)


class _ThreadSession(Session):
    """A `Session` whose tasks run in this process."""

    def __init__(self, state: Any, threads: ThreadPoolExecutor, concurrency: int) -> None:
        self._state = state
        self._threads = threads
        self.window = concurrency

    def submit(self, slot: int, task: Task, *args: Any) -> Future[Any]:
        if self.window > 1:
            # In a copy of the caller's context, the task's fallbacks reach the caller's collector.
            return self._threads.submit(copy_context().run, task, self._state, *args)
        # Run in this thread. Another would start a second set of OpenMP threads, and delay Ctrl-C.
        done: Future[Any] = Future()
        done.set_result(task(self._state, *args))
        return done

    def result(self, future: Future[Any]) -> Any:
        return future.result()

    def abandon(self, futures: list[Future[Any]]) -> None:
        wait([future for future in futures if not future.cancel()])


def _run_and_record(
    state: Any, block: int, journal: Journal, stage: str, send: bool, task: Task, *args: Any
) -> Record:
    """Run a task on a block, and save its record. Return the record if `send`, else `{}`."""
    with journal.recording_fallbacks():
        record = task(state, block, *args)
    journal.save(f"{stage}/{block}", record)
    return record if send else {}


class BlockRunner:
    """A runner of stages over all blocks, which skips the blocks that the journal already holds.

    `is_intact` says, for a stage and a block, whether what was written to the store is still there.
    """

    def __init__(
        self,
        session: Session,
        journal: Journal,
        n_blocks: int,
        is_intact: Callable[[str, int], bool] = lambda _stage, _block: True,
    ) -> None:
        self._is_intact = is_intact
        self.session = session
        self.journal = journal
        self.n_blocks = n_blocks

    def over(self, n_units: int) -> "BlockRunner":
        """Return a runner for a stage that has `n_units` units of work other than blocks."""
        return BlockRunner(self.session, self.journal, n_units)

    def each(self, stage: str, description: str, task: Task, *args: Any) -> list[dict[str, Any]]:
        """Run a stage, and return the record of each block."""
        return [dict(record) for record in self._records(stage, description, True, task, args)]

    def run(self, stage: str, description: str, task: Task, *args: Any) -> None:
        """Run a stage whose records are large and read by workers only, so none is fetched."""
        for _ in self._records(stage, description, False, task, args):
            pass

    def total(self, stage: str, description: str, task: Task, *args: Any) -> Record:
        """Run a stage, and return the sum of the blocks' records, name by name."""

        def add_up() -> Record:
            totals: dict[str, Any] = {}
            for record in self._records(stage, description, True, task, args):
                totals = {name: totals.get(name, 0) + value for name, value in record.items()}
            return totals

        if stage in self.journal and self._damaged(stage, range(self.n_blocks)):
            self.journal.forget(stage)
        return self.journal.once(stage, add_up)

    def _damaged(self, stage: str, blocks: Sequence[int]) -> list[int]:
        """Return those of the blocks whose output in the store is damaged, and warn of them."""
        with ThreadPoolExecutor() as threads:
            intact = list(threads.map(partial(self._is_intact, stage), blocks))
        damaged = [block for block, is_intact in zip(blocks, intact, strict=True) if not is_intact]
        if damaged:
            log.warning("Damaged chunks: doing %s again for the blocks %s", stage, some_of(damaged))
        return damaged

    def _records(
        self, stage: str, description: str, send: bool, task: Task, args: tuple[Any, ...]
    ) -> Iterator[Record]:
        """Run the unfinished blocks. If `send`, yield the records of all blocks, in order."""
        blocks = range(self.n_blocks)
        finished = {block for block in blocks if f"{stage}/{block}" in self.journal}
        for block in self._damaged(stage, sorted(finished)):
            self.journal.forget(f"{stage}/{block}")
            finished.remove(block)
        todo = [block for block in blocks if block not in finished]
        fresh = self.session.map(_run_and_record, todo, self.journal, stage, send, task, *args)
        for block in track(blocks, description, self.n_blocks):
            if block not in finished:
                yield next(fresh)
            elif send:
                yield self.journal.load(f"{stage}/{block}")
