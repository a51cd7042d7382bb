"""How far RI depends on the images at hand, and the concepts on the seed."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from eclad_rapids._files import scratch_folder
from eclad_rapids._progress import quiet, track
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.audits.session import AuditSession
from eclad_rapids.errors import InputError
from eclad_rapids.execution.pools import Pool, Task
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.lads import importance
from eclad_rapids.methods.extract import complete_run
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.output import Output
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.group import Store

_RESAMPLES = 500
_MIN_GROUPS = 5


def resampling_units(run: StoredRun, column: str | None) -> np.ndarray:
    """Return each image's bootstrap unit. Images with the same number are drawn together."""
    if column is None:
        return np.arange(run.plan.n_images)
    units, groups = pd.factorize(run.manifest_column(column, "--group"))
    if "" in groups or len(groups) < _MIN_GROUPS:
        problem = "has empty cells" if "" in groups else f"has only {len(groups)} values"
        raise InputError(
            f"The column {column} {problem}. --group needs one that puts every image into one of "
            f"at least {_MIN_GROUPS} groups."
        )
    return units


def importance_intervals(session: AuditSession, units: np.ndarray) -> np.ndarray:
    """Return the 95% interval of |RI|, of shape (2, concept).

    It is NaN for a method whose importance is no sum over the images.
    """
    run = session.run
    if not run.plan.task.has_answers:
        return np.full((2, run.n_concepts), np.nan)
    if run.traits.has_sensitivities:
        totals = zip(*_summed(session, _sensitivity_totals, units), strict=True)
        resampled = np.array([_relative_importance(*drawn) for drawn in totals])
    elif run.traits.has_evidence_maps and run.n_concepts:
        held, images = _summed(session, _share_totals, units)
        resampled = importance.importance_from_shares(importance.mean_or_zero(held, images))
    else:
        return np.full((2, run.n_concepts), np.nan)
    return np.quantile(np.abs(resampled), [0.025, 0.975], axis=0)


def _summed(session: AuditSession, task: Task, units: np.ndarray) -> np.ndarray:
    """Add up a task's totals over all blocks. They can be large, so a task takes many blocks."""
    n_tasks = min(session.workers.window, session.run.plan.n_blocks)
    parts = session.workers.map(task, range(n_tasks), n_tasks, units)
    return reduce(np.add, track(parts, "Resampling", n_tasks))


