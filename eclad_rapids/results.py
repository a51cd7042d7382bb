"""Opening whatever a command has written."""

from pathlib import Path

from eclad_rapids._files import StrPath
from eclad_rapids.runs.run import Run
from eclad_rapids.scores.results import Consistency, Fairness
from eclad_rapids.store.group import Store
from eclad_rapids.study.results import MARKER, StudyResult, read_study_result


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
    >>> import timm
    >>> import eclad_rapids as eclad
    >>> data = eclad.synthesize("AB", "letters", per_class=4, size=48)
    >>> model = timm.create_model("resnet10t", num_classes=2)  # Use your trained model here.
    >>> result = eclad.consistency(model, data, size=48, steps=4, overwrite=True)
    >>> type(eclad.open_result(result.path)).__name__
    'Consistency'
    """
    if Path(path, MARKER).exists():
        return read_study_result(Path(path))
    kind = Store(Path(path)).kind
    if kind == Consistency.kind:
        return Consistency(path)
    if kind == Fairness.kind:
        return Fairness(path)
    return Run(path)
