"""`audit`: run every check, and keep the results in the store."""

import copy
import json
from dataclasses import replace
from typing import Any

import numpy as np

from eclad_rapids._fallbacks import as_attribute, collecting_fallbacks
from eclad_rapids._progress import log
from eclad_rapids._version import __version__
from eclad_rapids.audits import confounders, leakage, scan, uncertainty
from eclad_rapids.audits.artefacts import measure_artefacts
from eclad_rapids.audits.expected_region import ExpectedRegion, expected_region
from eclad_rapids.audits.experiments import run_experiments
from eclad_rapids.audits.findings.concepts import roaming_concepts
from eclad_rapids.audits.framing import change_framing
from eclad_rapids.audits.mask_check import check_masks
from eclad_rapids.audits.predictors import cross_validate_predictors
from eclad_rapids.audits.removal import check_removal, removal_not_measured
from eclad_rapids.audits.results import SECTION, Audit
from eclad_rapids.audits.session import Arrays, AuditSession, Measured
from eclad_rapids.audits.whole_image import exchange_aspects
from eclad_rapids.audits.worker import AuditWorker, Shared
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.execution.pools import Pool
from eclad_rapids.images.selection import at_most_per_class
from eclad_rapids.images.twins import merged_groups
from eclad_rapids.options.checks import AuditOptions
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.pipeline.budget import default_batch_size
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.original_inputs import inputs_of_run
from eclad_rapids.runs.review import as_list
from eclad_rapids.runs.run import Run, refresh_run, reopen_run
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.claim import sole_writer
from eclad_rapids.store.group import Store

_DEFAULT_IMAGES = 200


@takes_options(AuditOptions)
def audit(options: AuditOptions) -> Audit:
    """Look for shortcuts in a run's model and data, and test its concepts.

    The model is run again on a sample of the images, in which concepts and aspects such as the
    lighting are exchanged between classes. All images are searched for twins. The audit is kept in
    the run's store, in place of any earlier one.

    Returns
    -------
    Audit
        The verdict, and the findings behind it.

    Examples
    --------
    >>> import timm
    >>> import eclad_rapids as eclad
    >>> data = eclad.synthesize("AB", "letters", per_class=4, size=48)
    >>> model = timm.create_model("resnet10t", num_classes=2)  # Use your trained model here.
    >>> run = eclad.extract(model, data, size=48, n_concepts=3, out="run.zarr", overwrite=True)
    >>> result = eclad.audit(run, model=model, seeds=0)
    >>> list(result.shortcuts.index)  # The masks were found beside the data.
    ['A', 'B']
    """
    return complete_audit(options, reuse=False)


