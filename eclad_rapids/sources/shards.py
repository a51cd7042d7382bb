"""WebDataset shards: tar files in which an image and its labels share the start of their names."""

import json
import os
import tarfile
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd

from eclad_rapids._remote import RemotePath
from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.sources.archives import Archive, streamed
from eclad_rapids.sources.file_names import is_clutter, is_image_name
from eclad_rapids.sources.shipped_masks import is_named_as_mask

_LABEL_SUFFIXES = ("cls", "cls2", "class", "label")


class Shards(Archive):
    """An image's place is its offset in a shard and its length, both in bytes."""

    def index_of(self, file: Path) -> pd.DataFrame:
        rows = streamed(file, lambda opened: _rows_of(file, opened))
        return pd.DataFrame(rows, columns=None if rows else ["path", "_start", "_size"])

    def content_at(self, file: Path, start: int, size: int) -> bytes:
        if isinstance(file, RemotePath):
            return file.read_range(start, size)
        descriptor = os.open(file, os.O_RDONLY)
        try:
            return os.pread(descriptor, size, start)
        finally:
            os.close(descriptor)


def _rows_of(file: Path, opened: BinaryIO) -> list[dict[str, Any]]:
    """Read a shard's headers and labels, and pass over its images."""
    images: dict[str, list[tarfile.TarInfo]] = defaultdict(list)
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    name = "its start"
    try:
        with tarfile.open(fileobj=opened, mode="r:") as shard:
            for member in shard:
                name = member.name.removeprefix("./")
                if member.isdir() or any(map(is_clutter, name.split("/"))):
                    continue
                stem, _, suffix = name.rpartition(".")
                if is_image_name(name):
                    if not member.isreg() or member.issparse():
                        raise ValueError("it is a link; pack it with tar -h --hard-dereference")
                    images[stem].append(member)
                elif suffix in ("json", *_LABEL_SUFFIXES):
                    opened.seek(member.offset_data)
                    new = _cells_in(opened.read(member.size).decode("utf-8-sig"), suffix)
                    if "label" in new and cells[stem].get("label", new["label"]) != new["label"]:
                        # The file that holds only a label is the surer one.
                        loser = new if suffix == "json" else cells[stem]
                        loser["label_json"] = loser.pop("label")
                    cells[stem] |= new
            # The library takes a cut or a damaged header for the end, and would lose the rest.
            opened.seek(shard.offset)
            if opened.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise ValueError("the file is cut short or damaged there")
    except (tarfile.TarError, ValueError) as error:
        raise InputError(
            f"Cannot read the shard {file} at {name}: {first_line(error)}. Give whole tar files "
            "that are not compressed."
        ) from error
    return _samples(file, images, cells)


def _cells_in(text: str, suffix: str) -> dict[str, str]:
    value = json.loads(text) if suffix == "json" else text.strip()
    fields = value if isinstance(value, dict) else {"label": value}
    return {
        title: "|".join(map(str, cell)) if isinstance(cell, list) else str(cell)
        for title, cell in fields.items()
        if cell is not None and not isinstance(cell, dict)
    }


def _samples(
    file: Path, images: dict[str, list[tarfile.TarInfo]], cells: dict[str, dict[str, str]]
) -> list[dict[str, Any]]:
    """Give each image the cells of its sample. A mask such as `7.mask.png` is left out."""
    rows = []
    for stem, members in images.items():
        key, _, kind = stem.rpartition(".")
        if key in images and is_named_as_mask(f"{kind}.png"):
            continue
        if len(members) > 1:
            raise InputError(
                f"In {file}, one sample has the images {some_of(each.name for each in members)}. "
                "Pack one image for each key."
            )
        own = cells.get(stem) or cells.get(key) or {}
        name = members[0].name.removeprefix("./")
        if not cells and "/" in name:  # It is a folder of classes, packed as it was.
            own = {"label": name.split("/")[-2]}
        rows.append(
            own | {"path": name, "_start": members[0].offset_data, "_size": members[0].size}
        )
    return rows
