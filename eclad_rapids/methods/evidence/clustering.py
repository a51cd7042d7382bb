"""Clustering each class's regions: a sample is gathered in one pass, and classes go in batches."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch.nn.utils.rnn import pad_sequence

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import slices
from eclad_rapids.clustering.batched import kmeans_of_sets
from eclad_rapids.execution.journal import Record, joined
from eclad_rapids.methods.evidence import locality
from eclad_rapids.methods.evidence.concepts import directions, layer_parts
from eclad_rapids.methods.evidence.traits import MAX_REGIONS
from eclad_rapids.methods.evidence.worker import EvidenceWorker
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.runs.regions import region_classes

SAMPLE_STAGE = "gather"

IMAGES_TO_CLUSTER = 500  # per class
_CLUSTERS = 16  # per class, before they are merged
_TOLERANCE = 1e-7  # on the centroids' squared movement, for points of unit length
_VALUES_AT_ONCE, _MAX_CLASSES_AT_ONCE = 2**26, 64
_BLOCKS_PER_SPAN, _MAX_SPANS = 32, 64
_MEASURES = ("share", "presence", "surprise", "descriptor")


def class_batches(plan: Plan) -> list[slice]:
    """Cut the classes into those that are clustered together."""
    most = _VALUES_AT_ONCE // (IMAGES_TO_CLUSTER * MAX_REGIONS * plan.n_channels)
    return slices(plan.n_classes, min(max(1, most), _MAX_CLASSES_AT_ONCE))


def spans(plan: Plan) -> list[slice]:
    """Cut the blocks into those that one task gathers from."""
    return slices(plan.n_blocks, max(_BLOCKS_PER_SPAN, math.ceil(plan.n_blocks / _MAX_SPANS)))


def _sampled(worker: EvidenceWorker) -> np.ndarray:
    """Draw some of the images that the model gives each class, as booleans of (image, slot)."""
    classes = worker.evidence_classes
    is_drawn = np.zeros(classes.size, bool)
    for k, places in pd.Series(classes.ravel()).groupby(classes.ravel()).indices.items():
        if k >= 0:
            rng = random_generator(worker.plan.settings.seed, Stream.CLUSTERED_IMAGES, k)
            is_drawn[rng.permutation(places)[:IMAGES_TO_CLUSTER]] = True
    return is_drawn.reshape(classes.shape)


def gather(worker: EvidenceWorker, span: int) -> Record:
    """Read the sampled regions of some blocks, and record them apart for each batch of classes."""
    plan, parts = worker.plan, []
    if span == 0:
        worker.require_some_content()
    drawn = np.where(_sampled(worker), worker.evidence_classes, -1)
    for rows in map(plan.rows, range(plan.n_blocks)[spans(plan)[span]]):
        if (drawn[rows] >= 0).any():
            found = {name: worker.store.read(f"regions/{name}", rows) for name in _MEASURES}
            found["class"] = region_classes(drawn[rows], found["share"].shape[1])
            is_kept = (found["class"] >= 0) & (found["share"] > 0)
            parts.append({name: values[is_kept] for name, values in found.items()})
    sample = joined(parts)
    for number, batch in enumerate(class_batches(plan)):
        classes = sample.get("class", np.empty(0))
        is_here = (batch.start <= classes) & (classes < batch.stop)
        record = {name: values[is_here] for name, values in sample.items()}
        worker.journal.save(f"{SAMPLE_STAGE}/{span}-{number}", record)
    return {}


def _regions_by_class(worker: EvidenceWorker, batch: int) -> Iterator[tuple[int, Record]]:
    """Yield each class of a batch with the `_MEASURES` of its sampled regions."""
    names = (f"{SAMPLE_STAGE}/{span}-{batch}" for span in range(len(spans(worker.plan))))
    if sample := joined(map(worker.journal.load, names)):
        for k, rows in pd.Series(sample["class"]).groupby(sample["class"]).indices.items():
            yield int(k), {name: sample[name][rows] for name in _MEASURES}


def _has_local_evidence(worker: EvidenceWorker, k: int, regions: Record, is_faint: bool) -> bool:
    if locality.mark_absence(regions["share"], regions["presence"]):
        return False
    if not is_faint or worker.plan.task.is_spatial:  # What is found in a place has evidence there.
        return True
    echoes = _echoes(worker, k, regions["descriptor"])
    return locality.stand_out(regions["share"], regions["surprise"], echoes)


def _echoes(worker: EvidenceWorker, k: int, descriptors: np.ndarray) -> np.ndarray:
    """Say how strongly class `k`'s regions recur in the reference's images of other classes."""
    arrays, layer = worker.reference_arrays, worker.plan.coarsest_layer
    means = arrays[f"mean_{layer}"]
    is_own = arrays["groups"][:, k]
    if is_own.all():
        return np.zeros(len(descriptors))
    others = arrays["cells"][~is_own]
    others -= means[k if len(means) > 1 else 0]
    part = layer_parts(torch.from_numpy(descriptors), worker.plan.layers)[layer].numpy()
    return locality.echoes(part, others.reshape(len(others), -1, part.shape[1]))


def cluster_classes(worker: EvidenceWorker, batch: int, are_faint: np.ndarray) -> Record:
    """Cut the regions of a batch of classes into more clusters than there are things.

    The record has a row for each cluster, with its `class` and the fields of `Clusters`. A class
    without local evidence has none.
    """
    plan, device = worker.plan, worker.device
    by_class = {
        k: regions
        for k, regions in _regions_by_class(worker, batch)
        if _has_local_evidence(worker, k, regions, are_faint[k])
    }
    if not by_class:
        return {"class": np.empty(0, int)}
    count, sets = max(_CLUSTERS, plan.settings.n_concepts), by_class.values()
    sizes = np.array([len(regions["share"]) for regions in sets])
    shares = [torch.from_numpy(regions["share"] / regions["share"].sum()) for regions in sets]
    descriptors = [torch.from_numpy(regions["descriptor"]) for regions in sets]

    def cluster() -> dict[str, torch.Tensor]:
        points, weights = (
            device.send(pad_sequence(each, batch_first=True)) for each in (descriptors, shares)
        )
        points, n_clusters = directions(points, plan.layers), min(count, int(sizes.max()))
        members = kmeans_of_sets(points, sizes, n_clusters, plan.settings.seed, _TOLERANCE)
        members *= weights[:, None]
        return {"sums": members @ points, "shares": members.sum(dim=2)}

    found = device.download(worker.batching.retrying(cluster))
    exists = found["shares"] > 0
    return {
        "class": np.array(list(by_class))[exists.nonzero()[0]],
        "means": found["sums"][exists] / found["shares"][exists][:, None],
        "shares": found["shares"][exists],
    }
