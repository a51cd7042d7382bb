"""A manifest's other columns, which are kept with the run."""

import re
import shutil

import numpy as np
import pandas as pd

from eclad_rapids.store.group import Store

_TITLES, _CELLS = "manifest/column", "manifest/cell"
_ANSWERS = ("predicted", "correct", "predicted_name", "confidence")
_ANSWER_FOR_CLASS = re.compile(r"(probability|predicted|error)\[.+\]")


def write_columns(store: Store, table: pd.DataFrame) -> None:
    shutil.rmtree(store.path / "manifest", ignore_errors=True)  # that of an earlier attempt
    if not table.empty:
        store.put_text(_TITLES, table.columns.tolist(), "column")
        cells = np.array(table.to_numpy().tolist(), np.dtypes.StringDType())
        store.put(_CELLS, cells, "image", "column")


def read_columns(store: Store) -> pd.DataFrame:
    if _CELLS not in store and _CELLS not in store.attributes.get("arrays", ()):
        return pd.DataFrame()
    return pd.DataFrame(store.read(_CELLS).tolist(), columns=store.read(_TITLES).tolist())


def read_circumstances(store: Store) -> pd.DataFrame:
    """Return a manifest's columns, less the model's own answers if `find` wrote the manifest."""
    table = read_columns(store)
    by_class = [title for title in table if _ANSWER_FOR_CLASS.fullmatch(title)]
    if by_class or set(_ANSWERS) <= set(table):
        added = [*_ANSWERS, *by_class, "concept", "concept_name", "area"]
        return table.drop(columns=added, errors="ignore")
    return table


def as_numbers(cells: pd.Series) -> pd.Series:
    """Read text as numbers, with a decimal point or a decimal comma. Anything else is NaN."""
    # If a number has both a point and a comma, the first separates thousands, as a space does.
    plain = cells.str.replace(r"\.(?=.*,)|,(?=.*\.)|\s", "", regex=True).str.replace(",", ".")
    numbers = pd.to_numeric(plain, errors="coerce")
    return numbers.where(np.isfinite(numbers))
