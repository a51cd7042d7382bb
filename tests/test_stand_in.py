"""Whole commands on a device that keeps CUDA's rules, with their bytes and waits counted."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import eclad_rapids as eclad
from tests.scenes import OPTIONS, SIDE, Learner, Reader, write_scenes

PIXEL_BYTES = SIDE * SIDE * 3


def _call(name, args, options):
    return getattr(import_module("tests.stand_in_runs"), name)(*args, **options)


@pytest.fixture(scope="module")
def on_stand_in():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda name, *args, **options: process.submit(_call, name, args, options).result()


def test_the_device_refuses_and_counts(on_stand_in):
    assert on_stand_in("rules") == (["mixing", "numpy"], (24, 24, 2))


@pytest.mark.slow
def test_a_check_gives_the_cpus_trials_and_verdict(on_stand_in, tmp_path):
    data, masks = write_scenes(tmp_path, "tag", per_class=12), tmp_path / "masks"
    on_stand_in("check", "blue", data, tmp_path / "there.zarr", masks=masks)
    here = eclad.check(Reader("blue"), data, out=tmp_path / "here.zarr", masks=masks, **OPTIONS)
    there = eclad.read_audit(tmp_path / "there.zarr")
    assert there.run.attributes["hardware"]["device"] == "cuda"
    assert (there.outcome, there.classes) == ("shortcut", here.classes)
    assert {"concept", "masks", "pattern", "zoom"} <= set(there.trials["edit"])
    pd.testing.assert_frame_equal(there.trials, here.trials, atol=1e-3)
    np.testing.assert_array_equal(there.run.read("labels"), here.run.read("labels"))


@pytest.mark.slow
def test_the_references_and_their_tests_stay_on_the_device(on_stand_in, tiny_references, tmp_path):
    data = write_scenes(tmp_path, "sticker", per_class=12)
    options = {"references": tiny_references, "suspect": {"flaw": tmp_path / "masks"}}
    first = on_stand_in("check_and_search", data, tmp_path / "there.zarr", **options)
    here = eclad.check(Reader("blue"), data, out=tmp_path / "here.zarr", **OPTIONS | options)
    there = eclad.read_audit(tmp_path / "there.zarr")
    assert {"suspect", "part"} <= {edit.partition("-")[0] for edit in there.trials["edit"]}
    pd.testing.assert_frame_equal(there.trials, here.trials, atol=1e-3)
    assert first == here.run.find(text="a ball", references=tiny_references)["name"].iloc[0]


@pytest.mark.slow
def test_tensors_that_a_model_has_cached_go_with_it(on_stand_in, tmp_path):
    data = write_scenes(tmp_path, per_class=4)
    assert on_stand_in("extract_with_caches", data, tmp_path / "run.zarr") == (1, "recompute")


@pytest.fixture(scope="module")
def two_sizes(tmp_path_factory):
    return [write_scenes(tmp_path_factory.mktemp("data"), "tag", per_class=n) for n in (384, 768)]


def further(on_stand_in, command, two_sizes, folder, **options):
    """Return each further image's bytes up and down, and each further block's waits."""
    _, small, large = (  # The first call also uploads the constants that later ones share.
        np.array(on_stand_in("traffic", command, data, folder / f"{i}.zarr", **options))
        for i, data in enumerate([two_sizes[0], *two_sizes])
    )
    up, down, waits, blocks = large - small
    assert blocks > 0
    return up / 768, down / 768, waits / blocks


@pytest.mark.slow
def test_each_further_image_of_a_check_is_uploaded_once(on_stand_in, two_sizes, tmp_path):
    up, down, waits = further(on_stand_in, "check", two_sizes, tmp_path)
    assert PIXEL_BYTES <= up <= 1.05 * PIXEL_BYTES
    assert down <= 1.25 * PIXEL_BYTES  # three maps, the signature and the regions
    assert waits <= 2


@pytest.mark.slow
def test_extract_downloads_no_activations(on_stand_in, two_sizes, tmp_path):
    options = {"n_concepts": 2, "max_passes": 0}
    _, down, _ = further(on_stand_in, "extract", two_sizes, tmp_path, **options)
    assert down < 4 * SIDE**2  # the first layer's activations alone


@pytest.mark.slow
@pytest.mark.parametrize("training", [{}, {"steps": 3, "learning_rate": 0.2}])
def test_a_repair_gives_the_cpus_weights(on_stand_in, tmp_path, training):
    data = write_scenes(tmp_path, "tag", per_class=15, into="train")
    run = eclad.extract(Learner(), data, method="evidence", out=tmp_path / "run.zarr", **OPTIONS)
    options = training | {"remove": [0, "lighting", "colour"]}
    weights, method = on_stand_in("repair", run.path, tmp_path / "a.safetensors", **options)
    out, where = tmp_path / "b.safetensors", {"device": "cpu", "workers": 0}
    here = eclad.repair(run, model=Learner(), out=out, **where, **options)
    assert method == here.method
    torch.testing.assert_close(load_file(weights), load_file(here.weights), rtol=0.05, atol=0.05)
