"""ACE's work on a device, and its tasks."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch

from eclad_rapids._fallbacks import report_fallback
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import OUT_OF_MEMORY, Device, open_device, slices
from eclad_rapids.errors import InputError
from eclad_rapids.execution.batching import retry_on_out_of_memory
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.journal import Record
from eclad_rapids.methods.ace import clusters, patches
from eclad_rapids.methods.base.engine import (
    BaseEngine,
    Located,
    located_by_masks,
    require_finite_gradients,
)
from eclad_rapids.methods.base.worker import ExtractionWorker
from eclad_rapids.sources.selection import at_most_per_class

DISCOVERY_IMAGES = 20  # per class
PATCH_STAGE = "patches"
_GRADIENT_IMAGES = 200  # per class
_RANDOM_IMAGES = 2000


@dataclass(frozen=True)
class Concepts:
    """Every class's cluster centres, and the class and cluster that each concept is."""

    centres: np.ndarray  # (class, cluster, feature), including the rejected clusters
    classes: np.ndarray  # (concept,)
    clusters: np.ndarray  # (concept,)


class Engine(BaseEngine):
    """ACE's steps for a handful of images, on one device."""

    @retry_on_out_of_memory
    def describe(self, pixels: torch.Tensor, groups: np.ndarray) -> list[np.ndarray]:
        """Return the predictions, the embeddings and the gradients."""
        batches = []
        for rows in slices(len(pixels), self.batching.batch_size):
            forward = self.network.forward(pixels[rows], differentiate=True, groups=groups[rows])
            flat = [layers[0].flatten(1) for layers in (forward.activations, *forward.gradients)]
            batches.append([self.checked_predictions(forward), *(t.cpu().numpy() for t in flat)])
        return [np.concatenate(parts) for parts in zip(*batches, strict=True)]

    @retry_on_out_of_memory
    def embed_patches(self, image: torch.Tensor, segments: np.ndarray) -> np.ndarray:
        """Return the (patch, feature) embeddings of one image's patches."""
        queue = patches.stretched_patches(image.to(self.device.torch), segments)
        embedded = []
        while batch := list(islice(queue, self.batching.batch_size)):
            forward = self.network.forward(torch.stack(batch), differentiate=False)
            embedded.append(forward.activations[0].flatten(1))
        return torch.cat(embedded).cpu().numpy()

    def cut(self, pixels: Sequence[torch.Tensor]) -> list[Record]:
        """Cut each image into patches, and return its `segments` and their `embeddings`."""
        segmented = self.device.threads.map(patches.segment, [image.numpy() for image in pixels])
        return [
            {"segments": segments, "embeddings": self.embed_patches(image, segments)}
            for image, segments in zip(pixels, list(segmented), strict=True)
        ]

    @retry_on_out_of_memory
    def masks(self, cuts: Sequence[Record], concepts: Concepts) -> np.ndarray:
        """Return the (image, concept, y, x) masks of images that `cut` has processed.

        A patch is embedded once, and goes to its nearest cluster in every class.
        """
        centres = torch.as_tensor(concepts.centres, device=self.device.torch)
        masks = []
        for cut in cuts:
            embeddings = torch.as_tensor(cut["embeddings"], device=self.device.torch)
            _, nearest = clusters.nearest(embeddings[None], centres)
            members = nearest[concepts.classes] == concepts.clusters[:, None]
            masks.append(patches.masks_from(cut["segments"], members))
        return np.stack(masks)

    def locate(self, pixels: torch.Tensor, concepts: Concepts) -> Located:
        predicted = self.predict(pixels)
        masks = self.masks(self.cut(list(pixels)), concepts)
        return located_by_masks([predicted], masks)


