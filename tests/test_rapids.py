"""Our calls against the real cuML, cuCIM and dask-cuda packages, which import without a GPU.

Real constructors run where they can. Only the computation that needs a device is replaced.
"""

import inspect
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster, Nanny

from eclad_rapids.backend import rapids
from eclad_rapids.clustering import kmeans
from eclad_rapids.execution.cluster import cluster_options
from eclad_rapids.methods.eclad import first_centroids
from tests.helpers import assert_same_result, write_patches
from tests.test_clustering import cuvs_kmeans

pytestmark = pytest.mark.rapids


def host_centres(points, options):
    assert options["tol"] > 0
    assert options["init"].shape == (options["n_clusters"], points.shape[1])
    assert options["init"].dtype == points.dtype
    return cuvs_kmeans(points, options["init"], options["tol"], options["max_iter"])


def test_the_packages_are_the_checked_release():
    import cucim
    import cuml
    import dask_cuda

    assert {module.__version__[:5] for module in (cucim, cuml, dask_cuda)} == {"26.10"}
    assert kmeans.backend_for("cuda") == "cuml"
    assert rapids.has_cuml_dask()


def test_importing_cuml_leaves_cupys_allocator():
    code = (
        "import cupy; from eclad_rapids.backend import rapids; "
        "before = cupy.cuda.get_allocator(); rapids.import_cuml(distributed=True); "
        "print(cupy.cuda.get_allocator() == before)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    assert output.splitlines()[-1] == b"True"


def test_one_gpu(extract, monkeypatch, tmp_path):
    data = write_patches(tmp_path / "patches", per_class=30)
    extract = partial(extract, data=data)
    rapids.import_cuml()
    from cuml.cluster import KMeans

    expected, signature = extract(), inspect.signature(KMeans.fit)

    def fit(model, *args, **kwargs):
        points = signature.bind(model, *args, **kwargs).arguments["X"]
        model._validate_fit_params()
        model.fitted, model.n_iter_ = host_centres(points, model.get_params())
        return model

    assert "cluster_centers_" in KMeans.__doc__
    monkeypatch.setattr(KMeans, "fit", fit)
    monkeypatch.setattr(KMeans, "cluster_centers_", property(lambda m: m.fitted), raising=False)
    monkeypatch.setattr(kmeans, "backend_for", lambda _: "cuml")
    run = extract()
    assert run.attributes["clustering"]["sample_backend"] == "cuml"
    assert_same_result(run, expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a cuML that cannot run")
def test_a_real_failure_of_cuml_leaves_the_built_in_k_means(extract, monkeypatch):
    expected = extract()
    monkeypatch.setattr(kmeans, "backend_for", lambda _: "cuml")
    run = extract()
    assert run.fallbacks[0]["message"].startswith("cuML failed")
    assert_same_result(run, expected)


def test_several_gpus(extract, monkeypatch):
    rapids.import_cuml(distributed=True)
    from cuml.cluster.kmeans_mg import KMeansMG
    from cuml.dask.cluster import KMeans

    expected, signature = extract(), inspect.signature(KMeans.fit)

    def fit(model, *args, **kwargs):
        points = signature.bind(model, *args, **kwargs).arguments["X"]
        assert points.numblocks == (2, 1)
        # The dask class accepts any keyword. This is the class that its workers hand them to.
        KMeansMG(handle=None, output_type="cupy", **model.kwargs)._validate_fit_params()
        model.fitted, model.n_iter_ = host_centres(
            model.client.compute(points).result(), model.kwargs
        )
        return model

    assert "cluster_centers_" in KMeans.__doc__
    monkeypatch.setattr(KMeans, "fit", fit)
    monkeypatch.setattr(
        KMeans, "cluster_centers_", property(lambda m: vars(m)["fitted"]), raising=False
    )
    monkeypatch.setattr(kmeans, "backend_for", lambda _: "cuml")
    monkeypatch.setattr(first_centroids, "_has_several_gpus", lambda _: True)
    monkeypatch.setattr(rapids, "empty_like", lambda points: np.empty((0, 0), points.dtype))
    monkeypatch.setattr("cupy.asnumpy", np.asarray)
    with (
        LocalCluster(processes=False, protocol="tcp", **cluster_options("cpu", 2)) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        monkeypatch.setattr("cupy.is_available", lambda: False)
        with patch.object(rapids, "cuml_kmeans", side_effect=lambda _points, start, *_: (start, 0)):
            assert extract(scheduler=client).attributes["clustering"]["sample_backend"] == "cuml"
        monkeypatch.setattr("cupy.is_available", lambda: True)
        run = extract(scheduler=client)
    assert run.attributes["clustering"]["sample_backend"] == "cuml.dask"
    assert_same_result(run, expected)


@pytest.mark.parametrize(
    ("library", "module"),
    [("cucim", "cucim.core.operations.morphology"), ("cupy", "cupyx.scipy.ndimage")],
)
def test_the_distance_transform(monkeypatch, library, module):
    assert rapids.distance_library() == "cucim"
    monkeypatch.setattr(rapids, "distance_library", lambda: library)
    with patch(f"{module}.distance_transform_edt", autospec=True) as transform:
        assert rapids.distance_transform("image") is transform.return_value
    assert transform.call_args.args == ("image",)


@pytest.mark.parametrize(
    ("library", "module"), [("cucim", "cucim.skimage.measure"), ("cupy", "cupyx.scipy.ndimage")]
)
def test_the_search_for_connected_parts(monkeypatch, library, module):
    monkeypatch.setattr(rapids, "distance_library", lambda: library)
    returned = "parts" if library == "cucim" else ("parts", 3)
    with patch(f"{module}.label", autospec=True, return_value=returned) as label:
        assert rapids.label_parts("image") == "parts"
    assert label.call_args.args == ("image",)


def test_every_cluster_option_is_one_that_dask_cuda_knows():
    from dask_cuda import LocalCUDACluster

    # It hands unknown keywords down unchecked, so look for each along that chain.
    chain = (LocalCUDACluster, LocalCluster, Nanny)
    known = {name for kind in chain for name in inspect.signature(kind.__init__).parameters}
    assert set(cluster_options("cuda", 8)) <= known


def test_the_slurm_examples_use_real_worker_flags():
    from dask_cuda.cli import worker

    script = (Path(__file__).parents[1] / "examples" / "slurm" / "several_nodes.sbatch").read_text()
    words = script.partition("dask cuda worker")[2].partition("&")[0].split()
    flags = {word for word in words if word.startswith("--")}
    assert flags
    assert flags <= {flag for option in worker.params for flag in option.opts}
