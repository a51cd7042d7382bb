"""Running a study's grid, and tabulating it."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from eclad_rapids._fallbacks import collecting_fallbacks
from eclad_rapids._files import make_folder, replacing, to_csv
from eclad_rapids._progress import log, track
from eclad_rapids.api.results.study import MARKER, REPORT, TABLE, StudyResult, results_table
from eclad_rapids.errors import InputError
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.execution.pools import Session, WorkerKilledError
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.options.studies import StudyOptions
from eclad_rapids.store.claim import sole_writer
from eclad_rapids.study import tasks
from eclad_rapids.study.definition import Cell, read_study
from eclad_rapids.study.page import write_study_report
from eclad_rapids.study.tasks import Layout, Result


@takes_options(StudyOptions)
def run_study(options: StudyOptions) -> StudyResult:
    """Draw data, train, extract and validate for each cell of the grid that a study file defines.

    A failed cell is recorded, and the rest go on. Calling again does only what is left.

    Returns
    -------
    StudyResult
        The table of results, and the paths of its files.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("tiny.toml").write_text('''
    ... models = ["resnet10t"]
    ... datasets = [{ synth = "AB", per_class = 4, size = 48 }]
    ... train = { from_scratch = true, epochs = 1 }
    ... ''')
    >>> result = eclad.run_study("tiny.toml")
    >>> result.cells[["dataset", "method"]].values.tolist()
    [['AB', 'eclad']]
    """
    path = Path(options.study)
    cells = read_study(path, None if options.data_root is None else Path(options.data_root))
    folder = Path("stores", path.stem) if options.out is None else Path(options.out)
    _check_folder(folder)
    datasets = {cell.model.dataset.name: cell.model.dataset for cell in cells}
    if all(dataset.synth and "textures" not in dataset.synth for dataset in datasets.values()):
        warn_if_given(options, "data_root", "on a study that draws all its data")
    layout = Layout(folder.resolve(), {name: tasks.dataset_key(d) for name, d in datasets.items()})
    with (
        sole_writer(layout.out),
        collecting_fallbacks(),  # so that each is logged once, and not once for each cell
        open_pool(options) as pool,
    ):
        make_folder(folder)
        (folder / MARKER).touch()
        job = Job(
            command="study",
            path=layout.out,
            worker=tasks.StudyWorker,
            extra=layout,
            runs_concurrently=False,
            has_even_tasks=False,
        )
        with pool.session(job) as session:
            results: list[Result] = [{} for _ in cells]
            for title, work, step_of in (
                ("Datasets", tasks.draw, lambda cell: cell.model.dataset),
                ("Models", tasks.learn, lambda cell: cell.model),
                ("Cells", tasks.evaluate, lambda cell: cell),
            ):
                alive = [(c, r) for c, r in zip(cells, results, strict=True) if "error" not in r]
                # Cells that share a dataset or a model share its record, so it is made once.
                steps = {layout.record(step_of(cell)): step_of(cell) for cell, _ in alive}
                outcomes = _outcomes(session, layout, work, list(steps.values()))
                by_record = dict(track(outcomes, title, len(steps)))
                for cell, result in alive:
                    result |= by_record[layout.record(step_of(cell))]
        table = _table(cells, results, layout)
        with replacing(folder / TABLE) as partial:
            partial.write_text(to_csv(table), encoding="utf-8")
        write_study_report(table, layout.out, path.stem, folder / REPORT)
    return StudyResult(cells=table, csv=folder / TABLE, report=folder / REPORT)


def _check_folder(folder: Path) -> None:
    """Refuse a folder that is neither new, empty nor a study's."""
    is_ours = (folder / MARKER).exists()
    if folder.exists() and not is_ours and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} holds something other than a study. Choose another --out.")


def _recorded(record: Path) -> Result | None:
    """Return the result in a step's record, or None if that is missing or damaged."""
    try:
        return json.loads(record.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        log.warning("%s is damaged, so its step is done again.", record)
        return None


def _outcomes(
    session: Session, layout: Layout, work: Callable[..., Result], steps: Sequence[Any]
) -> Iterator[tuple[Path, Result]]:
    """Yield the path of each step's record and its result, running only the unfinished steps."""
    pending: deque[tuple[Any, Any]] = deque()

    def wait_for_oldest() -> tuple[Path, Result]:
        step, future = pending.popleft()
        try:
            result = session.result(future)
        except WorkerKilledError as error:
            result = {"error": str(error)}
        if "error" in result:
            log.warning("%s failed: %s", layout.name(step), result["error"])
        return layout.record(step), result

    todo = []
    for step in steps:
        result = _recorded(layout.record(step))
        if result is not None and layout.product(step).exists():
            yield layout.record(step), result
        else:
            todo.append(step)
    try:
        for slot, step in enumerate(todo):
            pending.append((step, session.submit(slot, tasks.attempt, work, step)))
            if len(pending) >= session.window:
                yield wait_for_oldest()
        while pending:
            yield wait_for_oldest()
    finally:
        session.abandon([future for _, future in pending])


def _table(cells: Sequence[Cell], results: Sequence[Result], layout: Layout) -> pd.DataFrame:
    rows = [
        {
            "dataset": cell.model.dataset.name,
            "model": cell.model.name,
            "seed": cell.model.seed,
            "method": cell.method,
            "variant": cell.variant,
            "store": None if "error" in result else f"runs/{layout.store(cell).name}",
            **result,
        }
        for cell, result in zip(cells, results, strict=True)
    ]
    return results_table(rows)
