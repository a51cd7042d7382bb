"""The first centroids: k-means on the sample of LADs, by the best library at hand."""

from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from eclad_rapids.backend import rapids
from eclad_rapids.backend.arrays import Array
from eclad_rapids.clustering import kmeans
from eclad_rapids.clustering.kmeans import Frame
from eclad_rapids.clustering.sample import sample_size
from eclad_rapids.execution.journal import Record
from eclad_rapids.execution.pools import Pool, Session
from eclad_rapids.methods.eclad.focus import layer_shares
from eclad_rapids.methods.eclad.worker import Worker
from eclad_rapids.methods.plan import Plan

if TYPE_CHECKING:
    from eclad_rapids.execution.cluster import DaskSession


def fit_sample(session: Session, pool: Pool, plan: Plan) -> Record:
    """Gives `centroids`, the channels' `scale`, and the `backend` that ran."""
    if plan.settings.clusterer == "minibatch":
        backend = "seeding only"
    else:
        backend = session.call(_backend, pool.size > 1 and rapids.can_drive_cuml_dask())
    frame, centroids = session.call(_fit_on_one_device, backend)
    if backend == "cuml.dask":
        centroids = _refine_across_gpus(cast("DaskSession", session), plan, frame, centroids)
    return {"centroids": frame.leave(centroids), "scale": frame.scale, "backend": backend}


def _backend(worker: Worker, may_spread: bool) -> str:
    backend = kmeans.backend_for(worker.device.kind)
    spread = backend == "cuml" and may_spread and rapids.has_cuml_dask()
    return "cuml.dask" if spread else backend


def _sample(worker: Worker) -> np.ndarray:
    return np.concatenate([record["sample"] for record in worker.captured()])


def _fit_on_one_device(worker: Worker, backend: str) -> tuple[Frame, np.ndarray]:
    """Seed the centroids, and refine them unless another step will."""
    settings, layers, device = worker.plan.settings, worker.plan.layers, worker.device
    channels = [layer.channels for layer in layers]
    shares = list(zip(channels, layer_shares(layers), strict=True)) if settings.focus else []
    if backend == "cuml":
        rapids.import_cuml()
        torch.cuda.empty_cache()  # cuML cannot draw on the pool.
    with device.computing():
        points = device.from_host(_sample(worker))
        frame = Frame.adopt(points, device, standardize=settings.standardize, shares=shares)
        frame = frame.on_sphere(points) if settings.focus else frame
        seeds = kmeans.seed_centroids(points, settings.n_concepts, settings.seed, frame.rounding)
        centroids = device.to_host(seeds)
        if backend not in ("cuml.dask", "seeding only"):
            centroids = kmeans.refine(points, centroids, frame.tolerance, device, backend)
    return frame, centroids


def _sample_rows(worker: Worker, rows: slice, frame: Frame) -> Array:
    rapids.import_cuml(distributed=True)
    torch.cuda.empty_cache()
    with worker.device.computing():
        return worker.device.from_host(frame.enter(_sample(worker)[rows]))


def _refine_across_gpus(
    session: "DaskSession", plan: Plan, frame: Frame, start: np.ndarray
) -> np.ndarray:
    shape = (sample_size(plan.n_images, plan.settings.n_concepts), plan.n_channels)
    points = session.spread_rows(shape, rapids.empty_like(start), _sample_rows, frame)
    return rapids.cuml_dask_kmeans(session.client, points, start, frame.tolerance, kmeans.MAX_STEPS)
