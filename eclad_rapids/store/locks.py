"""One writer at a time for each store, also where the file system has no locks."""

import errno
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from eclad_rapids._progress import log

_LEASE_SECONDS = 60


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
