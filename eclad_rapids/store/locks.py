"""One writer at a time for each store, also where the file system has no locks."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from eclad_rapids._files import is_disk_full
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, StoreError

_LEASE_SECONDS = 60


def hidden_sibling(out: Path, role: str) -> Path:
    return out.with_name(f".{out.name}.{role}")


@contextmanager
def locked(out: Path, *, can_move: bool = True) -> Iterator[None]:
    """Hold a store's lock. `can_move` says that the user could write somewhere else instead."""
    try:
        lock = acquire_lock(hidden_sibling(out, "lock"))
    except Timeout as error:
        remedy = "Wait for it to end, or choose another --out" if can_move else "Wait for it to end"
        raise StoreError(f"Another process is writing {out}. {remedy}.") from error
    except OSError as error:
        if is_disk_full(error):
            raise
        remedy = "Choose another --out" if can_move else "Copy the store to a folder of your own"
        raise InputError(f"Cannot write in {out.parent}: {error.strerror}. {remedy}.") from error
    try:
        yield
    finally:
        lock.release()


def acquire_lock(path: Path) -> BaseFileLock:
    """Take a lock that a dead process cannot keep. Raise `Timeout` if a live one holds it."""
    lock = FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return _acquire_lease(path.with_suffix(".lease"))
    return lock


def _acquire_lease(path: Path) -> BaseFileLock:
    """Take a marker file that its holder keeps renewing, as on Lustre without `flock`."""
    lease = SoftFileLease(path, lease_duration=_LEASE_SECONDS)
    try:
        lease.acquire(blocking=False)
    except Timeout:
        log.info("Waiting %d s to see whether the job that holds %s is alive", _LEASE_SECONDS, path)
        lease.acquire(timeout=1.25 * _LEASE_SECONDS, poll_interval=_LEASE_SECONDS / 60)
    return lease
