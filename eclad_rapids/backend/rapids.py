"""Every call into cuML and cuCIM. Importing them is slow, so it waits until they are needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from eclad_rapids.backend.arrays import Array


def has_cuml() -> bool:
    return find_spec("cuml") is not None


def has_cuml_dask() -> bool:
    return has_cuml() and all(find_spec(name) for name in ("raft_dask", "dask_cudf"))


def can_drive_cuml_dask() -> bool:
    """Say whether this process can be the client of a cuml.dask fit.

    cuml.dask brings the fitted model to the client, which therefore needs a GPU too.
    """
    return has_cuml_dask() and import_module("cupy").is_available()


@contextmanager
def _allocator_kept() -> Iterator[None]:
    """Restore CuPy's allocator on exit. Importing cuML sets an unpooled one for the process."""
    import cupy

    allocator = cupy.cuda.get_allocator()
    try:
        yield
    finally:
        cupy.cuda.set_allocator(allocator)


def import_cuml(*, distributed: bool = False) -> None:
    """Import cuML, and keep CuPy's allocator as it was.

    Call this outside `Device.computing`, in which CuPy refuses to have its allocator set.
    """
    with _allocator_kept():
        import cuml.cluster

        if distributed:
            import cuml.dask.cluster  # noqa: F401


def _kmeans_options(start: np.ndarray, tolerance: float, max_steps: int) -> dict[str, Any]:
    # cuML's tolerance is absolute, and may not be zero.
    return {
        "n_clusters": len(start),
        "init": start,
        "n_init": 1,
        "tol": max(tolerance, 1e-30),
        "max_iter": max_steps,
        "random_state": 0,
    }


def cuml_kmeans(
    points: Array, start: np.ndarray, tolerance: float, max_steps: int
) -> tuple[Array, int]:
    """Fit cuML's k-means from `start`, and return the centroids and the number of steps taken."""
    from cuml.cluster import KMeans

    model = KMeans(output_type="cupy", **_kmeans_options(start, tolerance, max_steps)).fit(points)
    return model.cluster_centers_, int(model.n_iter_)


def cuml_dask_kmeans(
    client: Any, points: Any, start: np.ndarray, tolerance: float, max_steps: int
) -> tuple[np.ndarray, int]:
    """Do what `cuml_kmeans` does, for a dask array of CuPy parts, each with all the features."""
    import_cuml(distributed=True)
    import cupy
    from cuml.dask.cluster import KMeans

    with client.as_current():
        model = KMeans(client=client, **_kmeans_options(start, tolerance, max_steps))
        model.fit(points)
        return cupy.asnumpy(model.cluster_centers_), int(model.n_iter_)


def distance_library() -> str:
    return "cucim" if find_spec("cucim") else "cupy"


def distance_transform(image: Array) -> Array:
    """Return the distance from each pixel of a 2-D CuPy array to the nearest zero, in float32."""
    if distance_library() == "cucim":
        from cucim.core.operations.morphology import distance_transform_edt
    else:
        from cupyx.scipy.ndimage import distance_transform_edt

    return distance_transform_edt(image, float64_distances=False)


def label_parts(image: Array) -> Array:
    """Number the parts of a boolean 2-D CuPy array that are connected by edges, from 1."""
    if distance_library() == "cucim":
        from cucim.skimage.measure import label

        return label(image, connectivity=1)
    from cupyx.scipy import ndimage

    return ndimage.label(image)[0]


def empty_like(points: np.ndarray) -> Array:
    """Return a CuPy array with no elements, which tells dask what kind of array its parts are."""
    import cupy

    return cupy.empty((0, 0), points.dtype)
