"""A study's table of results, and the files that hold it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from eclad_rapids._files import read_csv
from eclad_rapids.errors import StoreError, first_line

MARKER, TABLE, REPORT = ".eclad-study", "results.csv", "report.html"

_COLUMNS = (
    "dataset",
    "model",
    "seed",
    "method",
    "variant",
    "held_out_accuracy",
    "accuracy",
    "concepts",
    "aligned_pixels",
    "rc_pixels",
    "ic_pixels",
    "aligned",
    "rc",
    "ic",
    "top_primitive",
    "top_aligned",
    "primitives_found",
    "seconds",
    "reason_pixels",
    "reason",
    "error",
    "store",
)
_TEXT_COLUMNS = ("dataset", "model", "method", "variant", "top_primitive")
_COUNT_COLUMNS = ("concepts", "aligned_pixels", "aligned", "primitives_found")
_SCORE_COLUMNS = ("rc_pixels", "ic_pixels", "rc", "ic", "held_out_accuracy")
_TYPES = dict.fromkeys(_COUNT_COLUMNS, "Int64") | dict.fromkeys(_SCORE_COLUMNS, float)


@dataclass(frozen=True, kw_only=True)
class StudyResult:
    """The results of a study. `run_study` returns one.

    Attributes
    ----------
    cells : pandas.DataFrame
        One row for each cell of the grid, with its scores. A failed one has an `error`.
    csv : pathlib.Path
        The file that holds that table.
    report : pathlib.Path
        The study's HTML report.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("tiny.toml").write_text('''
    ... models = ["resnet10t"]
    ... datasets = [{ synth = "AB", per_class = 4, size = 48 }]
    ... train = { from_scratch = true, epochs = 1 }
    ... ''')
    >>> result = eclad.run_study("tiny.toml")
    >>> result.csv.name, result.report.name
    ('results.csv', 'report.html')
    """

    cells: pd.DataFrame = field(repr=False)
    csv: Path
    report: Path


def results_table(rows: Sequence[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=_COLUMNS).astype(_TYPES)


def read_study_result(folder: Path) -> StudyResult:
    if not (folder / TABLE).is_file():
        raise StoreError(
            f"The study in {folder} is unfinished. Run the same command again to resume it."
        )
    try:
        cells = _read_cells(folder / TABLE)
    except (ValueError, TypeError) as error:
        raise StoreError(
            f"{folder / TABLE} is not as the study wrote it ({first_line(error)}). Run the same "
            "command again to write it anew."
        ) from error
    return StudyResult(cells=cells, csv=folder / TABLE, report=folder / REPORT)


def _read_cells(path: Path) -> pd.DataFrame:
    """Read the table, which a spreadsheet may have saved with empty rows or a row of totals."""
    table = read_csv(path, _TEXT_COLUMNS).dropna(how="all").reset_index(drop=True)
    missing = [column for column in _COLUMNS if column not in table]
    if missing:
        raise ValueError(f"its first line, split at commas, has no column {missing[0]!r}")
    if table[["model", "seed", "method"]].isna().any(axis=None):
        raise ValueError("a row lacks its model, seed or method")
    return table[list(_COLUMNS)].astype(_TYPES | {"seed": int})
