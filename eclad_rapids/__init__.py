"""Find the visual concepts that an image model uses, where they are and how much they matter.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eclad_rapids._version import __version__
from eclad_rapids.errors import EcladError, InputError, RunError, StoreError

if TYPE_CHECKING:
    from eclad_rapids.audits.audit import audit
    from eclad_rapids.audits.check import check
    from eclad_rapids.audits.extract import extract
    from eclad_rapids.audits.results import Audit, read_audit
    from eclad_rapids.comparison.compare import compare
    from eclad_rapids.comparison.results import Comparison
    from eclad_rapids.models.loading import load_model
    from eclad_rapids.repairs.counterfactuals import Counterfactuals
    from eclad_rapids.repairs.repair import repair
    from eclad_rapids.repairs.results import Repair
    from eclad_rapids.report.store_page import write_report
    from eclad_rapids.results import open_result
    from eclad_rapids.runs.explanation import Explanation
    from eclad_rapids.runs.find_command import find
    from eclad_rapids.runs.run import Run, open_run
    from eclad_rapids.scores.consistency import consistency
    from eclad_rapids.scores.fairness import fairness
    from eclad_rapids.scores.results import Consistency, Fairness
    from eclad_rapids.study.grid import run_study
    from eclad_rapids.study.results import StudyResult
    from eclad_rapids.synthetic.synthesize import synthesize
    from eclad_rapids.training.train import TrainingResult, train
    from eclad_rapids.validation.results import Correctness, Validation, read_validation
    from eclad_rapids.validation.validate import validate
    from eclad_rapids.validation.validate_masks import validate_masks
    from eclad_rapids.verdicts.review_command import review

# Imported on first use, so that `eclad --help` does not wait for PyTorch.
_HOMES = {
    "Audit": "audits.results",
    "Comparison": "comparison.results",
    "Consistency": "scores.results",
    "Correctness": "validation.results",
    "Counterfactuals": "repairs.counterfactuals",
    "Explanation": "runs.explanation",
    "Fairness": "scores.results",
    "Repair": "repairs.results",
    "Run": "runs.run",
    "StudyResult": "study.results",
    "TrainingResult": "training.train",
    "Validation": "validation.results",
    "audit": "audits.audit",
    "check": "audits.check",
    "compare": "comparison.compare",
    "consistency": "scores.consistency",
    "extract": "audits.extract",
    "fairness": "scores.fairness",
    "find": "runs.find_command",
    "load_model": "models.loading",
    "open_result": "results",
    "open_run": "runs.run",
    "read_audit": "audits.results",
    "read_validation": "validation.results",
    "repair": "repairs.repair",
    "review": "verdicts.review_command",
    "run_study": "study.grid",
    "synthesize": "synthetic.synthesize",
    "train": "training.train",
    "validate": "validation.validate",
    "validate_masks": "validation.validate_masks",
    "write_report": "report.store_page",
}

__all__ = [
    "Audit",
    "Comparison",
    "Consistency",
    "Correctness",
    "Counterfactuals",
    "EcladError",
    "Explanation",
    "Fairness",
    "InputError",
    "Repair",
    "Run",
    "RunError",
    "StoreError",
    "StudyResult",
    "TrainingResult",
    "Validation",
    "__version__",
    "audit",
    "check",
    "compare",
    "consistency",
    "extract",
    "fairness",
    "find",
    "load_model",
    "open_result",
    "open_run",
    "read_audit",
    "read_validation",
    "repair",
    "review",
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
