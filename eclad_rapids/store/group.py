"""A Zarr group in which a missing or damaged chunk is an error, never a fill value."""

import hashlib
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from eclad_rapids._checksums import CHECKSUM_BYTES, CHECKSUM_OF_WHOLE, is_intact
from eclad_rapids._files import flush_folder, flush_to_disk
from eclad_rapids.errors import EcladError, StoreError, first_line
from eclad_rapids.store.locks import require_locks_held
from eclad_rapids.store.plain_chunks import map_plain_chunk, read_plain_chunk, write_plain_chunk
from eclad_rapids.store.uploads import chunks_at_origin, fetch_chunks

FORMAT = "eclad-rapids"
FORMAT_VERSION = 2  # the newest, which every run gets. The scores still have version 1.
CONCEPTS = "concepts"  # the kind of store that extraction writes
JOURNAL_FOLDER = "unfinished"
REVIEW = "review"  # the attribute that lists the entries of a run's review, the latest last
REPLACED_AUDIT = "replaced_audit"  # how the run that was overwritten by this one had been audited
CONCEPT_TESTS = "concept_tests"  # the section with the experiments of `extract`

Index = int | slice

_NEXT, _IS_STAGED = ".next", "is_staged"  # see `replace_section`
_HEADER = {"format_version", "kind", "complete"}
# These may differ between two stores with the same results, or are added to a finished store.
_INCIDENTAL = {
    *("seconds", "hardware", "versions", "fallbacks"),
    *("arrays", "validation", "audit", REPLACED_AUDIT, CONCEPT_TESTS, REVIEW),
}


def read_attributes(path: Path) -> dict[str, Any] | None:
    """Return the attributes of one of this package's stores, or None for any other path."""
    try:
        attributes = json.loads((path / "zarr.json").read_bytes())["attributes"]
        return attributes if attributes["format"] == FORMAT and set(attributes) >= _HEADER else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def has_store_files(path: Path) -> bool:
    """Recognise one of this package's stores by its arrays and records alone."""
    has_arrays = any((path / name).is_dir() for name in ("image_digest", "examples"))
    has_records = any((path / JOURNAL_FOLDER).glob("model-*/*.npz"))
    return has_records or (has_arrays and (path / "image_name" / "zarr.json").is_file())


def identity_of(attributes: Mapping[str, Any]) -> str:
    """Return a fingerprint that two finished stores share only if their results are the same."""
    decisive = {name: value for name, value in attributes.items() if name not in _INCIDENTAL}
    return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()


def _file_status(path: Path) -> tuple[int, ...] | None:
    """Return numbers that change when a file does, or None if it cannot be reached."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _impossible_value(dtype: np.dtype) -> Any:
    """Return the fill value, which other readers see in place of a missing chunk."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if dtype.kind == "u" else np.iinfo(dtype).min
    return math.nan if dtype.kind == "f" else ""


def _is_uncompressed(array: Any) -> bool:
    return len(array.compressors) == 1  # Zarr counts the checksum as a compressor.


def _is_first_axis_chunk(array: Any, index: Sequence[Index]) -> bool:
    """Say whether `index` is the rows of one whole chunk, in an array cut along rows alone."""
    if len(index) != 1 or not isinstance(index[0], slice) or array.chunks[1:] != array.shape[1:]:
        return False
    start, stop, step = index[0].indices(array.shape[0])
    rows = array.chunks[0]
    return bool(start % rows == 0 and stop - start == rows and step == 1)


def _is_one_whole_chunk(array: Any, pieces: Sequence[np.ndarray]) -> bool:
    """Say whether these consecutive rows together have the shape of one chunk."""
    return bool((sum(map(len, pieces)), *pieces[0].shape[1:]) == array.chunks)