def _bootstrap_weights(
    run: StoredRun, first: int, step: int, units: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the rows of every `step`th block, with their (resample, image) weights.

    The Poisson bootstrap draws each unit's weight on its own, so the store can be read block by
    block.
    """
    plan = run.plan
    for rows in map(plan.rows, range(first, plan.n_blocks, step)):
        draws = (
            random_generator(plan.settings.seed, Stream.IMPORTANCE_BOOTSTRAP, unit)
            for unit in units[rows]
        )
        yield rows, np.column_stack([rng.poisson(size=_RESAMPLES) for rng in draws]).astype(float)


def _share_totals(worker: ExperimentWorker, first: int, step: int, units: np.ndarray) -> np.ndarray:
    """Return each concept's evidence and its class's images, as (2, resample, concept)."""
    run, store = worker.run, worker.store
    concept_classes = store.read("concept_class")
    held, by_class = (
        np.zeros((run.n_concepts, _RESAMPLES)),
        np.zeros((run.plan.n_classes, _RESAMPLES)),
    )
    for rows, weights in _bootstrap_weights(run, first, step, units):
        concepts, shares = store.read("regions/concept", rows), store.read("regions/share", rows)
        classes = store.read("evidence_class", rows).reshape(len(shares), -1)
        _add_weighted(held, concepts, shares, weights)
        _add_weighted(by_class, classes, np.ones(classes.shape), weights)
    return np.stack([held.T, by_class[concept_classes].T])


def _add_weighted(
    totals: np.ndarray, owners: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> None:
    """Add (image, entry) values to their owners' (owner, resample) totals. −1 is no owner."""
    image, entry = np.nonzero(owners >= 0)
    present, row = np.unique(owners[image, entry], return_inverse=True)
    table = sparse.csr_array((values[image, entry], (row, image)), (len(present), len(owners)))
    totals[present] += table @ weights.T


def _sensitivity_totals(
    worker: ExperimentWorker, first: int, step: int, units: np.ndarray
) -> np.ndarray:
    """Return what `_relative_importance` takes, as (4, resample, concept, class)."""
    run, store, groups = worker.run, worker.store, worker.run.answers.compared_groups()
    shape = (4, _RESAMPLES, run.n_concepts, run.plan.n_classes)
    pixels, own, everywhere, all_pixels = totals = np.zeros(shape)
    for rows, weights in _bootstrap_weights(run, first, step, units):
        sums, counts = store.read("sensitivity_sum", rows), store.read("pixel_count", rows)
        everywhere += np.tensordot(weights, sums, 1)
        all_pixels[..., 0] += weights @ counts
        in_block = groups[rows].toarray() > 0
        for k in np.flatnonzero(in_block.any(axis=0)):
            members = in_block[:, k]
            pixels[..., k] += weights[:, members] @ counts[members]
            own[..., k] += weights[:, members] @ sums[members, :, k]
    return totals


def _relative_importance(
    pixels: np.ndarray, own: np.ndarray, everywhere: np.ndarray, all_pixels: np.ndarray
) -> np.ndarray:
    """Return ECLAD's RI from one resample's (concept, class) totals."""
    rivals = own * np.nan  # CS does not read these.
    drawn = importance.ClassTotals(
        pixels=pixels, own=own, rivals=rivals, elsewhere=everywhere - own
    )
    return importance.relative_importance(
        importance.contrastive_sensitivity(drawn, all_pixels[:, 0])
    )


def stability(
    run: StoredRun,
    inputs: Inputs,
    positions: np.ndarray,
    seeds: int,
    pool: Pool,
    batch_size: int | None,
) -> np.ndarray:
    """Return each concept's mean IoU with its best match under other seeds.

    Concepts are extracted again from the audited images, once for each seed.
    """
    plan = run.plan
    best_ious = []
    store_path = run.path.resolve()
    # Work beside the store, where the workers can write. The audit's lock keeps others out.
    with scratch_folder(store_path.with_name(f".seeds-{store_path.name}")) as folder:
        for step in track(range(1, seeds + 1), "Other seeds", seeds):
            settings = replace(
                plan.settings,
                seed=plan.settings.seed + step,
                descriptors="recompute",
                jpeg_decoder="host",
            )
            reseeded = replace(plan, settings=settings, n_images=len(positions))
            path = Path(folder, str(step))
            with quiet():
                fresh = replace(inputs, module=copy.deepcopy(inputs.module))
                complete_run(Output(path), reseeded, fresh, pool, batch_size)
            shared = _shared_pixels(run, positions, Store(path))
            union = shared.sum(axis=1, keepdims=True) + shared.sum(axis=0) - shared
            best = (shared / union.clip(1))[:-1, :-1].max(axis=1, initial=0)
            best_ious.append(np.where(shared[:-1].any(axis=1), best, np.nan))
    return np.mean(best_ious, axis=0)


def _shared_pixels(run: StoredRun, positions: np.ndarray, other: Store) -> np.ndarray:
    """Count the pixels that each of the run's concepts (rows) shares with each of `other`'s.

    One more row and one more column count the pixels that have no concept.
    """
    plan, n, m = run.plan, run.n_concepts, other.array("relative_importance").shape[0]
    shared = np.zeros((n + 1) * (m + 1), np.int64)
    for block in plan.blocks_holding(positions):
        part = plan.indices_in_block(block, positions)
        ours = run.rows_of("labels", positions[part]).astype(np.int64)
        theirs = other.read("labels", slice(part.start, part.stop))
        cells = (m + 1) * ours.clip(max=n) + theirs.clip(max=m)
        shared += np.bincount(cells.ravel(), minlength=len(shared))
    return shared.reshape(n + 1, m + 1)
