"""`check` and `audit`: from a model and images, or from a finished run, to a verdict."""

from dataclasses import fields
from typing import Any

from eclad_rapids._remote import as_path
from eclad_rapids.api.results.audit import Audit
from eclad_rapids.api.results.run import Run, refresh_run, reopen_run
from eclad_rapids.audits.audit import complete_audit
from eclad_rapids.audits.knowledge import refuse_bad_knowledge
from eclad_rapids.audits.request import policy_for
from eclad_rapids.audits.session import Opened
from eclad_rapids.experiments.expected_region import asks_for_masks
from eclad_rapids.methods.extract import extraction
from eclad_rapids.options.checks import CHECK_SUFFIX, AuditOptions, CheckOptions
from eclad_rapids.options.extraction import RunOptions
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.pipeline.output import store_path
from eclad_rapids.sources.masks import mask_folder


@takes_options(CheckOptions)
def check(options: CheckOptions) -> Audit:
    """Look for shortcuts in a model: find its concepts, and audit them and the data.

    It needs no masks. Calling it again with the same arguments resumes, or returns the stored
    result. Pass the result's `run` to `write_report` for the page with pictures.

    Returns
    -------
    Audit
        The verdict, and the findings behind it.

    Examples
    --------
    >>> result = eclad.check(model, data, size=48, out="check.zarr", overwrite=True)
    >>> result.outcome, len(result.classes)  # This model has learned nothing.
    ('doubt', 2)
    >>> eclad.write_report(result.run).name
    'check.html'
    """
    return checked(options, CHECK_SUFFIX)


def checked(options: CheckOptions, suffix: str) -> Audit:
    """Extract and audit. `suffix` ends the name of the default store."""
    # These mistakes show without the run, so they need not wait for the extraction.
    if asks_for_masks(options) and options.masks is not None:
        mask_folder(as_path(options.masks), None)
    refuse_bad_knowledge(options, policy_for({}, options.policy))
    out = store_path(options.out, options.data, suffix)
    extracting = RunOptions(**_arguments_for(RunOptions, options, out=out))
    with extraction(extracting, for_audit=True, masks=options) as (path, inputs, pool):
        # `max_per_class` has already limited the run, and the audit draws from all of that.
        arguments = _arguments_for(AuditOptions, options, run=path, max_per_class=None)
        opened = Opened(inputs, pool)
        complete_audit(path, AuditOptions(**arguments), opened, reuse=not options.overwrite)
    return Audit(Run(path))


def _arguments_for(options_class: Any, options: CheckOptions, **changed: Any) -> dict[str, Any]:
    """Return the options that another command takes too, with some `changed`."""
    names = (field.name for field in fields(options_class) if field.name not in changed)
    return {name: getattr(options, name) for name in names} | changed


@takes_options(AuditOptions)
def audit(options: AuditOptions) -> Audit:
    """Look for shortcuts in a run's model and data, and test its concepts.

    Every class and every concept is tested on pairs of images, in which concepts and aspects such
    as the lighting are exchanged. A test draws more pairs until its answer is clear. The audit is
    kept in the run's store, in place of any earlier one, whose masks, groups and policy it keeps.
    Calling again resumes an interrupted one.

    Returns
    -------
    Audit
        The verdict, and the findings behind it.

    Examples
    --------
    >>> result = eclad.audit(run, model=model, seeds=0)
    >>> list(result.shortcuts.index)  # The masks were found beside the data.
    ['A', 'B']
    """
    complete_audit(path := reopen_run(options.run).path, options, reuse=False)
    refresh_run(options.run)
    return Audit(Run(path))
