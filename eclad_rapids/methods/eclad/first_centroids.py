"""The first centroids: k-means on the sample of LADs, by the best library at hand."""

from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from eclad_rapids._fallbacks import report_fallback
from eclad_rapids.backend import rapids
from eclad_rapids.backend.arrays import Array
from eclad_rapids.clustering import kmeans
from eclad_rapids.clustering.kmeans import Frame
from eclad_rapids.clustering.sample import sample_size
from eclad_rapids.errors import EcladError, first_line
from eclad_rapids.execution.journal import Journal, Record
from eclad_rapids.execution.pools import BlockRunner, Pool
from eclad_rapids.methods.eclad.focus import layer_shares
from eclad_rapids.methods.eclad.worker import EcladWorker
from eclad_rapids.pipeline.plan import Plan

if TYPE_CHECKING:
    from eclad_rapids.execution.dask_session import DaskSession

_CUML_DASK_SECONDS = 180  # The fit takes seconds, but importing cuML on every worker is slow.
_TRIED_CUML_DASK = "tried-cuml-dask"


def fit_sample(runner: BlockRunner, pool: Pool, plan: Plan) -> Record:
    """Cluster the sample. Return the `centroids`, the channels' `scale` and the `backend` used."""
    fitted = None
    if plan.settings.clusterer != "minibatch" and _has_several_gpus(pool):
        fitted = _try_across_gpus(cast("DaskSession", runner.session), runner.journal, plan)
    return fitted or runner.session.call(_fit_on_one_device)


def _has_several_gpus(pool: Pool) -> bool:
    return pool.device == "cuda" and pool.size > 1


def _sample(worker: EcladWorker) -> np.ndarray:
    return np.concatenate([record["sample"] for record in worker.capture_records()])


def _seeded(worker: EcladWorker) -> tuple[Array, Frame, np.ndarray]:
    """Return the sample in its frame, that frame, and the seeds. The caller holds the device."""
    settings, layers, device = worker.plan.settings, worker.plan.layers, worker.device
    channels = [layer.channels for layer in layers]
    shares = list(zip(channels, layer_shares(layers), strict=True)) if settings.focus else []
    points = device.from_host(_sample(worker))
    frame = Frame.adopt(points, device, standardize=settings.standardize, shares=shares)
    if settings.focus:
        frame = frame.on_sphere(points)
    seeds = kmeans.seed_centroids(points, settings.n_concepts, settings.seed, frame.rounding)
    return points, frame, device.to_host(seeds)


def _fitted(frame: Frame, centroids: np.ndarray, backend: str) -> Record:
    """Build the record that `fit_sample` returns, from centroids that are still in the frame."""
    return {"centroids": frame.leave(centroids), "scale": frame.scale, "backend": backend}


def _fit_on_one_device(worker: EcladWorker) -> Record:
    """Seed the centroids, and refine them by the best library, unless mini-batches will."""
    device, backend = worker.device, kmeans.backend_for(worker.device.kind)
    points, frame, seeds = worker.batching.retrying(lambda: _seeded(worker))
    if worker.plan.settings.clusterer == "minibatch":
        return _fitted(frame, seeds, "seeding only")
    refine = partial(kmeans.refine, points, seeds, frame.tolerance, device)
    cause = "cuML is not installed" if device.kind == "cuda" else None
    if backend == "cuml":
        try:
            rapids.import_cuml()
            torch.cuda.empty_cache()  # cuML cannot draw on PyTorch's pool.
            with device.computing():
                return _fitted(frame, refine(backend), backend)
        except Exception as error:  # RAPIDS has many error types, and none need end the run.
            cause, backend = f"cuML failed ({first_line(error)})", "built-in"
    if cause:
        report_fallback("library", f"{cause}, so the built-in k-means clustered the sample.")
    return _fitted(frame, worker.batching.retrying(partial(refine, backend)), backend)


def _try_across_gpus(session: "DaskSession", journal: Journal, plan: Plan) -> Record | None:
    """Fit with `cuml.dask`, or report why not and return None."""
    if _TRIED_CUML_DASK in journal:
        cause = "did not finish in an earlier attempt"
    elif not (rapids.can_drive_cuml_dask() and session.call(_has_cuml_dask)):
        cause = "is not installed everywhere, or this process has no GPU"
    else:
        frame, seeds = session.call(_frame_and_seeds)
        # If the job is killed while this hangs, the next attempt must not hang here too.
        journal.save(_TRIED_CUML_DASK, {})
        work = partial(_refine_across_gpus, session, plan, frame, seeds)
        try:
            centroids, steps = session.collectively(work, _CUML_DASK_SECONDS)
        except EcladError:
            raise
        except Exception as error:
            cause = f"failed ({first_line(error)})"
        else:
            return session.call(_finish, frame, centroids, steps)
    report_fallback("library", f"cuml.dask {cause}, so one GPU clustered the sample.")
    return None


def _has_cuml_dask(_worker: EcladWorker) -> bool:
    return rapids.has_cuml_dask()


def _frame_and_seeds(worker: EcladWorker) -> tuple[Frame, np.ndarray]:
    return worker.batching.retrying(lambda: _seeded(worker))[1:]


def _sample_rows(worker: EcladWorker, rows: slice, frame: Frame) -> Array:
    """Put one GPU's rows of the sample on it, in the frame, for `cuml.dask` to read."""
    rapids.import_cuml(distributed=True)
    torch.cuda.empty_cache()
    return worker.engine.upload([frame.enter(_sample(worker)[rows])])[0]


def _refine_across_gpus(
    session: "DaskSession", plan: Plan, frame: Frame, start: np.ndarray
) -> tuple[np.ndarray, int]:
    """Run `cuml.dask` up to one step before its end. Return the centroids and the steps taken."""
    shape = (sample_size(plan.n_images, plan.settings.n_concepts), plan.n_channels)
    points = session.spread_rows(shape, rapids.empty_like(start), _sample_rows, frame)
    fit = partial(rapids.cuml_dask_kmeans, session.client, points, start, frame.tolerance)
    return kmeans.all_but_the_last_step(fit)


def _finish(worker: EcladWorker, frame: Frame, centroids: np.ndarray, steps: int) -> Record:
    """Go on from where `cuml.dask` stopped, with the built-in k-means on one GPU."""
    (points,) = worker.engine.upload([frame.enter(_sample(worker))])
    finish = partial(kmeans.finish, points, centroids, steps, frame.tolerance, worker.device)
    return _fitted(frame, worker.batching.retrying(finish), "cuml.dask")
