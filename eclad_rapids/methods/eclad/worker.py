"""A worker's state, and the tasks that it runs on a block."""

from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from eclad_rapids.backend.arrays import Array, namespace
from eclad_rapids.backend.device import open_device
from eclad_rapids.clustering.kmeans import minibatch_step
from eclad_rapids.clustering.sample import sample_positions, sample_size
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.cache import BlockCache
from eclad_rapids.execution.journal import Journal, Record
from eclad_rapids.images.sources import Batch, ImageSource
from eclad_rapids.lads.importance import class_totals
from eclad_rapids.methods import budget
from eclad_rapids.methods.eclad.engine import Concepts, Engine
from eclad_rapids.methods.plan import Plan
from eclad_rapids.models.loading import SharedModel
from eclad_rapids.store.claiming import JOURNAL_FOLDER
from eclad_rapids.store.dense import layer_array
from eclad_rapids.store.group import Store

IMAGES_PER_MINIBATCH = 2
_SET_ASIDE = "sensitivities"

Write = tuple[Any, ...]  # the arguments of `Store.write`


@dataclass(frozen=True)
class EcladJob:
    model: SharedModel
    plan: Plan
    images: ImageSource
    store: Path
    batch_size: int
    cache_size: float | None
    overlaps = True

    @property
    def key(self) -> str:
        return str(self.store)

    def start(self, device: str) -> "Worker":
        return Worker(self, device)


class Worker:
    """Finds a block's descriptors in its cache, else in the store, else by running the model."""

    def __init__(self, job: EcladJob, device: str) -> None:
        self.plan = job.plan
        self.images = job.images
        self.store = Store(job.store, writable=True)
        self.journal = Journal(job.store / JOURNAL_FOLDER)
        self.device = open_device(device)
        self.cache = BlockCache(budget.cache_capacity(job.cache_size, self.device))
        self.engine = Engine(
            job.model.frozen(), job.plan, self.device, job.batch_size, self.cache.shut
        )

    def close(self) -> None:
        self.cache.shut()
        self.device.close()

    @cached_property
    def sample_positions(self) -> np.ndarray:
        plan = self.plan
        count = sample_size(plan.n_images, plan.settings.n_concepts)
        return sample_positions(plan.n_images, plan.preprocessing.size, count, plan.settings.seed)

    def decode(self, block: int) -> Batch:
        return self.images.read_many(range(len(self.images))[self.plan.rows(block)], self.device)

    def pixels(self, block: int) -> torch.Tensor:
        """A block's images, read again."""
        pixels, digests, _ = self.decode(block)
        rows = self.plan.rows(block)
        if changed := np.flatnonzero(digests != self.store.read("image_digest", rows)).tolist():
            names = some_of(self.images.names[rows.start + i] for i in changed)
            raise InputError(f"{names} changed during the run. Run again on settled data.")
        return pixels

    def write(self, writes: Sequence[Write]) -> None:
        pending = [self.device.threads.submit(self.store.write, *write) for write in writes]
        wait(pending)  # After an error, too, nothing may still be writing.
        for future in pending:
            future.result()

    def stored(self, group: str, block: int, *others: int) -> list[np.ndarray]:
        names = (layer_array(group, layer.name) for layer in self.plan.layers)
        return [self.store.read(name, self.plan.rows(block), *others) for name in names]

    def activations(self, block: int, pixels: torch.Tensor | None = None) -> Sequence[Array]:
        activations = self.cache.get(("activations", block))
        if activations is None:
            if self.plan.stores_lads:
                activations = self.engine.upload(self.stored("lads", block))
                for layer in self.plan.layers if block + 1 < self.plan.n_blocks else ():
                    self.store.prefetch(layer_array("lads", layer.name), self.plan.rows(block + 1))
            else:
                pixels = self.pixels(block) if pixels is None else pixels
                activations = self.engine.describe(pixels).activations
            self.cache.offer(("activations", block), activations)
        return activations


def capture(worker: Worker, block: int) -> Record:
    """Run the network on a block, store what the plan says, and sample its LADs."""
    plan, engine, rows = worker.plan, worker.engine, worker.plan.rows(block)
    pixels, digests, sizes = worker.decode(block)
    # Sensitivities do not depend on the concepts. If they can be kept, this pass serves both.
    fits = worker.cache.has_room(len(pixels) * budget.cached_bytes(plan))
    differentiate = plan.stores_gradients or (plan.scoring == "backward" and fits)
    described = engine.describe(
        pixels, differentiate=differentiate, keep_gradients=plan.stores_gradients
    )
    if fits:
        worker.cache.offer(("activations", block), described.activations)
        if differentiate:
            worker.cache.offer(("sensitivities", block), [described.sensitivities])
    if plan.stores_gradients and not fits:
        # A fraction of the gradients' size, so scoring need not read those back.
        maps = engine.download([described.sensitivities])[0]
        worker.journal.save(f"{_SET_ASIDE}/{block}", {"maps": maps})
    first, last = np.searchsorted(worker.sample_positions[:, 0], [rows.start, rows.stop])
    positions = worker.sample_positions[first:last] - [rows.start, 0, 0]
    sample = engine.sample(described.activations, positions)

    writes: list[Write] = [
        ("predicted_class", described.predicted, rows),
        ("image_digest", digests, rows),
        ("image_size", sizes, rows),
    ]
    if plan.stores_lads:
        writes += _layer_writes(worker, "lads", described.activations, rows)
    for k, gradients in enumerate(described.gradients):
        writes += _layer_writes(
            worker, "gradients", [g[:, None, ...] for g in gradients], rows, slice(k, k + 1)
        )
    worker.write(writes)
    return {"sample": sample, "blank": _is_blank(pixels.numpy())}


