"""Finding the files that a manifest's rows mean, which may lack a suffix or a folder."""

import os
from collections import defaultdict
from functools import cache
from pathlib import Path

import pandas as pd

from eclad_rapids._progress import log
from eclad_rapids._remote import RemotePath, as_path
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.file_names import is_clutter, is_image_name, matches, report_pattern

_ROWS_TO_TRY = 20


def listed_files(manifest: Path, table: pd.DataFrame, pattern: str | None) -> pd.Series:
    """Return each row's file by line number, without the rows that `pattern` leaves out."""

    @cache
    def images_by_stem(folder: Path) -> dict[str, list[Path]]:
        if not folder.is_dir():
            return {}
        found = defaultdict(list)
        for file in sorted(folder.iterdir()):
            if is_image_name(file.name):
                found[file.stem].append(file)
        return found

    def files_at(path: Path) -> list[Path]:
        return [path] if path.is_file() else images_by_stem(path.parent).get(path.name, [])

    def full_paths(rows: pd.DataFrame, start: Path, by_label: bool) -> list[Path]:
        labels = rows["label"] if by_label else [""] * len(rows)
        pairs = zip(labels, rows["path"], strict=True)
        return [_joined(start / label, path) for label, path in pairs]

    folder = manifest.absolute().parent
    some_rows = table.head(_ROWS_TO_TRY)
    start, by_label = folder, False
    if not any(map(files_at, full_paths(some_rows, folder, by_label=False))):
        fitting = [
            (other_start, other_by_label)
            for other_start, other_by_label in _other_starts(folder, has_labels="label" in table)
            if all(map(files_at, full_paths(some_rows, other_start, other_by_label)))
        ]
        if len(fitting) > 1:
            raise InputError(
                f"The files of {manifest} are in each of {some_of(s for s, _ in fitting)}. "
                "Put the right folder before its paths, or move it into that folder."
            )
        if fitting:
            start, by_label = fitting[0]
            log.info("The manifest's files are in %s", start / "<label>" if by_label else start)

    files, missing = {}, []
    for line, path in zip(table.index, full_paths(table, start, by_label), strict=True):
        found = files_at(path)
        chosen = [file for file in found or [path] if matches(file.as_posix(), pattern)]
        if len(chosen) > 1:
            raise InputError(
                f"Line {line} of {manifest} has no suffix, and could mean {some_of(chosen)}. Add "
                f"the suffix, or give --pattern '*{chosen[0].suffix}'."
            )
        # A missing file is an error, unless its row names an image that `pattern` leaves out.
        if chosen and found:
            files[line] = chosen[0]
        elif chosen or not (found or is_image_name(path.name)):
            missing.append(f"{table['path'][line]} (line {line})")
    if missing:
        raise InputError(
            f"{manifest} lists files that do not exist: {some_of(missing, 3)}. A path must be "
            f"absolute or start at {start}. Without a suffix, it must be the stem of an image."
        )
    report_pattern(pattern, len(files), len(table))
    return pd.Series(files, dtype=object)


def _joined(start: Path, cell: str) -> Path:
    is_url = isinstance(as_path(cell), RemotePath)
    return as_path(cell if is_url else os.path.normpath(start / cell))


def _other_starts(folder: Path, *, has_labels: bool) -> list[tuple[Path, bool]]:
    """List where else the paths could start, and whether a folder per label comes first there."""
    inside = [
        entry
        for entry in sorted(folder.iterdir())
        if not is_clutter(entry.name) and entry.is_dir()
        if isinstance(entry, RemotePath) or os.access(entry, os.R_OK | os.X_OK)
    ]
    starts = [(entry, False) for entry in inside]
    if has_labels:
        starts += [(entry, True) for entry in (folder, *inside)]
    return starts
