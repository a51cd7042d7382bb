"""Filling a concept with its image's mean colour, against the same at a random place."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import stats

from eclad_rapids._random import Stream, random_generator
from eclad_rapids.audits.session import Arrays, AuditSession, Measured
from eclad_rapids.audits.worker import AuditWorker
from eclad_rapids.runs.regions import masks_of
from eclad_rapids.runs.summary import is_present

_CONCEPTS_TO_REMOVE = 10  # the most important ones


def check_removal(session: AuditSession) -> Measured:
    """Measure the effect of removing each top concept, and its rank correlation with RI."""
    run, audited = session.run, session.audited
    concepts = run.summary.ranking[:_CONCEPTS_TO_REMOVE]
    if not len(concepts):
        return removal_not_measured(0)
    parts = session.by_block("Removing concepts", _remove_concepts, audited, audited, concepts)
    results = np.abs(np.concatenate(parts))
    seen = ~np.isnan(results).all(axis=(0, 2))
    means = np.full((3, run.n_concepts), np.nan)
    means[:, concepts[seen]] = np.nanmean(results[:, seen], axis=0).T
    removal, random, area = means
    # RI is a mean over pixels, so it is compared with the effect per pixel.
    importance = abs(run.summary.importance)[concepts[seen]]
    effect = (removal / area)[concepts[seen]]
    is_defined = seen.sum() > 2 and np.ptp(importance) > 0 and np.ptp(effect) > 0
    agreement = float(stats.spearmanr(importance, effect).statistic) if is_defined else None
    return _measured(removal, random, agreement)


def removal_not_measured(n_concepts: int) -> Measured:
    return _measured(np.full(n_concepts, np.nan), np.full(n_concepts, np.nan), None)


def _measured(removal: np.ndarray, random: np.ndarray, agreement: float | None) -> Measured:
    arrays: Arrays = {"removal": (removal, ("concept",)), "random_removal": (random, ("concept",))}
    return Measured({"agreement": agreement}, arrays)


def _remove_concepts(
    worker: AuditWorker, block: int, positions: np.ndarray, concepts: Sequence[int]
) -> np.ndarray:
    """Measure what removing each concept does in a block's audited images.

    The result has shape (image, concept, 3), and is NaN where the concept is absent. It holds the
    fall in the true class's log-odds when the concept is filled with the image's mean colour, the
    same for its shape moved at random, and its share of the image. Where an image can have several
    classes, the log-odds are those of the concept's class, in the images that are given it.
    """
    plan = worker.plan
    tested = np.array([worker.run.summary.class_to_test(concept) for concept in concepts])
    chosen = worker.in_block(block, positions)
    pixels, labels = worker.pixels(chosen), worker.regions(chosen)
    results = np.full((len(chosen), len(concepts), 3), np.nan)
    for index, image, concept_map, result in zip(chosen, pixels, labels, results, strict=True):
        masks = masks_of(concept_map, concepts)
        present = is_present(masks.sum(axis=(1, 2)), plan)
        if not plan.task.is_exclusive:
            present &= worker.given[[index]].toarray()[0, tested] > 0
        elif (own := worker.images.classes[index]) < 0:
            continue
        if not present.any():
            continue
        rng = random_generator(plan.settings.seed, Stream.RANDOM_REMOVAL, index)
        moved = [np.roll(mask, rng.integers(mask.shape), (0, 1)) for mask in masks[present]]
        regions = np.stack([np.zeros_like(masks[0]), *masks[present], *moved])
        colour = image.float().mean(dim=(0, 1))
        filled = torch.where(torch.from_numpy(regions)[..., None], colour, image)
        if plan.task.is_exclusive:
            (odds,) = worker.engine.odds(filled[None], np.take(plan.class_outputs, [own]))
            result[present, :2] = (odds[0] - odds[1:]).reshape(2, -1).T
        else:
            rows = [(0, 1 + i, 1 + len(moved) + i) for i in range(len(moved))]
            outputs = np.take(plan.class_outputs, tested[present])
            odds = worker.engine.odds(filled[torch.tensor(rows)], outputs)
            result[present, :2] = odds[:, :1] - odds[:, 1:]
        result[present, 2] = masks[present].mean(axis=(1, 2))
    return results
