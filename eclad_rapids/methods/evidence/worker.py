"""The evidence method's worker, and the tasks that it runs."""

from functools import cached_property

import numpy as np

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.clustering import kmeans
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.journal import Record
from eclad_rapids.methods.base.clustering import refine_with_best_library
from eclad_rapids.methods.base.worker import ExtractionWorker
from eclad_rapids.methods.evidence import locality
from eclad_rapids.methods.evidence.concepts import Clusters, Concepts, directions, layer_parts
from eclad_rapids.methods.evidence.engine import Engine, Reference
from eclad_rapids.methods.evidence.reference import reference_images, reference_weights
from eclad_rapids.pipeline.label_tables import labelled_groups
from eclad_rapids.runs.regions import NO_CONCEPT, region_classes
from eclad_rapids.runs.summary import HANDFUL

REFERENCE_STAGE = "reference"
REFERENCE_RECORD = f"{REFERENCE_STAGE}/0"

_IMAGES_TO_CLUSTER = 500  # per class
_CLUSTERS = 16  # per class, before they are merged
_TOLERANCE = 1e-7  # on the centroids' squared movement, for points of unit length


class EvidenceWorker(ExtractionWorker):
    """A worker that finds the regions in a block's images, and clusters those of a class."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.engine = Engine(self.load_model(), self.plan, self.batching)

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
    predicted, arrays = worker.engine.describe(batch.pixels, worker.reference)
    return worker.finish_capture(block, batch, predicted, worker.block_writes(block, arrays))


def cluster_class(worker: EvidenceWorker, k: int, are_faint: np.ndarray) -> Record:
    """Cluster the regions of the images that the model gives class `k`.

    The record has the fields of `Clusters`, the `backend` that made them, and the number of
    `images`. It is empty if the class has no local evidence.
    """
    plan = worker.plan
    if k == 0:
        worker.capture_records()  # This refuses a run of blank images.
    rng = random_generator(plan.settings.seed, Stream.CLUSTERED_IMAGES, k)
    images = np.flatnonzero((worker.evidence_classes == k).any(axis=1))
    images = np.sort(rng.permutation(images)[:_IMAGES_TO_CLUSTER])
    if not len(images):
        return {}
    shares = worker.run.rows_of("regions/share", images)
    shares = shares * (region_classes(worker.evidence_classes[images], shares.shape[1]) == k)
    if not (exists := shares > 0).any():
        return {}
    if locality.mark_absence(
        shares[exists], worker.run.rows_of("regions/presence", images)[exists]
    ):
        return {}
    descriptors = worker.run.rows_of("regions/descriptor", images)[exists]
    if are_faint[k]:
        surprises = worker.run.rows_of("regions/surprise", images)[exists]
        if not locality.stand_out(shares[exists], surprises, _echoes(worker, k, descriptors)):
            return {}
    points = directions(descriptors, plan.layers)
    clusters, backend = _clusters(worker, points, shares[exists] / shares.sum())
    return {"backend": backend, "images": len(images), **clusters._asdict()}


def _echoes(worker: EvidenceWorker, k: int, descriptors: np.ndarray) -> np.ndarray:
    """Say how strongly class `k`'s regions recur in the reference's images of other classes."""
    arrays, layer = worker.reference_arrays, worker.plan.coarsest_layer
    means = arrays[f"mean_{layer}"]
    # A run that an earlier release began has recorded one class for each image.
    is_own = arrays["groups"][:, k] if "groups" in arrays else arrays["classes"] == k
    if is_own.all():
        return np.zeros(len(descriptors))
    others = arrays["cells"][~is_own]
    others -= means[k if len(means) > 1 else 0]
    part = layer_parts(descriptors, worker.plan.layers)[layer]
    return locality.echoes(part, others.reshape(len(others), -1, part.shape[1]))


def _clusters(
    worker: EvidenceWorker, points: np.ndarray, shares: np.ndarray
) -> tuple[Clusters, str]:
    """Cut the regions into more clusters than there are things. Also name the library that did."""
    device, settings = worker.device, worker.plan.settings
    count = max(_CLUSTERS, settings.n_concepts)
    if len(points) <= count:
        return Clusters(points, shares), "none"
    with device.computing():
        on_device = device.from_host(points)
        seeds = kmeans.seed_centroids(on_device, count, settings.seed, allow_fewer=True)
        start = device.to_host(seeds)
    centroids, backend = refine_with_best_library(on_device, start, _TOLERANCE, worker.batching)
    labels = (points @ centroids.T - 0.5 * (centroids**2).sum(axis=1)).argmax(axis=1)
    weights = (labels == np.unique(labels)[:, None]) * shares
    totals = weights.sum(axis=1)
    return Clusters(weights @ points / totals[:, None], totals), backend


def assign(worker: EvidenceWorker, block: int, concepts: Concepts) -> Record:
    """Give a block's regions their concepts, and add up each concept's `shares` of its images."""
    store, rows = worker.store, worker.plan.rows(block)
    points = directions(store.read("regions/descriptor", rows), worker.plan.layers)
    found = concepts.of_regions(points, store.read("evidence_class", rows))
    labels, areas = concepts.paint(store.read("regions/map", rows), found)
    arrays = {"labels": labels, "pixel_count": areas, "regions/concept": found}
    worker.write(worker.block_writes(block, arrays))
    has_concept = found != NO_CONCEPT
    shares = store.read("regions/share", rows)[has_concept]
    return {"shares": np.bincount(found[has_concept], shares, len(concepts.classes))}
