"""`audit`: run every check, and keep the results in the store."""

import copy
import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats
from torch import nn

from eclad_rapids._fallbacks import as_attribute, collecting_fallbacks
from eclad_rapids._files import StrPath
from eclad_rapids._progress import log, track
from eclad_rapids.audits import confounders, experiments, shortcuts, uncertainty
from eclad_rapids.audits.results import SECTION, Audit
from eclad_rapids.audits.run_inputs import reopen
from eclad_rapids.errors import InputError, require_choice, require_range
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.execution.pools import InProcess, Session
from eclad_rapids.images.masks import MASK_TYPES, MaskFiles, mask_folder
from eclad_rapids.images.selection import at_most_per_class
from eclad_rapids.images.transforms import Transform
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.runs.ground_truth import Meaning, find_masks, meaning_of
from eclad_rapids.runs.run import Run, as_run
from eclad_rapids.store.claim import sole_writer
from eclad_rapids.store.group import Store

_USUAL_IMAGES = 200
_REMOVED = 10  # concepts, the most important ones


@dataclass(frozen=True)
class _Region:
    """Where the evidence should be."""

    masks: MaskFiles
    meaning: Meaning
    margin: float


def audit(
    run: Run | StrPath,
    masks: StrPath | None = None,
    *,
    model: nn.Module | str | None = None,
    weights: StrPath | None = None,
    data: Any = None,
    transform: Transform | None = None,
    important: Collection[int] | None = None,
    mask_type: str = "auto",
    unmasked: Collection[str] = (),
    margin: float | None = None,
    fail_above: float | None = None,
    group: str | None = None,
    seeds: int = 3,
    max_per_class: int | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: Any = None,
    batch_size: int | None = None,
) -> Audit:
    """Check whether an ECLAD run's model and concepts can be trusted, replacing any earlier audit.

    `model`, `weights` and `transform` are as for `Run.explain`. `data` is needed if the images have
    moved, or came from a Dataset. docs/audit.md describes the other arguments.
    """
    require_choice("--mask-type", mask_type, MASK_TYPES)
    require_range("--fail-above, a share,", fail_above, 0, 0.999)
    require_range("--margin", margin, 0, 10**6)
    require_range("--seeds", seeds, 0)
    require_range("--max-per-class", max_per_class, 1)
    require_range("--batch-size", batch_size, 1)
    with sole_writer(as_run(run).path.resolve()):
        run = as_run(run)
        plan = run._plan
        if plan.settings.method != "eclad":
            raise InputError("An audit needs sensitivities. Give a run of --method eclad.")
        units = uncertainty.resampling_units(run, group)
        limit = max_per_class or max(2, _USUAL_IMAGES // plan.n_classes)
        positions = np.array(at_most_per_class(run.read("image_class"), limit, plan.settings.seed))
        region = None
        asked = (masks, important, margin, fail_above)
        if unmasked or any(option is not None for option in asked) or _has_masks_beside(run):
            files = find_masks(run, masks, unmasked, positions)
            levels = (files.levels(index) for index in range(len(positions)))
            meaning = meaning_of(files.folder, mask_type, important, levels)
            usual = math.hypot(*plan.preprocessing.size) / 10
            region = _Region(files, meaning, usual if margin is None else margin)
        source, inputs = reopen(run, ModelSource(model, weights), data, transform, positions)
        log.info("Running the model on %d of the %d images", len(positions), plan.n_images)
        with collecting_fallbacks() as fallbacks, open_pool(device, workers, scheduler) as pool:
            # A worker rearranges the module that it gets, and the other seeds need it as it is.
            here = isinstance(pool, InProcess)
            shared = source.for_workers(copy.deepcopy(inputs.module), same_process=here)
            job = experiments.Job(run.path, shared, positions, inputs.images, batch_size)
            with pool.session(job) as session:
                table, arrays = _check_shortcuts(session, run, job, region)
                columns, agreement = _check_removal(session, run, job)
            columns["stability"] = np.full(plan.settings.n_concepts, np.nan)
            if seeds:
                how = (positions, seeds, pool, batch_size)
                columns["stability"] = uncertainty.stability(run, source, inputs, *how)
        columns["low"], columns["high"] = uncertainty.importance_intervals(run, units)
        arrays |= {name: (values, ("concept",)) for name, values in columns.items()}
        arrays["error_concept"] = (confounders.concepts_behind_errors(run), ("run_image",))
        details = {
            "n_images": len(positions),
            "masks": region and str(region.masks.folder),
            "margin": region and float(region.margin),
            "fail_above": None if fail_above is None else float(fail_above),
            "shortcuts": table,
            "agreement": agreement,
            "group": group,
            "seeds": int(seeds),
            "confounders": confounders.confounders(run).to_dict("records"),
            "fallbacks": as_attribute(fallbacks),
        }
        Store.open_finished(run.path, writable=True).replace_section(SECTION, arrays, details)
    return Audit(as_run(run))


def _has_masks_beside(run: Run) -> bool:
    root = run.attributes["data"]["root"]
    return root is not None and Path(root).is_dir() and mask_folder(None, Path(root)) != Path(root)


def _check_shortcuts(
    session: Session, run: Run, job: experiments.Job, region: _Region | None
) -> tuple[list[Any] | None, dict[str, Any]]:
    if region is None:
        return None, {}
    blocks = run._plan.blocks_holding(job.positions)
    parts = session.map(
        experiments.locate_evidence, blocks, region.masks, region.meaning, region.margin
    )
    found: list[experiments.Evidence] = []
    for part in track(parts, "Locating the evidence", len(blocks)):
        found[: experiments.SHOWN] = experiments.with_few_maps(found[: experiments.SHOWN] + part)
    table = shortcuts.by_class(found, job.images).to_dict("records")
    return table, shortcuts.pictures(found, job.images, job.positions)


def _check_removal(
    session: Session, run: Run, job: experiments.Job
) -> tuple[dict[str, np.ndarray], float | None]:
    blocks, concepts = run._plan.blocks_holding(job.positions), run._summary.ranking[:_REMOVED]
    parts = session.map(experiments.remove_concepts, blocks, concepts.tolist())
    results = np.abs(np.concatenate(list(track(parts, "Removing concepts", len(blocks)))))
    seen = ~np.isnan(results).all(axis=(0, 2))
    means = np.full((3, len(run._summary.importance)), np.nan)
    means[:, concepts[seen]] = np.nanmean(results[:, seen], axis=0).T
    removal, random, area = means
    # RI is a mean over pixels, so it is compared with the effect per pixel.
    pair = [values[concepts[seen]] for values in (abs(run._summary.importance), removal / area)]
    is_defined = seen.sum() > 2 and all(np.ptp(values) > 0 for values in pair)
    agreement = float(stats.spearmanr(*pair).statistic) if is_defined else None
    return {"removal": removal, "random_removal": random}, agreement
