"""`audit`: run every check, and keep the results in the store."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids._fallbacks import as_attribute, collecting_fallbacks
from eclad_rapids._progress import log, track
from eclad_rapids.audits import confounders, evidence_outside, shortcuts, uncertainty
from eclad_rapids.audits.experiments import run_experiments
from eclad_rapids.audits.pairs import choose_carriers
from eclad_rapids.audits.removal import check_removal
from eclad_rapids.audits.results import SECTION, Audit
from eclad_rapids.audits.worker import AuditWorker
from eclad_rapids.errors import InputError
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.execution.pools import Pool, Session
from eclad_rapids.images.masks import MaskFiles, mask_folder
from eclad_rapids.images.selection import at_most_per_class
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.options.checks import AuditOptions
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.pipeline.budget import default_batch_size
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.original_inputs import images_of_run, inputs_of_run
from eclad_rapids.runs.ground_truth import MaskLegend, find_masks, read_legend
from eclad_rapids.runs.run import Run, refresh_run, reopen_run
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.claim import sole_writer
from eclad_rapids.store.group import Store

_DEFAULT_IMAGES = 200


@dataclass(frozen=True)
class _Region:
    """Says where the evidence should lie: within `margin` pixels of the important primitives."""

    masks: MaskFiles
    legend: MaskLegend
    margin: float


@takes_options(AuditOptions)
def audit(options: AuditOptions) -> Audit:
    """Check whether a run's model and concepts can be trusted.

    The model is run again on some of the images, to see where its evidence lies, and what each
    concept does when it is pasted in or taken out. The audit is kept in the run's store, in place
    of any earlier one.

    Returns
    -------
    Audit
        The verdict, and the tables behind it.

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
    path = reopen_run(options.run).path
    with sole_writer(path.resolve()):
        arrays, details = _run_checks(StoredRun.open(path), options)
        Store.open_finished(path, writable=True).replace_section(SECTION, arrays, details)
    refresh_run(options.run)
    return Audit(Run(path))


def _run_checks(run: StoredRun, options: AuditOptions) -> tuple[dict[str, Any], dict[str, Any]]:
    """Run the checks. Return the arrays to store, with their dimensions, and the attributes."""
    plan = run.plan
    units = uncertainty.resampling_units(run, options.group)
    limit = options.max_per_class or max(2, _DEFAULT_IMAGES // plan.n_classes)
    positions = np.array(
        at_most_per_class(run.store.read("image_class"), limit, plan.settings.seed)
    )
    region = _expected_region(run, options, positions)
    inputs = inputs_of_run(run.store, plan, options, positions)
    carriers, tested = choose_carriers(run, positions, only_audited=bool(options.max_per_class))
    tested_inputs = replace(inputs, images=images_of_run(run.store, plan, options, tested))
    n_images = len(np.union1d(positions, tested))
    log.info("Running the model on %d of the %d images", n_images, plan.n_images)
    with collecting_fallbacks() as fallbacks, open_pool(options) as pool:
        with pool.session(_job("audit", run, inputs, positions, pool, options)) as session:
            table, arrays = _check_shortcuts(session, run, positions, inputs.images, region)
            columns, agreement = check_removal(session, run, positions)
        with pool.session(_job("test", run, tested_inputs, tested, pool, options)) as session:
            arrays |= run_experiments(session, run, tested_inputs.images, tested, carriers, units)
        columns["stability"] = np.full(run.n_concepts, np.nan)
        if run.traits.overlapping:
            warn_if_given(options, "seeds", f"on a run of --method {plan.settings.method}")
        elif options.seeds and run.n_concepts:
            columns["stability"] = uncertainty.stability(
                run, inputs, positions, options.seeds, pool, options.batch_size
            )
    columns["low"], columns["high"] = uncertainty.importance_intervals(run, units)
    arrays |= {name: (values, ("concept",)) for name, values in columns.items()}
    arrays["error_concept"] = (confounders.concepts_behind_errors(run), ("run_image",))
    return arrays, {
        "n_images": len(positions),
        "masks": None if region is None else str(region.masks.folder),
        "margin": None if region is None else float(region.margin),
        "fail_above": None if options.fail_above is None else float(options.fail_above),
        "shortcuts": table,
        "agreement": agreement,
        "has_experiments": True,
        "group": options.group,
        "seeds": int(options.seeds),
        "confounders": confounders.confounders(run).to_dict("records"),
        "fallbacks": as_attribute(fallbacks),
    }


def _job(
    command: str,
    run: StoredRun,
    inputs: Inputs,
    positions: np.ndarray,
    pool: Pool,
    options: AuditOptions,
) -> Job:
    """Describe the work on the images of `inputs`, which are those at `positions` in the run."""
    return Job(
        command=command,
        path=run.path,
        worker=AuditWorker,
        # A worker modifies its module, and the later checks need the original.
        model=replace(inputs, module=copy.deepcopy(inputs.module)).model_for(pool),
        images=inputs.images,
        extra=positions,
        batch_size=options.batch_size or default_batch_size(pool.device, run.plan.n_pixels),
        precision=run.plan.settings.precision,
        runs_concurrently=False,
    )


def _expected_region(
    run: StoredRun, options: AuditOptions, positions: np.ndarray
) -> _Region | None:
    """Find the masks, if an option asks for them or they lie beside the data."""
    mask_options = (options.masks, options.important, options.margin, options.fail_above)
    is_asked_for = options.unmasked or any(value is not None for value in mask_options)
    if is_asked_for and not run.traits.locates_evidence:
        raise InputError(
            f"A run of --method {run.plan.settings.method} has no map of the evidence to compare "
            "with masks. Drop the options about masks, or give a run of --method evidence or eclad."
        )
    if not (is_asked_for or (run.traits.locates_evidence and _has_masks_beside(run))):
        warn_if_given(options, "mask_type", "without masks")
        return None
    files = find_masks(run, options.masks, options.unmasked, positions)
    levels = (files.levels(index) for index in range(len(positions)))
    legend = read_legend(files.folder, options.mask_type, options.important, levels)
    default_margin = math.hypot(*run.plan.preprocessing.size) / 10
    return _Region(files, legend, default_margin if options.margin is None else options.margin)


def _has_masks_beside(run: StoredRun) -> bool:
    root = run.attributes["data"]["root"]
    return root is not None and Path(root).is_dir() and mask_folder(None, Path(root)) != Path(root)


def _check_shortcuts(
    session: Session,
    run: StoredRun,
    positions: np.ndarray,
    images: ImageSource,
    region: _Region | None,
) -> tuple[list[Any] | None, dict[str, Any]]:
    """Return the rows of `Audit.shortcuts`, and the arrays that picture the worst images."""
    if region is None:
        return None, {}
    blocks = run.plan.blocks_holding(positions)
    parts = session.map(
        evidence_outside.locate_evidence, blocks, region.masks, region.legend, region.margin
    )
    found: list[evidence_outside.Evidence] = []
    for part in track(parts, "Locating the evidence", len(blocks)):
        # Only the first few still have maps, so only they are ranked against the new block.
        found[: evidence_outside.N_PICTURES] = evidence_outside.ranked_keeping_top_maps(
            found[: evidence_outside.N_PICTURES] + part
        )
    table = shortcuts.by_class(found, images, has_noise=not run.traits.has_evidence_maps)
    return table.to_dict("records"), shortcuts.pictures(found, images, positions)
