"""Reading manifests: CSV files that list images and their labels."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from eclad_rapids._files import without_formula_guard
from eclad_rapids._formatting import listed
from eclad_rapids._numbers import as_numbers, doubtful_number
from eclad_rapids._progress import log
from eclad_rapids._remote import as_path
from eclad_rapids.errors import InputError, require_known, some_of
from eclad_rapids.sources.archives import Archive, ArchivedImages
from eclad_rapids.sources.file_names import matches, report_pattern
from eclad_rapids.sources.files import ImageFiles, image_files
from eclad_rapids.sources.folders import UnlabelledError
from eclad_rapids.sources.labels import label_numbers
from eclad_rapids.sources.listed_files import listed_files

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
        {"imageindex"},
    ),
    "label": (
        {"label"},
        {"class", "classname", "labels", "category", "target", "diagnosis"},
        {"classid"},
        {"findinglabels"},
    ),
}
_EXCEL_HINT = re.compile(r"\Asep=.$", re.MULTILINE)
_MISSING = re.compile(
    r"nan|na|n/a|null|<na>|-?inf|#.+", re.IGNORECASE
)  # #... is a spreadsheet's error
_MAX_CELL = 2**31 - 1  # characters; a run-length mask exceeds the default of Python's reader
_WHOLE_NUMBER = r"[0-9]+(?:[.,]0+)?"


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt") and not path.is_dir()


def read_manifest(
    path: Path, pattern: str | None, labelled: bool, targets: Sequence[str]
) -> ImageFiles:
    """Read the images' files and labels, and keep the other columns as text."""
    table = _read_table(path, targets)
    if labelled and len(targets) < 2:
        _require_labels(path, table)
    table["path"] = table["path"].str.replace("\\", "/")
    files = listed_files(path, table, pattern) if len(table) else table["path"]
    if files.empty:
        matching = f" that match --pattern {pattern!r}" if pattern else ""
        raise InputError(f"{path} lists no images{matching}. Add a row for each.")
    table = table.loc[files.index]
    if repeated := [f"{table['path'][n]} (line {n})" for n in files.index[files.duplicated()]]:
        raise InputError(f"{path} lists {some_of(repeated, 3)} again. List each image once.")
    root = as_path(os.path.commonpath({file.parent for file in files}))
    names = [file.relative_to(root).as_posix() for file in files]
    return _labelled_files(path, table, root, names, targets)


def archived_images(
    archive: Archive, pattern: str | None, labelled: bool, targets: Sequence[str]
) -> ArchivedImages:
    """Read the cells that an archive has for its images, as if they were a manifest's."""
    table, path = archive.table(), archive.location
    names = [name for name in table.index if matches(name, pattern)]
    report_pattern(pattern, len(names), len(table))
    if not names:
        raise InputError(f"{path} holds no images that match --pattern {pattern!r}. Change that.")
    require_known(targets, table.columns, f"column in {path} called")
    table = table.loc[names].set_axis(_with_default_titles(table.columns, targets), axis=1)
    if labelled and len(targets) < 2:
        if "label" not in table:
            raise UnlabelledError(f"{path} has no labels. Add them, or name theirs with --targets.")
        if len(empty := table.index[table["label"] == ""]):
            raise UnlabelledError(f"In {path}, {empty[0]} has no label. Add it, or remove that.")
    found = _labelled_files(path, table.drop(columns="path"), path, names, targets)
    outputs = archive.label_outputs
    if outputs is not None and set(found.class_names) <= set(outputs):
        found = replace(found, dataset_labels=outputs, numbered=False)
    return ArchivedImages(archive=archive, **vars(found))


def _labelled_files(
    path: Path, table: pd.DataFrame, root: Path, names: Sequence[str], targets: Sequence[str]
) -> ImageFiles:
    """Give each of some names the labels in its row."""
    has_columns = len(targets) > 1
    values = _target_numbers(path, table[list(targets)]) if has_columns else None
    labels = (
        table.pop("label").tolist() if "label" in table and not has_columns else [""] * len(table)
    )
    _refuse_missing_numbers(path, cells := pd.Series(labels, table.index, str))
    if are_numbers := cells.str.fullmatch(_WHOLE_NUMBER).all() and not doubtful_number(cells):
        labels = [str(int(number)) for number in as_numbers(cells)]
    _refuse_spelling_variants(path, labels)
    table.index = pd.Index(names)
    found = image_files(root, table.index, labels, numbered=are_numbers)
    if values is None:
        return replace(found, columns=table)
    values = values.set_axis(table.index).loc[list(found.names)]
    others = table.drop(columns=list(targets))
    return replace(found, columns=others, labels=values.to_numpy(float), label_names=tuple(targets))


def _require_labels(path: Path, table: pd.DataFrame) -> None:
    if "label" not in table:
        raise UnlabelledError(
            f"{path} must start with a header that names path and label, and has only "
            f"{some_of(table, 10)}. Rename the column of labels, or name it with --targets."
        )
    if len(empty := table.index[table["label"] == ""]):
        raise UnlabelledError(f"Line {empty[0]} of {path} has no label. Fill it in, or remove it.")