def complete_audit(options: AuditOptions, *, reuse: bool) -> Audit:
    """Audit a run. With `reuse`, keep its audit if that was made with the same options."""
    path = reopen_run(options.run).path
    with sole_writer(path.resolve()):
        run, store = StoredRun.open(path), Store.open_finished(path, writable=True)
        n_groups = len(np.unique(run.classes()))
        per_class = options.max_per_class or max(2, _DEFAULT_IMAGES // n_groups)
        region = expected_region(run, options, per_class)
        request = _request(options, region)
        gates = {"fail_on": options.fail_on, "fail_above": options.fail_above}
        earlier = run.attributes.get(SECTION) or {}
        if reuse and earlier.get("request") == request:
            log.info("%s already holds this audit", path)
            store.update(**{SECTION: earlier | _as_json(gates)})
        else:
            found = _run_checks(run, options, per_class, region)
            details = found.details | found.picture_details() | gates | {"request": request}
            store.replace_section(SECTION, found.arrays | found.picture_arrays(), _as_json(details))
        scan.discard_scan(run)
    refresh_run(options.run)
    return Audit(Run(path))


def _request(options: AuditOptions, region: ExpectedRegion | None) -> dict[str, Any]:
    """Return all that decides an audit's measurements, besides its run."""
    return {
        "version": __version__,
        "group": options.group,
        "seeds": int(options.seeds),
        "max_per_class": options.max_per_class and int(options.max_per_class),
        "masks": region and [str(region.masks.folder), region.margin, region.fingerprint()],
        "ignore_masks": bool(options.ignore_masks),
    }


def _as_json(details: dict[str, Any]) -> dict[str, Any]:
    """Turn NumPy's numbers into Python's, and undefined ones into None."""
    text = json.dumps(details, default=lambda number: number.item())
    return json.loads(text, parse_constant=lambda _: None)


def _run_checks(
    run: StoredRun, options: AuditOptions, per_class: int, region: ExpectedRegion | None
) -> Measured:
    plan = run.plan
    groups = uncertainty.resampling_units(run, options.group)
    units = merged_groups(groups, run.store.read("image_digest"))  # A copy is no second opinion.
    audited = np.array(at_most_per_class(run.classes(), per_class, plan.settings.seed))
    inputs = inputs_of_run(run.store, plan, options, audited)
    # Without labels, the experiments go by the classes that the model has given.
    grouped = replace(inputs, images=replace(inputs.images, classes=run.classes()))
    with collecting_fallbacks() as fallbacks, open_pool(options) as pool:
        with pool.session(_job(run, grouped, region, pool, options)) as workers:
            is_limited = options.max_per_class is not None
            session = AuditSession(workers, run, grouped.images, audited, is_limited, units)
            found = _check_data(session, inputs) | check_masks(session, region)
            twin_groups, _ = found.arrays["twin_group"]
            found |= _check_model(session, twin_groups) | _describe_concepts(session, groups)
        stability = _stability(run, inputs, audited, pool, options)
    details = {
        "n_images": len(audited),
        "group": options.group,
        "seeds": options.seeds,
        "mask_options": region and _mask_options(options, region),
        "fallbacks": as_attribute(fallbacks),
    }
    return found | Measured(details, {"stability": (stability, ("concept",))})


def _mask_options(options: AuditOptions, region: ExpectedRegion) -> dict[str, Any]:
    """Return the options with which another audit would read the same masks."""
    return {
        "masks": str(region.masks.folder.absolute()),
        "margin": region.margin,
        "important": sorted(region.legend.important),
        "mask_type": "labels" if region.legend.white is None else "binary",
        "unmasked": as_list(options.unmasked),
    }


def _job(
    run: StoredRun, inputs: Inputs, region: ExpectedRegion | None, pool: Pool, options: AuditOptions
) -> Job:
    return Job(
        command="audit",
        path=run.path,
        worker=AuditWorker,
        # A worker modifies its module, and the check of stability needs the original.
        model=replace(inputs, module=copy.deepcopy(inputs.module)).model_for(pool),
        images=inputs.images,
        extra=Shared(scan.scan_journal(run), region),
        batch_size=options.batch_size or default_batch_size(pool.device, run.plan.n_pixels),
        precision=run.plan.settings.precision,
    )


def _check_data(session: AuditSession, inputs: Inputs) -> Measured:
    """Run the checks that need no model: of twins, and of what predicts the class alone."""
    scan.scan_images(session)
    groups, are_too_alike = scan.find_twins(session)
    twins, examples = session.on_worker(leakage.twin_figures, groups)
    details = {
        "twins": twins | {"are_too_alike": are_too_alike},
        "training": session.on_worker(leakage.training_figures, groups, inputs.card.trained_on),
        "predictors": session.workers.call(cross_validate_predictors, groups),
    }
    arrays: Arrays = {"twin_group": (groups, ("run_image",))}
    return Measured(details, arrays, scan.twin_pictures(session, examples))


def _check_model(session: AuditSession, twin_groups: np.ndarray) -> Measured:
    """Run the experiments on the concepts and on the whole image."""
    if not session.run.plan.task.has_answers:
        return removal_not_measured(session.run.n_concepts)
    tested, confirmed = run_experiments(session)
    signs = measure_artefacts(session, confirmed, twin_groups)
    found = tested | Measured({"artefacts": signs}) | check_removal(session)
    return found | exchange_aspects(session, roaming_concepts(signs)) | change_framing(session)


def _describe_concepts(session: AuditSession, groups: np.ndarray) -> Measured:
    """Measure what the store alone shows: intervals, confounders and the causes of errors."""
    low, high = uncertainty.importance_intervals(session, groups)
    arrays: Arrays = {
        "low": (low, ("concept",)),
        "high": (high, ("concept",)),
        "error_concept": (session.on_worker(confounders.concepts_behind_errors), ("run_image",)),
    }
    table = session.on_worker(confounders.confounders)
    return Measured({"confounders": table.to_dict("records")}, arrays)


def _stability(
    run: StoredRun, inputs: Inputs, audited: np.ndarray, pool: Pool, options: AuditOptions
) -> np.ndarray:
    if run.traits.overlapping:
        warn_if_given(options, "seeds", f"on a run of --method {run.plan.settings.method}")
    elif options.seeds and run.n_concepts:
        sample = replace(inputs, images=inputs.images.subset(audited.tolist()))
        return uncertainty.stability(run, sample, audited, options.seeds, pool, options.batch_size)
    return np.full(run.n_concepts, np.nan)
