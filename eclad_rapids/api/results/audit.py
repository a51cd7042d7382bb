"""The result of `check` and `audit`."""

from typing import Any

import pandas as pd

from eclad_rapids._files import StrPath
from eclad_rapids._lazy import mpl_figure
from eclad_rapids.api.results.run import Run, reopen_run
from eclad_rapids.audits.results import StoredAudit
from eclad_rapids.checks import leakage
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.stored import SECTION, trials_of

SCHEMA = 1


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
    >>> eclad.read_audit(run) is None
    True
    """
    stored = reopen_run(run)
    return None if stored.attributes.get(SECTION) is None else Audit(Run(stored.path))


class Audit(StoredAudit):
    """A verdict on a model, with its evidence. `check`, `audit` and `read_audit` return one.

    Parameters
    ----------
    run : Run
        A run that has been audited.

    Examples
    --------
    >>> result = eclad.audit(run, model=model, seeds=0, fail_on="shortcut")
    >>> result.outcome  # This untrained model is no better than chance.
    'doubt'
    >>> result.failed  # No test of such a model can clear it.
    True
    """

    def __init__(self, run: Run) -> None:
        self._public_run, self._last_seen = run, run._stored
        super().__init__(reopen_run(run))

    @property
    def _run(self) -> StoredRun:
        """The run as this audit opened it, or again after `review(audit.run, ...)`."""
        latest = self._public_run._stored
        if latest is not self._last_seen and latest.review != self._opened.review:
            self._last_seen = latest
            self._open(reopen_run(self._public_run))
        return self._opened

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
    def run(self) -> Run:
        """The run that was audited."""
        return self._public_run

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
        """A dict for each thing that the model goes by, the worst first.

        `id` is what `review`, `find` and `repair` take, and `name` is a suggestion. It also has an
        `outcome`, the `classes` that it concerns, and the kinds of the `checks` and the ids of the
        `findings` that saw it. `flips`, `sham_flips` and `effect` are those of the stronger
        direction, or None without an experiment.

        Unless it is an aspect of the whole image, `share` says how many of each class's images hold
        it. `groups` then has the number of `images` and their `accuracy`, for each `class` and by
        whether an image `has_it`. A group `is_rare` if it is the smaller one, and the cause points
        to the wrong class there. `rare_images` names up to 50 of those images, the errors first.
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
        and else a class's position. The edit "A after B" tests what A adds once B is exchanged.
        `image` and `donor` are rows of `Run.images`. The columns that
        end in `_odds` and `_wins` hold the model's answer to each variant of the pair.
        """
        trials = trials_of(self._run)
        return None if trials is None else trials.table()

    @property
    def findings(self) -> list[str]:
        """The findings behind the verdict in plain sentences, the worst first."""
        return [finding.text for finding in self._verdict.findings]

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
    def failed(self) -> bool:
        """Whether the audit fails its gate, which is `fail_on`, `fail_above` or the `policy`.

        What could not be tested fails every gate, unless it is marked as expected.
        """
        return self.failure is not None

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
