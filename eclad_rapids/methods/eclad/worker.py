"""ECLAD's worker, and the tasks that it runs on a block."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from scipy import sparse

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.arrays import Array, namespace
from eclad_rapids.clustering.kmeans import minibatch_step
from eclad_rapids.clustering.sample import sample_positions, sample_size
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.journal import Record
from eclad_rapids.lads.importance import class_totals
from eclad_rapids.methods.base.engine import require_finite_gradients
from eclad_rapids.methods.base.worker import ExtractionWorker, Write
from eclad_rapids.methods.eclad import focus
from eclad_rapids.methods.eclad.engine import Concepts, Described, Engine
from eclad_rapids.pipeline import budget
from eclad_rapids.pipeline.resume import SENSITIVITY_STAGE
from eclad_rapids.store.dense import layer_array_name

IMAGES_PER_MINIBATCH = 2


class EcladWorker(ExtractionWorker):
    """A worker that gets a block's descriptors from its cache, the store or the model."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        plan = self.plan
        self.batching.batch_size = min(job.batch_size, plan.block_size)
        self.engine = Engine(self.load_model(), plan, self.batching)
        self.reads_lads = budget.reads_lads(plan, self.device.kind)
        self.reads_gradients = budget.reads_gradients(plan, self.device.kind)

    def cache_capacity(self) -> int:
        cache_size = self.job.extra
        return budget.cache_capacity(self.plan, cache_size, self.device)

    @cached_property
    def sample_positions(self) -> np.ndarray:
        """The (image, y, x) rows of the pixels whose LADs are sampled, over the whole run."""
        plan = self.plan
        count = sample_size(plan.n_images, plan.settings.n_concepts)
        return sample_positions(plan.n_images, plan.preprocessing.size, count, plan.settings.seed)

    @cached_property
    def groups(self) -> sparse.csr_array:
        """The images of each class, which are known once the capture stage is over."""
        return self.run.answers.compared_groups()

    def stored(self, group: str, block: int, *others: int) -> list[np.ndarray]:
        """Read each layer's stored "lads" or "gradients" for a block. `others` picks the class."""
        names = (layer_array_name(group, layer.name) for layer in self.plan.layers)
        rows = self.plan.rows(block)
        return [self.store.read(name, rows, *others, mapped=True) for name in names]

    def pixels(self, block: int) -> torch.Tensor:
        kept = self.cache.get(("pixels", block))
        return kept[0] if kept else self.keep_pixels(block, super().pixels(block))

    def keep_pixels(self, block: int, pixels: torch.Tensor) -> torch.Tensor:
        """Move pixels to the device, and cache them if the network may have to see them again."""
        pixels = self.engine.send(pixels)
        if not self.reads_gradients:
            self.cache.offer(("pixels", block), [pixels])
        return pixels

    def activations(self, block: int, pixels: torch.Tensor | None = None) -> Sequence[Array]:
        """Return a block's activations on the device, from the store, the cache or the model."""
        if self.reads_lads:  # The system's file cache holds them as well as ours could.
            if block + 1 < self.plan.n_blocks:
                for layer in self.plan.layers:
                    self.store.prefetch(
                        layer_array_name("lads", layer.name), self.plan.rows(block + 1)
                    )
            return self.engine.upload(self.stored("lads", block))
        activations = self.cache.get(("activations", block))
        if activations is None:
            pixels = self.pixels(block) if pixels is None else pixels
            activations = self.engine.describe(pixels).activations
            self.cache.offer(("activations", block), activations, evictable=True)
        return activations


