"""What `compare` returns, and the verdict on its tables."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from eclad_rapids._formatting import (
    between,
    counted,
    distinct,
    figure,
    listed,
    percent,
    quantity,
    records,
)
from eclad_rapids.audits.results import StoredAudit
from eclad_rapids.checks.finding import DOUBT, INCONCLUSIVE, SHORTCUT
from eclad_rapids.comparison.causes import LETTERS, unsure_shortcuts
from eclad_rapids.comparison.concepts import GAINED, LOST, WEAKER
from eclad_rapids.comparison.findings import BETTER, WORSE
from eclad_rapids.comparison.predictions import MEAN_ERROR
from eclad_rapids.errors import quoted, some_of
from eclad_rapids.report.comparison_page import PAGE
from eclad_rapids.runs.review import EXPECTED
from eclad_rapids.runs.stored_run import StoredRun

SAME, DIFFERENT, MIXED = "same", "different", "mixed"

_MILDER = {"doubt": "now only a doubt", "inconclusive": "no longer shown, nor ruled out"}
_UNSURE = " That may be chance, but a real change cannot be ruled out."
_HEADLINES = {
    SAME: "No concept, finding or measure differs by more than noise.",
    DIFFERENT: "The runs differ, but neither is shown to be better.",
    INCONCLUSIVE: "Whether the later run is worse cannot be told.",
    BETTER: "The later run is better.",
    WORSE: "The later run is worse.",
    MIXED: "The later run is worse in some ways, and better in others.",
}


def _went(change: str, what: str, old: str, new: str) -> tuple[str, str]:
    unsure = _UNSURE if change == INCONCLUSIVE else ""
    return change, f"The {what} went from {old} to {new}.{unsure}"


def _cannot_tell(row: dict[str, Any]) -> str:
    if row["rise"] is None:
        return f"This cannot be compared with the earlier run. {row['text']}"
    rise, low, high = (figure(row[name]) for name in ("rise", "low", "high"))
    return (
        f"Whether this has grown cannot be told: {row['cause']}. It went from {row['outcome_a']} "
        f"to {row['outcome_b']}, and the largest difference is {rise} (probably "
        f"{between(low, high)})."
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Comparison:
    """What differs between two runs. Columns that end in `_a` and `_b` are of each run.

    Attributes
    ----------
    folder : pathlib.Path
        Where comparison.html and comparison.json are.
    safer : str or None
        The letter of the run that is safer than all others, such as "b", or None if that cannot be
        told. It lacks one of their shortcuts, has none that they lack, and does better at worst.
    causes : pandas.DataFrame
        Each shortcut or doubt of any run, with its `name`, its `classes` and whether it
        `is_shared` by several. Each run has an `id`, an `outcome` and the `flips`. Further runs'
        columns end in `_c`, `_d` and so on. The other tables are of the first two runs.
    concepts : pandas.DataFrame
        Each concept with its best match, their `overlap` as an IoU, and their effects. The
        `change` is "weaker" or "stronger" if those differ by more than the `noise`. The `status` is
        "lost" or "gained" if only one model uses that place, else "kept" or "unmatched". Unless
        both runs are audited, the effects are the sizes of the importances.
    findings : pandas.DataFrame
        The findings that are more serious in one run, which `higher_in` names. The `change` is
        "better", "worse" or "inconclusive", and is missing if none is shown. An experiment's `rise`
        is the largest difference in its effects and flips, which `low` and `high` bound.
    accuracy : pandas.DataFrame
        The accuracy on all shared images, and then on each `class`. `low` and `high` bound its
        gain, and `change` is as for the findings. It is empty unless the runs are of classifiers.
    errors : pandas.DataFrame
        For the other tasks with labels, each `target`'s `error_a` and `error_b`. Their `measure` is
        the mean absolute error or the share of wrong answers, or with masks the share of the area
        on which a segmenter or detector and the masks differ. `low` and `high` bound the rise.
    images : pandas.DataFrame
        The shared images whose prediction differs, with the new errors first. A regressor's must
        differ by over half a standard deviation.
    wrong_in_both : pandas.DataFrame
        The shared images that both models get wrong, with the same columns.
    carried : list of str
        The concepts, findings and images of the later run that have just taken over a review.
    warnings : list of str
        What the comparison could not cover.

    Examples
    --------
    >>> eclad.compare(run, run).concepts["status"].tolist()
    ['kept', 'kept', 'kept']
    """

    folder: Path
    safer: str | None = None
    causes: pd.DataFrame = field(default_factory=pd.DataFrame)
    concepts: pd.DataFrame
    findings: pd.DataFrame
    accuracy: pd.DataFrame
    errors: pd.DataFrame = field(default_factory=pd.DataFrame)
    images: pd.DataFrame
    wrong_in_both: pd.DataFrame = field(default_factory=pd.DataFrame)
    carried: list[str]
    warnings: list[str]
    _runs: tuple[StoredRun, StoredRun]
    _outcomes: list[str]  # of both audits, or of none
    _audits: list[StoredAudit] = field(default_factory=list)  # of all runs, or of none
    _blind_spots: list[str] = field(default_factory=list)
    _fail_on: str | None
    _n_shared: int

    def __repr__(self) -> str:
        return f"<Comparison in {self.folder}: {self.verdict}>"

    @property
    def _measure(self) -> str:
        return "effect" if self._outcomes else "importance"

    @cached_property
    def changes(self) -> list[dict[str, str]]:
        """A `text` for each difference beyond the noise, with its `change`, the worst first.

        That is "worse", "inconclusive", "better" or "different".
        """
        found = [
            *self._finding_changes(),
            *self._answer_changes(),
            *self._concept_changes(),
            *((INCONCLUSIVE, text) for text in self._blind_spots),
        ]
        found.sort(key=lambda each: (WORSE, INCONCLUSIVE, BETTER, DIFFERENT).index(each[0]))
        return [{"change": change, "text": text} for change, text in dict.fromkeys(found)]

    @property
    def outcome(self) -> str:
        """One word: "same", "different", "better", "inconclusive", "worse" or "mixed"."""
        kinds = [each["change"] for each in self.changes]
        return MIXED if BETTER in kinds and WORSE in kinds else next(iter(kinds), SAME)

    @property
    def verdict(self) -> str:
        """The conclusion, in a few sentences."""
        of_two = ["Of the first two runs:"] * (len(self._audits) > 2)
        return " ".join([*self._safety(), *of_two, self._change_verdict])

    @property
    def _change_verdict(self) -> str:
        shared = counted(self._n_shared, "shared image")
        changed = f"The answer has changed for {len(self.images):,} of {shared}."
        checked = ""
        if self._outcomes:
            old, new = self._outcomes
            checked = f" The check's outcome went from “{old}” to “{new}”."
            if old == new:
                checked = f" The check's outcome is “{new}” for both."
        return f"{_HEADLINES[self.outcome]}{checked} {changed}"

    def _safety(self) -> Iterator[str]:
        if not self._audits:
            return
        if self.safer is None:
            yield "Which model is safer cannot be told."
        else:
            unsure = unsure_shortcuts(self._audits[LETTERS.index(self.safer)])
            names = list(dict.fromkeys(each.name for each in unsure if each.part_of is None))
            proviso = f", provided that {listed(names)} is a real cause" if names else ""
            yield f"{self._titles[self.safer]} is safer{proviso}."
        letters = [f"outcome_{letter}" for letter in self._titles]
        is_in_all = self.causes[letters].isin([SHORTCUT, DOUBT]).all(axis=1)
        if shared := list(dict.fromkeys(self.causes["name"][is_in_all])):
            yield f"{'Both' if len(letters) == 2 else 'All'} share a weakness: {some_of(shared)}."

    @property
    def _titles(self) -> dict[str, str]:
        """What each audited run is called, by its letter."""
        runs = zip(LETTERS, self._audits, strict=False)
        return {letter: f"Run {letter} ({audit._run.path.name})" for letter, audit in runs}

    def _cause_rows(self) -> list[list[str]]:
        """Return the one table of all runs as text, with its titles. It is empty without audits."""
        if not self._audits:
            return []
        rows = [["What", *self._titles.values()], ["The check", *(x.outcome for x in self._audits)]]
        if self._runs[0].plan.task.is_labelled:
            shares = (1 - audit._run.is_wrong().mean() for audit in self._audits)
            rows.append(["Right answers", *map(percent, shares)])
        for name, row in zip(self._cause_names(), records(self.causes), strict=True):
            cells = ((row[f"outcome_{x}"], row[f"flips_{x}"]) for x in self._titles)
            texts = (
                word if flips is None else f"{word}, flips {percent(flips)}"
                for word, flips in cells
            )
            rows.append([name, *texts])
        return rows

    def _cause_names(self) -> list[str]:
        causes, letters = records(self.causes), list(self._titles)
        owners = [next(x for x in letters if row[f"id_{x}"] is not None) for row in causes]
        return distinct(
            [row["name"] for row in causes],
            [f", for {quoted(row['classes'])}" * bool(row["classes"]) for row in causes],
            [f" ({row[f'id_{x}']} in run {x})" for row, x in zip(causes, owners, strict=True)],
        )

    @property
    def failed(self) -> bool:
        """Whether `fail_on` was given, and the outcome is "worse", "mixed" or "inconclusive"."""
        return self._fail_on is not None and self.outcome in (WORSE, MIXED, INCONCLUSIVE)

    def _finding_changes(self) -> Iterator[tuple[str, str]]:
        for row in records(self.findings):
            old, new, cause = row["outcome_a"], row["outcome_b"], row["cause"]
            if row["change"] == WORSE:
                yield WORSE, f"A {'stronger' if old == new else 'new'} {new}: {cause}."
            elif row["change"] == BETTER:
                rest = "weaker" if old == new else _MILDER.get(new, "gone")
                yield BETTER, f"A {old} is {rest}: {cause}."
            elif row["change"] == INCONCLUSIVE:
                yield INCONCLUSIVE, _cannot_tell(row)

    def _answer_changes(self) -> Iterator[tuple[str, str]]:
        for row in records(self.accuracy.dropna(subset="change")):
            where = "all shared images" if row["class"] is None else f"“{row['class']}”"
            old, new = percent(row["accuracy_a"]), percent(row["accuracy_b"])
            yield _went(row["change"], f"accuracy on {where}", old, new)
        for row in records(self.errors.dropna(subset="change")):
            shown = quantity if row["measure"] == MEAN_ERROR else percent
            old, new = shown(row["error_a"]), shown(row["error_b"])
            yield _went(row["change"], f"{row['measure']} for “{row['target']}”", old, new)

    def _stronger(self, row: dict[str, Any]) -> tuple[StoredRun, int]:
        """Return the run in which a changed concept is the stronger, and its number there."""
        if row["change"] == WEAKER:
            return self._runs[0], row["concept_a"]
        return self._runs[1], row["concept_b"]

    def _concept_changes(self) -> Iterator[tuple[str, str]]:
        measure = self._measure
        for row in records(self.concepts.dropna(subset="change")):
            run, concept = self._stronger(row)
            which = "earlier" if row["change"] == WEAKER else "later"
            label = f"{run.review.label(concept)} of the {which} run"
            old, new = figure(row["effect_a"]), figure(row["effect_b"])
            if row["status"] == LOST:
                is_missed = run.review.stance(concept).judgement == EXPECTED
                text = f"Lost: {label}, whose {measure} was {old}."
                yield (WORSE, f"{text} It was expected.") if is_missed else (DIFFERENT, text)
            elif row["status"] == GAINED:
                yield DIFFERENT, f"Gained: {label}, whose {measure} is {new}."
            else:
                yield _went(DIFFERENT, f"{measure} of {label}", old, new)

    def _document(self) -> dict[str, Any]:
        """Return what comparison.json holds."""
        measures = "accuracy" if self._runs[0].plan.task.has_accuracy else "errors"
        tables = ("causes", "concepts", "findings", measures, "images", "wrong_in_both")
        return {
            "outcome": self.outcome,
            "verdict": self.verdict,
            "safer": self.safer,
            "runs": [audit._run.path.name for audit in self._audits],
            "changes": self.changes,
            "failed": self.failed,
            "run_a": str(self._runs[0].path),
            "run_b": str(self._runs[1].path),
            "measure": self._measure,
            **{name: records(getattr(self, name)) for name in tables},
            "carried": self.carried,
            "warnings": self.warnings,
            "report": str(self.folder / PAGE),
        }
