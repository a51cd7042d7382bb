"""An audit, read from its run's store."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._files import StrPath
from eclad_rapids._lazy import mpl_figure
from eclad_rapids.audits import confounders
from eclad_rapids.checks import leakage
from eclad_rapids.checks.check import Measurements
from eclad_rapids.checks.masks import classes_beyond
from eclad_rapids.experiments.effects import Effect, Test
from eclad_rapids.runs.run import Run, reopen_run
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.gate import gate_failure
from eclad_rapids.verdicts.policy import Policy
from eclad_rapids.verdicts.stored import SECTION, effects_of, has_trials, trials_of
from eclad_rapids.verdicts.verdict import Verdict, verdict_of

SCHEMA = 1
CONCEPT_COLUMNS = ("low", "high", "stability", "removal", "random_removal")


def read_audit(run: Run | StrPath) -> "Audit | None":
    """Read the audit that a run's store holds.

    Parameters
    ----------
    run : Run or str or PathLike
        A run, or the path of its store.

    Returns
    -------
    Audit or None
        None if the run has not been audited.

    Examples
    --------
    >>> import timm
    >>> import eclad_rapids as eclad
    >>> data = eclad.synthesize("AB", "letters", per_class=4, size=48)
    >>> model = timm.create_model("resnet10t", num_classes=2)  # Use your trained model here.
    >>> run = eclad.extract(model, data, size=48, n_concepts=3, out="run.zarr", overwrite=True)
    >>> eclad.read_audit(run) is None
    True
    """
    stored = reopen_run(run)
    return None if stored.attributes.get(SECTION) is None else Audit(Run(stored.path))


class Audit:
    """A verdict on a model, with its evidence. `check`, `audit` and `read_audit` return one.

    Parameters
    ----------
    run : Run
        A run that has been audited.

    Examples
    --------
    >>> import timm
    >>> import eclad_rapids as eclad
    >>> data = eclad.synthesize("AB", "letters", per_class=4, size=48)
    >>> model = timm.create_model("resnet10t", num_classes=2)  # Use your trained model here.
    >>> run = eclad.extract(model, data, size=48, n_concepts=3, out="run.zarr", overwrite=True)
    >>> result = eclad.audit(run, model=model, seeds=0, fail_on="shortcut")
    >>> result.outcome  # This untrained model is no better than chance.
    'doubt'
    >>> result.failed  # No test of such a model can clear it.
    True
    """

    def __init__(self, run: Run) -> None:
        self._public_run = run
        self._open(run)

    def _open(self, run: Run) -> None:
        self._opened = reopen_run(run)
        self._last_seen = run._stored
        self._known_verdict: Verdict | None = None
        vars(self).pop("_effects", None)
        store = self._opened.store
        self._details: dict[str, Any] = store.attributes[SECTION]
        self._policy = Policy.of_audit(self._details)
        self._columns = {name: store.read(f"{SECTION}/{name}") for name in CONCEPT_COLUMNS}
        self._error_concepts = store.read(f"{SECTION}/error_concept")

    def __repr__(self) -> str:
        return f"<Audit of {self._run.path}: {self.verdict}>"

    def _repr_html_(self) -> str:
        from eclad_rapids.report.notebook import audit_html

        return audit_html(self)

    def plot(self) -> "mpl_figure.Figure":
        """Draw the effects of the concepts and of the whole image's aspects, with their intervals.

        Returns
        -------
        matplotlib.figure.Figure
            With a row for each of the first ten concepts, and for each aspect.
        """
        from eclad_rapids.report.notebook import audit_figure

        return audit_figure(self)

    @property
    def _run(self) -> StoredRun:
        """The run as this audit opened it, or again after `review(audit.run, ...)`."""
        latest = self._public_run._stored
        if latest is not self._last_seen and latest.review != self._opened.review:
            self._open(self._public_run)
        return self._opened

    @cached_property
    def _effects(self) -> dict[Test, Effect]:
        return effects_of(self._opened)

    @property
    def _verdict(self) -> Verdict:
        run = self._run
        if self._known_verdict is None:
            details, tables = self._details, (self.concepts, self.shortcuts)
            measured = Measurements(run, details, self._effects, *tables, has_trials(details))
            self._known_verdict = verdict_of(measured, self._policy)
        return self._known_verdict

    @property
    def run(self) -> Run:
        """The run that was audited."""
        return self._public_run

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
    def schema(self) -> int:
        """The version of the document that `--json` prints."""
        return SCHEMA

    @property
    def created(self) -> str | None:
        """When the audit was made, in UTC and ISO 8601. None in an older audit."""
        return self._details.get("created")

    @property
    def model(self) -> str:
        """The fingerprint of the model's weights."""
        return self._run.attributes["model"]["fingerprint"]

    @property
    def data(self) -> str:
        """The fingerprint of the images' names and contents."""
        return self._run.attributes["data"]["fingerprint"]

    @property
    def causes(self) -> list[dict[str, Any]]:
        """A dict for each thing that the findings are concerned about, the worst first.

        `id` is what `review` and `repair` take, and for a concept `find` too. It also has a `name`,
        an `outcome`, the `classes` that it concerns, and the kinds of the `checks` that saw it.
        `flips`, `sham_flips` and `effect` are those of the stronger direction, or None without an
        experiment. For a concept, `share` says how many of each class's images hold it.
        """
        return self._verdict.causes

    @property
    def classes(self) -> list[dict[str, Any]]:
        """A dict for each class, with its `name`, its `outcome` and the ids of its `causes`.

        The outcome is one of the verdict's three, or else "inconclusive" or "untested".
        """
        return self._verdict.classes

    @property
    def trials(self) -> pd.DataFrame | None:
        """One row for each pair of images that an experiment has used. None in an older audit.

        `edit` and `target` name the test. The target is a concept's number for the edit "concept",
        and else a class's position. `image` and `donor` are rows of `Run.images`. The columns that
        end in `_odds` and `_wins` hold the model's answer to each variant of the pair.
        """
        trials = trials_of(self._run)
        return None if trials is None else trials.table()

    @property
    def findings(self) -> list[str]:
        """The findings behind the verdict in plain sentences, the worst first."""
        return [finding.text for finding in self._verdict.findings]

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
    def twins(self) -> pd.DataFrame | None:
        """The `name`, `class` and `split` of each image that has a twin. None in an older audit.

        Twins are exact or near copies, and share a number in `group`. An image is `exact` if
        another has the very same content.
        """
        if "twins" not in self._details:
            return None
        return leakage.twin_table(self._run, self._run.store.read(f"{SECTION}/twin_group"))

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
    def failed(self) -> bool:
        """Whether the audit fails its gate, which is `fail_on`, `fail_above` or the `policy`.

        What could not be tested fails every gate, unless it is marked as expected.
        """
        return self.failure is not None

    @property
    def failure(self) -> str | None:
        """Why the audit has `failed`, or None."""
        fail_on = [*filter(None, [self._details.get("fail_on")]), *self._policy.fail_on]
        if reason := gate_failure(self._verdict.findings, fail_on):
            return reason
        if (limit := self._details["fail_above"]) is None or (table := self.shortcuts) is None:
            return None
        if not table["judged"].any():
            return "No class has evidence of its own, so --fail-above had nothing to measure."
        if not classes_beyond(table, limit).empty:
            return f"A class has over {limit} of its evidence outside the masks."
        return None

    @property
    def policy(self) -> dict[str, Any]:
        """The standard that the model was held to, which is the default one if its `name` is None.

        It has `fail_on`, what is `expected`, all `limits`, the `floors` and the `class_floors`.
        """
        return self._policy.as_json()

    @property
    def concepts(self) -> pd.DataFrame:
        """One row per concept, the most important first.

        `low` and `high` bound the size of `importance`. `stability` is the IoU with the best match
        under other seeds. `removal` is the mean size of the change in its class's log-odds when the
        concept is taken out, and `random_removal` the same for its shape moved elsewhere.
        `errors` counts the misclassified images that it is behind. NaN means not measured.

        Concepts that a review has merged keep their rows here and in the other tables of
        measurements, since each was measured alone. A review adds `name` and `merged_into`.
        """
        importance = self._run.summary.importance
        errors = np.bincount(
            self._error_concepts[self._error_concepts >= 0], minlength=len(importance)
        )
        table = pd.DataFrame({"importance": importance, **self._columns, "errors": errors})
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
    def agreement(self) -> float | None:
        """The rank correlation of importance with the effect of removal per pixel."""
        return self._details["agreement"]

    @property
    def errors(self) -> pd.DataFrame:
        """The misclassified rows of `Run.images`, with the `concept` behind each, or −1.

        A regressor's are those that are off by over half of the labels' standard deviation. A
        review adds `concept_name`.
        """
        images = self._run.images().rename(columns={"concept": "concept_manifest"})
        images = images.assign(concept=self._error_concepts)
        errors = images[self._run.is_wrong()].drop(columns="correct", errors="ignore")
        if not (review := self._run.review):
            return errors
        concepts = list(map(review.whole, errors["concept"].tolist()))
        errors = errors.rename(columns={"concept_name": "concept_name_manifest"})
        return errors.assign(concept=concepts, concept_name=review.names(concepts))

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
