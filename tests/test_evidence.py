"""`--method evidence`, against a dense oracle and on models whose evidence is known."""

import copy
import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
import xarray
from PIL import Image
from scipy import ndimage
from torch.nn import functional

import eclad_rapids as eclad
from eclad_rapids import InputError, RunError
from eclad_rapids.methods.evidence import locality, traits
from eclad_rapids.methods.evidence.concepts import Clusters, merge_alike, merge_down_to
from eclad_rapids.methods.evidence.regions import strongest_regions
from eclad_rapids.models.layer_choice import choose_fine_layers
from tests import oracle
from tests.faults import disk_full, watching
from tests.helpers import (
    Cramped,
    assert_close,
    eclad_cli,
    eclad_json,
    model_inputs,
    opened_inputs,
    tiny_net,
    write_patches,
)
from tests.shapes import OPTIONS, colour_detector, true_masks, write_shapes

RED = {"0 plain": (), "1 marked": ("red",)}
RED_OR_GREEN = {"0 plain": (), "1 marked": ("red", "red", "green")}


@pytest.fixture
def evidence(extract):
    def run(data, model=None, **options):
        model = colour_detector() if model is None else model
        return extract(model, data, method="evidence", **OPTIONS | options)

    return run


def upsampled(cells, step, side):
    """Bilinear, for cells whose centres are the pixels 0, step, 2 step and so on."""
    size = (cells.shape[-1] - 1) * step + 1
    inner = functional.interpolate(cells, size, mode="bilinear", align_corners=True)
    return functional.pad(inner, (0, side - size, 0, side - size), "replicate")


def dense_evidence(run, model, root, n_classes):
    """The evidence maps, and each pixel's LAD less the reference's, straight from the formulas."""
    model, inputs = copy.deepcopy(model).double(), model_inputs(run, root)
    layers, by_class = oracle.run_network(model, inputs, run.layers, range(n_classes))
    predicted, classes = model(inputs).argmax(dim=1), torch.tensor(run.read("image_class"))
    maps, lads = [], []
    for position, activations in enumerate(layers):
        gradients = torch.stack([of_class[position] for of_class in by_class])
        own = gradients[predicted, range(len(inputs))]
        margin = own - (gradients.sum(dim=0) - own) / (n_classes - 1)
        groups = [activations[(classes != k) | (n_classes > 4)] for k in range(n_classes)]
        mean = torch.stack([group.mean(dim=0) for group in groups])
        here = torch.stack([group.var(dim=0, correction=0) for group in groups])
        overall = torch.stack([group.var(dim=(0, 2, 3), correction=0) for group in groups])
        variance = here + (overall / 2 + overall.mean() / 100)[..., None, None]
        deviations = activations - mean[predicted]
        surprise = (deviations**2 / variance[predicted]).mean(dim=1, keepdim=True)
        cells = surprise.sqrt() * (deviations * margin).clamp(min=0).sum(dim=1, keepdim=True)
        step = 32 // cells.shape[-1]
        if step == 2:
            cells = functional.avg_pool2d(cells, 3, 1, 1, count_include_pad=False)
        maps.append(upsampled(cells, step, 32))
        lads.append(upsampled(deviations, step, 32))
    product = torch.cat(maps, dim=1).prod(dim=1)
    return (product ** (1 / len(layers))).numpy(), torch.cat(lads, dim=1).numpy()