class Store:
    """One of this package's Zarr groups on disk: its attributes, and arrays with checksums."""

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        self._root_status = _file_status(path / "zarr.json")
        attributes = read_attributes(path)
        if attributes is None and has_store_files(path):
            raise StoreError(
                f"{path} is damaged: its zarr.json cannot be read. Restore it from a copy, or run "
                "again with --overwrite."
            )
        if attributes is None:
            problem = "is not a run" if path.exists() else "does not exist"
            raise StoreError(f"{path} {problem}. Give the --out of an earlier `eclad extract`.")
        self.path = path
        self.attributes = attributes
        with self.parsing_attributes():
            # Consolidated metadata would lack whatever was added to the store since.
            self._group = zarr.open_group(
                path, mode="r+" if writable else "r", use_consolidated=False
            )
        self._arrays: dict[str, Any] = {}

    @classmethod
    def create(cls, path: Path, attributes: Mapping[str, Any]) -> "Store":
        header = {"format": FORMAT, "format_version": 1, "complete": False}
        zarr.create_group(path, attributes=header | dict(attributes), zarr_format=3)
        flush_to_disk(path / "zarr.json")
        flush_folder(path.parent)
        return cls(path, writable=True)

    @classmethod
    def open_finished(cls, path: Path, kind: str = CONCEPTS, *, writable: bool = False) -> "Store":
        """Open a store, and refuse one that is unfinished, too new or of another kind."""
        store = cls(path, writable=writable)
        if (version := store.attributes["format_version"]) > FORMAT_VERSION:
            raise StoreError(
                f"{path} has format version {version}, and this eclad-rapids reads up to "
                f"{FORMAT_VERSION}. Install a newer release."
            )
        if store.kind != kind:
            raise StoreError(f"{path} holds {store.kind}, not {kind}. Give another store.")
        if not store.complete:
            raise StoreError(
                f"The run in {path} is unfinished. Run the same command again to resume it."
            )
        return store

    @property
    def kind(self) -> str:
        return str(self.attributes["kind"])

    @property
    def complete(self) -> bool:
        return bool(self.attributes["complete"])

    @contextmanager
    def parsing_attributes(self) -> Iterator[None]:
        """Turn attributes that lack something, or hold the wrong thing, into a message."""
        try:
            yield
        except EcladError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise StoreError(
                f"{self.path} is damaged: its attributes make no sense ({first_line(error)}). "
                "Restore it from a copy, or run again with --overwrite."
            ) from error

    def require_same_run(self, identity: str | None = None) -> None:
        """Refuse to go on if the path now holds another run than this one, or than `identity`."""
        status = _file_status(self.path / "zarr.json")
        if identity is None and (status == self._root_status or not self.complete):
            return
        if identity_of(read_attributes(self.path) or {}) != (identity or self.identity):
            raise StoreError(
                f"The run in {self.path} has been replaced or removed since it was opened. "
                "Open it again."
            )
        self._root_status = status

    @property
    def identity(self) -> str:
        return identity_of(self.attributes)

    def update(self, **attributes: Any) -> None:
        """Set attributes, and flush them to the disk."""
        require_locks_held()
        self._group.update_attributes(json.loads(json.dumps(attributes, allow_nan=False)))
        self.attributes = dict(self._group.attrs)
        flush_to_disk(self.path / "zarr.json")

    def __contains__(self, name: str) -> bool:
        return (self.path / self._located(name) / "zarr.json").is_file()

    def declare(
        self,
        name: str,
        dimensions: Mapping[str, int],
        dtype: Any,
        chunks: Sequence[int] = (),
        *,
        compress: bool = True,
    ) -> None:
        """Create an array whose leading axes are cut into `chunks`, with the others whole.

        Declaring it again rewrites its metadata, and keeps the chunks that are still inside it.
        """
        shape = tuple(dimensions.values())
        dtype = np.dtype(dtype)
        nodes = {name, name.partition("/")[0]}  # A nested array brings its group with it.
        for node in nodes:
            (self.path / node / "zarr.json").unlink(missing_ok=True)
        array = self._group.create_array(
            name,
            shape=shape,
            chunks=tuple(max(1, n) for n in (*map(min, chunks, shape), *shape[len(chunks) :])),
            dtype=dtype,
            fill_value=_impossible_value(dtype),
            compressors=[ZstdCodec(level=1), Crc32cCodec()] if compress else [Crc32cCodec()],
            dimension_names=tuple(dimensions),
            config={"write_empty_chunks": True},
        )
        self._arrays[name] = array
        for node in nodes:
            flush_to_disk(self.path / node / "zarr.json")
        if not shape:
            return
        for entry in (self.path / name).glob("c/*"):
            if entry.name.isdecimal() and int(entry.name) * array.chunks[0] >= shape[0]:
                if entry.is_dir():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()

    def put(self, name: str, values: np.ndarray, *dimensions: str) -> None:
        """Create and write a small array."""
        self.declare(name, dict(zip(dimensions, values.shape, strict=True)), values.dtype)
        self.write(name, values)

    def put_text(self, name: str, texts: Sequence[str], dimension: str) -> None:
        self.put(name, np.array(texts, dtype=np.dtypes.StringDType()), dimension)

    def write(
        self, name: str, values: np.ndarray | list[np.ndarray], *index: Index, evict: bool = False
    ) -> None:
        """Write whole chunks, which two processes must never share. A list is consecutive rows.

        They are on the disk when this returns. `evict` is for chunks that will not be read soon.
        """
        array = self.array(name)
        pieces = values if isinstance(values, list) else [values]
        paths = self._chunk_files(name, index)
        if _is_uncompressed(array) and _is_one_whole_chunk(array, pieces):
            write_plain_chunk(paths[0], pieces, array.dtype)
        else:
            array[(*index, ...)] = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        for path in paths:
            flush_to_disk(path, evict=evict)

    def read(self, name: str, *index: Index, mapped: bool = False) -> np.ndarray:
        """Read and check a part of an array. See `map_plain_chunk` for `mapped`."""
        self.require_same_run()
        try:
            return self._read(name, index, mapped)
        finally:
            self.require_same_run()

    def _read(self, name: str, index: Sequence[Index], mapped: bool) -> np.ndarray:
        files = self._require_chunks(name, index)
        array = self.array(name)
        try:
            if _is_uncompressed(array) and _is_first_axis_chunk(array, index):
                reader = map_plain_chunk if mapped else read_plain_chunk
                return reader(files[0], array.chunks, array.dtype)
            return np.asarray(array[(*index, ...)])
        except (ValueError, RuntimeError) as error:
            raise self._damaged(f"{name} fails its checksum") from error

    def is_intact(self, name: str, *index: Index) -> bool:
        """Say whether the chunks of a part of an array are there and pass their checksums."""
        return all(map(is_intact, self._chunk_files(name, index)))

    def prefetch(self, name: str, *index: Index) -> None:
        """Have the system load chunks in the background. A missing one is for `read` to report."""
        if not hasattr(os, "posix_fadvise"):
            return
        for path in self._chunk_files(name, index):
            with suppress(OSError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def array(self, name: str) -> Any:
        """Return a Zarr array, which is opened once and then kept."""
        if (array := self._arrays.get(name)) is None:
            try:
                array = self._group[self._located(name)]
            except (LookupError, ValueError, TypeError, AttributeError) as error:
                raise self._damaged(f"cannot open {name} ({first_line(error)})") from error
            array = self._arrays[name] = array.with_config({"write_empty_chunks": True})
        return array

    def array_names(self) -> list[str]:
        found = (*self.path.glob("*/zarr.json"), *self.path.glob("*/*/zarr.json"))
        names = sorted(self._key(file.parent) for file in found)
        groups = {name.partition("/")[0] for name in names if "/" in name}
        return [name for name in names if name not in groups]

    def checksum(self) -> str:
        """Check every chunk, and return one checksum for them all.

        Uncompressed chunks are far larger than the others, and only their size is checked.
        """
        sha = hashlib.sha256()
        for name in self.attributes["arrays"]:
            array = self.array(name)
            for file in self._require_chunks(name, ()):
                if _is_uncompressed(array):
                    size = math.prod(array.chunks) * array.dtype.itemsize + CHECKSUM_BYTES
                    is_whole = file.stat().st_size == size
                else:
                    content = file.read_bytes()
                    is_whole = google_crc32c.value(content) == CHECKSUM_OF_WHOLE
                    sha.update(content[-CHECKSUM_BYTES:])
                if not is_whole:
                    raise self._damaged(f"the chunk {self._key(file)} fails its checksum")
        return sha.hexdigest()

    def verify(self, *, checksums: bool) -> None:
        """Check that every array and chunk is there, and optionally read them all."""
        elsewhere = set() if checksums else chunks_at_origin(self.path)
        for name in self.attributes["arrays"]:
            if not (elsewhere and elsewhere.issuperset(self._chunk_files(name, ()))):
                self._require_chunks(name, ())
            if not checksums:
                continue
            sizes = self.array(name).chunks
            for chunk in self._chunks(name, ()):
                spans = (slice(i * n, (i + 1) * n) for i, n in zip(chunk, sizes, strict=True))
                self.read(name, *spans)

    def replace_section(
        self, name: str, arrays: Mapping[str, tuple[np.ndarray, tuple[str, ...]]], details: Any
    ) -> None:
        """Add a subgroup to a finished run, or replace it, and set the attribute of that name.

        The arrays are written beside the old ones, and one change of the attributes makes them
        count. So whenever the process dies, the store has the old section or the new one, whole.
        """
        self._move_into_place(name)  # what a process that died has left
        shutil.rmtree(self.path / f"{name}{_NEXT}", ignore_errors=True)
        for title, (values, dimensions) in arrays.items():
            self.put(f"{name}{_NEXT}/{title}", values, *dimensions)
        others = [array for array in self.attributes["arrays"] if not array.startswith(f"{name}/")]
        names = sorted([*others, *(f"{name}/{title}" for title in arrays)])
        self.update(**{name: details | {_IS_STAGED: True}}, arrays=names)
        self._move_into_place(name)

    def _move_into_place(self, section: str) -> None:
        details = dict(self.attributes.get(section) or {})
        if not details.pop(_IS_STAGED, False):
            return
        if (staged := self.path / f"{section}{_NEXT}").exists():
            shutil.rmtree(self.path / section, ignore_errors=True)
            staged.rename(self.path / section)
            flush_folder(self.path)
        self._arrays.clear()
        self.update(**{section: details})

    def _located(self, name: str) -> str:
        """Return where an array lies, which differs from its name while its section is staged."""
        section, _, title = name.partition("/")
        details = self.attributes.get(section)
        is_staged = title and isinstance(details, dict) and details.get(_IS_STAGED)
        if is_staged and (self.path / f"{section}{_NEXT}").exists():
            return f"{section}{_NEXT}/{title}"
        return name

    def size_on_disk(self) -> int:
        return sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file())

    def inode_count(self) -> int:
        """Count the store's files and folders, each of which takes an inode."""
        return sum(1 for _ in self.path.rglob("*"))

    def _chunks(self, name: str, index: Sequence[Index]) -> Iterator[tuple[int, ...]]:
        """Return the grid coordinates of every chunk that `index` touches."""
        array = self.array(name)
        spans = []
        for length, size, chosen in itertools.zip_longest(array.shape, array.chunks, index):
            if isinstance(chosen, int):
                part = slice(chosen, chosen + 1)
            elif chosen:
                part = chosen
            else:  # `index` leaves this axis out.
                part = slice(None)
            start, stop, _ = part.indices(length)
            spans.append(range(start // size, -(-stop // size)))
        return itertools.product(*spans)

    def _chunk_files(self, name: str, index: Sequence[Index]) -> list[Path]:
        folder = self.path / self._located(name) / "c"
        return [folder.joinpath(*map(str, chunk)) for chunk in self._chunks(name, index)]

    def _require_chunks(self, name: str, index: Sequence[Index]) -> list[Path]:
        """Return the files of the chunks that `index` touches, and raise if one is missing."""
        files = self._chunk_files(name, index)
        if self.complete:
            fetch_chunks(self.path, files)
        for file in files:
            if not file.is_file():
                raise self._damaged(f"the chunk {self._key(file)} is missing")
        return files

    def _key(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    def _damaged(self, problem: str) -> StoreError:
        remedy = "Run the same command again to redo that part."
        if self.complete:
            remedy = "Restore it from a copy, or run again with --overwrite."
        return StoreError(f"{self.path} is damaged: {problem}. {remedy}")
