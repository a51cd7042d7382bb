"""Stores at a URL: reading them a chunk at a time, and uploading what was written to their copy.

A store's *marker* is its top `zarr.json`, which says whether it is whole. The URL has a marker that
says so only while all its files are in place.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any

from eclad_rapids._progress import log
from eclad_rapids._remote import RemotePath, as_path, local_copy, origin_of
from eclad_rapids.errors import InputError, StoreError
from eclad_rapids.store.locks import hidden_sibling, locked

_MARKER = "zarr.json"
_SYNCED = 10**6  # the time of change that a file is given once the URL has the same
_THREADS = 16


def _each(action: Callable[[Any], Any], items: Iterable[Any]) -> None:
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(action, items))


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""


def _attributes(marker: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(marker)["attributes"])
    except (ValueError, KeyError, TypeError):
        return {}


def _last_seen(copy: Path) -> Path:
    """Return the file with the marker that the URL had when the copy last agreed with it."""
    return hidden_sibling(copy, "marker")


def _files(copy: Path) -> dict[str, bool]:
    """List a copy's files, and say for each whether it has yet to be uploaded."""
    found = (file for file in copy.rglob("*") if file.is_file())
    return {file.relative_to(copy).as_posix(): file.stat().st_mtime != _SYNCED for file in found}


def _download(url: RemotePath, names: Iterable[str]) -> None:
    def fetch(name: str) -> None:
        try:
            (url / name).download(file := local_copy(url / name))
        except FileNotFoundError:
            return  # The store names it as missing when it is read.
        os.utime(file, (_SYNCED, _SYNCED))

    _each(fetch, names)


def _remote_files(url: RemotePath) -> set[str]:
    url.forget_listings()
    return set(url.files()) if url.is_dir() else set()


def store_at(value: str | PathLike[str], *, is_output: bool = False) -> Path:
    """Return the path of a store. For a URL it is the copy, which gets all but the chunks."""
    if not isinstance(url := as_path(value), RemotePath):
        return url
    copy, marker = local_copy(url), _read(url / _MARKER)
    attributes = _attributes(marker)
    if is_output and attributes.get("format") != "eclad-rapids":
        if not RemotePath(*url.parts[:2]).exists():
            raise InputError(f"There is no bucket {url.parts[1]}. Create it, or correct --out.")
        if url.is_file() or _remote_files(url):
            raise InputError(
                f"{url} exists and is not a run, so it will not be touched, even with --overwrite. "
                "Choose another --out."
            )
    if copy.exists() and marker == _read(_last_seen(copy)):
        return copy
    copy.parent.mkdir(parents=True, exist_ok=True)
    with locked(copy):
        if any(_files(copy).values()):
            raise _conflict(copy, url)
        shutil.rmtree(copy, ignore_errors=True)
        if attributes.get("complete"):
            arrays = attributes.get("arrays", [])
            nodes = {*arrays, *(name.partition("/")[0] for name in arrays)}
            _download(url, [*(f"{node}/{_MARKER}" for node in nodes), _MARKER])
        elif attributes and (not is_output or attributes.get("review")):
            raise StoreError(
                f"The upload of {url} is unfinished. Run the same command again, on the machine "
                "that began it."
            )
        _last_seen(copy).write_bytes(marker)
    return copy


def _conflict(copy: Path, url: RemotePath) -> StoreError:
    """Set work aside that another writer has overtaken, so that neither is lost."""
    names = (Path(f"{copy.stem}-not-uploaded-{n}.zarr") for n in range(1, 10**6))
    kept = shutil.move(copy, next(name for name in names if not name.exists()))
    return StoreError(
        f"{url} has been changed elsewhere, so this machine's work on it was not uploaded. That is "
        f"kept in {kept}. Run the same command again."
    )


def fetch_chunks(copy: Path, files: Sequence[Path]) -> None:
    """Download those of some chunks that a store's copy lacks. A local store has no others."""
    if (url := origin_of(copy)) is None or all(file.is_file() for file in files):
        return
    missing = [file for file in files if not file.is_file()]
    _download(url, (file.relative_to(copy).as_posix() for file in missing))
    now, then = _attributes(_read(url / _MARKER)), _attributes(_read(_last_seen(copy)))
    if now | {"review": None} != then | {"review": None}:
        for file in missing:
            file.unlink(missing_ok=True)
        raise StoreError(f"{url} has been replaced or removed since it was opened. Open it again.")


def chunks_at_origin(copy: Path) -> set[Path]:
    """Return the files that a copy could fetch."""
    url = origin_of(copy)
    return set() if url is None else {copy / name for name in _remote_files(url)}


def upload(copy: Path, *, is_new: bool = False) -> None:
    """Upload what has changed in a finished store's copy, with the marker last.

    A copy that `is_new` has been renamed, so its URL has none of it.
    """
    if (url := origin_of(copy)) is None:
        return
    marker, files = _read(copy / _MARKER), _files(copy)
    if is_new:
        files = dict.fromkeys(files, True)
        _last_seen(copy).unlink(missing_ok=True)
    if not (_attributes(marker).get("complete") and any(files.values())):
        return
    if (old_marker := _read(url / _MARKER)) != _read(_last_seen(copy)):
        raise _conflict(copy, url)
    changed = {name for name, is_due in files.items() if is_due} - {_MARKER}
    there = _remote_files(url) if changed else set()
    stale = [name for name in there - set(files) if _is_outdated(name, files)]
    if stale or changed & there or not old_marker:
        document = json.loads(old_marker or marker)
        document["attributes"]["complete"] = False
        _put_marker(copy, url, json.dumps(document).encode())

    def put(name: str) -> None:
        (url / name).upload(copy / name)
        os.utime(copy / name, (_SYNCED, _SYNCED))

    if changed:
        log.info("Uploading %d files to %s", len(changed), url)
    _each(lambda name: (url / name).unlink(), stale)
    _each(put, sorted(changed))
    _put_marker(copy, url, marker)
    os.utime(copy / _MARKER, (_SYNCED, _SYNCED))


def _is_outdated(name: str, files: dict[str, bool]) -> bool:
    """Say whether a file at the URL is of an array that the copy has dropped or written anew."""
    if name.endswith(f"/{_MARKER}"):
        return True
    array, is_chunk, _ = f"{name}/".rpartition("/c/")
    return bool(is_chunk) and files.get(f"{array}/{_MARKER}", True)


def _put_marker(copy: Path, url: RemotePath, marker: bytes) -> None:
    (pending := hidden_sibling(copy, "next-marker")).write_bytes(marker)
    (url / _MARKER).upload(pending)
    pending.replace(_last_seen(copy))
