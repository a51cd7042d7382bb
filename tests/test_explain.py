import gc
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from eclad_rapids import InputError
from tests.helpers import (
    MODEL_FILE,
    assert_close,
    dense_reference,
    eclad_cli,
    eclad_json,
    model_inputs,
    patch_image,
    red_detector,
    snapshot,
    tiny_net,
    write_patches,
)
from tests.shared_runs import shared_run


@pytest.mark.parametrize("scoring", ["backward", "forward"])
def test_the_runs_own_images_get_its_labels_and_sensitivities(patches, device_name, scoring):
    run = shared_run(scoring=scoring)
    counts = run.read("pixel_count")
    means = run.read("sensitivity_sum") / np.maximum(counts, 1)[..., None]
    for images in (patches, model_inputs(run, patches)):
        explained = run.explain(tiny_net(), images, device=device_name, batch_size=5)
        assert (np.stack([e.labels for e in explained]) == run.read("labels")).mean() >= 0.9999
        assert_close(np.stack([e.importance for e in explained]), means, 1e-3)
        assert_close(np.stack([e.area for e in explained]), counts / 32**2, 1e-3)


def test_labels_come_at_the_images_own_size(red_run):
    pixels = patch_image(np.random.default_rng(5), red=True).repeat(3, axis=0).repeat(5, axis=1)
    (explained,) = red_run.explain(red_detector(), Image.fromarray(pixels))
    top = red_run.concepts.index[0]
    assert (explained.predicted, explained.labels.shape) == ("red", (96, 160))
    assert ((explained.labels == top) == (pixels[..., 0] == 230)).mean() > 0.99
    assert explained.importance["red"].idxmax() == top


def test_another_model_is_refused(patches):
    with pytest.raises(InputError, match="weights differ"):
        shared_run().explain(tiny_net(seed=1), patches)


def test_a_store_never_runs_the_code_that_it_names(extract, patches):
    with pytest.raises(InputError, match="never allowed to run code"):
        extract(MODEL_FILE).explain(None, patches)


def test_the_command_writes_maps_overlays_and_a_table(extract, tmp_path):
    data = write_patches(tmp_path / "odd", 2, classes=("=1+1", "$\\bad$"), size=48)
    run, out = extract(MODEL_FILE, data), tmp_path / "explained"
    command = ("explain", run.path, data, "--model", MODEL_FILE, "--out", out)
    listed = eclad_json(*command)["images"]
    explained = run.explain(tiny_net(), data)
    for entry, explanation in zip(listed, explained, strict=True):
        np.testing.assert_array_equal(Image.open(entry["labels"]), explanation.labels)
        assert Image.open(entry["overlays"]).size == (48, 48)
    table = pd.read_csv(out / "importance.csv")
    assert set(table["class"]) == {"'=1+1", "$\\bad$"}
    row = table[table["image"] == "'=1+1/001.png"].iloc[-1]
    assert row["local_importance"] == pytest.approx(
        explained[-1].importance.loc[row["concept"], "=1+1"]
    )
    assert Image.open(out / "legend.png").width > 200

    before = snapshot(out)
    refused = eclad_cli(*command)
    assert (refused.exit_code, "--overwrite" in refused.stderr) == (2, True)
    assert snapshot(out) == before
    assert eclad_cli(*command, "--overwrite").exit_code == 0


@pytest.mark.slow
def test_repeated_calls_keep_nothing_alive(red_run):
    model, image = red_detector(), patch_image(np.random.default_rng(5), red=True)

    def alive_after(calls):
        for _ in range(calls):
            red_run.explain(model, image, device="cpu")
        gc.collect()
        kinds = (torch.Tensor, torch.nn.Module, threading.Thread)
        return sum(issubclass(type(thing), kinds) for thing in gc.get_objects())

    before = alive_after(2)
    assert alive_after(100) <= before


@pytest.mark.parametrize("scoring", ["backward", "forward"])
def test_a_pasted_object_is_novel_and_ordinary_images_are_not(device_name, scoring):
    run = shared_run(red_detector, layers=("1", "2"), n_concepts=3, scoring=scoring)
    rng = np.random.default_rng(9)
    ordinary = [patch_image(rng, red=index % 2) for index in range(10)]
    pasted = ordinary[0].copy()
    pasted[10:18, 12:20] = (230, 20, 230)  # The model has seen red and blue, but never both.
    *plain, odd = run.explain(red_detector(), [*ordinary, pasted], device=device_name)
    assert not any(explanation.novel_area for explanation in plain)
    assert odd.novel[10:18, 12:20].mean() > 0.9
    assert odd.novel_area < 0.15
    assert (odd.labels[odd.novel] == 255).all()
    assert odd.area.sum() + odd.novel_area == pytest.approx(1)
    assert not run.explain(red_detector(), pasted, novel_beyond=np.inf)[0].novel.any()


def test_radii_are_the_oracles(extract, patches):
    run = extract(standardize=True)
    lads, _ = dense_reference(run, tiny_net(), patches)
    labels = run.read("labels").astype(int)
    offsets = (lads.numpy() - run.read("centroids")[labels]) * run.read("channel_scale")
    distances = np.linalg.norm(offsets, axis=3)
    assert_close(run.read("concept_radius"), [distances[labels == j].max() for j in range(4)], 1e-4)