@pytest.mark.parametrize("n_classes", [2, 3, 5])
@pytest.mark.slow_after(3)
def test_maps_and_descriptors_are_the_oracles(extract, tmp_path, device_name, n_classes):
    data = write_patches(tmp_path / "patches", per_class=4, classes="abcde"[:n_classes])
    model = tiny_net(n_classes)
    with torch.no_grad():  # Without this, a random model gives every image one class.
        pixels = np.stack([Image.open(file) for file in sorted(data.rglob("*.png"))])
        model[-1].bias -= model(torch.tensor(pixels / 255).float().permute(0, 3, 1, 2)).mean(dim=0)
    options = {"mean": 0, "std": 1, "device": device_name, "batch_size": 3}
    run = extract(model, data, method="evidence", n_concepts=None, **options)
    assert run.layers == ["0", "1", "2"]
    assert len(set(run.read("evidence_class"))) > 1
    maps, lads = dense_evidence(run, model, data, n_classes)
    peaks = maps.max(axis=(1, 2))
    np.testing.assert_allclose(run.read("evidence_peak"), peaks, rtol=2e-3)
    assert_close(run.evidence().compute(), maps / peaks[:, None, None], 0.004)
    weights = (run.read("regions/map")[:, None] == np.arange(1, 9)[:, None, None]) * maps[:, None]
    totals = weights.sum(axis=(2, 3))
    means = np.einsum("iryx,icyx->irc", weights, lads) / np.where(totals, totals, 1)[..., None]
    assert_close(run.read("regions/descriptor"), means, 2e-3)
    assert_close(run.read("regions/share"), totals / totals.sum(axis=1, keepdims=True), 2e-3)


@pytest.mark.parametrize("shape", [(4, 4), (8, 8), (30, 2), (20, 20)])
def test_a_thing_of_any_size_is_one_concept_with_its_own_outline(evidence, tmp_path, shape):
    data = write_shapes(tmp_path, RED, shape=shape)
    run = evidence(data)
    assert run.concepts[["importance", "evidence_for", "share"]].values.tolist() == [
        [1, "1 marked", pytest.approx(1)]
    ]
    found, truth = run.masks()[:, 0].compute(), true_masks(run, data)
    assert (found & truth).sum() / (found | truth).sum() > 0.8
    assert not found[:12].any()
    assert run.no_local_evidence == ["0 plain"]


def test_two_things_are_two_concepts_with_their_shares(evidence, tmp_path, device_name):
    run = evidence(write_shapes(tmp_path, RED_OR_GREEN, per_class=24), device=device_name)
    assert run.concepts["share"].tolist() == pytest.approx([2 / 3, 1 / 3])
    assert run.concepts["importance"].tolist() == pytest.approx([1, 1 / 2])
    assert run.read("pixel_count")[24:].argmax(axis=1).tolist() == [0, 0, 1] * 8
    assert run.settings["n_concepts"] == "auto"


def test_a_thing_that_the_model_ignores_is_not_confirmed(evidence, tmp_path):
    data = write_shapes(tmp_path, {"0 green": ("green",), "1 red": ("red",)})
    sees_red = colour_detector(((0, 0, 0), (1, 0, 0)))
    run = evidence(data, sees_red)
    eclad.audit(run, model=sees_red, seeds=0, device="cpu")
    assert run.concepts["evidence_for"].dropna().tolist() == ["1 red"]
    both = evidence(data, colour_detector(((0, 1, 0), (1, 0, 0))))
    assert sorted(both.concepts["evidence_for"]) == ["0 green", "1 red"]
    assert both.no_local_evidence == []


def test_a_given_number_of_concepts_is_met_or_explained(evidence, extract, tmp_path):
    data = write_shapes(tmp_path, RED_OR_GREEN)
    assert len(evidence(data, n_concepts=1).concepts) == 1
    assert len(evidence(data, n_concepts=2).concepts) == 2
    assert "enough for 2 concepts, not 100" in evidence(data, n_concepts=100).warnings[-1]
    two = write_shapes(tmp_path / "two", {"0 green": ("green",), "1 red": ("red",)})
    run = evidence(two, colour_detector(((0, 1, 0), (2, 0, 0))), n_concepts=1)
    assert run.concepts["class"].tolist() == ["1 red"]
    assert "So 0 green got none" in run.warnings[-1]


