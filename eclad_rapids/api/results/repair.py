"""What `repair` returns."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from eclad_rapids.api.results.audit import Audit
from eclad_rapids.repairs.answers import Answers
from eclad_rapids.repairs.outcome import PASSES
from eclad_rapids.repairs.paths import page_of


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Repair:
    """New weights, and the proof of what they ignore. `write_report` makes a page of it.

    Attributes
    ----------
    weights : pathlib.Path
        The new weights. They are in `out` only if the repair has not `failed`.
    removed : tuple of int or str
        The concepts' numbers and the aspects that the model was taught to ignore.
    outcome : str
        "repaired", or "unused" if the old model did not rely on them either. A repair that has
        `failed` has "nothing-else", "still-relies", "harmed", "other-shortcut", "weakened" or
        "inconclusive".
    verdict, next_step : str
        The reason for the outcome, and what to do about it.
    findings : list of str
        What was measured, in plain sentences.
    accuracy : pandas.DataFrame
        The accuracy `before` and `after` on that many `images` of each `class`, with 95% intervals
        in the columns that end in `_low` and `_high`. The images' `version` is "unedited", or is
        "with" or "without" what was `removed`. A multi-label model has two classes for each label,
        such as "crack" and "not crack". For a regressor, this is the share of images that are put
        on the right side of the mean, and `findings` has the errors.
    reliance : pandas.DataFrame
        The same for the size of the difference between the accuracy with it and without it.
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
    outcome: str
    verdict: str
    next_step: str
    findings: list[str]
    accuracy: pd.DataFrame
    reliance: pd.DataFrame
    check: Audit
    _answers: Answers = field(repr=False)
    _settings: dict[str, object] = field(repr=False)

    def __repr__(self) -> str:
        return f"<Repair in {self.weights}: {self.verdict}>"

    @property
    def _page(self) -> Path:
        """The default path of its page, which is named after `out` wherever the weights are."""
        store = self.check.run.path
        return page_of(store.with_stem(store.stem.removesuffix("-check")))

    @property
    def failed(self) -> bool:
        """Whether the proof or the fresh check speaks against the new weights, or is too weak."""
        return self.outcome not in PASSES
