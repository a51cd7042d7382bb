"""Images that lie inside larger files, such as tar shards and Parquet tables."""

import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import pandas as pd

from eclad_rapids._progress import track
from eclad_rapids._remote import RemotePath, as_path
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.decoding import digest, reading
from eclad_rapids.sources.file_names import files_below, stamp_of
from eclad_rapids.sources.files import ImageFiles
from eclad_rapids.sources.source import NO_STAMP
from eclad_rapids.sources.splits import split_in_name

Result = TypeVar("Result")

PLACE = ["_file", "_start", "_size"]
"""The columns of an index that say where an image is. Each format gives the last two a meaning."""
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MAX_FILES = 100_000


def _with_braces_expanded(text: str) -> list[str]:
    if (found := _BRACES.search(text)) is None:
        return [text]
    first, last, listed = found.groups()
    words: Sequence[Any] = listed.split(",") if listed else range(int(first), int(last) + 1)
    tails = _with_braces_expanded(text[found.end() :])
    if len(words) * len(tails) > _MAX_FILES:
        raise InputError(f"{text} names over {_MAX_FILES:,} files. Correct its range.")
    width = 0 if listed else len(first)
    return [text[: found.start()] + str(word).zfill(width) + x for word in words for x in tails]


def files_matching(pattern: Path) -> list[Path]:
    """List the files that a path names with `{000..127}`, `{a,b}`, `*`, or `**` for any depth."""
    if pattern.is_file():
        return [pattern]
    found = []
    for path in map(as_path, _with_braces_expanded(str(pattern))):
        folder = next(each for each in (path, *path.parents) if "*" not in str(each))
        if folder == path:
            found.append(path)
        elif folder.is_dir():
            wanted = path.relative_to(folder).as_posix()
            found += [
                folder / name
                for name in sorted(files_below(folder))
                if fnmatchcase(name, wanted.replace("[", "[[]"))
                and ("**" in wanted or name.count("/") == wanted.count("/"))
            ]
    if missing := [file for file in found if not file.is_file()] or ([] if found else [pattern]):
        raise InputError(f"There is no file {some_of(missing, 3)}. Check the path and its range.")
    return list(dict.fromkeys(found))


def streamed(file: Path, reader: Callable[[BinaryIO], Result], **for_url: Any) -> Result:
    """Return what `reader` makes of an open file."""
    if isinstance(file, RemotePath):
        return file.streamed(reader, **for_url)
    with file.open("rb") as opened:
        return reader(opened)


class Archive(ABC):
    """Some files of one format. They are indexed when the first image is needed."""

    def __init__(self, location: Path) -> None:
        self.location = location
        self.label_outputs: dict[str, int] | None = None  # if the files number their classes

    @abstractmethod
    def index_of(self, file: Path) -> pd.DataFrame:
        """List one file's images with their `path`, `_start`, `_size` and any other cells."""

    @abstractmethod
    def content_at(self, file: Path, start: int, size: int) -> bytes: ...

    @cached_property
    def files(self) -> list[Path]:
        return files_matching(self.location)

    def table(self) -> pd.DataFrame:
        """Read the index: the images' cells as text, by their names."""
        with ThreadPoolExecutor(8 if isinstance(self.location, RemotePath) else 1) as threads:
            found = threads.map(self.index_of, self.files)
            parts = list(track(found, "Listing the images", len(self.files)))
        table = pd.concat([x.assign(_file=k) for k, x in enumerate(parts)], ignore_index=True)
        if table.empty:
            raise InputError(f"{self.location} holds no images. Give other files.")
        if table["path"].duplicated().any():  # Each file may count its images from 0.
            root = os.path.commonpath([file.parent for file in self.files])
            stems = [os.path.relpath(file.with_suffix(""), root) for file in self.files]
            table["path"] = table["_file"].map(dict(enumerate(stems))) + "/" + table["path"]
        if len(repeated := table["path"][table["path"].duplicated()]):
            raise InputError(f"{self.location} holds {some_of(repeated, 3)} twice. Keep one.")
        splits = [
            split_in_name(file.name) or split_in_name(file.parent.name) for file in self.files
        ]
        if len(set(splits)) > 1 and "split" not in table:
            table["split"] = table["_file"].map(dict(enumerate(splits)))
        table = table.set_index("path", drop=False).rename_axis(None)
        self.places = table[PLACE].astype("int64")
        # An image's own address is often kept with it, and may be signed.
        return (
            table.drop(columns=PLACE).fillna("").replace(r"^(\w+://[^?]*)\?.*", r"\1", regex=True)
        )

    @cached_property
    def places(self) -> pd.DataFrame:
        self.table()
        return self.places

    @cached_property
    def _numbers(self) -> Any:
        return self.places.to_numpy()

    def place_of(self, name: str) -> tuple[Path, int, int]:
        if name not in self.places.index:
            raise FileNotFoundError(2, f"{self.location} does not hold it")
        file, start, size = self._numbers[self.places.index.get_loc(name)].tolist()
        return self.files[file], start, size


@dataclass(frozen=True)
class ArchivedImages(ImageFiles):
    """Images that are read from an archive. `root` is the pattern of its files."""

    archive: Archive

    def address(self, index: int) -> str:
        return f"{self.root}#{self.names[index]}"

    def exists(self, index: int) -> bool:
        try:
            return self.names[index] in self.archive.places.index
        except InputError:  # The files have moved.
            return False

    def content(self, index: int) -> bytes:
        with reading(self.address(index)):
            return self.archive.content_at(*self.archive.place_of(self.names[index]))

    def open(self, index: int) -> BinaryIO:
        return io.BytesIO(self.content(index))

    def stamp(self, index: int) -> int:
        with reading(self.address(index)):
            file, *place = self.archive.place_of(self.names[index])
            stamp = stamp_of(file)
        return NO_STAMP if stamp is None else digest(repr((stamp, place)).encode())
