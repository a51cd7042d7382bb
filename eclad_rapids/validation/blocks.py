"""What the workers do with each block of a run that is validated."""

from typing import NamedTuple

import numpy as np

from eclad_rapids.backend.device import slices
from eclad_rapids.methods.base.worker import RunWorker
from eclad_rapids.runs.regions import as_masks
from eclad_rapids.sources.mask_legend import MaskLegend
from eclad_rapids.sources.mask_pixels import MaskCensus
from eclad_rapids.sources.masks import MaskFiles
from eclad_rapids.validation.distances import Totals, add_totals, measure


class ValidatedMasks(NamedTuple):
    """Holds the mask files to validate against. Workers get it as the job's `extra`."""

    positions: np.ndarray  # of the validated images in the run, sorted
    files: MaskFiles  # of those images


def distance_library(worker: RunWorker) -> str:
    return worker.device.distance_library


def census_of_block(worker: RunWorker, block: int) -> MaskCensus:
    """Count the pixel values in a block's masks."""
    masks: ValidatedMasks = worker.job.extra
    chosen = worker.plan.indices_in_block(block, masks.positions)
    return sum(worker.device.threads.map(masks.files.census, chosen), MaskCensus())


def measure_block(worker: RunWorker, block: int, legend: MaskLegend) -> Totals:
    """Compare the concepts with the primitives in a block's validated images."""
    masks: ValidatedMasks = worker.job.extra
    plan, device = worker.plan, worker.device
    chosen = plan.indices_in_block(block, masks.positions)

    def read(index: int) -> np.ndarray:
        return masks.files.read(index, plan.preprocessing.size, legend)

    label_maps = np.stack(list(device.threads.map(read, chosen)))
    regions = worker.run.rows_of(worker.run.traits.region_array, masks.positions[chosen])
    n_concepts = worker.run.n_concepts

    def measure_batches() -> Totals:
        return add_totals(
            measure(as_masks(device.from_host(regions[part]), n_concepts), label_maps[part], device)
            for part in slices(len(regions), worker.batching.batch_size)
        )

    return worker.batching.retrying(measure_batches)
