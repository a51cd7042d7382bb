"""What a run's report holds: which images, from where, and in how many bytes."""

import base64
import io
import re

import numpy as np
import pytest
import torch
from matplotlib.path import Path as Polygon
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.report import run_page
from eclad_rapids.report.case_drawing import outline_path
from tests.helpers import eclad_cli, page_data, red_detector, tiny_net, write_patches


def decoded(case):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(case["src"].partition(",")[2]))))


def stretched(data, size=(96, 48)):
    for path in data.rglob("*.png"):
        Image.open(path).resize(size, Image.Resampling.NEAREST).save(path)
    return data


@pytest.mark.parametrize("seed", range(10))
def test_an_outline_encloses_exactly_its_mask(seed):
    mask = np.random.default_rng(seed).random((9, 13)) < 0.5
    centres = 2 * np.indices(mask.shape).reshape(2, -1)[::-1].T + 1
    inside = np.zeros(mask.size, bool)
    for loop in outline_path(mask).split("z")[:-1]:
        corners = np.array(re.findall(r"-?\d+", loop), int).reshape(-1, 2).cumsum(axis=0)
        inside ^= Polygon(corners).contains_points(centres)
    np.testing.assert_array_equal(inside.reshape(mask.shape), mask)


def test_a_case_is_its_original_with_the_same_brightness(extract, own_patches):
    run = extract(red_detector(), stretched(own_patches))
    cases = page_data(eclad.write_report(run))["cases"]
    assert len(cases) == 12
    for case in cases:
        original = np.asarray(Image.open(own_patches / case["name"]), float)
        assert np.abs(decoded(case) - original).mean() < 6
        assert decoded(case).mean() == pytest.approx(original.mean(), abs=1)


def test_without_the_images_it_says_so_and_uses_the_store(extract, own_patches, tmp_path, caplog):
    run = extract(red_detector(), stretched(own_patches))
    moved = own_patches.rename(tmp_path / "moved")
    report = eclad.write_report(run)
    assert "no longer in" in caplog.text and "no longer in" in report.read_text()
    assert {(*case["size"], case["isPreview"]) for case in page_data(report)["cases"]} == {
        (32, 16, True)
    }
    assert eclad_cli("report", run.path, "--data", moved).exit_code == 0
    assert {tuple(case["size"]) for case in page_data(report)["cases"]} == {(96, 48)}
    with pytest.raises(InputError, match="lacks plain/000"):
        eclad.write_report(run, data=tmp_path)


def test_a_changed_image_is_never_shown_under_the_old_outlines(extract, own_patches, caplog):
    run = extract(red_detector(), own_patches)
    Image.new("RGB", (32, 32), "white").save(own_patches / "red/002.png")
    cases = {case["name"]: case for case in page_data(eclad.write_report(run))["cases"]}
    assert [name for name, case in cases.items() if case["isPreview"]] == ["red/002.png"]
    assert decoded(cases["red/002.png"]).mean() < 150
    assert "red/002.png has changed" in caplog.text


def test_a_dataset_gives_its_originals_if_it_is_passed(extract, own_patches, caplog):
    dataset = ImageFolder(stretched(own_patches))
    run = extract(red_detector(), dataset)
    assert all(case["isPreview"] for case in page_data(eclad.write_report(run))["cases"])
    assert "came from a Dataset" in caplog.text
    cases = page_data(eclad.write_report(run, data=dataset))["cases"]
    assert {tuple(case["size"]) for case in cases} == {(96, 48)}


def test_the_store_alone_has_pictures_of_errors(extract):
    inputs = torch.randn(120, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    run = extract(data=TensorDataset(inputs, torch.arange(120) % 2), n_concepts=2)
    shown = {case["name"] for case in page_data(eclad.write_report(run))["cases"]}
    assert set(run.find(wrong=True, limit=24)["name"]) < shown and len(shown) < 120


@pytest.mark.slow
def test_cases_favour_errors_and_an_option_gives_more(extract, tmp_path):
    data = write_patches(tmp_path / "many", 60)
    for index in range(10):
        (data / f"red/{index:03d}.png").rename(data / f"plain/mislabelled-{index}.png")
    run = extract(red_detector(), data, n_concepts=2)
    none, few, many = (page_data(eclad.write_report(run, cases=n))["cases"] for n in (0, 20, 500))
    assert (len(few), len(many)) == (len(none) + 20, 120)
    assert [case["outcome"] == "wrong" for case in few] == [True] * 10 + [False] * (len(few) - 10)
    assert [case["name"] for case in many] == run.find()["name"].tolist()


@pytest.mark.slow
def test_large_pictures_shrink_until_the_page_fits(extract, own_patches, monkeypatch):
    rng = np.random.default_rng(0)
    for path in own_patches.rglob("*.png"):
        Image.fromarray(rng.integers(256, size=(300, 600, 3), dtype=np.uint8)).save(path)
    run = extract(data=own_patches)
    assert eclad.write_report(run).stat().st_size > 1_000_000
    monkeypatch.setattr(run_page, "_PAGE_BYTES", 400_000)
    monkeypatch.setattr(run_page, "_MIN_PICTURE_BYTES", 0)
    report = eclad.write_report(run)
    assert 150_000 < report.stat().st_size <= 400_000
    for width, height in (case["size"] for case in page_data(report)["cases"]):
        assert width / height == pytest.approx(2, abs=0.03)


@pytest.mark.slow
def test_every_class_has_examples_of_its_own(extract, tmp_path):
    data = write_patches(tmp_path / "many", 5, [f"class {k}" for k in range(40)])
    content = page_data(eclad.write_report(extract(tiny_net(40), data, n_concepts=2), cases=0))
    label_of = {case["id"]: case["label"] for case in content["cases"]}
    assert len(content["classes"]) == 40 and len(label_of) < 200
    for group in content["classes"]:
        assert [label_of[image] for image in group["examples"]] == [group["name"]] * 4


def test_only_a_report_is_replaced(red_run, tmp_path):
    path = tmp_path / "index.html"
    path.write_text("mine")
    with pytest.raises(InputError, match="not a report"):
        eclad.write_report(red_run, path)
    assert path.read_text() == "mine"
    eclad.write_report(red_run, path, overwrite=True)
    assert "Concept 0" in eclad.write_report(red_run, path).read_text()