class AceWorker(ExtractionWorker):
    """A worker with ACE's engine and three draws of the images.

    `discovery` images are cut into the patches to cluster, `scored` ones give TCAV its gradients,
    and `random` ones are the counterexamples.
    """

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.engine = Engine(self.load_model(), self.plan, self.batching)
        classes, seed = self.images.classes, self.plan.settings.seed
        self.discovery = np.array(at_most_per_class(classes, DISCOVERY_IMAGES, seed))
        self.scored = np.array(at_most_per_class(classes, _GRADIENT_IMAGES, seed))
        rng = random_generator(seed, Stream.ACE_RANDOM_IMAGES)
        self.random = rng.permutation(len(classes))[:_RANDOM_IMAGES]

    @cached_property
    def tcav_inputs(self) -> Mapping[str, np.ndarray]:
        """The `random` images' embeddings and the scored images' `gradients`, from all blocks."""
        records = self.capture_records()
        return {
            name: np.concatenate([r[name] for r in records]) for name in ("random", "gradients")
        }

    def recorded_cut(self, image: int) -> Record | None:
        """Load a discovery image's patches from the journal. Return None for any other image."""
        position = int(np.searchsorted(self.discovery, image))
        is_known = position < len(self.discovery) and self.discovery[position] == image
        return self.journal.load(f"{PATCH_STAGE}/{position}") if is_known else None


def capture(worker: AceWorker, block: int) -> Record:
    """Run the network on a block, and record the embeddings and gradients that TCAV needs."""
    batch = worker.first_decode(block)
    predicted, drawn = _describe(worker, block, batch.pixels)
    return {**worker.finish_capture(block, batch, predicted), **drawn}


def redraw(worker: AceWorker, block: int) -> Record:
    """Record a captured block's part of the draws again, since they depend on the whole list."""
    return _describe(worker, block, worker.pixels(block))[1]


def _describe(worker: AceWorker, block: int, pixels: torch.Tensor) -> tuple[np.ndarray, Record]:
    """Return a block's predictions, and its part of the random and the scored images."""
    images, groups = worker.indices(block), worker.images.groups(worker.plan.rows(block))
    predicted, embeddings, gradients = worker.engine.describe(pixels, groups)
    return predicted, {
        "random": embeddings[np.isin(images, worker.random)],
        "gradients": require_finite_gradients(gradients[np.isin(images, worker.scored)]),
    }


def cut_discovery_image(worker: AceWorker, position: int) -> Record:
    pixels = worker.read_again([int(worker.discovery[position])])
    return worker.engine.cut(list(pixels))[0]


def discover(worker: AceWorker, class_position: int) -> Record:
    """Cluster one class's patches, and score the clusters."""
    try:
        return _discover_on(worker.device, worker, class_position)
    except OUT_OF_MEMORY:
        pass  # Leaving the handler frees what the traceback holds.
    # All of a class's patches are needed at once, so there is no batch to halve.
    report_fallback("memory", "Out of memory: the CPU clustered and tested ACE's patches")
    with closing(open_device("cpu")) as cpu:
        return _discover_on(cpu, worker, class_position)


def _discover_on(device: Device, worker: AceWorker, class_position: int) -> Record:
    settings, classes = worker.plan.settings, worker.images.classes
    positions = np.flatnonzero(classes[worker.discovery] == class_position)
    embeddings = [worker.journal.load(f"{PATCH_STAGE}/{p}")["embeddings"] for p in positions]
    sources = np.repeat(positions, [len(part) for part in embeddings])
    gradients = worker.tcav_inputs["gradients"][classes[worker.scored] == class_position]
    rng = random_generator(settings.seed, Stream.ACE_CAVS, class_position)
    with device.computing():
        own_patches, random_images, own_gradients = (
            torch.as_tensor(values, device=device.torch)
            for values in (np.concatenate(embeddings), worker.tcav_inputs["random"], gradients)
        )
        try:
            centres = clusters.cluster_centres(
                own_patches, settings.n_concepts, settings.seed, device
            )
        except InputError as error:
            raise InputError(f"In {worker.plan.class_names[class_position]}: {error}") from None
        scores = clusters.score_clusters(
            own_patches, sources, centres, random_images, own_gradients, rng
        )
        return {"centres": centres.cpu().numpy(), **scores}


def locate(worker: AceWorker, block: int, concepts: Concepts) -> Record:
    """Write a block's masks. Only images that the patch stage did not cut are cut here."""
    known = [worker.recorded_cut(image) for image in worker.indices(block)]
    pixels = worker.pixels(block)
    uncut = [image for image, cut in zip(pixels, known, strict=True) if cut is None]
    fresh = iter(worker.engine.cut(uncut))
    cuts = [next(fresh) if cut is None else cut for cut in known]
    masks = worker.engine.masks(cuts, concepts)
    return worker.write_masks(block, masks)
