"""Parquet tables as Hugging Face's `datasets` writes them, with each image's bytes in a cell."""

import json
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, first_line, missing_extra, some_of
from eclad_rapids.sources.archives import Archive, Result, streamed
from eclad_rapids.sources.shipped_masks import is_named_as_mask

try:
    import pyarrow as pa
    from pyarrow import parquet
except ImportError as error:
    raise missing_extra("parquet", "Parquet") from error

_SHARE_OF_DISK = 0.25  # of what is free in the folder for temporary files
_ROWS_AT_ONCE = 64


def _read(file: Path, reader: Callable[[Any], Result]) -> Result:
    def read(opened: BinaryIO) -> Result:
        try:
            return reader(parquet.ParquetFile(opened, buffer_size=2**22, pre_buffer=False))
        except pa.ArrowException as error:
            raise InputError(
                f"Cannot read {file} as Parquet: {first_line(error)}. Copy it again."
            ) from error

    return streamed(file, read, cache_type="none")


def _image_column(file: Path, schema: Any) -> str:
    def holds_bytes(kind: Any) -> bool:
        if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            kind = kind.field("bytes").type
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    found = [field.name for field in schema if holds_bytes(field.type)]
    found = [name for name in found if not is_named_as_mask(f"{name}.png")]
    if len(found) == 1 or "image" in found:
        return found[0] if len(found) == 1 else "image"
    raise InputError(
        f"{file} must have one column with the bytes of images, and has {some_of(found) or 'none'}."
        " Name that column image. If the table only lists files, save it as CSV."
    )


class Tables(Archive):
    """An image's place is its row group, and its row in that.

    Parquet gives no single row, so a process unpacks each row group once, into a temporary file.
    """

    def __init__(self, location: Path) -> None:
        super().__init__(location)
        self._unpacked = _Unpacked()

    def index_of(self, file: Path) -> pd.DataFrame:
        return _read(file, lambda table: self._index(file, table))

    def _index(self, file: Path, table: Any) -> pd.DataFrame:
        schema = table.schema_arrow
        image = _image_column(file, schema)
        kind = schema.field(image).type
        has_path = pa.types.is_struct(kind) and kind.get_field_index("path") >= 0
        plain = [field.name for field in schema if _is_plain(field.type)]
        if file == self.files[0] and (others := sorted(set(schema.names) - {image, *plain})):
            log.warning(
                "The columns %s of %s are not read. To use boxes, save them as COCO's JSON.",
                some_of(others),
                file,
            )
        cells = table.read(plain + [f"{image}.path"] * has_path)
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features, columns = described.get("info", {}).get("features", {}), {}
        for title in plain:
            names = _class_names(features.get(title))
            columns[title] = [_text(cell, names) for cell in cells[title].to_pylist()]
            if names and (title == "label" or self.label_outputs is None):
                self.label_outputs = {name: output for output, name in enumerate(names)}
        sizes = [table.metadata.row_group(k).num_rows for k in range(table.num_row_groups)]
        index = pd.DataFrame(columns, range(sum(sizes)), dtype=str)
        paths = cells[image].flatten()[0].to_pandas() if has_path else pd.Series([None])
        if paths.notna().all() and "label" in index:  # Classes may each have a file 1.png.
            paths = paths.where(paths.str.contains("/"), index["label"] + "/" + paths)
        if paths.isna().any() or paths.duplicated().any():
            paths = pd.Series([f"{file.stem}/{row:08d}" for row in index.index], dtype=str)
        rows = np.concatenate([np.arange(size) for size in [0, *sizes]])
        groups = np.repeat(np.arange(len(sizes)), sizes)
        return index.assign(path=paths.str.lstrip("/"), _start=groups, _size=rows)

    def content_at(self, file: Path, start: int, size: int) -> bytes:
        if not (content := self._unpacked.get(file, start, size)):
            raise ValueError("its cell holds no bytes, at most the path of a file")
        return content


def _is_plain(kind: Any) -> bool:
    """Say whether a column holds numbers or text, or lists of those."""
    kind = kind.value_type if pa.types.is_list(kind) or pa.types.is_large_list(kind) else kind
    return not (pa.types.is_nested(kind) or "binary" in str(kind))


def _class_names(feature: Any) -> list[str]:
    """Return the names of a ClassLabel, or of a list of those."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    return (feature.get("names") or _class_names(feature.get("feature"))) if feature else []


def _text(cell: Any, names: list[str]) -> str:
    if isinstance(cell, list):
        return "|".join(_text(each, names) for each in cell)
    if cell is None or (names and cell < 0):  # A test split's label is often −1.
        return ""
    return names[cell] if names else str(cell)


class _Unpacked:
    """A temporary file with the images of some row groups. It starts afresh when it is full."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._room = _SHARE_OF_DISK * shutil.disk_usage(tempfile.gettempdir()).free
        self._offsets: dict[tuple[Path, int], np.ndarray] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def get(self, file: Path, group: int, row: int) -> bytes:
        with self._lock:
            if (file, group) not in self._offsets:
                if self._file.tell() > self._room:
                    self._offsets.clear()
                    self._file.truncate(self._file.seek(0))
                self._offsets[file, group] = _read(file, lambda x: self._unpack(file, x, group))
            start, stop = self._offsets[file, group][row : row + 2].tolist()
            return os.pread(self._file.fileno(), stop - start, start)

    def _unpack(self, file: Path, table: Any, group: int) -> np.ndarray:
        offsets, image = [self._file.tell()], _image_column(file, table.schema_arrow)
        for batch in table.iter_batches(_ROWS_AT_ONCE, [group], [image], use_threads=False):
            for cell in batch[image].to_pylist():
                self._file.write((cell["bytes"] if isinstance(cell, dict) else cell) or b"")
                offsets.append(self._file.tell())
        self._file.flush()
        return np.array(offsets)
