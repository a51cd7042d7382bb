"""The checks that run the model again: where its evidence lies, and what removal does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.backend.device import slices
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.batching import retry_on_out_of_memory
from eclad_rapids.execution.job import Job
from eclad_rapids.images.masks import MaskFiles
from eclad_rapids.methods.base.worker import RunWorker
from eclad_rapids.methods.eclad.engine import Engine
from eclad_rapids.runs.ground_truth import MaskLegend
from eclad_rapids.runs.summary import is_present

N_PICTURES = 6  # how many images keep their evidence maps, for the report
_DEVIATIONS = 3  # evidence starts this many median absolute deviations above the median


class _AuditEngine(Engine):
    """Extends ECLAD's engine with the forward pass that the removal check needs."""

    @retry_on_out_of_memory
    def log_odds(self, pixels: torch.Tensor, output: int) -> np.ndarray:
        """Return the log-odds of one output against all others.

        Unlike a probability, they do not saturate.
        """
        batches = slices(len(pixels), self.batching.batch_size)
        logits = torch.cat(
            [self.network.forward(pixels[b], differentiate=False).logits for b in batches]
        )
        own = logits[:, output].clone()
        logits[:, output] = -torch.inf
        return (own - logits.logsumexp(dim=1)).cpu().numpy()


class AuditWorker(RunWorker):
    """Runs the model on the audited images.

    The job's images are the audited ones, and its `extra` holds their sorted positions in the run.
    """

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.positions: np.ndarray = job.extra
        self.engine = _AuditEngine(self.load_model(), self.plan, self.batching)

    def read(self, block: int) -> tuple[range, torch.Tensor, np.ndarray]:
        """Return the indices in the job, the pixels and the labels of a block's audited images."""
        rows = self.plan.rows(block)
        chosen = self.plan.indices_in_block(block, self.positions)
        within = self.positions[chosen] - rows.start
        batch = self.images.read_many(chosen, self.device)
        differs = batch.digests != self.store.read("image_digest", rows)[within]
        if changed := [self.images.names[chosen[i]] for i in np.flatnonzero(differs)]:
            raise InputError(f"{some_of(changed)} changed since the run. Give its own --data.")
        return chosen, batch.pixels, self.store.read("labels", rows)[within]


class Evidence(NamedTuple):
    """Holds how much evidence one image has, and how much of it lies outside the masks."""

    place: int  # the image's index in the job
    total: float
    outside: np.ndarray  # per concept
    area_outside: np.ndarray  # per concept, as a share of the image
    maps: tuple[np.ndarray, np.ndarray] | None  # the evidence, and where it may lie


def _above_noise(values: np.ndarray) -> np.ndarray:
    """Return how far each value rises above the noise around the median, or 0.

    A constant level only acts as a bias, and faint noise would add up over a large background.
    """
    above = values.astype(float) - np.median(values)
    return (above - _DEVIATIONS * np.median(abs(above))).clip(0)


def locate_evidence(
    worker: AuditWorker, block: int, masks: MaskFiles, legend: MaskLegend, margin: float
) -> list[Evidence]:
    """Measure the evidence outside the masks in a block's audited images.

    An image whose mask marks no important primitive is left out.
    """
    plan = worker.plan
    chosen, pixels, labels = worker.read(block)
    maps = worker.engine.margin_maps(pixels, worker.images.groups(chosen))
    found = []
    for index, values, concepts in zip(chosen, maps, labels, strict=True):
        primitives = masks.read(index, plan.preprocessing.size, legend.white)
        if (marked := np.isin(primitives, list(legend.important))).any():
            allowed = ndimage.distance_transform_edt(~marked) <= margin
            evidence = _above_noise(values)
            labels_outside = concepts[~allowed]
            n_concepts = worker.run.n_concepts
            outside = np.bincount(labels_outside, evidence[~allowed], n_concepts)
            area = np.bincount(labels_outside, minlength=n_concepts) / plan.n_pixels
            found.append(Evidence(index, evidence.sum(), outside, area, (evidence, allowed)))
    return ranked_keeping_top_maps(found)


def ranked_keeping_top_maps(found: Sequence[Evidence]) -> list[Evidence]:
    """Sort images by their evidence outside, most first. Only the first `N_PICTURES` keep maps."""
    ranked = sorted(found, key=lambda image: -image.outside.sum())
    return ranked[:N_PICTURES] + [image._replace(maps=None) for image in ranked[N_PICTURES:]]


def remove_concepts(worker: AuditWorker, block: int, concepts: Sequence[int]) -> np.ndarray:
    """Measure what removing each concept does in a block's audited images.

    The result has shape (image, concept, 3), and is NaN where the concept is absent. It holds the
    fall in the true class's log-odds when the concept is filled with the image's mean colour, the
    same for its shape moved at random, and its share of the image.
    """
    plan = worker.plan
    chosen, pixels, labels = worker.read(block)
    results = np.full((len(chosen), len(concepts), 3), np.nan)
    for index, image, concept_map, result in zip(chosen, pixels, labels, results, strict=True):
        masks = concept_map == np.array(concepts)[:, None, None]
        present = is_present(masks.sum(axis=(1, 2)), plan)
        rng = random_generator(plan.settings.seed, Stream.RANDOM_REMOVAL, worker.positions[index])
        moved = [np.roll(mask, rng.integers(mask.shape), (0, 1)) for mask in masks[present]]
        regions = np.stack([np.zeros_like(masks[0]), *masks[present], *moved])
        colour = image.float().mean(dim=(0, 1))
        filled = torch.where(torch.from_numpy(regions)[..., None], colour, image)
        odds = worker.engine.log_odds(filled, plan.class_outputs[worker.images.classes[index]])
        result[present, :2] = (odds[0] - odds[1:]).reshape(2, -1).T
        result[present, 2] = masks[present].mean(axis=(1, 2))
    return results
