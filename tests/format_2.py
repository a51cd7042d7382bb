"""The fixture of format version 2: a store for each task, with what was read from it.

`python -m tests.format_2` wrote it. It stands for that version for good, so never write it again.
"""

import json
import shutil
import tempfile
from pathlib import Path

import eclad_rapids as eclad
from tests import counted_things as things
from tests.releases import FIXTURES, as_json

ARCHIVE = FIXTURES / "store-v2.tar.xz"
RUNS = {
    **things.TASKS,
    "classification": (things.labels, "images", {"task": "classification"}),
    "embedding alone": (things.features, "images", {}),
}
_WITH_ECLAD = ("regression", "segmentation", "embedding alone")


def write_store(name, folder):
    """Check the model of that name on the images in a folder, or go on with the store there."""
    head, data, options = RUNS[name]
    if name in _WITH_ECLAD:
        options = options | {"method": "eclad", "n_concepts": 4, "descriptors": "recompute"}
    options = options | things.OPTIONS | {"out": folder / f"{name}.zarr", "layers": ["coarse"]}
    return eclad.check(things.Squares(head), folder / data, **options)


def readings(path):
    run, audit = eclad.open_run(path), eclad.read_audit(path)
    names = ("task", "concepts", "images", "performance", "settings", "class_names")
    found = {name: getattr(run, name) for name in names}
    found["areas"] = run.masks().sum(axis=(2, 3)).compute()
    return as_json(found | {"experiments": audit.experiments, "audited": audit.concepts})


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = things.write_squares(Path(scratch), count=8)
        found = {name: readings(write_store(name, folder).run.path) for name in RUNS}
        (folder / "readings.json").write_text(json.dumps(found))
        for lock in folder.glob(".*.lock"):
            lock.unlink()
        shutil.make_archive(str(ARCHIVE).removesuffix(".tar.xz"), "xztar", folder)


if __name__ == "__main__":
    main()