def capture(worker: EcladWorker, block: int) -> Record:
    """Run the network on a block, store what the plan says, and sample its LADs."""
    plan, engine, rows = worker.plan, worker.engine, worker.plan.rows(block)
    batch = worker.first_decode(block)
    pixels = worker.keep_pixels(block, batch.pixels)
    # Sensitivities do not depend on the concepts. If they can be kept, this pass serves both.
    fits = worker.cache.has_room(len(pixels) * budget.cached_bytes(plan, worker.device.kind))
    differentiate = plan.stores_gradients or (plan.scoring == "backward" and fits)
    described = engine.describe(
        pixels, differentiate=differentiate, keep_gradients=plan.stores_gradients
    )
    if fits and not worker.reads_lads:
        worker.cache.offer(("activations", block), described.activations, evictable=True)
    maps = [described.sensitivities]
    maps_are_cached = differentiate and worker.cache.offer(("sensitivities", block), maps)

    chunks = _descriptor_writes(worker, described, rows)
    wanted: dict[Hashable, Array] = {
        (i, j): piece for i, chunk in enumerate(chunks) for j, piece in enumerate(chunk.values)
    }
    wanted["outcomes"] = described.outcomes
    wanted.update(worker.looks(block, pixels).items())
    if worker.reads_gradients and not maps_are_cached:
        # The maps are far smaller than the gradients, and spare scoring from reading those back.
        wanted["maps"] = described.sensitivities
    if len(positions := _block_sample_positions(worker, block, pixels)):
        wanted["sample"] = engine.sample(described.activations, positions)
    found = worker.device.fetch(wanted)

    predicted = engine.predictions(found["outcomes"])
    if "maps" in found:
        worker.journal.save(f"{SENSITIVITY_STAGE}/{block}", {"maps": found["maps"]})
    writes = [
        chunk._replace(values=[found[i, j] for j in range(len(chunk.values))])
        for i, chunk in enumerate(chunks)
    ]
    sample = found.get("sample", np.empty((0, plan.n_channels), plan.dtype))
    return {"sample": sample, **worker.finish_capture(block, batch, predicted, writes, found)}


def redraw(worker: EcladWorker, block: int) -> Record:
    """Sample a captured block's LADs again. Which pixels are drawn depends on the whole list."""
    pixels = worker.pixels(block)
    if not len(positions := _block_sample_positions(worker, block, pixels)):
        return {"sample": np.empty((0, worker.plan.n_channels), worker.plan.dtype)}
    sample = worker.engine.sample(worker.activations(block, pixels), positions)
    return worker.device.fetch({"sample": sample})


def _descriptor_writes(worker: EcladWorker, described: Described, rows: slice) -> list[Write]:
    """List what the store is to get of a block's LADs and gradients, still on the device."""
    if not worker.plan.stores_lads:
        return []
    chunks = []
    for position, layer in enumerate(worker.plan.layers):
        name = layer_array_name("lads", layer.name)
        lads = [described.activations[position]]
        chunks.append(Write(name, lads, (rows,), evict=not worker.reads_lads))
        for k, gradients in enumerate(zip(*described.gradients, strict=True)):
            pieces = [batch[position][:, None, ...] for batch in gradients]
            name = layer_array_name("gradients", layer.name)
            chunks.append(Write(name, pieces, (rows, slice(k, k + 1)), evict=True))
    return chunks


def _block_sample_positions(worker: EcladWorker, block: int, pixels: torch.Tensor) -> np.ndarray:
    """Return the block's part of the sample, as (image in the block, y, x) rows."""
    plan, rows = worker.plan, worker.plan.rows(block)
    part = plan.indices_in_block(block, worker.sample_positions[:, 0])
    positions = worker.sample_positions[part] - [rows.start, 0, 0]
    if plan.settings.focus:
        # Half of the sample moves: the even rows, counted over the whole run.
        _move_to_evidence(worker, positions[part.start % 2 :: 2], pixels, rows)
    return positions


def _move_to_evidence(
    worker: EcladWorker, positions: np.ndarray, pixels: torch.Tensor, rows: slice
) -> None:
    """Draw the y and x of these (image, y, x) rows again, in place, where the evidence is."""
    images = np.unique(positions[:, 0])
    if not len(images):
        return
    groups = worker.images.groups(rows)[images] if worker.plan.task.has_one_label else None
    weights = focus.evidence_weights(worker.plan.layers)
    maps = worker.engine.margin_maps(pixels[images], groups, weights)
    for image, evidence in zip(images, maps, strict=True):
        here = positions[:, 0] == image
        rng = random_generator(worker.plan.settings.seed, Stream.FOCUS_PIXELS, rows.start + image)
        positions[here, 1:] = focus.draw_pixels(evidence, here.sum(), rng)