def _refuse_missing_numbers(path: Path, cells: pd.Series) -> None:
    """Refuse a word such as NaN among numbers, which would turn them all into names."""
    is_missing = cells.str.fullmatch(_MISSING)
    others = cells[~is_missing & (cells != "")]
    if is_missing.any() and len(others) and as_numbers(others).notna().all():
        line = cells.index[is_missing][0]
        raise InputError(
            f"In line {line} of {path} the label is {cells[line]}, among numbers. Fill it in, or "
            "remove that row."
        )


def _target_numbers(path: Path, cells: pd.DataFrame) -> pd.DataFrame:
    """Read the columns of `--targets` as numbers, with NaN for a blank."""
    numbers = cells.apply(label_numbers)
    for title, column in numbers.items():
        if len(lines := column.index[column.isna() & (cells[title] != "")]):
            raise InputError(
                f"In line {lines[0]} of {path}, {title} is {cells.at[lines[0], title]!r}, and each "
                "column of --targets needs a number. Correct it, or leave it blank if unknown."
            )
    return numbers


def _with_default_titles(titles: Sequence[str], targets: Sequence[str]) -> list[str]:
    """Call the column of files `path` and that of classes `label`, where there is no doubt.

    Several `targets` keep the user's spelling, and a single one is the column of classes.
    """
    plain = [re.sub(r"[ _-]", "", title.lower()) for title in titles]
    named = {target.lower(): target for target in targets}
    if len(targets) == 1:
        named = {"label": "label_manifest", targets[0].lower(): "label"}
    renamed = [named.get(title.lower(), title) for title in titles]
    for default, tiers in _TITLES.items():
        if targets and default == "label":
            continue
        hits = ([i for i, title in enumerate(plain) if title in tier] for tier in tiers)
        places = next(filter(None, hits), [])
        if len({plain[place] for place in places}) == 1:
            for place in places:
                renamed[place] = default
    return renamed


def _read_table(path: Path, targets: Sequence[str]) -> pd.DataFrame:
    """Read the rows that are not empty, indexed by line number."""
    if len({name.lower() for name in ("path", *targets)}) <= len(targets):
        raise InputError(f"--targets must name each column of labels once, not {some_of(targets)}.")
    by_line: dict[int, list[str]] = {}
    usual_limit = csv.field_size_limit(_MAX_CELL)
    try:
        text = _EXCEL_HINT.sub("", path.read_text(encoding="utf-8-sig"))
        separator = _separator_of(path, text, targets)
        # pandas would let a stray quotation mark swallow rows, and does not count their lines.
        rows = csv.reader(
            io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True
        )
        for row in rows:
            by_line[rows.line_num] = [without_formula_guard(cell.strip()) for cell in row]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not in UTF-8. Save it as "CSV UTF-8".') from error
    except csv.Error as error:
        raise InputError(
            f"Cannot read {path} past line {max(by_line, default=0)}: {error}. "
            "Check its quotation marks."
        ) from error
    finally:
        csv.field_size_limit(usual_limit)
    columns = zip_longest(*by_line.values(), fillvalue="")
    cells = pd.DataFrame(dict(enumerate(columns)), list(by_line), dtype=str)
    cells = cells[(cells != "").any(axis=1)]
    header, table = cells.iloc[0].tolist(), cells.iloc[1:]
    titles = pd.Index(_with_default_titles(header, targets))
    for before, title in zip(header, titles, strict=True):
        if before.lower() != title.lower() and title in _TITLES:
            log.info("Taking the column %r of %s for the %s", before, path, title)
    if len(repeated := titles[titles.duplicated() & (titles != "")].unique()):
        raise InputError(f"{path} has the column {some_of(repeated)} twice. Rename one.")
    for (line, column), cell in table.loc[:, titles == ""].stack().items():
        if cell and not (column == 0 and cell.isdecimal()):  # pandas writes row numbers there.
            raise InputError(
                f"In line {line} of {path}, {cell!r} is in a column without a name. Name the "
                f"column, or put quotes around text that holds {separator!r}."
            )
    table = table.set_axis(titles, axis=1).drop(columns="", errors="ignore")
    if len(lines := table.index[table["path"] == ""]):
        raise InputError(f"Line {lines[0]} of {path} has no path. Fill it in, or remove it.")
    return table


def _separator_of(path: Path, text: str, targets: Sequence[str]) -> str:
    """Return the first separator with which the header has a path and the `targets`."""
    first_line = next((line for line in text.splitlines() if line.strip(f" {_SEPARATORS}")), "")
    for separator in _SEPARATORS:
        titles = next(csv.reader([first_line], delimiter=separator, skipinitialspace=True), [])
        titles = [without_formula_guard(title.strip()) for title in titles]
        has_targets = {name.lower() for name in targets} <= {title.lower() for title in titles}
        if has_targets and "path" in _with_default_titles(titles, targets):
            return separator
    raise InputError(
        f"{path} must start with a header that names {listed(['path', *(targets or ['label'])])}, "
        f"with commas, semicolons or tabs between the columns. It starts with {first_line[:80]!r}."
    )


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
