"""Runs on the CPU that several tests read or compare with. Each is made once in a process."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import eclad_rapids as eclad
from tests.helpers import SIZE, tiny_net, write_patches

_FOLDER = TemporaryDirectory(prefix="eclad-shared-runs-")


@cache
def shared_run(model=tiny_net, per_class=6, **options):
    """Return what the `extract` fixture gives for `model()` and patches. Copy it to change it."""
    folder = Path(mkdtemp(dir=_FOLDER.name))
    data = write_patches(folder / "patches", per_class)
    defaults = {"size": SIZE, "n_concepts": 4, "device": "cpu", "workers": 0}
    options = defaults | {"precision": "fp32", "test_concepts": False} | options
    return eclad.extract(model(), data, out=folder / "shared.zarr", **options)
