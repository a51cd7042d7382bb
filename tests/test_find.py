"""`find`: its filters, its ranking, and the files that it writes."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids._files import read_csv, to_csv
from eclad_rapids.runs.mask_export import _annotation
from eclad_rapids.store.columns import read_circumstances
from tests import releases
from tests.helpers import (
    SIZE,
    eclad_cli,
    eclad_json,
    red_detector,
    snapshot,
    tiny_net,
    write_patches,
)
from tests.scenes import OPTIONS, Reader

CLASSES = {"-ve": 0, "+ve": 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run of tall images with red patches of several sizes, and three wrong labels."""
    root = tmp_path_factory.mktemp("find")
    data, rows = write_patches(root / "images", 8), []
    for index, path in enumerate(sorted(data.rglob("*.png"))):
        pixels = np.array(Image.open(path))
        if path.parent.name == "red":
            pixels[: 2 * (index % 4), 12:18] = (230, 20, 20)
        Image.fromarray(pixels.repeat(3, axis=0).repeat(2, axis=1)).save(path)
        is_red = (path.parent.name == "red") != (index in (0, 9, 10))
        rows.append((path, "+ve" if is_red else "-ve", "test" if index % 2 else "train", "x"))
    pd.DataFrame(rows, columns=["path", "label", "split", "area"]).to_csv(
        root / "l.csv", index=False
    )
    options = {"size": SIZE, "n_concepts": 3, "layers": ["1", "2"], "class_map": CLASSES}
    run = eclad.extract(red_detector(), root / "l.csv", out=root / "run.zarr", **options)
    return eclad.review(run, name={run.concepts.index[0]: "patch"})


def red_pixels(run, name):
    return np.asarray(Image.open(run.path.parent / "images" / name))[..., 0] == 230


def test_errors_come_first_and_filters_combine(run):
    images, found = run.images, run.find()
    assert found["correct"].tolist() == [False] * 3 + [True] * 13
    assert found["confidence"][:3].is_monotonic_decreasing
    assert found["confidence"][3:].is_monotonic_increasing
    assert set(run.find(wrong=True)["name"]) == {"plain/000.png", "red/001.png", "red/002.png"}
    assert run.find(wrong=True, class_="-ve", split="test")["name"].tolist() == ["red/001.png"]
    assert run.find(predicted="+ve")["name"].str.startswith("red/").tolist() == [True] * 8
    middle = (images["confidence"].min() + images["confidence"].max()) / 2
    low, high = run.find(max_confidence=middle), run.find(min_confidence=middle)
    assert low["confidence"].max() < middle < high["confidence"].min()
    assert len(low) + len(high) == 16


def test_a_concept_ranks_by_its_area(run):
    found = eclad.find(run.path, concept="patch")
    expected = [red_pixels(run, name).mean() for name in found["name"]]
    assert len(found) == 8 and expected == sorted(expected, reverse=True)
    np.testing.assert_allclose(found["area"], expected, atol=0.02)
    assert set(found["concept_name"]) == {"patch"} and set(found["area_manifest"]) == {"x"}
    listed = eclad_json("find", run.path, "--concept", "patch", "--limit", 2)["images"]
    assert [row["name"] for row in listed] == found["name"][:2].tolist()


def test_the_table_is_a_manifest_that_extract_reads(run, extract, tmp_path):
    result = eclad_cli("find", run.path, "--split", "test", "--out", tmp_path / "found.csv")
    assert "8 images" in result.stdout
    assert set(pd.read_csv(tmp_path / "found.csv")["label"]) == {"'+ve", "'-ve"}  # no formulas
    assert to_csv(pd.DataFrame({"a": ["-1.5", "-1+1"]})) == "a\n-1.5\n'-1+1\n"
    again = extract(red_detector(), tmp_path / "found.csv", class_map=CLASSES)
    expected = run.find(split="test").sort_index()
    assert again.images[["name", "class"]].values.tolist() == (
        expected[["name", "class"]].values.tolist()
    )


@pytest.mark.slow
def test_a_check_of_that_manifest_does_not_take_the_answers_for_clues(checked_scenes, tmp_path):
    eclad.find(checked_scenes / "flaw.zarr", out=tmp_path / "found.csv")
    audit = eclad.check(Reader("red"), tmp_path / "found.csv", out=tmp_path / "a.zarr", **OPTIONS)
    assert audit.outcome == "none-found"


def test_masks_have_the_images_own_size_and_need_only_the_store(run, tmp_path):
    images = run.path.parent / "images"
    files = {"save_masks": tmp_path / "masks", "save_coco": tmp_path / "coco.json"}
    images.rename(away := images.with_name("away"))
    try:
        found = run.find(concept="patch", **files)
    finally:
        away.rename(images)
    coco = COCO(files["save_coco"])
    (category,) = coco.getCatIds(catNms=["patch"])
    assert len(coco.anns) == len(list(files["save_masks"].rglob("*.png"))) == len(found) == 8
    for annotation in coco.loadAnns(coco.getAnnIds(catIds=[category])):
        name = coco.imgs[annotation["image_id"]]["file_name"]
        png, truth = np.asarray(Image.open(files["save_masks"] / name)), red_pixels(run, name)
        assert png.shape == (96, 64) and ((png > 0) & truth).sum() > 0.8 * ((png > 0) | truth).sum()
        np.testing.assert_array_equal(255 * coco.annToMask(annotation), png)


