"""The errors that the package raises on purpose, and helpers for wording them."""

import difflib
from collections.abc import Collection, Iterable


class EcladError(Exception):
    """The base of every error that the package raises on purpose. Its message is for the user.

    Examples
    --------
    >>> try:
    ...     eclad.open_run("nowhere.zarr")
    ... except eclad.EcladError as error:
    ...     print(type(error).__name__)
    StoreError
    """


class InputError(EcladError, ValueError):
    """A file, a model or an option cannot be used. A command then exits with 2.

    Examples
    --------
    >>> try:
    ...     eclad.synthesize("AB", "letters", per_class=0)
    ... except eclad.InputError as error:
    ...     print(error)
    --per-class must be at least 1, not 0.
    """


class StoreError(InputError):
    """A store is missing, unfinished, damaged or in use.

    Examples
    --------
    >>> try:
    ...     eclad.open_run("nowhere.zarr")
    ... except eclad.StoreError as error:
    ...     print("does not exist" in str(error))
    True
    """


class RunError(EcladError, RuntimeError):
    """The input was fine, but the work could not finish. A command then exits with 3.

    The usual causes are a full disk and lost workers. Calling again resumes the work.

    Examples
    --------
    >>> issubclass(eclad.RunError, RuntimeError)
    True
    """


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests near misses, with a leading space, or an empty string."""
    close = difflib.get_close_matches(word, list(known), n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")


def missing_extra(extra: str, what: str) -> InputError:
    """Return the error for something that needs an optional part of the package."""
    command = f'pip install ".[{extra}]"'
    return InputError(f"{what} needs the extra {extra}. Run {command} in the source folder.")


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


def require_range(option: str, value: float | None, low: float, high: float | None = None) -> None:
    """Check an option's bounds. None stands for the option's default and always passes."""
    if value is not None and not (value >= low and (high is None or value <= high)):
        rule = f"at least {low:,}" if high is None else f"between {low:,} and {high:,}"
        raise InputError(f"{option} must be {rule}, not {value}.")


def quoted(names: Iterable[str]) -> str:
    return some_of(f"“{name}”" for name in names)


def require_known(names: Iterable[str], known: Collection[str], what: str) -> None:
    """Refuse a name in a user's file that is none of the `known` ones."""
    if unknown := sorted(set(names) - set(known)):
        others = f" Use one of {some_of(known, 30)}." if len(known) else " Remove it."
        hint = did_you_mean(unknown[0], known) or others
        raise InputError(f"There is no {what} {unknown[0]!r}.{hint}")
