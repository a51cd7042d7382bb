"""`extract`: find a model's concepts, and test the most important ones on it."""

import shutil
from pathlib import Path

import numpy as np

from eclad_rapids._progress import log
from eclad_rapids.api.results.run import Run
from eclad_rapids.audits.concept_tests import try_first_concepts
from eclad_rapids.audits.session import (
    Opened,
    experimenting,
    journal_folder,
    journal_for,
    usual_per_class,
)
from eclad_rapids.errors import some_of
from eclad_rapids.execution.timing import Stopwatch
from eclad_rapids.experiments.edits import EDITS
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.experiments.worker import Setup
from eclad_rapids.methods.extract import extraction
from eclad_rapids.options.extraction import ExtractOptions
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.runs.outcomes import CONFIRMED, UNTESTED
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.wording import SOME_FROM
from eclad_rapids.sources.selection import at_most_per_class
from eclad_rapids.sources.twins import merged_groups
from eclad_rapids.store.claim import sole_writer
from eclad_rapids.store.group import CONCEPT_TESTS, Store

_MAX_CONCEPTS = 30
_LIMITS = Limits(max_pairs=32)


@takes_options(ExtractOptions)
def extract(options: ExtractOptions) -> Run:
    """Find the concepts that a model uses, locate them and score their importance.

    An importance is an estimate, so the first concepts are then tested on a bounded sample of the
    images. The result is written to a store as the work goes on. If the call is interrupted,
    calling again with the same arguments resumes it.

    Returns
    -------
    Run
        The concepts, read from the finished store.

    Raises
    ------
    InputError
        If the model, an image or an option cannot be used, or `out` holds a run with other inputs.
    RunError
        If the run cannot finish, as when the disk is full.

    Examples
    --------
    >>> run = eclad.extract(model, data, size=48, n_concepts=3, out="run.zarr", overwrite=True)
    >>> len(run.concepts), run.class_names
    (3, ['A', 'B'])
    """
    with extraction(options, for_audit=options.test_concepts) as (path, inputs, pool):
        if options.test_concepts:
            _test_concepts(path, Opened(inputs, pool), options.batch_size)
    _warn_of_unconfirmed(StoredRun.open(path))
    return Run(path)


def _test_concepts(path: Path, opened: Opened, batch_size: int | None) -> None:
    """Paste the first concepts in and take them out, unless that is done or cannot be."""
    with sole_writer(path.resolve()):
        run = StoredRun.open(path)
        # A store without the attribute was finished by an earlier release, and stays as it is.
        is_due = run.attributes.get(CONCEPT_TESTS, {}) is None and not run.is_audited
        if not (is_due and run.plan.task.has_answers and run.n_concepts):
            return
        drawn = at_most_per_class(run.classes(), usual_per_class(run), run.plan.settings.seed)
        units = merged_groups(*run.copies())
        setup = Setup(EDITS, units, np.array(drawn), False, None, _LIMITS)
        concepts, watch = run.summary.ranking[:_MAX_CONCEPTS].tolist(), Stopwatch()
        journal = journal_for(run, CONCEPT_TESTS)
        with (
            watch.stage("concepts"),
            experimenting(run, opened, setup, journal, len(concepts), batch_size) as session,
        ):
            found = try_first_concepts(session, concepts)
        details = found.details | {"seconds": watch.seconds}
        Store.open_finished(path, writable=True).replace_section(
            CONCEPT_TESTS, found.arrays, details
        )
        shutil.rmtree(journal_folder(run), ignore_errors=True)


def _warn_of_unconfirmed(run: StoredRun) -> None:
    summary = run.summary
    unconfirmed = [
        concept
        for concept in summary.ranking.tolist()
        if abs(summary.importance[concept]) >= SOME_FROM and run.traits.has_sensitivities
        if summary.outcome(concept) not in (CONFIRMED, UNTESTED)
    ]
    if unconfirmed:
        log.warning(
            "The experiments do not confirm these concepts, despite their importance: %s. ECLAD "
            "can rank bare background high, and --method evidence does not.",
            some_of(unconfirmed, 10),
        )
