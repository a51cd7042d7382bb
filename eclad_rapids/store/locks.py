"""One writer at a time for each store, also where the file system has no locks."""

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from eclad_rapids._files import is_disk_full
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, StoreError

_LEASE_SECONDS = 60
_held: ContextVar[tuple[tuple[Path, threading.Event], ...]] = ContextVar("locks", default=())


def hidden_sibling(out: Path, role: str) -> Path:
    return out.with_name(f".{out.name}.{role}")


@contextmanager
def locked(out: Path, *, can_move: bool = True) -> Iterator[None]:
    """Hold a store's lock. `can_move` says that the user could write somewhere else instead."""
    is_lost = threading.Event()
    try:
        lock = acquire_lock(hidden_sibling(out, "lock"), lambda _loss: is_lost.set())
    except Timeout as error:
        remedy = "Wait for it to end, or choose another --out" if can_move else "Wait for it to end"
        raise StoreError(f"Another process is writing {out}. {remedy}.") from error
    except OSError as error:
        if is_disk_full(error):
            raise
        remedy = "Choose another --out" if can_move else "Copy the store to a folder of your own"
        raise InputError(f"Cannot write in {out.parent}: {error.strerror}. {remedy}.") from error
    token = _held.set((*_held.get(), (out, is_lost)))
    try:
        with lock:
            yield
            require_locks_held()
    finally:
        _held.reset(token)


@contextmanager
def reserved(file: Path) -> Iterator[None]:
    """Keep other processes from writing a file, and leave no lock beside it afterwards."""
    with locked(file := file.resolve()):
        try:
            yield
        finally:  # Whoever has opened it meanwhile still needs the lease, which is held.
            hidden_sibling(file, "lock").unlink(missing_ok=True)


def require_locks_held() -> None:
    """Stop a writer that has lost a lock. It calls this between tasks, and before it commits."""
    for out, is_lost in _held.get():
        if is_lost.is_set():
            raise StoreError(
                f"This process has lost its lock on {out}, as happens if it stalls for a minute "
                "and another takes over. Wait for that one to end, and run the same command again."
            )


def acquire_lock(path: Path, on_loss: Callable[[object], None] | None = None) -> ExitStack:
    """Take a lock that a dead process cannot keep. Raise `Timeout` if a live one holds it.

    `flock` answers at once, but some shared file systems lack it, and on others it binds one node
    only. So the holder also keeps renewing a marker file, its *lease*.
    """
    with ExitStack() as held:
        lock = FileLock(path, blocking=False, fallback_to_soft=False)
        try:
            held.enter_context(lock.acquire())
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        marker = path.with_suffix(".lease")
        lease = SoftFileLease(marker, lease_duration=_LEASE_SECONDS, on_compromise=on_loss)
        try:
            lease.acquire(blocking=False)
        except Timeout:
            log.info(
                "Waiting %d s to see whether the job that holds %s is alive", _LEASE_SECONDS, marker
            )
            lease.acquire(timeout=1.25 * _LEASE_SECONDS, poll_interval=_LEASE_SECONDS / 60)
        held.callback(lease.release)
        return held.pop_all()
