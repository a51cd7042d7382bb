"""What `repair` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from eclad_rapids.api.results.audit import Audit
from eclad_rapids.repairs.answers import Answers
from eclad_rapids.repairs.conclusion import PASSES
from eclad_rapids.repairs.paths import page_of_check
from eclad_rapids.runs.stored_run import StoredRun


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Repair:
    """New weights, and the proof of what they ignore. `write_report` makes a page of it.

    Attributes
    ----------
    weights : pathlib.Path
        The new weights. They are in `out` only if the outcome is "repaired" or "unused".
    removed : tuple of int or str
        The concepts' numbers, the things' ids and the aspects that the model was taught to ignore.
    method : str
        The one that did best in the validation: "projection", "weighted groups" or "fine-tuning".
    outcome : str
        What became of the removed causes: "repaired", or "unused" if the old model did not rely on
        them either. Otherwise it is "nothing-else", "still-relies", "harmed", "weakened" or
        "inconclusive".
    left : list of dict
        The other causes that the fresh check finds. Each has its `id` there, a `name`, an `outcome`
        of "shortcut" or "doubt", and whether it `is_new`.
    verdict, next_step : str
        The reason for the outcome and what is left, and what to do about it.
    findings : list of str
        What was measured, in plain sentences.
    groups : pandas.DataFrame
        As `accuracy`, for the unedited images of a cause's `class` and of the rest, by whether
        each `has_it`. A group with under 15 independent images `is_too_small` to tell.
    accuracy : pandas.DataFrame
        The accuracy `before` and `after` on that many `images` of each `class`, with 95% intervals
        in the columns that end in `_low` and `_high`. The images' `version` is "unedited", or is
        "with" or "without" what was `removed`. A multi-label model has two classes for each label,
        such as "crack" and "not crack". For a regressor, this is the share of images that are put
        on the right side of the mean, and `findings` has the errors.
    reliance : pandas.DataFrame
        The same for the size of the difference between the accuracy with it and without it.
    to_collect : list of dict
        The groups that are too rare in training, by `class`, `cause` and `has_it`. Each has the
        number of its `images`, and roughly how many `more` it needs.
    rare_groups : pathlib.Path or None
        A manifest of the images in which a cause points the wrong way, if there are such files.
    check : Audit
        The fresh check of the new model. Its `run` can be compared with the old run.

    Examples
    --------
    >>> result = eclad.repair(
    ...     run, remove="frame", train=data, out="fixed.safetensors", model=model, steps=2
    ... )
    >>> result.accuracy["version"].unique().tolist()
    ['unedited', 'with', 'without']
    """

    weights: Path
    removed: tuple[int | str, ...]
    method: str = ""
    outcome: str
    left: list[dict[str, Any]] = field(default_factory=list)
    verdict: str
    next_step: str
    findings: list[str]
    groups: pd.DataFrame = field(default_factory=pd.DataFrame)
    accuracy: pd.DataFrame
    reliance: pd.DataFrame
    to_collect: list[dict[str, Any]] = field(default_factory=list)
    rare_groups: Path | None = None
    check: Audit
    _answers: Answers = field(repr=False)
    _old_run: StoredRun | None = field(default=None, repr=False)
    _settings: dict[str, object] = field(repr=False)

    def __repr__(self) -> str:
        return f"<Repair in {self.weights}: {self.verdict}>"

    @property
    def _page(self) -> Path:
        """The default path of its page, which is named after `out` wherever the weights are."""
        return page_of_check(self.check.run.path)

    @property
    def failed(self) -> bool:
        """Whether the outcome is no success, or the fresh check fails the gate of a policy."""
        return self.outcome not in PASSES or self.check.failed