def lloyd_pass(
    worker: EcladWorker, block: int, number: int, concepts: Concepts, earlier: Concepts | None
) -> Record:
    """Assign every pixel, sum the LADs per concept, and count the labels that have moved."""
    engine = worker.engine
    activations = worker.activations(block)
    labels = engine.assign(activations, concepts)
    wanted = engine.lad_sums(activations, labels)
    if earlier is not None:
        kept = worker.cache.take(("labels", block, number - 1))
        before = kept[0] if kept else engine.assign(activations, earlier)
        wanted["moved"] = engine.count_moved(labels, before)
    worker.cache.offer(("labels", block, number), [labels])
    found = worker.device.fetch(wanted)
    moved = np.sum(found.get("moved", 0))
    return {"sums": found["sums"], "counts": found["counts"].sum(axis=0), "moved": moved}


def minibatch_steps(
    worker: EcladWorker, images: Sequence[int], concepts: Concepts, seen: np.ndarray
) -> Record:
    """Run the mini-batch updates of the paper's Algorithm 1 on these images, two at a time."""
    centroids = concepts.centroids
    for start in range(0, len(images), IMAGES_PER_MINIBATCH):
        activations = activations_of(worker, images[start : start + IMAGES_PER_MINIBATCH])
        labels = worker.engine.assign(activations, Concepts(centroids, concepts.scale))
        found = worker.device.fetch(worker.engine.lad_sums(activations, labels))
        centroids, seen = minibatch_step(
            centroids, seen, found["sums"], found["counts"].sum(axis=0)
        )
    return {"centroids": centroids, "seen": seen}


def activations_of(worker: EcladWorker, images: Sequence[int]) -> list[Array]:
    """Return the activations of some images, which may lie in different blocks."""
    places = [divmod(image, worker.plan.block_size) for image in images]
    picked = []
    for block, group in groupby(places, key=lambda place: place[0]):
        if worker.reads_lads:
            layers = worker.activations(block)
        elif (cached := worker.cache.get(("activations", block))) is not None:
            layers = cached
        else:
            pixels = worker.read_again(images)
            return worker.engine.describe(pixels).activations
        with worker.device.computing():
            xp = namespace(layers[0])
            # The rows are copied, so that each block can be freed.
            picked += [[xp.asarray(a[row, ...], copy=True) for a in layers] for _, row in group]
    with worker.device.computing():
        return [xp.stack(rows) for rows in zip(*picked, strict=True)]


def score(worker: EcladWorker, block: int, concepts: Concepts) -> Record:
    """Write a block's labels, areas and sums of sensitivities, and total them by class."""
    plan, engine, rows = worker.plan, worker.engine, worker.plan.rows(block)
    pixels = worker.pixels(block) if plan.scoring == "forward" else None
    if plan.scoring == "backward":
        activations, maps = _activations_and_sensitivities(worker, block)
    else:
        activations, maps = worker.activations(block, pixels), None
    labels = engine.assign(activations, concepts)
    scores = engine.score(labels, pixels, activations, maps)
    found = worker.device.fetch({"labels": labels, **scores})
    sums, counts = plan.task.by_class(require_finite_gradients(found["sums"])), found["counts"]
    results = {"labels": found["labels"], "pixel_count": counts, "sensitivity_sum": sums}
    worker.write(worker.block_writes(block, results))
    totals = class_totals(sums, counts, worker.groups[rows].toarray() > 0)
    return totals._asdict() | {"all_pixels": counts.sum(axis=0)}


def _activations_and_sensitivities(
    worker: EcladWorker, block: int
) -> tuple[Sequence[Array], Array]:
    """Return a block's activations and sensitivity maps, from the cheapest place that has them."""
    if (cached := worker.cache.take(("sensitivities", block))) is not None:
        return worker.activations(block), cached[0]
    if (name := f"{SENSITIVITY_STAGE}/{block}") in worker.journal:
        (maps,) = worker.engine.upload([worker.journal.load(name)["maps"]])
        return worker.activations(block), maps
    if worker.reads_gradients:  # The worker that had the maps in its cache is gone.
        activations = worker.activations(block)
        gradients = (worker.stored("gradients", block, k) for k in range(worker.plan.n_targets))
        return activations, worker.engine.sensitivities(activations, list(gradients))
    described = worker.engine.describe(worker.pixels(block), differentiate=True)
    return described.activations, described.sensitivities
