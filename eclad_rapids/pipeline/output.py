"""The store that a command writes: where it goes, and how it is started, resumed and finished."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from eclad_rapids._fallbacks import Fallback, as_attribute, report_fallback
from eclad_rapids._files import StrPath, is_path
from eclad_rapids._progress import log
from eclad_rapids._remote import as_path
from eclad_rapids.execution.journal import Journal
from eclad_rapids.execution.pools import Pool
from eclad_rapids.pipeline.provenance import package_versions
from eclad_rapids.store.claim import claim, seal
from eclad_rapids.store.group import Store
from eclad_rapids.store.uploads import store_at


def store_path(out: StrPath | None, data: object, suffix: str = "") -> Path:
    """Return `--out`, or by default a path in `stores/` that is named after the data."""
    if out is not None:
        return store_at(out, is_output=True)
    if not is_path(data):
        return Path("stores", f"{type(data).__name__}{suffix}.zarr")
    path = as_path(data).resolve()
    name = path.name if path.is_dir() else re.sub(r"[-_.]?(\{.*|\*.*)", "", path.stem)
    if name.lower() in ("train", "val", "test", "") or path.name == "data.yaml":
        name = f"{path.parent.name}_{name}".rstrip("_")
    return Path("stores", f"{name}{suffix}.zarr")


class Output(NamedTuple):
    """Says where a command writes."""

    path: Path
    overwrite: bool = False


def complete_store(
    output: Output,
    pool: Pool,
    attributes: Mapping[str, Any],
    changes: Callable[[Store], list[str]],
    fill: Callable[[Store], dict[str, Any]],
    fallbacks: Iterable[Fallback] = (),
) -> None:
    """Start or resume a store, and finish it. One that was made from other inputs is refused.

    `attributes` identify the inputs, and `changes` names what differs from a store's. `fill` does
    the work, and returns the attributes to add. `fallbacks` were taken before the store opened.
    """
    with claim(output.path, attributes, changes, overwrite=output.overwrite) as store:
        if store.complete:
            log.info("%s already holds this result", output.path)
            store.verify(checksums=False)
            seal(store)
            return
        journal = Journal.of(store)
        with journal.recording_fallbacks():
            for fallback in tuple(fallbacks):
                report_fallback(*fallback)
            details = fill(store)
        seal(
            store,
            **details,
            hardware={"device": pool.device, "workers": pool.size},
            versions=package_versions(),
            fallbacks=as_attribute(journal.fallbacks()),
        )


def log_warnings(path: Path) -> None:
    """Log a finished store's warnings and fallbacks, including those of earlier attempts."""
    attributes = Store(path).attributes
    for fallback in attributes.get("fallbacks", []):
        report_fallback(**fallback)
    for warning in attributes["warnings"]:
        log.warning("%s", warning)
