"""`review`: what a person makes of a run's concepts and findings."""

from functools import partial

from eclad_rapids._progress import log
from eclad_rapids.api.results.run import Run, refresh_run, reopen_run
from eclad_rapids.audits.results import StoredAudit, audit_of
from eclad_rapids.errors import InputError
from eclad_rapids.options.declaration import flag
from eclad_rapids.options.reviews import ReviewOptions
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.review_steps import change_review, drafted, undo_review

_CHANGES = ("from_", "separate", "clear", "merge", "name", "expected", "unexpected", "note")


@takes_options(ReviewOptions)
def review(options: ReviewOptions) -> Run:
    """Name and merge a run's concepts, and say which of them and of its findings are expected.

    The review is kept in the store beside the results, which stay as they are. Each call adds to
    it, and can be undone. A confirmed concept that is unexpected makes the verdict "shortcut", and
    what is expected stops counting against the model. If two reviewers disagree, unexpected holds
    until someone gives `settle`.

    Returns
    -------
    Run
        The run, whose tables and masks now follow the review.

    Examples
    --------
    >>> run = eclad.review(run, merge=[0, 2], name={0: "letter"}, expected=[0], reviewer="QA")
    >>> run.concepts.loc[0, ["name", "merged", "judgement"]].tolist()
    ['letter', (2,), 'expected']
    >>> len(eclad.review(run, undo=True).concepts)
    3
    """
    run = reopen_run(options.run)
    changes = [flag(name) for name in _CHANGES if getattr(options, name) is not None]
    if options.undo and changes:
        raise InputError(f"--undo cannot go with {changes[0]}. Give them one after the other.")
    if options.settle and options.expected is None and options.unexpected is None:
        raise InputError("--settle needs a judgement. Add --expected or --unexpected.")
    path, before = run.path, audit_of(run) if changes or options.undo else None
    if options.undo:
        undo_review(path)
    elif changes and not change_review(path, partial(drafted, options=options)).added:
        log.info("The store already holds this review")
    if before is not None:
        after = StoredAudit(StoredRun.open(path)).outcome
        if after != before.outcome:
            log.warning("This changes the verdict from %s to %s.", before.outcome, after)
    refresh_run(options.run)
    return options.run if isinstance(options.run, Run) else Run(path)
