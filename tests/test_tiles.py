"""Large images in tiles: a small thing is kept, and found at its place in the whole image."""

import json
from urllib.request import urlopen

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.sources.factory import open_source
from eclad_rapids.sources.tiles import corners
from tests.counted_things import COLOURS, OPTIONS, Squares, boxes
from tests.helpers import page_data, red_detector

SHAPE, SPOT = (150, 260), np.s_[100:108, 200:208]
TILING = {
    "tile": 48,
    "layers": ["1", "2"],
    "method": "evidence",
    "test_concepts": False,
    "workers": 0,
}


@pytest.fixture(scope="module")
def plates(tmp_path_factory):
    root = tmp_path_factory.mktemp("plates")
    for k, name in enumerate(["plain/a.png", "red/a.png", "red/b.png"]):
        pixels = np.random.default_rng(k).integers(110, 140, (*SHAPE, 3), dtype=np.uint8)
        if k:
            pixels[SPOT] = COLOURS["red"]
        (root / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(root / name)
    return root


@pytest.fixture(scope="module")
def run(plates):
    return eclad.extract(red_detector(), plates, out=plates.parent / "tiles.zarr", **TILING)


@given(st.tuples(st.integers(1, 300), st.integers(1, 300)), st.integers(16, 100))
def test_tiles_cover_the_image_and_overlap_by_a_quarter(size, side):
    for starts, length in zip(map(np.unique, np.transpose(corners(size, side))), size, strict=True):
        assert (starts[0], starts[-1]) == (0, max(0, length - side))
        assert np.diff(starts).max(initial=0) <= 0.75 * side + 1


def test_a_speck_that_shrinking_loses_is_found_in_its_tiles(plates, run, tmp_path):
    shrunk = eclad.extract(
        red_detector(), plates, out=tmp_path / "a.zarr", **TILING | {"tile": None, "size": 48}
    )
    assert set(shrunk.images["predicted_name"]) == {"plain"}
    found = run.find(predicted="red")
    assert set(found["image_label"]) == {"red"}
    assert {name.partition("@")[0] for name in found["name"]} == {"red/a.png", "red/b.png"}
    assert run.read("labels").shape == (3 * len(corners(SHAPE, 48)), 48, 48)


def test_masks_and_cases_lie_at_the_place_in_the_whole_image(run, tmp_path):
    concept = run.concepts.query("evidence_for == 'red'").index[0]
    (image,) = run.find(concept=concept, limit=1, save_masks=tmp_path / "masks").index
    (mask,) = (np.asarray(Image.open(file)) > 0 for file in (tmp_path / "masks").rglob("*.png"))
    assert mask.shape == SHAPE
    assert mask[SPOT].mean() > 0.9 and mask.sum() < 3 * 64
    (case,) = (x for x in page_data(eclad.write_report(run))["cases"] if x["id"] == image)
    assert (case["size"], case["window"], case["ownSize"]) == ([48, 48], [0, 0, 1, 1], [260, 150])
    place = np.asarray(Image.open(urlopen(case["place"]))).astype(int)
    y, x = np.nonzero(place[..., 1] - place[..., 2] > 80)  # the yellow line
    assert place.shape[:2] == SHAPE
    assert y.min() < 100 < y.max() < y.min() + 56 and x.min() < 200 < x.max() < x.min() + 56


def test_a_coco_file_names_the_whole_images(run, tmp_path):
    run.find(save_coco=tmp_path / "a.json")
    document = json.loads((tmp_path / "a.json").read_text())
    names = {each["id"]: each["file_name"] for each in document["images"]}
    assert sorted(names.values()) == ["plain/a.png", "red/a.png", "red/b.png"]
    assert {"red/a.png", "red/b.png"} <= {names[x["image_id"]] for x in document["annotations"]}


def test_explain_and_a_later_call_keep_to_the_tiles(plates, run):
    explained = run.explain(red_detector(), plates / "red" / "a.png")
    assert len(explained) == len(corners(SHAPE, 48)) and "red" in {x.predicted for x in explained}
    assert eclad.extract(red_detector(), plates, out=run.path, **TILING).images.equals(run.images)
    with pytest.raises(InputError, match="--tile was 48, now 64"):
        eclad.extract(red_detector(), plates, out=run.path, **TILING | {"tile": 64, "size": 48})


@pytest.mark.slow
def test_boxes_label_the_tiles_and_one_image_is_one_opinion(plates, tmp_path):
    images = [
        {"id": k, "file_name": str(x), "width": 260, "height": 150}
        for k, x in enumerate(sorted(plates.rglob("*.png")))
    ]
    things = [{"image_id": k, "category_id": 1, "bbox": [200, 100, 8, 8]} for k in (1, 2)]
    document = {"images": images, "annotations": things, "categories": [{"id": 1, "name": "red"}]}
    (tmp_path / "coco.json").write_text(json.dumps(document))
    result = eclad.check(
        Squares(boxes), tmp_path / "coco.json", tile=48, out=tmp_path / "a.zarr", **OPTIONS
    )
    tiles = result.run.images
    top, left = (tiles[name].astype(int) for name in ("tile_top", "tile_left"))
    whole = tiles[top.between(60, 100) & left.between(160, 200) & tiles["name"].str.match("red")]
    assert len(whole) and not whole["misses"].any() and set(whole["class"]) == {"red"}
    assert result.trials["unit"].nunique() <= 2
    assert result.twins.empty


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_a_turned_image_is_measured_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / f"a.{suffix}", exif=exif)
    images = open_source(tmp_path, labelled=False)
    assert images.upright_size(0) == images.read(0).size == (40, 20)
