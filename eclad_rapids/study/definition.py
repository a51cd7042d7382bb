"""Reading a study file into a list of cells, refusing what it does not understand."""

import inspect
import itertools
import tomllib
import typing
from collections import Counter, abc
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

from eclad_rapids.errors import InputError, did_you_mean, require_choice, some_of
from eclad_rapids.models.architectures import absolute_name, library_of
from eclad_rapids.options.checks import ValidateOptions
from eclad_rapids.options.choices import METHODS, MethodName
from eclad_rapids.options.declaration import declarations
from eclad_rapids.options.extraction import ExtractOptions
from eclad_rapids.options.studies import SynthesizeOptions, TrainOptions
from eclad_rapids.sources.manifests import is_manifest
from eclad_rapids.synthetic.scenes import SCENES

Options = dict[str, Any]

# The study sets these options itself, so its tables of options may not.
_RESERVED = {
    "model",
    "data",
    "run",
    "dataset",
    "out",
    "weights",
    "method",
    "seed",
    "overwrite",
    "device",
    "workers",
    "scheduler",
    "pattern",
    "masks",
    "textures",
    "transform",
}
_GROUND_TRUTH = ("important", "void", "mask_type", "unmasked")


@dataclass(frozen=True)
class Dataset:
    """A study's data: synthetic, or the user's folder or manifest."""

    name: str
    synth: Options | None  # arguments of `synthesize`, if it is synthetic
    folder: Path | None
    pattern: str | None
    ground_truth: Options  # arguments of `validate`
    training: Options  # arguments of `train`, which override the study's own


@dataclass(frozen=True)
class Model:
    """One model to train: an architecture, on a dataset, with a seed."""

    dataset: Dataset
    name: str
    source: str  # as for --model
    seed: int
    options: Options  # arguments of `train`


@dataclass(frozen=True)
class Cell:
    """One point of the grid: a model, and how to extract and validate its concepts."""

    model: Model
    method: MethodName
    variant: str
    extract: Options
    validate: Options


