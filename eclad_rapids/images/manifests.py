"""A CSV file that lists images and their labels."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import pandas as pd

from eclad_rapids.errors import InputError, some_of
from eclad_rapids.images.folders import find_class_folders, find_images, image_files
from eclad_rapids.images.sources import ImageFiles

_SEPARATORS = ",;\t"
_WHOLE_NUMBER = re.compile(r"([0-9]+)([.,]0+)?")


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt") and not path.is_dir()


def find_files(path: Path, pattern: str | None, *, labelled: bool = True) -> ImageFiles:
    """The images of a manifest or of a folder."""
    if is_manifest(path):
        return _read_manifest(path, pattern, labelled)
    return find_class_folders(path, pattern) if labelled else find_images(path, pattern)


def _read_manifest(path: Path, pattern: str | None, labelled: bool) -> ImageFiles:
    """Paths are absolute, or start at the manifest's folder. Other columns are kept as text."""
    table = _table(path, ("path", "label") if labelled else ("path",))
    table["path"] = table["path"].str.replace("\\", "/")
    if pattern is not None:
        names = table["path"].str.rpartition("/")[2].str.lower()
        table = table[[fnmatchcase(name, pattern.lower()) for name in names]]
    if table.empty:
        matching = f" that match --pattern {pattern!r}" if pattern else ""
        raise InputError(f"{path} lists no images{matching}. Add a row for each.")
    files = _files(path, table["path"])
    labels = table.pop("label").tolist() if "label" in table else [""] * len(table)
    numbers = [_WHOLE_NUMBER.fullmatch(label) for label in labels]
    if are_numbers := all(numbers):
        labels = [str(int(number[1])) for number in numbers if number]
    _refuse_variants(path, labels)
    root = Path(os.path.commonpath({file.parent for file in files}))
    table.index = pd.Index([file.relative_to(root).as_posix() for file in files])
    found = image_files(root, table.index, labels, numbered=are_numbers)
    return replace(found, columns=table)


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not in UTF-8. Save it as "CSV UTF-8".') from error


def _table(path: Path, needed: Sequence[str]) -> pd.DataFrame:
    """Indexed by line number. The separator is the one that gives the header its `path`."""
    text = _text(path)
    first_line = next((line for line in text.splitlines() if line.strip(f" {_SEPARATORS}")), "")
    for separator in _SEPARATORS:
        titles = next(csv.reader([first_line], delimiter=separator, skipinitialspace=True), [])
        if set(needed) <= {title.strip().lower() for title in titles}:
            break
    else:
        raise InputError(
            f"{path} must start with a header that names {' and '.join(needed)}, with commas, "
            f"semicolons or tabs between the columns. It starts with {first_line[:80]!r}."
        )
    (_, titles), *rows = _rows(path, text, separator)
    titles = [t.lower() if t.lower() in ("path", "label") else t for t in titles]
    if repeated := [title for title, count in Counter(titles).items() if title and count > 1]:
        raise InputError(f"{path} has the column {some_of(repeated)} twice. Rename one.")
    records = {}
    for line, cells in rows:
        record = dict.fromkeys(filter(None, titles), "")
        for title, cell in zip([*titles, *[""] * len(cells)], cells, strict=False):
            if cell and not title:
                raise InputError(
                    f"In line {line} of {path}, {cell!r} is in a column without a name. Name the "
                    f"column, or put quotes around text that holds {separator!r}."
                )
            record |= {title: cell} if title else {}
        if empty := [title for title in needed if not record[title]]:
            raise InputError(f"Line {line} of {path} has no {empty[0]}. Fill it in, or remove it.")
        records[line] = record
    return pd.DataFrame(records.values(), list(records), list(filter(None, titles)), dtype=str)


def _rows(path: Path, text: str, separator: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(
            f"Cannot read {path} past line {reader.line_num}: {error}. Check its quotation marks."
        ) from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _files(manifest: Path, paths: pd.Series) -> list[Path]:
    folder = manifest.absolute().parent
    files = pd.Series([Path(os.path.normpath(folder / path)) for path in paths], paths.index)
    if missing := [f"{paths[line]} (line {line})" for line, f in files.items() if not f.is_file()]:
        raise InputError(
            f"{manifest} lists files that do not exist: {some_of(missing, 3)}. "
            f"A path must be absolute, or start at {folder}."
        )
    if repeated := [f"{path} (line {line})" for line, path in paths[files.duplicated()].items()]:
        raise InputError(f"{manifest} lists {some_of(repeated, 3)} again. List each image once.")
    return files.tolist()


def _refuse_variants(path: Path, labels: Sequence[str]) -> None:
    plain = {label: unicodedata.normalize("NFC", label).casefold() for label in set(labels)}
    spellings = Counter(plain.values())
    if alike := sorted(label for label in plain if spellings[plain[label]] > 1):
        raise InputError(
            f"In {path} the labels {some_of(alike)} differ only in case, or in how an accent is "
            "encoded. Spell each class one way."
        )
