"""Validating a run against masks in files, and keeping the result in its store."""

import time
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from eclad_rapids._fallbacks import as_attribute, collecting_fallbacks
from eclad_rapids._files import StrPath
from eclad_rapids._progress import track
from eclad_rapids.backend.device import open_device, slices
from eclad_rapids.errors import require_choice, require_range
from eclad_rapids.execution.batching import Batching
from eclad_rapids.execution.pool_choice import open_pool
from eclad_rapids.images.masks import MASK_TYPES, MaskFiles
from eclad_rapids.images.selection import at_most_per_class
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.runs.ground_truth import find_masks, meaning_of
from eclad_rapids.runs.regions import as_masks, region_array
from eclad_rapids.runs.run import Run, as_run
from eclad_rapids.store.claim import sole_writer
from eclad_rapids.store.group import Store
from eclad_rapids.validation.correctness import (
    Validation,
    assemble,
    choose_thresholds,
    conclude,
)
from eclad_rapids.validation.distances import MEASURES, Totals, add_totals, measure

_SECTION = "validation"


def validate(
    run: Run | StrPath,
    masks: StrPath | None = None,
    *,
    important: Collection[int] | None = None,
    mask_type: str = "auto",
    unmasked: Collection[str] = (),
    max_per_class: int | None = None,
    threshold: float | None = None,
    threshold_pixels: float | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: Any = None,
) -> Validation:
    """Score a run's concepts against ground-truth masks, replacing any earlier validation of it.

    The arguments are the options of `eclad validate`, which docs/validation.md describes.
    """
    require_choice("--mask-type", mask_type, MASK_TYPES)
    require_range("--max-per-class", max_per_class, 1)
    with sole_writer(as_run(run).path.resolve()):
        run = as_run(run)
        thresholds = choose_thresholds(run._plan.preprocessing.size, threshold, threshold_pixels)
        images = np.arange(run._plan.n_images)
        if max_per_class is not None:
            images = images[
                at_most_per_class(run.read("image_class"), max_per_class, run.settings["seed"])
            ]
        job = _Job(run.path, images, find_masks(run, masks, unmasked, images))
        blocks = run._plan.blocks_holding(job.images)
        with (
            collecting_fallbacks() as fallbacks,
            open_pool(device, workers, scheduler) as pool,
            pool.session(job) as session,
        ):
            start = time.perf_counter()
            levels = track(session.map(_levels_in_block, blocks), "Checking masks", len(blocks))
            white, names, important = meaning_of(job.masks.folder, mask_type, important, levels)
            parts = session.map(_measure_block, blocks, white)
            totals = add_totals(track(parts, "Measuring distances", len(blocks)))
            details = {
                "masks": str(job.masks.folder),
                "mask_type": "labels" if white is None else "binary",
                "n_images": len(job.images),
                "distance_transform": session.call(_distance_library),
                "seconds": round(time.perf_counter() - start, 3),
                "fallbacks": as_attribute(fallbacks),
            }
        result = conclude(totals, run.read("relative_importance"), important, names, thresholds)
        _write(Store.open_finished(run.path, writable=True), result, details)
    return result


def read_validation(run: Run | StrPath) -> Validation | None:
    """The validation that a run's store holds, if any."""
    run = as_run(run)
    details = run.attributes.get(_SECTION)
    if details is None:
        return None
    primitives = pd.DataFrame(details["primitives"]).set_index("primitive")
    means = {name: run.read(f"{_SECTION}/{name}") for name in MEASURES}
    thresholds = (details["summed"]["threshold"], details["per_pixel"]["threshold"])
    return assemble(primitives, means, run.read("relative_importance"), thresholds)


def _write(store: Store, result: Validation, details: dict[str, Any]) -> None:
    arrays = {
        name: (getattr(result, name).to_numpy(), ("primitive", "concept")) for name in MEASURES
    }
    scores = {"summed": asdict(result.summed), "per_pixel": asdict(result.per_pixel)}
    primitives = result.primitives.reset_index().to_dict("records")
    store.replace_section(_SECTION, arrays, details | scores | {"primitives": primitives})


@dataclass(frozen=True)
class _Job:
    store: Path
    images: np.ndarray  # sorted positions in the run
    masks: MaskFiles  # of those images
    overlaps = True

    @property
    def key(self) -> str:
        return f"{self.store}/{_SECTION}"

    def start(self, device: str) -> "_Worker":
        return _Worker(self, device)


class _Worker(Batching):
    def __init__(self, job: _Job, device: str) -> None:
        self.job = job
        self.store = Store(job.store)
        self.plan = Plan.from_attributes(self.store.attributes)
        super().__init__(open_device(device), self.plan.block_size)

    def close(self) -> None:
        self.device.close()

    def chosen_in(self, block: int) -> range:
        """Positions in the job's own list of images."""
        return self.plan.part_in(block, self.job.images)


def _distance_library(worker: _Worker) -> str:
    return worker.device.distance_library


def _levels_in_block(worker: _Worker, block: int) -> set[int]:
    return set().union(*worker.device.threads.map(worker.job.masks.levels, worker.chosen_in(block)))


def _measure_block(worker: _Worker, block: int, white: int | None) -> Totals:
    plan, device, chosen = worker.plan, worker.device, worker.chosen_in(block)

    def read(index: int) -> np.ndarray:
        return worker.job.masks.read(index, plan.preprocessing.size, white)

    label_maps = np.stack(list(device.threads.map(read, chosen)))
    rows = plan.rows(block)
    regions = worker.store.read(region_array(worker.store), rows)
    regions = regions[worker.job.images[chosen] - rows.start]
    n_concepts = worker.store.array("relative_importance").shape[0]

    def measure_batches() -> Totals:
        return add_totals(
            measure(as_masks(device.from_host(regions[part]), n_concepts), label_maps[part], device)
            for part in slices(len(regions), worker.batch_size)
        )

    return worker.retrying(measure_batches)
