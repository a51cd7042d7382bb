"""How far RI depends on the images at hand, and the concepts on the seed."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from eclad_rapids._files import scratch_folder
from eclad_rapids._progress import quiet, track
from eclad_rapids._random import Stream, random_generator
from eclad_rapids.errors import InputError
from eclad_rapids.execution.pools import Pool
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


def importance_intervals(run: StoredRun, units: np.ndarray) -> np.ndarray:
    """Return the 95% interval of |RI|, of shape (2, concept).

    The Poisson bootstrap draws each unit's weight on its own, so the store can be read block by
    block.
    """
    plan, store = run.plan, run.store
    groups = run.groups()
    totals = np.zeros((3, _RESAMPLES, run.n_concepts, plan.n_classes))
    pixels, own, everywhere = totals
    for block in track(range(plan.n_blocks), "Resampling", plan.n_blocks):
        rows = plan.rows(block)
        sums, counts = store.read("sensitivity_sum", rows), store.read("pixel_count", rows)
        draws = (
            random_generator(plan.settings.seed, Stream.IMPORTANCE_BOOTSTRAP, unit)
            for unit in units[rows]
        )
        weights = np.column_stack([rng.poisson(size=_RESAMPLES) for rng in draws]).astype(float)
        everywhere += np.tensordot(weights, sums, 1)
        in_block = groups[rows].toarray() > 0
        for k in np.flatnonzero(in_block.any(axis=0)):
            members = in_block[:, k]
            pixels[..., k] += weights[:, members] @ counts[members]
            own[..., k] += weights[:, members] @ sums[members, :, k]
    resampled = []
    for drawn_pixels, drawn_own, drawn_everywhere in zip(pixels, own, everywhere, strict=True):
        drawn = importance.ClassTotals(
            pixels=drawn_pixels,
            own=drawn_own,
            rivals=drawn_own * np.nan,  # CS does not read these.
            elsewhere=drawn_everywhere - drawn_own,
        )
        resampled.append(importance.relative_importance(importance.contrastive_sensitivity(drawn)))
    return np.quantile(np.abs(resampled), [0.025, 0.975], axis=0)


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
            best_ious.append(
                np.where(shared.any(axis=1), (shared / union.clip(1)).max(axis=1), np.nan)
            )
    return np.mean(best_ious, axis=0)


def _shared_pixels(run: StoredRun, positions: np.ndarray, other: Store) -> np.ndarray:
    """Count the pixels that each of the run's concepts (rows) shares with each of `other`'s."""
    plan, n = run.plan, run.n_concepts
    shared = np.zeros(n * n, np.int64)
    for block in plan.blocks_holding(positions):
        rows, part = plan.rows(block), plan.indices_in_block(block, positions)
        chosen = slice(part.start, part.stop)
        ours = run.store.read("labels", rows)[positions[chosen] - rows.start].astype(np.int64)
        shared += np.bincount((n * ours + other.read("labels", chosen)).ravel(), minlength=n * n)
    return shared.reshape(n, n)
