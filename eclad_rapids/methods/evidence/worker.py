"""The evidence method's worker, and the tasks that it runs."""

from functools import cached_property

import numpy as np
import torch

from eclad_rapids.execution.job import Job
from eclad_rapids.execution.journal import Record
from eclad_rapids.methods.base.worker import ExtractionWorker
from eclad_rapids.methods.evidence.concepts import PAINTED_FROM, Concepts, Painter
from eclad_rapids.methods.evidence.engine import Engine, Reference
from eclad_rapids.methods.evidence.reference import reference_images, reference_weights
from eclad_rapids.pipeline import budget
from eclad_rapids.runs.regions import NO_CONCEPT
from eclad_rapids.runs.summary import HANDFUL
from eclad_rapids.sources.label_tables import labelled_groups

REFERENCE_STAGE = "reference"
REFERENCE_RECORD = f"{REFERENCE_STAGE}/0"


class EvidenceWorker(ExtractionWorker):
    """A worker that finds the regions in a block's images, and clusters those of a class."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.engine = Engine(self.load_model(), self.plan, self.batching)

    def cache_capacity(self) -> int:
        # A GPU keeps what it will paint from. On a CPU, the store is as near as a cache would be.
        is_gpu = self.device.kind == "cuda"
        return budget.cache_capacity(self.plan, None, self.device) if is_gpu else 0

    @cached_property
    def painter(self) -> Painter:
        concepts = Concepts(self.store.read("centroids"), self.store.read("concept_class"))
        return Painter(concepts, self.plan.layers, self.device)

    @cached_property
    def reference_arrays(self) -> Record:
        return self.journal.load(REFERENCE_RECORD)

    @cached_property
    def reference(self) -> Reference:
        return self.engine.upload_reference(self.reference_arrays)

    @cached_property
    def evidence_classes(self) -> np.ndarray:
        """The (image, slot) classes that the evidence is for. The capture stage must be over."""
        return self.store.read("evidence_class").reshape(self.plan.n_images, -1)


def measure_reference(worker: EvidenceWorker, _unit: int) -> Record:
    """Measure the usual activations on a bounded draw of the images."""
    plan = worker.plan
    drawn = reference_images(worker.images.classes, plan.settings.seed)
    pixels = worker.reader.read_many(drawn.tolist(), worker.device).pixels
    if plan.task.is_spatial:
        # Its scores are tied to a place already. Against the images that lack a class, the thing
        # itself would be so surprising that no context showed beside it.
        groups = np.ones((len(drawn), plan.n_classes), bool)
    elif plan.task.is_labelled:
        groups = labelled_groups(plan.task, worker.images, drawn)
    else:
        groups = worker.engine.given_classes(pixels)
    weights = reference_weights(groups, 1 if plan.task.has_one_label else HANDFUL)
    return worker.engine.measure_reference(pixels, weights) | {"groups": groups}


def capture(worker: EvidenceWorker, block: int) -> Record:
    """Run the network on a block, and store its evidence maps and their regions."""
    batch = worker.first_decode(block)
    device, reference = worker.device, worker.reference
    pixels = worker.engine.send(batch.pixels)
    described = worker.engine.describe(pixels, reference)
    worker.cache.offer(block, [described[name] for name in PAINTED_FROM])
    with device.computing():
        wanted = {name: device.from_torch(tensor) for name, tensor in described.items()}
    found = device.fetch(wanted | worker.looks(block, pixels))
    writes = worker.block_writes(block, {name: found[name] for name in worker.plan.traits.captured})
    return worker.finish_capture(block, batch, worker.engine.checked(found), writes, found)


def assign(worker: EvidenceWorker, block: int) -> Record:
    """Give a block's regions their concepts, and add up each concept's `shares` and `areas`."""
    store, rows = worker.store, worker.plan.rows(block)
    kept = worker.cache.take(block) or [torch.tensor(store.read(n, rows)) for n in PAINTED_FROM]
    arrays = worker.painter.paint(dict(zip(PAINTED_FROM, kept, strict=True)))
    worker.write(worker.block_writes(block, arrays))
    found, areas = arrays["regions/concept"], arrays["pixel_count"].sum(axis=0)
    shares = store.read("regions/share", rows)[found != NO_CONCEPT]
    return {"shares": np.bincount(found[found != NO_CONCEPT], shares, len(areas)), "areas": areas}
