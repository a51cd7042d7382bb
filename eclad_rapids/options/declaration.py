"""Declaring an option, reading the declarations of a dataclass, and checking values."""

import dataclasses
import inspect
from dataclasses import MISSING, dataclass
from types import UnionType
from typing import Any, ForwardRef, Literal, Union, get_args, get_origin

from eclad_rapids._progress import log
from eclad_rapids.errors import require_choice, require_range

NOT_GIVEN = object()


@dataclass(frozen=True)
class Option:
    """What goes beside the type in a field's `Annotated[...]`."""

    help: str
    python_help: str | None = None  # for the docstring, where the command's help does not fit
    low: float | None = None
    high: float | None = None
    title: str | None = None  # its name in error messages, if that is more than its flag
    is_argument: bool = False  # whether the command takes it by position, without a flag
    has_opposite: bool = False  # whether a flag that is off by default also has its --no-...
    python_only: bool = False
    command_type: Any = None  # needed only if the Python type is written as a string
    before: Any = NOT_GIVEN  # for a stored setting: what runs did before the option existed


@dataclass(frozen=True)
class Declared:
    """One field of a dataclass of options."""

    name: str
    type: Any  # a `ForwardRef` if it names a class that is slow to import
    default: Any  # `inspect.Parameter.empty` if the option is required
    is_keyword_only: bool
    option: Option

    @property
    def alternatives(self) -> tuple[Any, ...]:
        """The members of the type, if it is a union, or else the type alone."""
        return get_args(self.type) if get_origin(self.type) in (Union, UnionType) else (self.type,)

    @property
    def choices(self) -> tuple[str, ...]:
        literals = (each for each in self.alternatives if get_origin(each) is Literal)
        return tuple(choice for literal in literals for choice in get_args(literal))


def flag(name: str) -> str:
    return "--" + name.removesuffix("_").replace("_", "-")


def declarations(options_class: Any) -> dict[str, Declared]:
    """Return a class's options by name: its own first, then those of each class that it extends."""
    fields = {field.name: field for field in dataclasses.fields(options_class)}
    found: dict[str, Declared] = {}
    for owner in options_class.__mro__:
        for name, annotation in inspect.get_annotations(owner).items():
            if annotation is dataclasses.KW_ONLY:
                continue
            kind, option = get_args(annotation)
            if isinstance(kind, ForwardRef):
                kind = ForwardRef(kind.__forward_arg__, module="eclad_rapids.options.shared")
            field = fields[name]
            default = inspect.Parameter.empty if field.default is MISSING else field.default
            found.setdefault(name, Declared(name, kind, default, field.kw_only is True, option))
    return found


def check_options(options: Any) -> None:
    """Refuse a value that is none of its option's choices, or that lies outside its bounds."""
    for name, declared in declarations(type(options)).items():
        value, option = getattr(options, name), declared.option
        if value is None and declared.default is None:
            continue
        if declared.choices:
            require_choice(option.title or flag(name), value, declared.choices)
        if option.low is not None:
            require_range(option.title or flag(name), value, option.low, option.high)


def is_given(options: Any, name: str) -> bool:
    """Say whether an option has another value than its default."""
    value, default = getattr(options, name), declarations(type(options))[name].default
    return value is not None if default is None else bool(value != default)


def warn_if_given(options: Any, name: str, circumstance: str) -> None:
    """Say that an option has no effect in some circumstance, unless it has its default."""
    if is_given(options, name):
        given = flag(f"no_{name}") if getattr(options, name) is False else flag(name)
        log.warning("%s has no effect %s.", given, circumstance)
