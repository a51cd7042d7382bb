"""Making a command's flags from the declarations of its options, and parsing their text."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, wraps
from inspect import Parameter
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args

import typer

from eclad_rapids._files import StrPath
from eclad_rapids.cli.command import Outcome
from eclad_rapids.errors import InputError
from eclad_rapids.options.declaration import Declared, declarations, flag
from eclad_rapids.options.reviews import DEFAULT_CASES

Arguments = dict[str, Any]
"""The keyword arguments for a command's Python function."""

StorePath = Annotated[Path, typer.Argument(help="A store that an earlier command wrote.")]
NoReport = Annotated[bool, typer.Option("--no-report", help="Write no HTML report.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what --out holds.")]
Cases = Annotated[
    int | None,
    typer.Option(
        help="How many errors, unsure answers and random images the report holds, besides its "
        f"examples. Default: {DEFAULT_CASES}, in under 15 MB. Each further one adds up to 50 kB."
    ),
]
MovedData = Annotated[
    Path | None, typer.Option(help="The run's images, for the report. Needed only if they moved.")
]

_CLASS_PAIR = re.compile(r"(.+?)=\s*(\d+)\s*(?:,|$)")  # A name may hold commas.


def with_flags(
    options_class: type, *only: str
) -> Callable[[Callable[..., Outcome]], Callable[..., Outcome]]:
    """Give a command a flag for each option of a class, or for `only` those.

    The command's first parameter receives their parsed values. Any others are flags of its own.
    """
    declared = [
        each
        for each in declarations(options_class).values()
        if not each.option.python_only and (not only or each.name in only)
    ]

    def decorate(function: Callable[..., Outcome]) -> Callable[..., Outcome]:
        @wraps(function)
        def command(**values: Any) -> Outcome:
            arguments = {each.name: _parsed(each, values.pop(each.name)) for each in declared}
            return function(arguments, **values)

        _, *own = inspect.signature(function).parameters.values()
        own = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in own]
        required = [parameter for parameter in own if parameter.default is Parameter.empty]
        optional = [parameter for parameter in own if parameter not in required]
        parameters = [*required, *map(_parameter, declared), *optional]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameter(declared: Declared) -> Parameter:
    """Describe an option as Typer wants it."""
    option, kind, default = declared.option, _command_type(declared), declared.default
    is_parsed = _parser(declared) is not None
    if is_parsed or (default is Parameter.empty and NoneType in get_args(kind)):
        default = None
    if option.is_argument:
        choices = f" One of {', '.join(declared.choices)}." if declared.choices else ""
        typer_info = typer.Argument(help=option.help + choices)
    else:
        is_text = is_parsed or kind == list[str] | None
        metavar = "TEXT" if is_text else "|".join(declared.choices) or None
        # Typer would give a switch a --no-... twin, and keep the last character of `from_`.
        is_named = (default is False and not option.has_opposite) or declared.name.endswith("_")
        names = [flag(declared.name)] if is_named else []
        typer_info = typer.Option(*names, help=option.help, metavar=metavar)
    annotation: Any = Annotated[kind, typer_info]
    return Parameter(declared.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _command_type(declared: Declared) -> Any:
    """Return the type that Typer converts an option's text to."""
    if declared.option.command_type is not None:
        return declared.option.command_type
    kinds = declared.alternatives
    if _parser(declared) is not None:
        return str | None
    if Sequence[StrPath] in kinds:
        return list[Path] | None
    if set(get_args(StrPath)) <= set(kinds):
        return Path | None if NoneType in kinds else Path
    if declared.choices or str in kinds:
        return str | None if NoneType in kinds else str
    return declared.type


def _parser(declared: Declared) -> Callable[[str], Any] | None:
    """Return the function that reads an option's list or mapping from text, if it has one."""
    name = flag(declared.name)
    parsers: dict[Any, Callable[[str], Any]] = {
        Sequence[int]: partial(_numbers, name, int),
        Sequence[float]: partial(_numbers, name, float),
        Sequence[str]: split_names,
        Collection[str]: split_names,
        Mapping[str, int]: class_outputs,
        Mapping[str, str]: class_descriptions,
    }
    return next((parsers[kind] for kind in declared.alternatives if kind in parsers), None)


def _parsed(declared: Declared, value: Any) -> Any:
    """Turn the value that Typer gives for an option into the Python function's argument."""
    if (parser := _parser(declared)) is None:
        return value
    return declared.default if value is None else parser(value)


def _numbers(option: str, kind: type, text: str) -> list[Any]:
    """Parse numbers separated by commas or by x, as in 224x224."""
    try:
        return [kind(part) for part in text.replace("x", ",").split(",")]
    except ValueError as error:
        what = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{option} takes {what} with commas between, not {text!r}.") from error


def split_names(*texts: str) -> list[str]:
    return [part.strip() for text in texts for part in text.split(",")]


def class_outputs(text: str) -> dict[str, int]:
    """Parse `--class-map` into each class name's output."""
    pairs = _CLASS_PAIR.findall(text)
    found = {name.strip(): int(output) for name, output in pairs}
    if not pairs or len(found) < len(pairs) or _CLASS_PAIR.sub("", text):
        raise InputError(f"--class-map takes NAME=OUTPUT,... with each name once, not {text!r}.")
    return found


def class_descriptions(text: str) -> dict[str, str]:
    """Parse `--describe`. A comma belongs to the words, unless a name and = follow it."""
    return assignments("--describe", re.split(r",(?=[^,=]*=)", text))


def assignments(option: str, texts: Sequence[str]) -> dict[str, str]:
    """Parse items of the form NAME=VALUE."""
    items = [text.partition("=") for text in texts]
    found = {name.strip(): value.strip() for name, sign, value in items if sign and name.strip()}
    if len(found) < len(texts):
        raise InputError(f"{option} takes NAME=... with each name once, not {','.join(texts)!r}.")
    return found