def test_every_command_takes_the_run(evidence, tmp_path, open_page):
    data = write_shapes(tmp_path, RED_OR_GREEN)
    run, model = evidence(data), "tests/shapes.py:colour_detector"
    explanations = run.explain(colour_detector(), data, device="cpu")
    np.testing.assert_array_equal([each.labels for each in explanations], run.read("labels"))
    assert not any(each.novel.any() for each in explanations)
    assert len(eclad_json("explain", run.path, data, "--model", model, "--out", tmp_path / "e")) > 0
    assert eclad.validate(run).concepts["primitive_pixels"].iloc[0] == "marked region"
    assert "no local evidence for “0 plain”" in eclad_cli("info", run.path).stdout
    page = open_page(eclad.write_report(run))
    assert "May speak for “1 marked” (untested)" in page.inner_text("#ranking")
    assert "no local evidence for “0 plain”" in page.text_content("#verdict")
    assert xarray.open_zarr(run.path, consolidated=False)["evidence"].dtype == np.uint8
    with pytest.raises(InputError, match="has no LADs"):
        run.lads()
    with pytest.raises(InputError, match="--focus has no effect on --method evidence"):
        evidence(data, focus=True)


def test_a_run_with_no_concept_says_so_everywhere(evidence, tmp_path, open_page):
    data, model = write_shapes(tmp_path, RED), colour_detector(((0, 0, 0), (0, 0, 0)))
    run = evidence(data, model)
    assert run.concepts.empty and run.masks().shape == (24, 0, 48, 48)
    assert any("No concept was found" in warning for warning in run.warnings)
    assert any("never answers 1 marked" in warning for warning in run.warnings)
    assert "No concepts" in eclad_cli("info", run.path, "--verify").stdout
    assert run.explain(model, data, device="cpu")[0].area.empty
    assert eclad.audit(run, model=model, device="cpu").experiments.empty
    assert "doubt" in open_page(eclad.write_report(run)).inner_text("#verdict")
    with pytest.raises(InputError, match="no concepts to validate"):
        eclad.validate(run)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(traits, "TRAITS", replace(traits.TRAITS, block_scale=1))


def assert_identical(run, other):
    assert run.attributes["arrays"] == other.attributes["arrays"]
    for name in run.attributes["arrays"]:
        np.testing.assert_array_equal(run.read(name), other.read(name), err_msg=name)


@pytest.fixture(scope="module")
def three_blocks(tmp_path_factory):
    """Images that fill three small blocks, and a run on them that nothing has interrupted."""
    folder = tmp_path_factory.mktemp("three-blocks")
    data = write_shapes(folder, RED_OR_GREEN, per_class=40)
    options = {"method": "evidence", "device": "cpu", "test_concepts": False} | OPTIONS
    with patch.object(traits, "TRAITS", replace(traits.TRAITS, block_scale=1)):
        return data, eclad.extract(colour_detector(), data, out=folder / "whole.zarr", **options)


@pytest.mark.parametrize(
    ("task", "call", "blocks_left"),
    [("reference", 1, 3), ("regions", 2, 2), ("gather", 1, 0), ("cluster", 1, 0), ("assign", 2, 0)],
)
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.slow_after(1)
def test_an_interrupted_run_resumes(evidence, three_blocks, tmp_path, task, call, blocks_left):
    (data, whole), out = three_blocks, tmp_path / "resumed.zarr"
    with watching(task, call, disk_full), pytest.raises(RunError):
        evidence(data, out=out)
    with watching("regions") as calls:
        resumed = evidence(data, out=out)
    assert len(calls) == blocks_left
    assert_identical(resumed, whole)


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
def test_a_damaged_chunk_or_a_shorter_list_gives_a_fresh_runs_result(evidence, tmp_path):
    data, out = write_shapes(tmp_path, RED_OR_GREEN, per_class=40), tmp_path / "damaged.zarr"
    with watching("regions", 3, disk_full), pytest.raises(RunError):
        evidence(data, out=out)
    shorter = shutil.copytree(out, tmp_path / "shorter.zarr")
    (out / "regions/descriptor/c/1/0/0").write_bytes(b"")
    assert_identical(evidence(data, out=out), evidence(data))
    (data / "1 marked" / "039.png").unlink()
    assert_identical(evidence(data, out=shorter), evidence(data))


