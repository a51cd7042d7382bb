"""Progress on stderr: a bar on a terminal, log lines anywhere else."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from eclad_rapids._terminal import printable

T = TypeVar("T")

log = logging.getLogger("eclad_rapids")
console = Console(stderr=True, markup=False, highlight=False, emoji=False)

_SECONDS_BETWEEN_LINES = 10.0
_is_quiet = ContextVar("is_quiet", default=False)


def _prepare_record(record: logging.LogRecord) -> bool:
    """Make a record safe to print, since it may hold users' names, and drop it in `quiet`."""
    record.msg, record.args = printable(record.getMessage()), None
    return not _is_quiet.get()


log.addFilter(_prepare_record)


@contextmanager
def quiet() -> Iterator[None]:
    """Silence a run that is a step of something larger, which reports for itself."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def warn_even_if_quiet(message: str) -> None:
    token = _is_quiet.set(False)
    try:
        log.warning("%s", message)
    finally:
        _is_quiet.reset(token)


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield the items while showing how many of `total` are done."""
    if (console.is_terminal or console.is_jupyter) and not _is_quiet.get():
        return _with_bar(items, description, total)
    return _with_lines(items, description, total)


def _with_bar(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    label = TextColumn("{task.description:<26}", markup=False)
    clock = TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(label, BarColumn(), MofNCompleteColumn(), clock, console=console) as progress:
        task = progress.add_task(description, total=total)
        for item in items:
            yield item
            progress.advance(task)


def _with_lines(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    start = last_line = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        now = time.monotonic()
        if done == total or now - last_line >= _SECONDS_BETWEEN_LINES:
            log.info("%s: %d/%d in %.1f s", description, done, total, now - start)
            last_line = now
