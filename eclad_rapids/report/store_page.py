"""`write_report`, for any kind of store."""

from collections.abc import Sequence
from pathlib import Path

from eclad_rapids._files import StrPath
from eclad_rapids._lazy import torch
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, require_range
from eclad_rapids.options.reviews import DEFAULT_CASES
from eclad_rapids.repairs.results import Repair
from eclad_rapids.report.pages import check_page_path, default_report_path, write_page
from eclad_rapids.report.repair_page import repair_page
from eclad_rapids.report.run_page import run_page
from eclad_rapids.report.score_pages import consistency_page, fairness_page
from eclad_rapids.runs.run import Run, reopen_run
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.scores.results import Consistency, Fairness, ScoreResult, store_of
from eclad_rapids.store.group import CONCEPTS, Store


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
    >>> import timm
    >>> import eclad_rapids as eclad
    >>> data = eclad.synthesize("AB", "letters", per_class=4, size=48)
    >>> model = timm.create_model("resnet10t", num_classes=2)  # Use your trained model here.
    >>> run = eclad.extract(model, data, size=48, n_concepts=3, out="run.zarr", overwrite=True)
    >>> eclad.write_report(run).name
    'run.html'
    """
    require_range("--cases", cases, 0)
    if isinstance(run, Repair):
        if cases is not None or data is not None:
            log.warning("--cases and --data have no effect on the report of a repair.")
        path = run._page if out is None else Path(out)
        check_page_path(path, overwrite=overwrite)
        write_page(path, repair_page(run), run.check._run.image_root)
        return path
    store = _store_of(run)
    path = default_report_path(store.path) if out is None else Path(out)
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
        page = run_page(StoredRun.open(store.path), DEFAULT_CASES if cases is None else cases, data)
    root = store.attributes.get("data", {}).get("root")
    write_page(path, page, root and Path(root))
    return path


def _store_of(result: Run | ScoreResult | StrPath) -> Store:
    """Return a result's store, unless another result has replaced it since it was opened."""
    if isinstance(result, Run):
        return reopen_run(result).store
    if isinstance(result, ScoreResult):
        return store_of(result)
    return Store(Path(result).absolute())
