"""`write_report`, for any kind of store."""

from pathlib import Path
from typing import TYPE_CHECKING

from eclad_rapids._files import StrPath
from eclad_rapids.errors import InputError
from eclad_rapids.report.pages import check_page_path, default_report_path, write_page
from eclad_rapids.report.run_page import run_values
from eclad_rapids.runs.run import Run, read_afresh
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.group import CONCEPTS, Store

if TYPE_CHECKING:
    from eclad_rapids.scores.results import ScoreResult


def write_report(
    run: "Run | ScoreResult | StrPath", out: StrPath | None = None, *, overwrite: bool = False
) -> Path:
    """Write a store's report as one offline HTML file, by default beside the store.

    An earlier report is replaced. Any other file at `out` is only with `overwrite`.
    """
    if isinstance(run, Run):
        read_afresh(run)
    elif (opened := getattr(run, "_store", None)) is not None:
        opened.require_same_run()
    store = Store(Path(getattr(run, "path", run)).absolute())  # type: ignore[arg-type]
    path = default_report_path(store.path) if out is None else Path(out)
    if store.path.resolve() in path.resolve().parents:
        raise InputError(f"{path} lies inside the store. Write the report beside it.")
    check_page_path(path, overwrite=overwrite)
    if store.kind == CONCEPTS:
        write_page(path, "run.html", **run_values(StoredRun.open(store.path)))
        return path

    from eclad_rapids.report import score_pages as pages

    if store.kind == pages.Consistency.kind:
        write_page(
            path, "consistency.html", **pages.consistency_values(pages.Consistency(store.path))
        )
    else:
        write_page(path, "fairness.html", **pages.fairness_values(pages.Fairness(store.path)))
    return path