def test_running_out_of_memory_changes_nothing(extract):
    cramped = extract(Cramped(), method="evidence")
    assert cramped.fallbacks[0]["kind"] == "memory"
    assert_close(cramped.read("evidence"), extract(method="evidence").read("evidence"), 0.005)


@pytest.mark.slow
def test_workers_and_a_study_give_this_processs_result(evidence, tmp_path):
    data = write_shapes(tmp_path, RED_OR_GREEN, per_class=24)
    runs = [evidence(data, workers=workers) for workers in (0, 2)]
    np.testing.assert_array_equal(*(run.read("labels") for run in runs))
    audits = [
        eclad.audit(run, model=colour_detector(), workers=workers, seeds=0, device="cpu")
        for run, workers in zip(runs, (0, 2), strict=True)
    ]
    assert_close(audits[1].experiments["effect"], audits[0].experiments["effect"], 1e-4)
    (tmp_path / "grid.toml").write_text(
        'seeds = [0]\nmodels = ["resnet10t"]\nmethods = ["evidence"]\n'
        'datasets = [{ synth = "AB", per_class = 24, size = 64 }]\n'
        "[train]\nepochs = 15\nfrom_scratch = true\n"
    )
    cells = eclad.run_study(tmp_path / "grid.toml", out=tmp_path / "study", device="cpu").cells
    assert cells["top_primitive"].isin(["A", "B"]).all()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet10t", ["act1", "layer1", "layer2", "layer3"]),
        ("convnext_atto", ["stages.0", "stages.1", "stages.2"]),
    ],
)
def test_the_default_layers_leave_out_the_coarsest_stage(patches, name, expected):
    inputs = opened_inputs(timm.create_model(name, num_classes=2), patches, size=64)
    layers = choose_fine_layers(inputs.module, inputs.trace.layers, None)
    assert [layer.name for layer in layers] == expected


def test_regions_are_the_connected_parts_by_their_evidence(device):
    rng = np.random.default_rng(0)
    masks, evidence = rng.random((5, 40, 40)) > 0.985, rng.random((5, 40, 40), np.float32)
    masks[3] = False
    tensors = (torch.from_numpy(values).to(device.torch) for values in (masks, evidence))
    found = strongest_regions(*tensors, device).cpu().numpy()
    for regions, mask, values in zip(found, masks, evidence, strict=True):
        parts = ndimage.label(ndimage.maximum_filter(mask, 5))[0] * mask
        totals = np.bincount(parts.ravel(), (values * mask).ravel())
        kept = [part for part in np.argsort(-totals)[:8] if totals[part] > 0.02 * totals.max()]
        expected = [parts == part for part in kept] + [mask & False] * (8 - len(kept))
        np.testing.assert_array_equal(regions, expected)


def test_merging():
    angles = np.radians([0, 20, 85, 180])
    clusters = Clusters(np.c_[np.cos(angles), np.sin(angles)], np.array([0.4, 0.3, 0.28, 0.02]))
    assert merge_alike(clusters, 1000).shares == pytest.approx([0.7, 0.28])
    assert merge_alike(clusters, 10).shares == pytest.approx([0.98])  # 0.28 is a handful of them.
    merged = merge_down_to(4, {0: clusters, 1: clusters.selected(np.array([0, 2]))})
    assert [len(each.shares) for each in merged.values()] == [2, 2]


def test_a_faint_class_is_kept_only_if_its_regions_stand_out():
    strengths = np.array([3.5, 0.13, 0.07, np.nan])
    assert locality.are_faint(strengths).tolist() == [False, True, True, False]
    others = np.tile([[1.0, 0], [0, 0.1]], (3, 1, 1))
    echo = locality.echoes(np.eye(2), others)
    assert echo == pytest.approx([1, 0.1])
    assert locality.stand_out(np.array([0.6, 0.4]), np.array([9, 9]), echo)
    assert not locality.stand_out(np.array([0.8, 0.2]), np.array([9, 9]), echo)
    assert not locality.stand_out(np.array([0.6, 0.4]), np.array([9, 1]), echo)
