"""Find the visual concepts that an image model uses, where they are and how much they matter.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eclad_rapids._version import __version__
from eclad_rapids.errors import EcladError, InputError, RunError, StoreError

if TYPE_CHECKING:
    from eclad_rapids.methods.explanation import Explanation
    from eclad_rapids.methods.extraction import extract
    from eclad_rapids.methods.run import Run, open_run
    from eclad_rapids.models.loading import load_model
    from eclad_rapids.report.run_page import write_report
    from eclad_rapids.validation.synthetic import synthesize
    from eclad_rapids.validation.training import TrainingResult, train

# Imported on first use, so that `eclad --help` does not wait for PyTorch.
_HOMES = {
    "Explanation": "methods.explanation",
    "Run": "methods.run",
    "TrainingResult": "validation.training",
    "extract": "methods.extraction",
    "load_model": "models.loading",
    "open_run": "methods.run",
    "synthesize": "validation.synthetic",
    "train": "validation.training",
    "write_report": "report.run_page",
}

__all__ = [
    "EcladError",
    "Explanation",
    "InputError",
    "Run",
    "RunError",
    "StoreError",
    "TrainingResult",
    "__version__",
    "extract",
    "load_model",
    "open_run",
    "synthesize",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
