"""Writing users' files without losing any."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from eclad_rapids.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

StrPath = str | PathLike[str]


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(
            f"Cannot create the folder {path}: {error.strerror}. Choose another --out."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once it is fully written."""
    make_folder(path.parent)
    partial = path.with_name(f".{path.name}.{uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush_to_disk(path: Path, *, evict: bool = False) -> None:
    """Wait until a file would survive a power cut. `evict` also drops it from the file cache."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
        if evict and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with suppress(OSError):  # Not every system can flush a folder, which holds the file's name.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def to_csv(table: "pd.DataFrame", *, header: bool = True) -> str:
    """CSV text in which a spreadsheet will not take any name for a formula."""

    def as_text(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{cell}" if is_formula else cell

    safe = table.map(as_text).rename(columns=as_text)
    return safe.to_csv(index=False, header=header, lineterminator="\n")
