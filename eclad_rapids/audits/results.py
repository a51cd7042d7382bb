"""An audit, read from its run's store."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids.audits import confounders
from eclad_rapids.checks import leakage
from eclad_rapids.checks.check import Measurements
from eclad_rapids.checks.masks import classes_beyond
from eclad_rapids.experiments.effects import Effect, Test
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.gate import gate_failure
from eclad_rapids.verdicts.policy import Policy
from eclad_rapids.verdicts.stored import SECTION, effects_of, has_trials
from eclad_rapids.verdicts.verdict import Verdict, verdict_of

CONCEPT_COLUMNS = ("low", "high", "stability", "removal", "random_removal")


class StoredAudit:
    """Reads a run's audit, and judges it. `Audit` adds what only users need."""

    def __init__(self, run: StoredRun) -> None:
        self._open(run)

    def _open(self, run: StoredRun) -> None:
        self._opened = run
        self._known_verdict: Verdict | None = None
        vars(self).pop("_effects", None)
        store = self._opened.store
        self._details: dict[str, Any] = store.attributes[SECTION]
        self._policy = Policy.of_audit(self._details)
        self._columns = {name: store.read(f"{SECTION}/{name}") for name in CONCEPT_COLUMNS}
        self._error_concepts = store.read(f"{SECTION}/error_concept")

    @property
    def _run(self) -> StoredRun:
        return self._opened

    @cached_property
    def _effects(self) -> dict[Test, Effect]:
        return effects_of(self._opened)

    @property
    def _verdict(self) -> Verdict:
        run = self._run
        if self._known_verdict is None:
            details, tables = self._details, (self.concepts, self.shortcuts)
            measured = Measurements(
                run, details, self._effects, *tables, has_trials(details), run.things
            )
            self._known_verdict = verdict_of(measured, self._policy)
        return self._known_verdict

    @property
    def outcome(self) -> str:
        """The verdict in one word: "shortcut", "doubt" or "none-found"."""
        return self._verdict.outcome

    @property
    def verdict(self) -> str:
        """The audit's conclusion and its cause, as the report begins with it."""
        return self._verdict.headline

    @property
    def next_step(self) -> str:
        """What to do about the verdict."""
        return self._verdict.next_step

    @property
    def checks(self) -> list[dict[str, Any]]:
        """A dict for each finding, with its `kind`, `outcome`, `concept`, `figures` and `text`.

        Its `id` is what `review` and a policy call it.
        Its outcome is one of the verdict's three, or else "note", "inconclusive" or "untested".
        `concept` is None unless the finding is about one. `judgement` and `by` are None unless a
        review has judged it. `classes` names those that it is about.
        """
        return [finding.as_check() for finding in self._verdict.findings]

    @property
    def accuracy(self) -> pd.DataFrame:
        """A table of the number of `images` and their `accuracy`, for each `split` and `class`.

        The split is a manifest's column of that name, and is missing if there is none. Only a
        classifier's run on labelled images has this. Any other raises InputError, and has
        `run.performance`.
        """
        return leakage.accuracy_table(self._run)

    @property
    def shortcuts(self) -> pd.DataFrame | None:
        """A table of where each class's evidence lies, or None if there were no masks.

        `evidence_outside` and `area_outside` are the shares outside the masks, and `concepts` lists
        those that carry that evidence, the densest first. A class is `judged` unless the `strength`
        of its evidence is faint beside another's.
        """
        rows = self._details["shortcuts"]
        if rows is None:
            return None
        table, whole = pd.DataFrame(rows).set_index("class"), self._run.review.whole
        wholes = [list(dict.fromkeys(map(whole, concepts))) for concepts in table["concepts"]]
        return table.assign(concepts=wholes)

    @property
    def failure(self) -> str | None:
        """Why the audit has `failed`, or None."""
        fail_on = [*filter(None, [self._details.get("fail_on")]), *self._policy.fail_on]
        if reason := gate_failure(self._verdict.findings, fail_on):
            return reason
        if (limit := self._details["fail_above"]) is None:
            return None
        if (table := self.shortcuts) is None or not table["judged"].any():
            return "No class has evidence of its own, so --fail-above had nothing to measure."
        if not classes_beyond(table, limit).empty:
            return f"A class has over {limit} of its evidence outside the masks."
        return None

    @property
    def policy(self) -> dict[str, Any]:
        """The standard that the model was held to, which is the default one if its `name` is None.

        It has `fail_on`, what is `expected`, all `limits`, the `floors`, the `class_floors` and
        the `suspects`.
        """
        return self._policy.as_json()

    @property
    def concepts(self) -> pd.DataFrame:
        """One row per concept, the most important first.

        `low` and `high` bound the size of `importance`. `stability` is the IoU with the best match
        under other seeds. `removal` is the mean size of the change in its class's log-odds when the
        concept is taken out, and `random_removal` the same for its shape moved elsewhere.
        `errors` counts the misclassified images that it is behind, and `suggested_name` says what
        it looks like. NaN means not measured.

        Concepts that a review has merged keep their rows here and in the other tables of
        measurements, since each was measured alone. A review adds `name` and `merged_into`.
        """
        importance = self._run.summary.importance
        errors = np.bincount(
            self._error_concepts[self._error_concepts >= 0], minlength=len(importance)
        )
        table = pd.DataFrame({"importance": importance, **self._columns, "errors": errors})
        table["suggested_name"] = list(map(self._run.suggested_names.get, table.index))
        table = table.rename_axis("concept").iloc[self._run.summary.ranking]
        return self._run.review.with_names(table)

    @property
    def experiments(self) -> pd.DataFrame | None:
        """One row per concept, by its `outcome` and then its `effect`, or None if none was run.

        The outcome is "confirmed", "without effect" or "inconclusive", and `reason` explains the
        last. The concept was tested for `tested_class`, on that many `pairs` of images.

        `paste_effect` is how far pasting it into an image of another class moves the log-odds,
        beyond what the sham does, as a share of the gap between the two images. `paste_low` and
        `paste_high` are its 95% interval. `paste_flips` and `paste_sham_flips` are the shares of
        the answers that change. The `take_out_` columns say the same of taking it out, and
        `effect` is the larger of the two, among those whose sham flips at most a quarter.
        """
        summary = self._run.summary
        if summary.experiments is None:
            return None
        names = np.array(summary.class_names, object)[
            summary.experiments["tested_class"].to_numpy(int)
        ]
        table = summary.experiments.assign(tested_class=names).iloc[summary.report_order]
        return self._run.review.with_names(table)

    @property
    def confounders(self) -> pd.DataFrame:
        """A table of how closely each concept's area follows each of a manifest's columns.

        For each `column` and `concept` it has the share of the variance in area that is `explained`
        beyond the class, and whether that is `significant`.
        """
        titles = ["column", "concept", "explained", "significant"]
        table = pd.DataFrame(self._details["confounders"], columns=titles)
        return self._run.review.with_names(table)

    def area_by(self, column: str) -> pd.DataFrame:
        """Return each concept's mean area for each value of a manifest's column.

        Parameters
        ----------
        column : str
            The column's title.

        Returns
        -------
        pandas.DataFrame
            With a row for each value, and a column for each concept.
        """
        return confounders.area_by(self._run.merged, column)


def audit_of(run: StoredRun) -> StoredAudit | None:
    return None if run.attributes.get(SECTION) is None else StoredAudit(run)
