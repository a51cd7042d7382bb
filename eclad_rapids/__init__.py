"""Find the visual concepts that an image model uses, where they are and how much they matter.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eclad_rapids._version import __version__
from eclad_rapids.errors import EcladError, InputError, RunError, StoreError

if TYPE_CHECKING:
    from eclad_rapids.auditing.checks import audit
    from eclad_rapids.auditing.results import Audit, read_audit
    from eclad_rapids.methods.explanation import Explanation
    from eclad_rapids.methods.extraction import extract
    from eclad_rapids.methods.run import Run, open_run
    from eclad_rapids.metrics.consistency import Consistency, consistency
    from eclad_rapids.metrics.fairness import Fairness, fairness
    from eclad_rapids.models.loading import load_model
    from eclad_rapids.report.writing import write_report
    from eclad_rapids.study.running import StudyResult, run_study
    from eclad_rapids.validation.correctness import Correctness, Validation
    from eclad_rapids.validation.outside import validate_masks
    from eclad_rapids.validation.runs import read_validation, validate
    from eclad_rapids.validation.synthetic import synthesize
    from eclad_rapids.validation.training import TrainingResult, train

# Imported on first use, so that `eclad --help` does not wait for PyTorch.
_HOMES = {
    "Audit": "auditing.results",
    "Consistency": "metrics.consistency",
    "Correctness": "validation.correctness",
    "Explanation": "methods.explanation",
    "Fairness": "metrics.fairness",
    "Run": "methods.run",
    "StudyResult": "study.running",
    "TrainingResult": "validation.training",
    "Validation": "validation.correctness",
    "audit": "auditing.checks",
    "consistency": "metrics.consistency",
    "extract": "methods.extraction",
    "fairness": "metrics.fairness",
    "load_model": "models.loading",
    "open_run": "methods.run",
    "read_audit": "auditing.results",
    "read_validation": "validation.runs",
    "run_study": "study.running",
    "synthesize": "validation.synthetic",
    "train": "validation.training",
    "validate": "validation.runs",
    "validate_masks": "validation.outside",
    "write_report": "report.writing",
}

__all__ = [
    "Audit",
    "Consistency",
    "Correctness",
    "EcladError",
    "Explanation",
    "Fairness",
    "InputError",
    "Run",
    "RunError",
    "StoreError",
    "StudyResult",
    "TrainingResult",
    "Validation",
    "__version__",
    "audit",
    "consistency",
    "extract",
    "fairness",
    "load_model",
    "open_run",
    "read_audit",
    "read_validation",
    "run_study",
    "synthesize",
    "train",
    "validate",
    "validate_masks",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
