"""Validating a run against masks in files, and keeping the result in its store."""

import time
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from eclad_rapids._fallbacks import as_attribute, collecting_fallbacks
from eclad_rapids._progress import track
from eclad_rapids.backend.device import slices
from eclad_rapids.errors import InputError
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.images.masks import MaskFiles
from eclad_rapids.images.selection import at_most_per_class
from eclad_rapids.methods.base.worker import RunWorker
from eclad_rapids.options.checks import ValidateOptions
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.runs.ground_truth import find_masks, read_legend
from eclad_rapids.runs.regions import as_masks
from eclad_rapids.runs.run import reopen_run
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.claim import sole_writer
from eclad_rapids.store.group import Store
from eclad_rapids.validation.distances import Totals, add_totals, measure
from eclad_rapids.validation.results import MEASURES, SECTION, Validation
from eclad_rapids.validation.totals import choose_thresholds, validation_from_totals


@takes_options(ValidateOptions)
def validate(options: ValidateOptions) -> Validation:
    """Score a run's concepts against masks of the things that are known to be in the images.

    The validation is kept in the run's store, in place of any earlier one.

    Returns
    -------
    Validation
        The distances between concepts and masks, and the scores that sum them up.

    Examples
    --------
    >>> import timm
    >>> import eclad_rapids as eclad
    >>> data = eclad.synthesize("AB", "letters", per_class=4, size=48)
    >>> model = timm.create_model("resnet10t", num_classes=2)  # Use your trained model here.
    >>> run = eclad.extract(model, data, size=48, n_concepts=3, out="run.zarr", overwrite=True)
    >>> eclad.validate(run).primitives["name"].tolist()
    ['A', 'B', 'plus', 'background']
    """
    path = reopen_run(options.run).path
    with sole_writer(path.resolve()):
        run = StoredRun.open(path)
        if not run.n_concepts:
            raise InputError(f"{path} has no concepts to validate. `eclad info` says why.")
        thresholds = choose_thresholds(
            run.plan.preprocessing.size, options.threshold, options.threshold_pixels
        )
        images = np.arange(run.plan.n_images)
        if options.max_per_class is not None:
            images = images[
                at_most_per_class(run.classes(), options.max_per_class, run.settings["seed"])
            ]
        files = find_masks(run, options.masks, options.unmasked, images)
        job = Job(
            command="validate",
            path=run.path,
            worker=RunWorker,
            extra=_Masks(images, files),
            batch_size=run.plan.block_size,
        )
        blocks = run.plan.blocks_holding(images)
        with (
            collecting_fallbacks() as fallbacks,
            open_pool(options) as pool,
            pool.session(job) as session,
        ):
            start = time.perf_counter()
            levels = track(session.map(_levels_in_block, blocks), "Checking masks", len(blocks))
            white, names, important = read_legend(
                files.folder, options.mask_type, options.important, levels
            )
            parts = session.map(_measure_block, blocks, white)
            totals = add_totals(track(parts, "Measuring distances", len(blocks)))
            details = {
                "masks": str(files.folder),
                "mask_type": "labels" if white is None else "binary",
                "n_images": len(images),
                "distance_transform": session.call(_distance_library),
                "seconds": round(time.perf_counter() - start, 3),
                "fallbacks": as_attribute(fallbacks),
            }
        result = validation_from_totals(
            totals, run.store.read("relative_importance"), important, names, thresholds
        )
        _write(Store.open_finished(run.path, writable=True), result, details)
    return replace(result, _review=run.review)


def _write(store: Store, result: Validation, details: dict[str, Any]) -> None:
    arrays = {
        name: (getattr(result, name).to_numpy(), ("primitive", "concept")) for name in MEASURES
    }
    scores = {"summed": asdict(result.summed), "per_pixel": asdict(result.per_pixel)}
    primitives = result.primitives.reset_index().to_dict("records")
    store.replace_section(SECTION, arrays, details | scores | {"primitives": primitives})


class _Masks(NamedTuple):
    """Holds the mask files to validate against. Workers get it as the job's `extra`."""

    positions: np.ndarray  # of the validated images in the run, sorted
    files: MaskFiles  # of those images


def _distance_library(worker: RunWorker) -> str:
    return worker.device.distance_library


def _levels_in_block(worker: RunWorker, block: int) -> set[int]:
    """Return the pixel values that occur in a block's masks."""
    masks: _Masks = worker.job.extra
    chosen = worker.plan.indices_in_block(block, masks.positions)
    return set().union(*worker.device.threads.map(masks.files.levels, chosen))


def _measure_block(worker: RunWorker, block: int, white: int | None) -> Totals:
    """Compare the concepts with the primitives in a block's validated images."""
    masks: _Masks = worker.job.extra
    plan, device = worker.plan, worker.device
    chosen = plan.indices_in_block(block, masks.positions)

    def read(index: int) -> np.ndarray:
        return masks.files.read(index, plan.preprocessing.size, white)

    label_maps = np.stack(list(device.threads.map(read, chosen)))
    regions = worker.run.rows_of(worker.run.traits.region_array, masks.positions[chosen])
    n_concepts = worker.run.n_concepts

    def measure_batches() -> Totals:
        return add_totals(
            measure(as_masks(device.from_host(regions[part]), n_concepts), label_maps[part], device)
            for part in slices(len(regions), worker.batching.batch_size)
        )

    return worker.batching.retrying(measure_batches)
