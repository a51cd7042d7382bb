"""Telling the user that a slower way took the place of the usual one.

The code that falls back calls `report_fallback`. Whoever runs it collects those reports, in order
to keep them in a store or to send them back from a worker. In the end they are logged.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from eclad_rapids._progress import warn_even_if_quiet


class Fallback(NamedTuple):
    kind: str  # kernel, decoder, library, memory, model or precision
    message: str


Listener = Callable[[Fallback], None]

_listener: ContextVar[Listener] = ContextVar(
    "fallback_listener", default=lambda fallback: warn_even_if_quiet(fallback.message)
)


def report_fallback(kind: str, message: str) -> None:
    """Report a fallback, in a whole sentence that says what failed and what ran in its place."""
    _listener.get()(Fallback(kind, message))


@contextmanager
def collecting_fallbacks(
    on_new: Listener | None = None, *, pass_on: bool = True
) -> Iterator[list[Fallback]]:
    """Yield a list that receives each distinct fallback reported inside the block.

    Each is also handed to `on_new`, and with `pass_on` to the collector around this one.
    """
    found: list[Fallback] = []
    outer, lock = _listener.get(), threading.Lock()

    def listen(fallback: Fallback) -> None:
        with lock:
            if fallback in found:
                return
            found.append(fallback)
        if pass_on:
            outer(fallback)
        if on_new is not None:
            on_new(fallback)

    token = _listener.set(listen)
    try:
        yield found
    finally:
        _listener.reset(token)


def as_attribute(fallbacks: Iterable[Fallback]) -> list[dict[str, str]]:
    """Return fallbacks as a store holds them, in an order that does not depend on timing."""
    return [fallback._asdict() for fallback in sorted(fallbacks)]
