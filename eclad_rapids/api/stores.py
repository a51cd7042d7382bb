"""Opening any kind of store, and writing its report."""

from collections.abc import Sequence
from pathlib import Path

from eclad_rapids._files import StrPath
from eclad_rapids._lazy import torch
from eclad_rapids._progress import log
from eclad_rapids._remote import local_file
from eclad_rapids.api.results.repair import Repair
from eclad_rapids.api.results.run import Run, reopen_run
from eclad_rapids.api.results.scores import Consistency, Fairness, ScoreResult
from eclad_rapids.api.results.study import MARKER, StudyResult, read_study_result
from eclad_rapids.api.results.validation import read_validation
from eclad_rapids.errors import InputError, require_range
from eclad_rapids.options.reviews import DEFAULT_CASES
from eclad_rapids.report.pages import check_page_path, default_report_path, write_page
from eclad_rapids.report.repair_page import repair_page
from eclad_rapids.report.run_page import run_page
from eclad_rapids.report.score_pages import consistency_page, fairness_page
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.group import CONCEPTS, Store
from eclad_rapids.store.uploads import store_at


def open_result(path: StrPath) -> Run | Consistency | Fairness | StudyResult:
    """Open any finished result, without having to know which kind it is.

    Parameters
    ----------
    path : str or PathLike
        The `out` of `extract`, `consistency`, `fairness` or `run_study`.

    Returns
    -------
    Run or Consistency or Fairness or StudyResult
        What that function returned. For a run's validation and audit, pass it to
        `read_validation` and `read_audit`.

    Raises
    ------
    StoreError
        If the path holds no finished result.

    Examples
    --------
    >>> result = eclad.consistency(model, data, size=48, steps=4, overwrite=True)
    >>> type(eclad.open_result(result.path)).__name__
    'Consistency'
    """
    path = store_at(path)
    if Path(path, MARKER).exists():
        return read_study_result(Path(path))
    kind = Store(Path(path)).kind
    if kind == Consistency.kind:
        return Consistency(path)
    if kind == Fairness.kind:
        return Fairness(path)
    return Run(path)


def write_report(
    run: Run | Consistency | Fairness | Repair | StrPath,
    out: StrPath | None = None,
    *,
    overwrite: bool = False,
    cases: int | None = None,
    data: "StrPath | torch.utils.data.Dataset | Sequence[tuple[object, int]] | None" = None,
) -> Path:
    """Write a result's report, as one HTML file that needs no network.

    A run's report shows its original images, if they are still there. Otherwise it shows the small
    examples in the store, and says so.

    Parameters
    ----------
    run : Run or Consistency or Fairness or Repair or str or PathLike
        A result, or the path of its store.
    out : str or PathLike, default=None
        The file to write. Default: beside the store or the repaired weights, as an .html file.
    overwrite : bool, default=False
        Replace a file at `out` even if it is no report. An earlier report is always replaced.
    cases : int, default=None
        How many errors, unsure answers and random images a run's page holds, besides its examples.
        Default: 200, in under 15 MB. Each further one adds up to 50 kB.
    data : str or PathLike or Dataset, default=None
        The run's images. Needed only if they have moved, or came from a Dataset.

    Returns
    -------
    pathlib.Path
        The file.

    Examples
    --------
    >>> eclad.write_report(run).name
    'run.html'
    """
    require_range("--cases", cases, 0)
    if isinstance(run, Repair):
        if cases is not None or data is not None:
            log.warning("--cases and --data have no effect on the report of a repair.")
        path = local_file(run._page if out is None else out)
        check_page_path(path, overwrite=overwrite)
        write_page(path, repair_page(run, path), run.check._run.image_root)
        return path
    store = _store_of(run)
    path = local_file(default_report_path(store.path) if out is None else out)
    if store.path.resolve() in path.resolve().parents:
        raise InputError(f"{path} lies inside the store. Write the report beside it.")
    check_page_path(path, overwrite=overwrite)
    if store.kind != CONCEPTS and (cases is not None or data is not None):
        log.warning("--cases and --data have no effect on the report of a score.")
    if store.kind == Consistency.kind:
        page = consistency_page(Consistency(store.path))
    elif store.kind == Fairness.kind:
        page = fairness_page(Fairness(store.path))
    else:
        count = DEFAULT_CASES if cases is None else cases
        page = run_page(StoredRun.open(store.path), read_validation(store.path), path, count, data)
    root = store.attributes.get("data", {}).get("root")
    write_page(path, page, root and Path(root))
    return path


def _store_of(result: Run | ScoreResult | StrPath) -> Store:
    """Return a result's store, unless another result has replaced it since it was opened."""
    if isinstance(result, Run):
        return reopen_run(result).store
    if isinstance(result, ScoreResult):
        return result._current_store()
    return Store(store_at(result).absolute())
