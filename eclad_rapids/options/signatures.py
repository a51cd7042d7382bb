"""Giving a public function one argument, and one entry in its docstring, for each option."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import wraps
from inspect import Parameter
from typing import Any, Concatenate, ForwardRef, ParamSpec, TypeVar

from eclad_rapids.options.declaration import Declared, check_options, declarations

Arguments = ParamSpec("Arguments")
Options = TypeVar("Options")
Owner = TypeVar("Owner")
Result = TypeVar("Result")

_RETURNS = "Returns\n-------\n"


def takes_options(
    options_class: Callable[Arguments, Options],
) -> Callable[[Callable[[Options], Result]], Callable[Arguments, Result]]:
    """Turn `function(options)` into a function whose arguments are the fields of `options_class`.

    Their values are checked before the function runs. `help`, `inspect.signature` and type
    checkers all see each argument with its type and default.
    """
    return lambda function: _with_arguments(function, options_class)


def method_takes_options(
    options_class: Callable[Arguments, Options],
) -> Callable[
    [Callable[[Owner, Options], Result]], Callable[Concatenate[Owner, Arguments], Result]
]:
    """Do what `takes_options` does, for a method."""
    return lambda method: _with_arguments(method, options_class)


def _with_arguments(function: Any, options_class: Any) -> Any:
    original, declared = inspect.signature(function), declarations(options_class)
    *leading, _ = original.parameters.values()  # `self`, if it is a method
    positional = [field.name for field in fields(options_class) if not field.kw_only]
    names = dict.fromkeys([*positional, *declared])
    parameters = [_parameter(declared[name]) for name in names]
    signature = original.replace(parameters=[*leading, *parameters])

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        owners = [arguments.pop(parameter.name) for parameter in leading]
        options = options_class(**arguments)
        check_options(options)
        return function(*owners, options)

    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__annotations__ = {name: declared[name].type for name in names}
    call.__annotations__["return"] = original.return_annotation
    section = _parameters_section(declared[name] for name in names)
    docstring = inspect.getdoc(function) or ""
    call.__doc__ = docstring.replace(_RETURNS, f"{section}\n\n{_RETURNS}")
    return call


def _parameter(declared: Declared) -> Parameter:
    kind = Parameter.KEYWORD_ONLY if declared.is_keyword_only else Parameter.POSITIONAL_OR_KEYWORD
    is_text = isinstance(declared.type, ForwardRef)
    annotation = declared.type.__forward_arg__ if is_text else declared.type
    return Parameter(declared.name, kind, default=declared.default, annotation=annotation)


def _parameters_section(options: Iterable[Declared]) -> str:
    lines = ["Parameters", "----------"]
    for declared in options:
        default = "" if declared.default is Parameter.empty else f", default={declared.default!r}"
        text = declared.option.python_help or declared.option.help
        text = re.sub(r"--([a-z-]+)", lambda found: f"`{found[1].replace('-', '_')}`", text)
        lines.append(f"{declared.name} : {_type_in_words(declared)}{default}")
        lines.append(textwrap.indent(textwrap.fill(text, 84), "    "))
    return "\n".join(lines)


def _type_in_words(declared: Declared) -> str:
    if declared.choices:
        return "{" + ", ".join(map(repr, declared.choices)) + "}"
    if isinstance(declared.type, ForwardRef):
        text = declared.type.__forward_arg__.replace("StrPath", "str | PathLike")
    else:
        text = " | ".join(map(inspect.formatannotation, declared.alternatives))
    text = re.sub(r"collections\.abc\.|os\.|eclad_rapids\.", "", text).replace("NoneType", "None")
    return text.replace("PathLike[str]", "PathLike").replace(" | ", " or ")
