"""Reading every image once, for what the checks of the data need."""

from typing import Any, NoReturn

import numpy as np

from eclad_rapids.errors import InputError
from eclad_rapids.execution.journal import Record
from eclad_rapids.methods.base.method import Extraction, Method
from eclad_rapids.methods.base.worker import ExtractionWorker


def _capture(worker: ExtractionWorker, block: int) -> Record:
    batch = worker.first_decode(block)
    nothing = np.zeros((len(batch.pixels), 0), np.int64)
    labels = np.full(batch.pixels.shape[:3], np.iinfo(np.uint8).max, np.uint8)
    writes = worker.block_writes(block, {"labels": labels, "pixel_count": nothing})
    return worker.finish_capture(block, batch, nothing, writes)


def _read_images(run: Extraction) -> dict[str, Any]:
    run.declare_regions(0)
    run.capture(_capture)
    run.put_importance(np.zeros(0))
    return {}


def _locator(*_: Any) -> NoReturn:
    raise InputError("A check of the data has no concepts. Give the store of `eclad check`.")


METHOD = Method(
    lambda inputs, *_: (inputs.trace.layers, "backward"), ExtractionWorker, _read_images, _locator
)
