"""Every check, in the order in which a report lists findings with the same outcome."""

from importlib import import_module

from eclad_rapids.checks.check import Check
from eclad_rapids.experiments.edit import Edit

_FILES = (
    "guesses",
    "accuracy",
    "top_concept",
    "frame",
    "lighting",
    "histogram",
    "colour",
    "texture",
    "pattern",
    "coverage",
    "artefact",
    "suspects",
    "parts",
    "companions",
    "surroundings",
    "concepts",
    "padding",
    "zoom",
    "predictors",
    "twins",
    "masks",
    "question",
    "stability",
    "confounders",
)

CHECKS: tuple[Check, ...] = tuple(
    import_module(f"eclad_rapids.checks.{name}").CHECK for name in _FILES
)


def own_edits() -> dict[str, Edit]:
    """Return the edits that checks bring along, by their keys."""
    return {edit.key: edit for check in CHECKS for edit in check.edits if not isinstance(edit, str)}