def _has_type(value: Any, hint: Any) -> bool:
    """Say whether a value from TOML matches a type hint."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (UnionType, typing.Union):
        return any(_has_type(value, choice) for choice in arguments if choice is not NoneType)
    if origin is abc.Mapping:
        return isinstance(value, dict) and all(_has_type(v, arguments[1]) for v in value.values())
    if origin is not None:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    return type(value) is hint or (hint is float and type(value) is int)


def _option_types(options_class: type) -> dict[str, Any]:
    """Return the types of the options that a study may set. Choices are checked by each cell."""
    return {
        name: str if declared.choices else declared.type
        for name, declared in declarations(options_class).items()
        if name not in _RESERVED
    }


def _checked(
    table: Options, hints: Mapping[str, Any], place: str, needs: Collection[str] = ()
) -> Options:
    """Check a table's keys and types, and that it has the keys in `needs`. Return the table.

    Ranges are checked later, by the functions that take the options.
    """
    for key, value in table.items():
        if key not in hints:
            raise InputError(
                f"{place} has no key {key!r}.{did_you_mean(key, hints)} "
                f"It takes {some_of(hints, 30)}."
            )
        if not _has_type(value, hints[key]):
            kind = inspect.formatannotation(hints[key]).replace("collections.abc.", "")
            raise InputError(f"In {place}, {key} must be {kind}, not {value!r}.")
    if missing := [key for key in needs if table.get(key) in (None, [], "")]:
        raise InputError(f"{place} needs {some_of(missing)}.")
    return table


def _require_distinct(values: list[Any], what: str) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise InputError(f"Among the {what}, {some_of(repeated)} comes twice. Make each distinct.")


def _dataset(entry: Options, root: Path) -> Dataset:
    """Read one [[datasets]] entry, whose paths are relative to `root`."""
    entry = dict(entry)
    given = _checked({"train": entry.pop("train", {})}, {"train": dict}, "A [[datasets]] entry")
    training = _checked(given["train"], _option_types(TrainOptions), "A dataset's train table")
    if "synth" in entry:
        own = {"name": str, "synth": str, "textures": str, "seed": int}
        options = dict(
            _checked(
                entry, _option_types(SynthesizeOptions) | own, "A synthetic [[datasets]] entry"
            )
        )
        kind = options.pop("synth")
        require_choice("synth", kind, SCENES)
        name = options.pop("name", kind)
        if "textures" in options:
            options["textures"] = _folder(root, options["textures"])
        return Dataset(name, {"dataset": kind, **options}, None, None, {}, training)
    hints = dict.fromkeys(("name", "data", "masks", "pattern"), str)
    hints |= {key: _option_types(ValidateOptions)[key] for key in _GROUND_TRUTH}
    _checked(entry, hints, "A [[datasets]] entry without `synth`", needs=("name", "data"))
    ground_truth = {key: entry[key] for key in _GROUND_TRUTH if key in entry}
    if "masks" in entry:
        ground_truth["masks"] = _folder(root, entry["masks"])
    listed = (root / entry["data"]).resolve()
    folder = listed if is_manifest(listed) and listed.is_file() else _folder(root, entry["data"])
    return Dataset(entry["name"], None, folder, entry.get("pattern"), ground_truth, training)


def _folder(root: Path, relative: str) -> Path:
    path = root / Path(relative).expanduser()
    if not path.is_dir():
        raise InputError(f"There is no folder {path}. Put the data there, or give --data-root.")
    return path.resolve()


def _model_source(name: str, root: Path) -> str:
    """Return a model's name as --model takes it, with any file's path made absolute."""
    source = absolute_name(name, root)
    if library_of(source) is None and not Path(source.rpartition(":")[0]).is_file():
        raise InputError(
            f"The model {name!r} is neither a library's model nor an existing file.py:function."
        )
    return source


def _for_model(options: Options, model: str) -> Options:
    """Return the options for one model, since `layers` may be a table with a list for each."""
    layers = options.get("layers")
    if not isinstance(layers, dict):
        return options
    if model not in layers:
        raise InputError(f"A `layers` table names {some_of(layers)}, but not the model {model}.")
    return options | {"layers": layers[model]}


def _cells(study: Options, folder: Path, data_root: Path) -> list[Cell]:
    """Check a parsed study file, and expand its grid into cells."""
    lists = {"seeds": list[int], "models": list[str], "methods": list[str]}
    tables = dict.fromkeys(("train", "extract", "validate", *METHODS), dict)
    entries = dict.fromkeys(("datasets", "variants"), list[dict])
    default: Options = {"seeds": [0], "methods": ["eclad"], "variants": [{"name": "default"}]}
    study = default | study
    _checked(study, lists | tables | entries, "The top level", needs=(*lists, *entries))
    for method in study["methods"]:
        require_choice("methods", method, METHODS)
    extract_types = _option_types(ExtractOptions) | {"layers": list[str] | Mapping[str, list[str]]}
    training = _checked(study.get("train", {}), _option_types(TrainOptions), "[train]")
    validating = _checked(study.get("validate", {}), _option_types(ValidateOptions), "[validate]")
    for name in ("extract", *METHODS):
        _checked(study.get(name, {}), extract_types, f"[{name}]")
    for variant in study["variants"]:
        _checked(variant, extract_types | {"name": str}, "A [[variants]] entry", needs=["name"])
    datasets = [_dataset(entry, data_root) for entry in study["datasets"]]
    for what in lists:
        _require_distinct(study[what], what)
    _require_distinct([dataset.name for dataset in datasets], "datasets' names")
    _require_distinct([variant["name"] for variant in study["variants"]], "variants' names")

    cells = []
    for dataset, name, seed in itertools.product(datasets, study["models"], study["seeds"]):
        # A synthetic set is learnt at the size at which it is drawn, unless [train] says otherwise.
        size = {"size": dataset.synth["size"]} if dataset.synth and "size" in dataset.synth else {}
        model = Model(
            dataset, name, _model_source(name, folder), seed, size | training | dataset.training
        )
        for method, variant in itertools.product(study["methods"], study["variants"]):
            options = study.get("extract", {}) | study.get(method, {}) | variant
            title = options.pop("name")
            ground_truth = validating | dataset.ground_truth
            cells.append(Cell(model, method, title, _for_model(options, name), ground_truth))
    return cells


def read_study(path: Path, data_root: Path | None = None) -> list[Cell]:
    """Read a study file, and return its cells.

    Paths of data are relative to `data_root`, which by default is the study file's folder.
    """
    try:
        study = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the study {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not in UTF-8, as TOML must be. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, and paths need "
            "forward slashes."
        ) from error
    try:
        return _cells(study, path.parent, data_root or path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