def test_without_a_concept_coco_has_them_all(run, tmp_path):
    run.find(limit=2, save_coco=tmp_path / "coco.json")
    coco = COCO(tmp_path / "coco.json")
    assert len(coco.cats) == 3 and len(coco.imgs) == 2
    for image in coco.imgs:
        assert (sum(map(coco.annToMask, coco.imgToAnns[image])) == 1).all()


@pytest.mark.parametrize("seed", range(20))
def test_pycocotools_agrees_with_an_annotation(seed):
    mask = np.random.default_rng(seed).random((5, 7)) < (0.2, 0.8, 1)[seed % 3]
    annotation = _annotation(mask)
    encoded = coco_masks.frPyObjects(annotation["segmentation"], 5, 7)
    assert encoded == coco_masks.encode(np.asfortranarray(mask, np.uint8))
    assert annotation["bbox"] == coco_masks.toBbox(encoded).tolist()
    assert annotation["area"] == coco_masks.area(encoded)


def test_no_match_gives_empty_files(run, tmp_path):
    flags = ("--out", tmp_path / "none.csv", "--save-coco", tmp_path / "none.json")
    result = eclad_cli("find", run.path, "--concept", "patch", "--predicted=-ve", *flags)
    assert result.stdout.startswith("0 images")
    assert pd.read_csv(tmp_path / "none.csv").empty and not COCO(tmp_path / "none.json").anns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concept": "pach"}, "Did you mean patch"),
        ({"concept": -1}, "0 to 2"),
        ({"class_": "red"}, "It has \\+ve, -ve"),
        ({"split": "Test"}, "Did you mean test"),
        ({"min_confidence": 0.9, "max_confidence": 0.1}, "Swap them"),
        ({"max_confidence": 80}, "between 0 and 1"),
        ({"save_masks": "masks"}, "Add --concept"),
        ({"out": "l.csv"}, "add --overwrite"),
        ({"out": "run.zarr/found.csv"}, "inside the store"),
        ({"out": "a.csv", "save_coco": "a.csv"}, "into one file"),
        ({"concept": "patch", "save_masks": "images", "overwrite": True}, "the run's images"),
    ],
)
def test_a_bad_request_writes_nothing(run, monkeypatch, options, message):
    monkeypatch.chdir(run.path.parent)
    before = snapshot(run.path.parent)
    with pytest.raises(InputError, match=message):
        run.find(**options)
    assert snapshot(run.path.parent) == before


def test_a_released_run_says_that_it_has_no_confidence(tmp_path):
    shutil.unpack_archive(releases.FIXTURES / "release-1.tar.xz", tmp_path, filter="data")
    assert len(eclad_json("find", tmp_path / "ace.zarr", "--concept", 0)["images"]) > 0
    with pytest.raises(InputError, match="stored no confidence"):
        eclad.find(tmp_path / "ace.zarr", max_confidence=0.5)


def with_columns(patches, path, **columns):
    files = sorted(patches.glob("*/*.png"))
    pd.DataFrame({"path": files} | columns).to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    ("labels", "n_outputs"),
    [
        ({"grade": ["plain"] * 6 + ["red"] * 6}, 2),
        ({"Area": [1.5 + i for i in range(12)]}, 1),
        ({"spot": [0, 1, 1] * 4, "block": [0, 1] * 6}, 2),
    ],
    ids=["classes", "measurement", "several"],
)
@pytest.mark.slow_after(1)
def test_the_table_keeps_the_users_columns(extract, patches, tmp_path, labels, n_outputs):
    others = {
        name: [f"{name} {i}" for i in range(12)]
        for name in ("label", "confidence", "name", "+/- x")
    }
    data = with_columns(patches, tmp_path / "list.csv", **labels, **others)
    options, found = {"model": tiny_net(n_outputs), "targets": list(labels)}, tmp_path / "found.csv"
    run = extract(data=data, **options)
    n_found = len(run.find(concept=int(run.concepts["presence"].idxmax()), out=found))
    given, written = (read_csv(path, ()).set_index("path") for path in (data, found))
    pd.testing.assert_frame_equal(written[given.columns], given.loc[written.index])
    assert n_found == 12 and "concept_name" in written
    again = extract(data=found, **options)
    assert {"name", "confidence", "+/- x"} <= set(read_circumstances(again._stored.store))
    assert "concept_name" not in read_circumstances(again._stored.store)
    pd.testing.assert_frame_equal(again.performance, run.performance)


def test_interrupted_masks_go_on_and_other_files_stay(red_run, tmp_path):
    options = {"concept": int(red_run.concepts.index[0]), "save_masks": tmp_path}
    red_run.find(**options)
    first, second, *_ = files = sorted(tmp_path.rglob("*.png"))
    content = first.read_bytes()
    first.unlink()
    red_run.find(**options)
    assert first.read_bytes() == content and sorted(tmp_path.rglob("*.png")) == files
    second.write_text("mine")
    with pytest.raises(InputError, match="would be replaced"):
        red_run.find(**options)
