"""Record what a release wrote and what it offered, so that later code can be held to both.

At a release, run `python -m tests.releases NUMBER`, and commit the two files that it writes.
"""

import dataclasses
import inspect
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids.cli import app
from tests.helpers import red_detector, write_concepts, write_patches

FIXTURES = Path(__file__).parent / "fixtures"
RUNS = {
    "eclad": {"n_concepts": 3, "layers": ["1", "2"], "descriptors": "recompute"},
    "focus": {"n_concepts": 3, "layers": ["1", "2"], "descriptors": "recompute", "focus": True},
    "evidence": {"method": "evidence", "layers": ["1", "2"]},
    "ace": {"n_concepts": 5, "method": "ace"},
    "conceptshap": {"n_concepts": 3, "method": "conceptshap"},
}
KINDS = (*RUNS, "consistency", "fairness")
_ON_THE_CPU = {"device": "cpu", "workers": 0}


def unpack(archive, folder, store):
    """Unpack the inputs and one store. All the stores together are thousands of files."""
    with tarfile.open(archive) as tar:
        wanted = [each for each in tar if ".zarr" not in each.name or f"/{store}.zarr" in each.name]
        tar.extractall(folder, wanted, filter="data")


def write_inputs(folder):
    """Write the images, their masks, a manifest with one more column, and concept examples."""
    images = write_patches(folder / "images", per_class=12)
    names = sorted(path.relative_to(images) for path in images.rglob("*.png"))
    for name in names:
        (folder / "masks" / name.parent).mkdir(parents=True, exist_ok=True)
        is_red = np.asarray(Image.open(images / name))[..., 0] == 230
        Image.fromarray(is_red).save(folder / "masks" / name)
    rows = [(name, name.parent.name, f"lot {i % 6}") for i, name in enumerate(names)]
    pd.DataFrame(rows, columns=["path", "label", "lot"]).to_csv(images / "list.csv", index=False)
    write_concepts(folder / "concepts", count=10)


def write_store(kind, folder):
    """Make the store of that kind from the inputs in a folder, or go on with the one there."""
    options = {"out": folder / f"{kind}.zarr", "size": 32, **_ON_THE_CPU}
    model, data = red_detector(), folder / "images" / "list.csv"
    if kind == "consistency":
        return eclad.consistency(model, data, max_per_class=2, steps=4, **options)
    if kind == "fairness":
        return eclad.fairness(model, data, folder / "concepts", layers=["2"], label=1, **options)
    return eclad.extract(model, data, **RUNS[kind], **options)


def validate_and_audit(run, folder):
    eclad.validate(run, folder / "masks", **_ON_THE_CPU)
    options = {"group": "lot", "seeds": 1, "fail_above": 0.5, "data": folder / "images"}
    eclad.audit(run, folder / "masks", model=red_detector(), **options, **_ON_THE_CPU)


def as_json(value):
    if isinstance(value, pd.DataFrame):
        return {str(name): as_json(column.tolist()) for name, column in value.reset_index().items()}
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if dataclasses.is_dataclass(value):
        return dataclasses.asdict(value)
    if isinstance(value, np.ndarray):
        return as_json(value.tolist())
    return None if pd.isna(value) else value


def _properties(result, names):
    return {name: getattr(result, name) for name in names.split()}


def readings(kind, path):
    """Return all that the public interface says about a store, as JSON values."""
    if kind == "consistency":
        result = eclad.Consistency(path)
        found = _properties(result, "models score baseline matrix images warnings")
        found["map totals"] = result.maps().astype(float).sum(axis=(2, 3)).compute()
        return as_json(found)
    if kind == "fairness":
        return as_json(_properties(eclad.Fairness(path), "pairs layers images warnings"))
    run = eclad.open_run(path)
    found = _properties(run, "concepts images accuracy settings class_names layers warnings")
    found["areas"] = run.masks().sum(axis=(2, 3)).compute()
    found["examples"] = {name: int(pixels.sum()) for name, pixels in run.examples(0).items()}
    if (validation := eclad.read_validation(run)) is not None:
        found["validation"] = _properties(validation, "concepts primitives dst summed per_pixel")
    if (audit := eclad.read_audit(run)) is not None:
        found["audit"] = _properties(audit, "shortcuts concepts errors confounders failed")
        found["audit"]["area by lot"] = audit.area_by("lot")
    return as_json(found)


def _parameters(function):
    """Describe how each argument may be passed, and its default."""
    described = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        is_keyword_only = parameter.kind is parameter.KEYWORD_ONLY
        place = "keyword" if is_keyword_only else f"position {position}"
        has_default = parameter.default is not parameter.empty
        described[parameter.name] = f"{place}, {parameter.default!r}" if has_default else place
    return described


def _class_interface(kind):
    if issubclass(kind, Exception):
        return {base.__name__: "base" for base in kind.__mro__}
    fields = getattr(kind, "__dataclass_fields__", {})
    members = {name: getattr(kind, name, None) for name in (*fields, *dir(kind))}
    described = {
        name: _parameters(member) if inspect.isfunction(member) else "attribute"
        for name, member in members.items()
        if not name.startswith("_")
    }
    return described | {"()": _parameters(kind)}


def _command_interface(command):
    described = {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        default = "required" if each.required else f"optional, {each.default}"
        if each in arguments:
            described[f"argument {arguments.index(each)}"] = f"{each.nargs} values, {default}"
        else:
            kind = "flag" if each.is_flag else "repeated" if each.multiple else "value"
            described |= dict.fromkeys((*each.opts, *each.secondary_opts), f"{kind}, {default}")
    return described


def interface():
    """Describe every public name with its arguments, and every command with its flags."""
    names = {}
    for name in eclad.__all__:
        value = getattr(eclad, name)
        if inspect.isclass(value):
            names[name] = _class_interface(value)
        else:
            names[name] = _parameters(value) if callable(value) else "attribute"
    commands = typer.main.get_command(app).commands
    return {"python": names, "commands": {n: _command_interface(c) for n, c in commands.items()}}


def main(number):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(folder)
        for kind in KINDS:
            write_store(kind, folder)
        validate_and_audit(folder / "eclad.zarr", folder)
        found = {kind: readings(kind, folder / f"{kind}.zarr") for kind in KINDS}
        (folder / "readings.json").write_text(json.dumps(found))
        for lock in folder.glob(".*.lock"):
            lock.unlink()
        shutil.make_archive(str(FIXTURES / f"release-{number}"), "xztar", folder)
    text = json.dumps(interface(), indent=1, sort_keys=True)
    (FIXTURES / f"release-{number}-interface.json").write_text(f"{text}\n")


if __name__ == "__main__":
    main(int(sys.argv[1]))