def _layer_writes(
    worker: Worker, group: str, arrays: Sequence[Array], *index: slice
) -> list[Write]:
    layers = zip(worker.plan.layers, worker.engine.download(arrays), strict=True)
    return [(layer_array(group, layer.name), values, *index) for layer, values in layers]


def _is_blank(pixels: np.ndarray) -> bool:
    """Whether every image is of one colour. The first that is not ends the search."""
    return all((image == image[0, 0]).all() for image in pixels)


def lloyd_pass(
    worker: Worker, block: int, number: int, concepts: Concepts, earlier: Concepts | None
) -> Record:
    """Assign every pixel, sum the LADs per concept, and count the labels that have moved."""
    engine = worker.engine
    activations = worker.activations(block)
    labels = engine.assign(activations, concepts)
    moved = 0
    if earlier is not None:
        kept = worker.cache.take(("labels", block, number - 1))
        moved = engine.count_moved(labels, kept[0] if kept else engine.assign(activations, earlier))
    worker.cache.offer(("labels", block, number), [labels])
    sums, counts = engine.lad_sums(activations, labels)
    return {"sums": sums, "counts": counts, "moved": moved}


def minibatch_steps(
    worker: Worker, images: Sequence[int], concepts: Concepts, seen: np.ndarray
) -> Record:
    """Algorithm 1's loop over the given images, two at a time."""
    centroids = concepts.centroids
    for start in range(0, len(images), IMAGES_PER_MINIBATCH):
        activations = _activations_of(worker, images[start : start + IMAGES_PER_MINIBATCH])
        labels = worker.engine.assign(activations, Concepts(centroids, concepts.scale))
        sums, counts = worker.engine.lad_sums(activations, labels)
        centroids, seen = minibatch_step(centroids, seen, sums, counts)
    return {"centroids": centroids, "seen": seen}


def _activations_of(worker: Worker, images: Sequence[int]) -> list[Array]:
    places = [divmod(image, worker.plan.block_size) for image in images]
    blocks = [worker.cache.get(("activations", block)) for block, _ in places]
    if None in blocks:
        # Running the model on two images costs less than reading the two blocks that hold them.
        pixels = worker.images.read_many(images, worker.device).pixels
        return worker.engine.describe(pixels).activations
    with worker.device.computing():
        picked = [
            [layer[row, ...] for layer in layers or ()]
            for layers, (_, row) in zip(blocks, places, strict=True)
        ]
        return [namespace(rows[0]).stack(rows) for rows in zip(*picked, strict=True)]


def score(worker: Worker, block: int, concepts: Concepts) -> Record:
    """Write a block's labels, areas and sums of sensitivities, and total them by class."""
    plan, engine, rows = worker.plan, worker.engine, worker.plan.rows(block)
    if plan.scoring == "forward":
        pixels = worker.pixels(block)
        activations = worker.activations(block, pixels)
        labels = engine.assign(activations, concepts)
        sums, counts = engine.score_forward(labels, pixels, activations)
    else:
        activations, maps = _activations_and_sensitivities(worker, block)
        labels = engine.assign(activations, concepts)
        sums, counts = engine.score_maps(labels, maps)
    results = {
        "labels": engine.download([labels])[0],
        "pixel_count": counts,
        "sensitivity_sum": sums,
    }
    worker.write([(name, values, rows) for name, values in results.items()])
    return class_totals(sums, counts, worker.images.classes[rows])._asdict()


def _activations_and_sensitivities(worker: Worker, block: int) -> tuple[Sequence[Array], Array]:
    if (cached := worker.cache.take(("sensitivities", block))) is not None:
        return worker.activations(block), cached[0]
    if f"{_SET_ASIDE}/{block}" in worker.journal:
        (maps,) = worker.engine.upload([worker.journal.load(f"{_SET_ASIDE}/{block}")["maps"]])
        return worker.activations(block), maps
    if worker.plan.stores_gradients:  # The worker that had them in its cache is gone.
        activations = worker.activations(block)
        gradients = (worker.stored("gradients", block, k) for k in range(worker.plan.n_classes))
        return activations, worker.engine.sensitivities(activations, list(gradients))
    described = worker.engine.describe(worker.pixels(block), differentiate=True)
    return described.activations, described.sensitivities
