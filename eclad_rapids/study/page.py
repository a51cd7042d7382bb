"""The report of a study."""

from pathlib import Path
from typing import Any

import pandas as pd

from eclad_rapids._formatting import without_folders
from eclad_rapids.api.results.validation import read_validation
from eclad_rapids.pipeline.traits import traits_of
from eclad_rapids.report import charts
from eclad_rapids.report.case_pictures import outlined_tiles
from eclad_rapids.report.pages import render, write_page
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.wording import headline

# These bound the page's size.
_MAX_COMPARED, _CONCEPTS_SHOWN, _TILES_SHOWN = 24, 3, 4
_GROUP = ["dataset", "model", "method", "variant"]


def summarise(cells: pd.DataFrame) -> pd.DataFrame:
    """Take the medians over seeds.

    Undefined scores and failed cells are left out of the medians, and counted.
    """
    done = cells["error"].isna()
    extended = cells.assign(
        failed=~done,
        undefined_pixels=done & cells["ic_pixels"].isna(),
        undefined=done & cells["ic"].isna(),
    )
    medians = ("held_out_accuracy", *charts.SCORE_TITLES, "seconds")
    counts = ("undefined_pixels", "undefined", "failed")
    columns = {"seeds": ("seed", "size")}
    columns |= {name: (name, "median") for name in medians}
    columns |= {name: (name, "sum") for name in counts}
    return extended.groupby(_GROUP, sort=False).agg(**columns).reset_index()


def _labelled(table: pd.DataFrame) -> pd.DataFrame:
    """Name each row by what varies in the study."""
    titled = table.assign(method=table["method"].map(lambda method: traits_of(method).title))
    varying = [name for name in _GROUP[1:] if table[name].nunique() > 1] or ["method"]
    return table.assign(label=titled[varying].agg(", ".join, axis=1))


def _side_by_side(cell: Any, folder: Path) -> dict[str, Any]:
    """Return one cell's chart and top concepts, to be shown beside those of other cells."""
    run = StoredRun.open(folder / cell.store).merged
    validation = read_validation(run.path)
    chart = None
    if validation is not None:
        chart = charts.png_uri(charts.association_figure(validation, both_forms=False))
    return {
        "label": cell.label,
        "seconds": cell.seconds,
        "chart": chart,
        "concepts": [
            {
                "title": run.review.title(concept),
                "importance": run.summary.importance[concept],
                "headline": headline(run.summary, concept),
                "tiles": outlined_tiles(run, concept, _TILES_SHOWN),
            }
            for concept in run.summary.ranking[:_CONCEPTS_SHOWN].tolist()
        ],
    }


def write_study_report(cells: pd.DataFrame, folder: Path, name: str, path: Path) -> None:
    cells = cells.assign(model=cells["model"].map(without_folders))
    cells, summary = _labelled(cells), _labelled(summarise(cells))
    # Only the first model and seed are compared side by side.
    first = (cells["model"] == cells["model"].iloc[0]) & (cells["seed"] == cells["seed"].iloc[0])
    compared = cells[first & cells["error"].isna()].head(_MAX_COMPARED)
    datasets = []
    for dataset, group in cells.groupby("dataset", sort=False):
        succeeded = group[group["error"].isna()]
        datasets.append(
            {
                "name": dataset,
                "rows": summary[summary["dataset"] == dataset].to_dict("records"),
                "chart": None if succeeded.empty else charts.box_chart(succeeded),
                "compared": [
                    _side_by_side(cell, folder)
                    for cell in compared[compared["dataset"] == dataset].itertuples()
                ],
            }
        )
    page = render(
        "study.html",
        name=name,
        n_cells=len(cells),
        failures=cells[cells["error"].notna()].to_dict("records"),
        datasets=datasets,
        first=cells.iloc[0],
    )
    write_page(path, page)
