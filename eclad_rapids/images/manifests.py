"""Reading manifests: CSV files that list images and their labels."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from eclad_rapids._files import without_formula_guard
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.images.folders import find_class_folders, find_images, image_files
from eclad_rapids.images.listed_files import listed_files
from eclad_rapids.images.sources import ImageFiles, ImageSource
from eclad_rapids.store.columns import as_numbers

_SEPARATORS = ",;\t"
# The titles that each column may have, from the surest to the least sure.
_TITLES = {
    "path": (
        {"path"},
        {"filepath", "filepaths", "paths", "imagepath", "imgpath"},
        {"filename", "filenames", "file", "imagefile", "imagename", "imgname"},
        {"image", "img"},
        {"imageid", "idcode"},
        {"id"},
    ),
    "label": (
        {"label"},
        {"class", "classname", "labels", "category", "target", "diagnosis"},
        {"classid"},
    ),
}
_EXCEL_HINT = re.compile(r"\Asep=.$", re.MULTILINE)
_MISSING = {"nan", "na", "n/a", "#n/a", "null", "<na>"}
_WHOLE_NUMBER = re.compile(r"([0-9]+)([.,]0+)?")


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt") and not path.is_dir()


def find_files(
    path: Path, pattern: str | None, *, labelled: bool = True, kind: str = "class"
) -> ImageFiles:
    """Find the images of a manifest or of a folder. `kind` is what messages call a label."""
    if is_manifest(path):
        return _read_manifest(path, pattern, labelled)
    return find_class_folders(path, pattern, kind) if labelled else find_images(path, pattern)


def _read_manifest(path: Path, pattern: str | None, labelled: bool) -> ImageFiles:
    """Read the images' files and labels, and keep the other columns as text."""
    table = _read_table(path, ("path", "label") if labelled else ("path",))
    table["path"] = table["path"].str.replace("\\", "/")
    files = listed_files(path, table, pattern) if len(table) else table["path"]
    if files.empty:
        matching = f" that match --pattern {pattern!r}" if pattern else ""
        raise InputError(f"{path} lists no images{matching}. Add a row for each.")
    table = table.loc[files.index]
    if repeated := [f"{table['path'][n]} (line {n})" for n in files.index[files.duplicated()]]:
        raise InputError(f"{path} lists {some_of(repeated, 3)} again. List each image once.")
    labels = table.pop("label").tolist() if "label" in table else [""] * len(table)
    numbers = [_WHOLE_NUMBER.fullmatch(label) for label in labels]
    words = {label for label, number in zip(labels, numbers, strict=True) if not number}
    if words and any(numbers) and {word.lower() for word in words} <= _MISSING:
        raise InputError(
            f"In {path} some labels are {some_of(words)}, among numbers. Fill them in, or remove "
            "those rows."
        )
    if are_numbers := all(numbers):
        labels = [str(int(number[1])) for number in numbers if number]
    _refuse_spelling_variants(path, labels)
    root = Path(os.path.commonpath({file.parent for file in files}))
    table.index = pd.Index([file.relative_to(root).as_posix() for file in files])
    found = image_files(root, table.index, labels, numbered=are_numbers)
    return replace(found, columns=table)


def refuse_fractional_labels(images: ImageSource) -> None:
    """Refuse a manifest whose labels are measurements."""
    numbers = as_numbers(pd.Series(images.class_names))
    fractions = [name for name, n in zip(images.class_names, numbers, strict=True) if n % 1 > 0]
    if images.columns is not None and fractions and numbers.notna().all():
        raise InputError(
            f"The manifest's labels {some_of(fractions)} are not whole numbers, so they are no "
            "classes, and regression is not supported. If they are grades, give each a name."
        )


def _read_text(path: Path) -> str:
    """Return a manifest's text, without the `sep=;` line that is meant for Excel."""
    try:
        return _EXCEL_HINT.sub("", path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not in UTF-8. Save it as "CSV UTF-8".') from error


def _with_default_titles(titles: Sequence[str]) -> list[str]:
    """Call the column of files `path` and that of classes `label`, where there is no doubt."""
    plain = [re.sub(r"[ _-]", "", title.lower()) for title in titles]
    renamed = list(titles)
    for default, tiers in _TITLES.items():
        hits = ([i for i, title in enumerate(plain) if title in tier] for tier in tiers)
        places = next(filter(None, hits), [])
        if len({plain[place] for place in places}) == 1:
            for place in places:
                renamed[place] = default
    return renamed


def _read_table(path: Path, needed: Sequence[str]) -> pd.DataFrame:
    """Read the rows, indexed by line number.

    The separator is the first with which the header has the `needed` columns.
    """
    text = _read_text(path)
    first_line = next((line for line in text.splitlines() if line.strip(f" {_SEPARATORS}")), "")
    for separator in _SEPARATORS:
        titles = next(csv.reader([first_line], delimiter=separator, skipinitialspace=True), [])
        if set(needed) <= set(_with_default_titles([title.strip() for title in titles])):
            break
    else:
        raise InputError(
            f"{path} must start with a header that names {' and '.join(needed)}, with commas, "
            f"semicolons or tabs between the columns. It starts with {first_line[:80]!r}."
        )
    (_, header), *rows = _parse_rows(path, text, separator)
    titles = _with_default_titles(header)
    for before, title in zip(header, titles, strict=True):
        if before.lower() != title.lower():
            log.info("Taking the column %r of %s for the %s", before, path, title)
    if repeated := [title for title, count in Counter(titles).items() if title and count > 1]:
        raise InputError(f"{path} has the column {some_of(repeated)} twice. Rename one.")
    records = {}
    for line, cells in rows:
        if not titles[0] and cells[0].isdecimal():  # the row numbers that pandas writes
            cells[0] = ""
        record = dict.fromkeys(filter(None, titles), "")
        padded_titles = titles + [""] * len(cells)
        for title, cell in zip(padded_titles, cells, strict=False):
            if cell and not title:
                raise InputError(
                    f"In line {line} of {path}, {cell!r} is in a column without a name. Name the "
                    f"column, or put quotes around text that holds {separator!r}."
                )
            if title:
                record[title] = without_formula_guard(cell)
        if empty := [title for title in needed if not record[title]]:
            raise InputError(f"Line {line} of {path} has no {empty[0]}. Fill it in, or remove it.")
        records[line] = record
    columns = list(filter(None, titles))
    return pd.DataFrame(records.values(), index=list(records), columns=columns, dtype=str)


def _parse_rows(path: Path, text: str, separator: str) -> list[tuple[int, list[str]]]:
    """Return the line number and the cells of each row that is not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(
            f"Cannot read {path} past line {reader.line_num}: {error}. Check its quotation marks."
        ) from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _refuse_spelling_variants(path: Path, labels: Sequence[str]) -> None:
    """Refuse labels that look like two spellings of one class."""
    plain = {
        label: " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".,;:! ")
        for label in set(labels)
    }
    spellings = Counter(plain.values())
    if alike := sorted(label for label in plain if spellings[plain[label]] > 1):
        raise InputError(
            f"In {path} the labels {some_of(alike)} differ only in case, spacing or final "
            "punctuation, or in how an accent or a letter is encoded. Spell each class one way."
        )
