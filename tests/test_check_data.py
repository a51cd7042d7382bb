"""`check-data`, which has no model."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

import eclad_rapids as eclad
from eclad_rapids import InputError
from tests.boxed_things import write_boxed
from tests.counted_things import write_squares
from tests.helpers import eclad_cli, eclad_json, page_data, red_detector


def write_noise(root, count=12, classes=("a", "b"), seed=0):
    rng = np.random.default_rng(seed)
    for name in classes:
        (root / name).mkdir(parents=True)
        for k in range(count):
            coarse = Image.fromarray(rng.integers(60, 200, (12, 12, 3), dtype=np.uint8))
            coarse.resize((96, 96), Image.Resampling.BICUBIC).save(root / name / f"{k}.png")
    return root


def doubts(result):
    return {each["id"] for each in result.checks if each["outcome"] == "doubt"}


def test_sound_data_passes_the_gate_and_claims_nothing_of_a_model(tmp_path):
    data = write_noise(tmp_path / "data")
    document = eclad_json("check-data", data, "--fail-on", "doubt", "--out", tmp_path / "a.zarr")
    assert (document["outcome"], document["failed"]) == ("none-found", False)
    assert [each["outcome"] for each in document["classes"]] == ["none-found"] * 2
    assert "accuracy" not in json.dumps(document)
    assert "Can I trust this data?" in (tmp_path / "a.html").read_text()
    assert {case["predicted"] for case in page_data(tmp_path / "a.html")["cases"]} == {None}


def test_twins_with_two_labels_fail_the_gate_until_they_are_expected(tmp_path):
    data, out = write_noise(tmp_path / "data"), tmp_path / "a.zarr"
    Image.open(data / "a/0.png").resize((80, 80)).save(data / "b/copy.jpg", quality=90)
    result = eclad_cli("check-data", data, "--fail-on", "doubt", "--out", out, "--json")
    assert result.exit_code == 1
    assert [x["name"] for x in json.loads(result.stdout)["twins"]] == ["a/0.png", "b/copy.jpg"]
    eclad_json("review", out, "--expected", "twin-labels")
    assert not eclad.read_audit(out).failed


def test_folders_of_splits_show_their_leaks(tmp_path):
    write_noise(tmp_path / "data/train"), write_noise(tmp_path / "data/test", 6, seed=1)
    assert not doubts(eclad.check_data(tmp_path / "data", out=tmp_path / "a.zarr"))
    shutil.copy(tmp_path / "data/train/a/0.png", tmp_path / "data/test/a/leak.png")
    assert doubts(eclad.check_data(tmp_path / "data", out=tmp_path / "b.zarr")) == {"twin-splits"}


def test_an_image_that_two_splits_list_is_a_doubt(tmp_path):
    data = write_boxed(tmp_path / "data", 8) / "data.yaml"
    assert not doubts(eclad.check_data(data, out=tmp_path / "a.zarr"))
    data.write_text(data.read_text() + "train: images\n")
    assert doubts(eclad.check_data(data, out=tmp_path / "b.zarr")) == {"guess:splits"}


def test_columns_that_give_the_class_away_or_span_the_splits(tmp_path):
    files = sorted(write_noise(tmp_path).rglob("*.png"))
    labels, turns = [file.parent.name for file in files], np.arange(len(files))
    columns = {
        "scanner": labels,
        "split": np.where(turns % 2, "train", "test"),
        "ward": turns % 6,
        "bed": turns % 5,
    }
    pd.DataFrame({"path": files, "label": labels} | columns).to_csv(tmp_path / "a.csv", index=False)
    for group, expected in (("ward", set()), ("bed", {"group-splits"})):
        result = eclad.check_data(tmp_path / "a.csv", group=group, out=tmp_path / "a.zarr")
        assert doubts(result) == {"column:scanner", *expected}


@pytest.mark.parametrize(
    ("data", "options", "classes"),
    [
        ("images", {}, ["all images"]),
        ("boxed/data.yaml", {}, ["red", "green"]),
        ("names.csv", {}, ["green", "red"]),
        ("columns.csv", {"targets": ["red", "green"]}, ["red", "green"]),
        ("numbers.csv", {"targets": ["net"]}, ["higher net", "lower net"]),
    ],
)
@pytest.mark.slow_after(2)
def test_any_kind_of_labels_gets_a_page(tmp_path, data, options, classes):
    write_boxed(write_squares(tmp_path, 16) / "boxed", 16)
    result = eclad.check_data(tmp_path / data, out=tmp_path / "a.zarr", **options)
    assert result.run.class_names == classes
    assert len(page_data(eclad.write_report(result.run))["cases"]) == 16
    assert len(result.run.find(class_=classes[0], out=tmp_path / "found.csv")) > 0


def test_commands_that_need_a_model_say_so(tmp_path, patches):
    run = eclad.check_data(patches, out=tmp_path / "a.zarr").run
    calls = (
        lambda: eclad.repair(run, flagged=True, out=tmp_path / "w.safetensors"),
        lambda: eclad.compare(run, run, out=tmp_path / "c"),
        lambda: eclad.validate(run),
        lambda: run.explain(red_detector(), patches),
        lambda: run.find(wrong=True),
    )
    for call in calls:
        with pytest.raises(InputError, match=r"of the data|check-data"):
            call()
    assert eclad_json("info", run.path)["concepts"] == []
    assert eclad_json("audit", run.path, "--seeds", 0)["outcome"]


@pytest.mark.slow
@pytest.mark.parametrize("marked", ["b", "ab"])
def test_writing_is_a_doubt_only_if_it_goes_with_one_class(tmp_path, monkeypatch, marked):
    monkeypatch.delenv("ECLAD_REFERENCES")
    data = write_noise(tmp_path / "data", 20)
    for file in data.glob(f"[{marked}]/*.png"):
        picture = Image.open(file).resize((224, 224), Image.Resampling.BICUBIC)
        ImageDraw.Draw(picture).text((10, 10), "LOT 47", "white", font_size=24)
        picture.save(file)
    for file in data.rglob("*.png"):
        Image.open(file).resize((224, 224), Image.Resampling.BICUBIC).save(file)
    result = eclad.check_data(data, out=tmp_path / "a.zarr")
    assert {tuple(x["classes"]) for x in result.causes} == ({("b",)} if marked == "b" else set())
    assert all(min(each["share"].values()) > 0.8 for each in result.causes)
