"""What every command shares: logging, signals, output and exit codes."""

import inspect
import json
import logging
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from types import FrameType
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from eclad_rapids._files import is_disk_full
from eclad_rapids._progress import console, log
from eclad_rapids._remote import with_urls
from eclad_rapids._terminal import printable, show
from eclad_rapids.errors import EcladError, RunError, first_line

SAID_NO, BAD_INPUT, BROKEN = 1, 2, 3  # the exit codes

_CRASH = "The traceback shows where. If that is not in your own code, please report it."
_Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]


@dataclass(frozen=True)
class Outcome:
    """A command's result, for a program and for a person."""

    document: dict[str, Any]
    text: str
    failed: bool = False  # whether a gate or a repair has said no
    is_broken: bool = False  # whether some of the work could not be done


class _StderrHandler(logging.Handler):
    """A log handler that writes to stderr: styled on a terminal, and with the time elsewhere."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = ("Warning: " if is_warning else "") + with_urls(record.getMessage())
        if console.is_terminal:
            console.print(text, style="bold yellow" if is_warning else "dim", soft_wrap=True)
        else:
            with suppress(OSError):  # A log on a full disk must not end the run.
                show(f"{datetime.now():%Y-%m-%d %H:%M:%S} {text}", sys.stderr)


class _Terminated(KeyboardInterrupt):
    """SIGTERM, as Slurm sends it at a job's time limit."""


def _terminate(_number: int, _frame: FrameType | None) -> NoReturn:
    raise _Terminated


@contextmanager
def _supervised() -> Iterator[None]:
    """Send the log and stray prints to stderr, and treat SIGTERM as an interruption."""
    handler = _StderrHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        # A user's model may print, and stdout is for the result alone.
        with redirect_stdout(sys.stderr):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        log.removeHandler(handler)


def _fail(message: str, code: int, as_json: bool) -> NoReturn:
    """Print an error, also as JSON if that was asked for, and exit with `code`."""
    message = with_urls(message)
    with suppress(OSError):  # If printing fails too, only the exit code is left.
        show(f"Error: {printable(message)}", sys.stderr)
        if as_json:
            show(json.dumps({"error": message, "exit_code": code}), sys.stdout)
    raise typer.Exit(code)


def _message_and_code(error: OSError) -> tuple[str, int]:
    """Return a message and an exit code for what the operating system has refused."""
    cause = error.strerror or first_line(error)
    if is_disk_full(error):
        remedy = "Free some space and run the same command again."
        return f"The disk is full ({cause}). {remedy}", BROKEN
    if error.filename is None:
        remedy = "Check the disk, and run the command again."
        return f"Reading or writing failed: {cause}. {remedy}", BROKEN
    if isinstance(error, PermissionError):
        return f"No permission for {error.filename}. Choose another path.", BAD_INPUT
    return f"Cannot use {error.filename}: {cause}. Choose another path.", BAD_INPUT


class Commands(TyperGroup):
    """The group of all commands. With `--json`, even a mistyped command line gives a document."""

    def invoke(self, ctx: Any) -> Any:
        as_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except Exception as error:
            # Typer keeps the class of its usage errors private.
            if as_json and hasattr(error, "format_message"):
                _fail(error.format_message(), BAD_INPUT, as_json)
            raise


def as_command(function: Callable[..., Outcome]) -> Callable[..., None]:
    """Give a command `--json`, and turn its errors into one message and an exit code."""

    @wraps(function)
    def run(*, as_json: bool, **options: Any) -> None:
        try:
            with _supervised():
                outcome = function(**options)
            if as_json:
                show(with_urls(json.dumps(outcome.document, indent=2, allow_nan=False)), sys.stdout)
            else:
                show(with_urls(outcome.text), sys.stdout)
        except EcladError as error:
            _fail(str(error), BROKEN if isinstance(error, RunError) else BAD_INPUT, as_json)
        except BrokenPipeError:  # A reader such as `head` expects a quiet end.
            sys.stdout = None  # Python would otherwise flush it once more, and complain.
            raise typer.Exit(128 + signal.SIGPIPE) from None
        except OSError as error:
            _fail(*_message_and_code(error), as_json)
        except KeyboardInterrupt as error:
            code = 128 + (signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT)
            _fail("Interrupted. Run the same command again to go on.", code, as_json)
        except (Exception, SystemExit) as error:  # A model's own code may call `sys.exit`.
            with suppress(OSError):
                show(traceback.format_exc(), sys.stderr)
            _fail(f"{type(error).__name__}: {first_line(error)}. {_CRASH}", BROKEN, as_json)
        if outcome.failed or outcome.is_broken:
            raise typer.Exit(BROKEN if outcome.is_broken else SAID_NO)

    own = inspect.signature(function).parameters.values()
    flag = inspect.Parameter(
        "as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Json
    )
    run.__signature__ = inspect.Signature([*own, flag])  # type: ignore[attr-defined]
    run.__annotations__ = {**function.__annotations__, "as_json": _Json}
    return run
