"""A manifest's other columns, which are kept with the run."""

import re
import shutil
from collections.abc import Collection

import numpy as np
import pandas as pd

from eclad_rapids.store.group import Store

CONCEPT_TITLES = ("concept", "concept_name", "area")
TEXT_TITLE = "text_match"

_SUFFIX = "_found"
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


def free_title(title: str, taken: Collection[str]) -> str:
    """Return a title for one of `find`'s columns. `taken` has the user's, in lower case."""
    return free_title(title + _SUFFIX, taken) if title.casefold() in taken else title


def read_circumstances(store: Store) -> pd.DataFrame:
    """Return a manifest's columns, less those that `find` has added, if it wrote the manifest."""
    table = read_columns(store)
    while True:
        # Of two columns with one title, `find` has given its own the suffix.
        latest = {re.sub(f"({_SUFFIX})+$", "", title): title for title in sorted(table, key=len)}
        by_class = [title for title in latest if _ANSWER_FOR_CLASS.fullmatch(title)]
        if not (by_class or {"predicted_name", "confidence"} <= latest.keys()):
            return table
        is_regressor = any(title.startswith("predicted[") for title in by_class)
        added = [*(("predicted_name",) if is_regressor else _ANSWERS), *by_class]
        added += CONCEPT_TITLES if "concept_name" in latest else ()
        added += ("misses", "false_alarms", "box_errors") if "box_errors" in latest else ()
        added += (TEXT_TITLE,)
        added += ["label", "label_manifest"] if by_class else []  # It repeats the other labels.
        table = table.drop(columns=[latest[title] for title in added if title in latest])
