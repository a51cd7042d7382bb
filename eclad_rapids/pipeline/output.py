"""The store that a command writes."""

from pathlib import Path
from typing import Any

from eclad_rapids.pipeline.inputs import is_path


def default_out(data: Any, suffix: str = "") -> Path:
    if not is_path(data):
        return Path("stores", f"{type(data).__name__}{suffix}.zarr")
    folder = Path(data).resolve()
    folder = folder.with_suffix("") if folder.is_file() else folder
    is_split = folder.name.lower() in ("train", "val", "test")
    return Path(
        "stores", f"{folder.parent.name + '_' if is_split else ''}{folder.name}{suffix}.zarr"
    )
