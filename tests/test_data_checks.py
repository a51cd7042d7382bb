"""Twins, properties that predict the class, and splits."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageEnhance
from scipy import ndimage

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.audits.predictors import best_told_class, guesses
from eclad_rapids.backend.device import Device
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.sources import twins
from eclad_rapids.training.split import split_images
from tests import host_oracles
from tests.page_checks import assert_sound
from tests.scenes import OPTIONS, Reader, write_scenes

ODD = "<img src=x onerror=alert(1)>"


def checked(tmp_path, data):
    return eclad.check(Reader("red"), data, out=tmp_path / "run.zarr", **OPTIONS)


def by_kind(result):
    return {check["kind"]: check for check in result.checks}


def manifest(data, **columns):
    """List the images, with columns that are functions of the file."""
    files = sorted(data.rglob("*.*"))
    table = {"path": files, "label": [file.parent.name for file in files]}
    table |= {title: list(map(column, files)) for title, column in columns.items()}
    pd.DataFrame(table).to_csv(data.parent / "list.csv", index=False)
    return data.parent / "list.csv"


def smooth_images(count, seed=0):
    values = np.random.default_rng(seed).normal(size=(count, 32, 32, 1))
    return torch.from_numpy(128 + 150 * ndimage.gaussian_filter(values, 1, axes=(1, 2)))


def groups_of(pixels, device=None):
    device = device or Device()
    found = twins.looks_of(device.send(pixels))["signature"]
    return twins.twin_groups(np.arange(len(found)), found, device)


@pytest.mark.parametrize("shape", [(32, 32, 1), (75, 50, 3), (20, 24, 3)])
def test_signatures_are_the_oracles(shape):
    pixels = torch.tensor(np.random.default_rng(0).integers(256, size=(5, *shape), dtype=np.uint8))
    found = twins.looks_of(pixels)
    off = abs(found["signature"].numpy().astype(int) - host_oracles.signatures(pixels))
    assert off.max() <= 1 and off.mean() < 0.01
    np.testing.assert_allclose(found["brightness"], pixels.numpy().mean(axis=(1, 2, 3)), 1e-5)


def test_the_search_finds_what_comparing_all_pairs_does(device, monkeypatch):
    monkeypatch.setattr(device, "slice_bytes", 70 * 4096)
    originals = smooth_images(300)
    noise = torch.from_numpy(np.random.default_rng(1).normal(0, 5, (100, 32, 32, 1)))
    pixels = torch.cat([originals, originals[:100] + noise])
    found = host_oracles.signatures(pixels)
    first, second = np.triu_indices(len(found), 1)
    links = np.column_stack([first, second])[host_oracles.are_twins(found[first], found[second])]
    assert len(links) == 100
    expected = twins.groups_from(len(found), [links])
    np.testing.assert_array_equal(groups_of(pixels, device)[0], expected)


def test_the_comparisons_grow_with_the_images_and_not_with_their_pairs():
    found = twins.looks_of(smooth_images(1).expand(2000, -1, -1, -1))["signature"]
    links = twins.near_copies(found, 0, 4096).numpy()
    assert len(links) <= 8 * 2000 and not twins.groups_from(2000, [links]).any()


def test_mirrored_and_turned_copies_are_twins():
    pixels = smooth_images(64)
    turned = [
        (image.flip(1) if index // 4 % 2 else image).rot90(index % 4)
        for index, image in enumerate(pixels)
    ]
    groups, _ = groups_of(torch.cat([pixels, 0.9 * torch.stack(turned)]))
    assert np.array_equal(groups[:64], groups[64:]) and len(set(groups)) == 64


def test_a_shared_background_makes_no_twins_and_a_fixed_camera_is_named():
    pixels = smooth_images(1).repeat(30, 1, 1, 1)
    for index, image in enumerate(pixels[:4]):
        image[5 * index + 3 :, 8:][:2, :2] += 90
    groups, _ = groups_of(pixels[:5])
    assert len(set(groups)) == 5
    groups, are_too_alike = groups_of(pixels)
    assert are_too_alike and len(set(groups)) == 30


def test_twins_across_splits_and_labels(tmp_path, open_page):
    data = write_scenes(tmp_path, per_class=12)
    sound = data / "sound"
    shutil.copy(sound / "000.png", sound / "100.png")
    Image.open(sound / "001.png").resize((120, 120), Image.BICUBIC).save(
        sound / "101.jpg", quality=70
    )
    ImageEnhance.Brightness(Image.open(sound / "002.png")).enhance(1.3).save(
        data / "flawed/102.png"
    )
    listed = manifest(
        data,
        Split=lambda file: ODD if int(file.stem) >= 9 else ("train", "Train")[int(file.stem) % 2],
    )
    result = checked(tmp_path, listed)
    names = result.twins.groupby("group")["name"].agg(lambda found: sorted(n[-7:-4] for n in found))
    assert sorted(names) == [["000", "100"], ["001", "101"], ["002", "102"]]
    assert result.twins["exact"].sum() == 2
    found = by_kind(result)
    assert (
        result.outcome
        == found["twin-splits"]["outcome"]
        == found["twin-labels"]["outcome"]
        == "doubt"
    )
    assert found["twin-splits"]["figures"] == {
        "split": ODD, "images": 9, "with_twin": 3, "twins_in": ["train"], "accuracy_without": 1,
    }  # fmt: skip
    assert found["twin-labels"]["figures"] == {"images": 2}
    accuracy = result.accuracy.set_index(["split", "class"])["accuracy"]
    assert (accuracy[ODD, "flawed"], accuracy["train", "flawed"]) == (0.75, 1)
    assert "partly accuracy on training images" in found["training"]["text"]
    page = open_page(eclad.write_report(result.run))
    assert ODD in page.inner_text("#splits") and ODD in page.text_content("#verdict")
    assert_sound(page)


def test_what_predicts_the_class_alone_is_a_doubt_and_no_shortcut(tmp_path):
    data = write_scenes(tmp_path, per_class=14)
    for file in list((data / "sound").iterdir()):
        picture = ImageEnhance.Brightness(Image.open(file)).enhance(0.8)
        picture.resize((60, 48)).save(file.with_suffix(".jpg"), quality=95)
        file.unlink()
    columns = {
        "camera": lambda file: f"camera {int(file.stem) % 2 + 2 * (file.parent.name == 'sound')}",
        "class_id": lambda file: int(file.parent.name == "sound"),
        "shift": lambda file: int(file.stem) % 3,
    }
    result = checked(tmp_path, manifest(data, **columns))
    doubts = [check for check in result.checks if check["outcome"] == "doubt"]
    assert {check["kind"] for check in doubts} == {
        "size",
        "aspect",
        "format",
        "brightness",
        "column",
    }
    found = {c["figures"]["column"]: c["outcome"] for c in result.checks if c["kind"] == "column"}
    assert found == {"camera": "doubt", "class_id": "note"}
    assert "“shift”" in by_kind(result)["predictors"]["text"]
    assert result.outcome == "doubt"
    for column, outcome in (("class_id", "doubt"), ("camera", "note")):
        eclad.review(result.run, expected=f"column:{column}")
        assert [c["outcome"] for c in result.checks if c["figures"].get("column") == "camera"] == [
            outcome
        ]


@pytest.mark.parametrize("as_text", [False, True])
def test_a_value_of_its_own_for_each_image_predicts_nothing(as_text):
    values, classes = np.random.default_rng(0).random((200, 1)), np.arange(200) % 2
    found = best_told_class(
        classes, guesses(values.astype(str) if as_text else values, classes), Limits()
    )
    assert found["hits"] - found["false_alarms"] < 0.2


def test_one_class_of_many_from_another_source_is_found():
    classes = np.arange(200) % 20
    found = best_told_class(
        classes, guesses(np.where(classes == 7, "PNG", "JPEG")[:, None], classes), Limits()
    )
    assert (found["class"], found["hits"], found["false_alarms"]) == (7, 1, 0)
    assert found["p_value"] < 1e-6


@pytest.mark.parametrize("seed", range(5))
def test_a_split_keeps_groups_whole_and_holds_out_about_its_share(seed):
    rng = np.random.default_rng(seed)
    classes, groups = rng.integers(3, size=300), rng.integers(60, size=300)
    kept, held = split_images(classes, groups, 0.2, seed)
    assert not set(groups[kept]) & set(groups[held]) and len(kept) + len(held) == 300
    assert np.bincount(classes[held]) / np.bincount(classes) == pytest.approx([0.2] * 3, abs=0.08)


def test_a_class_that_is_one_group_stays_in_training(caplog):
    classes = np.repeat([0, 1], 10)
    _, held = split_images(classes, np.r_[np.zeros(10, int), 1:11], 0.2, 0)
    assert classes[held].tolist() == [1, 1] and "No image is held out of 1" in caplog.text


@pytest.mark.slow
def test_training_keeps_twins_and_groups_together_and_the_audit_knows_its_images(tmp_path):
    data = write_scenes(tmp_path, per_class=12)
    for file in list(data.rglob("*.png")):
        Image.open(file).save(file.with_name(f"1{file.stem}.jpg"), quality=95)
    listed = manifest(data, lot=lambda file: f"{file.parent.name}{int(file.stem) % 1000 // 3}")
    model, weights = "tests/scenes.py:reads_red", tmp_path / "w.safetensors"
    options = {name: OPTIONS[name] for name in ("size", "mean", "std", "device")}
    options |= {"out": weights, "epochs": 1, "held_out": 0.2, "overwrite": True}
    for group, held_out in ((None, 8), ("lot", 12)):
        assert eclad.train(model, listed, group=group, **options).held_out_images == held_out
        result = eclad.check(
            model, listed, weights=weights, out=tmp_path / "run.zarr", overwrite=True, **OPTIONS
        )
        # A held-out image with a twin in training would count as seen.
        assert by_kind(result)["training"]["figures"] == {
            "seen": 48 - held_out,
            "new": held_out,
            "accuracy_on_new": 1,
        }
    with pytest.raises(InputError, match=r"there is no 'batch'\. It has .*lot"):
        eclad.train(model, listed, group="batch", **options)
