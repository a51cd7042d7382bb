"""What every command shares: logging, signals, output and exit codes."""

import inspect
import json
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from types import FrameType
from typing import Annotated, Any, NoReturn

import typer

from eclad_rapids._progress import console, log
from eclad_rapids.errors import EcladError, InputError, RunError

_Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]


@dataclass(frozen=True)
class Outcome:
    """A command's result, for a program and for a person."""

    document: dict[str, Any]
    text: str
    failed: bool = False


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = ("Warning: " if is_warning else "") + record.getMessage()
        if console.is_terminal:
            console.print(text, style="bold yellow" if is_warning else "dim", soft_wrap=True)
        else:
            print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {text}", file=sys.stderr, flush=True)


class _Terminated(KeyboardInterrupt):
    """SIGTERM, as Slurm sends it at a job's time limit."""


def _terminate(_number: int, _frame: FrameType | None) -> NoReturn:
    raise _Terminated


@contextmanager
def _supervised() -> Iterator[None]:
    handler = _Stderr()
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
    print(f"Error: {message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message, "exit_code": code}))
    raise typer.Exit(code)


def command(function: Callable[..., Outcome]) -> Callable[..., None]:
    """Give a command `--json`, and turn its errors into one message and an exit code."""

    @wraps(function)
    def run(*, as_json: bool, **options: Any) -> None:
        try:
            with _supervised():
                outcome = function(**options)
        except EcladError as error:
            _fail(str(error), 1 if isinstance(error, RunError) else 2, as_json)
        except PermissionError as error:
            _fail(f"No permission for {error.filename}. Choose another path.", 2, as_json)
        except KeyboardInterrupt as error:
            code = 128 + (signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT)
            _fail("Interrupted. Run the same command again to go on.", code, as_json)
        print(json.dumps(outcome.document, indent=2, allow_nan=False) if as_json else outcome.text)
        if outcome.failed:
            raise typer.Exit(1)

    own = inspect.signature(function).parameters.values()
    flag = inspect.Parameter(
        "as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Json
    )
    run.__signature__ = inspect.Signature([*own, flag])  # type: ignore[attr-defined]
    run.__annotations__ = {**function.__annotations__, "as_json": _Json}
    return run


def numbers(option: str, text: str | None, kind: type = float) -> list[Any] | None:
    if text is None:
        return None
    try:
        return [kind(part) for part in text.replace("x", ",").split(",")]
    except ValueError as error:
        what = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{option} takes {what} with commas between, not {text!r}.") from error


def names(text: str | None) -> list[str] | None:
    return None if text is None else [part.strip() for part in text.split(",")]


def class_outputs(text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    pairs = [part.rpartition("=") for part in text.split(",")]
    found = {name.strip(): int(n) for name, _, n in pairs if name and n.strip().isdecimal()}
    if len(found) < len(pairs):
        raise InputError(f"--class-map takes NAME=OUTPUT,... with each name once, not {text!r}.")
    return found
