"""Writing files safely (atomic replacement, flushing to disk), CSV for spreadsheets, and TOML."""

import errno
import os
import re
import shutil
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard
from uuid import uuid4

from eclad_rapids._remote import RemotePath, origin_of
from eclad_rapids.errors import InputError, RunError, first_line

if TYPE_CHECKING:
    import pandas as pd

StrPath = str | PathLike[str]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"-\d+([.,]\d+)?([eE][+-]?\d+)?")
_URL_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+]+:")


def is_path(value: object) -> TypeGuard[StrPath]:
    return isinstance(value, str | PathLike)


def refuse_url(path: Path) -> None:
    """Refuse an address such as s3://bucket/run, which would become a local folder named "s3:"."""
    for folder in (path, *path.parents):
        if _URL_SCHEME.fullmatch(folder.name) and not folder.is_dir():
            raise InputError(
                f"--out is a URL ({folder.name}//...), and this command writes a folder of files. "
                "Give a local or mounted folder, and copy the result afterwards."
            )


def make_folder(path: Path) -> None:
    refuse_url(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise InputError(
            f"Cannot create the folder {path}: {error.strerror}. Choose another path."
        ) from error


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: Path, *, flush: bool = True) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once it is fully written.

    With `flush`, a power cut leaves the old file or the new one, whole. The local copy of a URL is
    then uploaded.
    """
    make_folder(path.parent)
    partial = path.with_name(f".{path.name[:40]}.{uuid4().hex}.partial")
    try:
        yield partial
        if flush:
            _flush_content(partial)
        partial.replace(path)
        if flush:
            flush_folder(path.parent)
        # The files of a store are uploaded together, when it is whole.
        if (url := origin_of(path)) and not any((x / "zarr.json").exists() for x in path.parents):
            _upload(path, url)
    finally:
        with suppress(OSError):  # A failure here, as on a read-only disk, must not hide the cause.
            partial.unlink()


def _upload(path: Path, url: RemotePath) -> None:
    try:
        url.upload(path)
    except (RunError, OSError) as error:
        # It may be hours of training, and a cache is no safe place.
        kept = shutil.move(path, f"not-uploaded-{uuid4().hex[:6]}-{path.name}")
        raise RunError(
            f"Cannot upload {url}, so it is kept as {kept}. {first_line(error)}."
        ) from None


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, and remove it afterwards.

    Its name is fixed, so what a killed process left there is cleared.
    """
    shutil.rmtree(path, ignore_errors=True)
    make_folder(path)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def flush_to_disk(path: Path, *, evict: bool = False) -> None:
    """Wait until a file would survive a power cut. `evict` also drops it from the file cache."""
    _flush_content(path, evict=evict)
    flush_folder(path.parent)


def _flush_content(path: Path, *, evict: bool = False) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
        if evict and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def flush_folder(path: Path) -> None:
    """Wait until the names in a folder would survive a power cut, where the system can."""
    with suppress(OSError):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def to_csv(table: "pd.DataFrame") -> str:
    """Return a table as CSV text in which a spreadsheet will not take any name for a formula."""

    def as_text(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.startswith(_FORMULA_STARTS)
        return f"'{cell}" if is_formula and not _NUMBER.fullmatch(str(cell)) else cell

    safe = table.map(as_text).rename(columns=as_text)
    return safe.to_csv(index=False, lineterminator="\n")


def without_formula_guard(cell: str) -> str:
    """Take off the apostrophe that `to_csv` puts before what would look like a formula."""
    return cell[1:] if cell.startswith("'") and cell.startswith(_FORMULA_STARTS, 1) else cell


def read_csv(path: Path, text_columns: Iterable[str]) -> "pd.DataFrame":
    """Read back a file that holds the text of `to_csv`. Only an empty cell counts as missing."""
    import pandas as pd

    table = pd.read_csv(
        path,
        dtype=dict.fromkeys(text_columns, str),
        keep_default_na=False,
        na_values=[""],
    )
    table = table.rename(columns=without_formula_guard)
    return table.map(lambda cell: without_formula_guard(cell) if isinstance(cell, str) else cell)


def read_toml(path: Path, option: str) -> dict[str, Any]:
    """Read a TOML file that the user has named with an option."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check {option}.") from error
    except ValueError as error:
        raise InputError(
            f"{path} is not valid TOML in UTF-8: {first_line(error)}. Correct that."
        ) from error
