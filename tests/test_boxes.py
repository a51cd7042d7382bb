"""Detection with ground truth: the formats, the scores, the errors and the tests."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from pycocotools import mask
from pycocotools.cocoeval import COCOeval

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.sources.boxes.drawn_masks import drawn_masks
from eclad_rapids.sources.factory import open_source
from eclad_rapids.tasks import box_scores
from tests.boxed_things import OUTPUTS, write_boxed
from tests.counted_things import OPTIONS, SIZE, Squares, boxes, counts_of, needing_blue, regions
from tests.helpers import eclad_cli, eclad_json, page_data, red_detector, write_patches
from tests.simulated_gpu import REAL_AND_SIMULATED

DETECTING = OPTIONS | {"class_map": OUTPUTS}
QUICKLY = DETECTING | {"method": "evidence", "test_concepts": False}


def with_errors(number, found):
    """Spoil the truth of four images that each have one red square."""
    if number not in (1, 5, 9, 13):
        return found
    ((_, x0, y0, x1, y1),) = found
    shift = 4 if x0 < 24 else -4
    far = (0, 40 * (x0 < 24), 0, 40 * (x0 < 24) + 8, 8)
    return {
        1: [],
        5: [(1, x0, y0, x1, y1)],
        9: [(0, x0 + shift, y0, x1 + shift, y1)],
        13: [*found, far],
    }[number]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_boxed(tmp_path_factory.mktemp("boxed"), change=with_errors)


@pytest.fixture(scope="module")
def run(data):
    return eclad.extract(
        Squares(boxes), data / "data.yaml", out=data.parent / "boxed.zarr", **QUICKLY
    )


@pytest.mark.parametrize("name", ["coco.json", "Annotations/*.xml", "."])
def test_every_format_gives_the_same_result(data, run, tmp_path, name):
    other = eclad.extract(Squares(boxes), data / name, out=tmp_path / "a.zarr", **QUICKLY)
    pd.testing.assert_frame_equal(other.performance.sort_index(), run.performance.sort_index())
    assert other.images["misses"].equals(run.images["misses"])


@pytest.mark.parametrize("where", REAL_AND_SIMULATED)
@pytest.mark.slow
def test_the_device_scores_alike(data, run, tmp_path, where):
    other = eclad.extract(
        Squares(boxes), data, out=tmp_path / "a.zarr", **QUICKLY | {"device": where}
    )
    pd.testing.assert_frame_equal(other.performance, run.performance)


def test_misses_and_false_alarms_are_counted_explained_and_shown(run):
    red = run.performance.loc["red"]
    assert (red["boxes"], red["precision"], red["recall"]) == (11, 9 / 12, 9 / 11)
    concept = run.concepts.query("evidence_for == 'red'").index[0]
    on = f", on concept {concept})"
    assert run.find(wrong=True).set_index("name")["box_errors"].to_dict() == {
        "001.png": f"false alarm: red (nothing there{on}",
        "005.png": f"missed: green (another class{on}; false alarm: red (another class{on}",
        "009.png": f"missed: red (badly placed{on}; false alarm: red (badly placed{on}",
        "013.png": "missed: red (nothing found)",
    }
    assert sorted(x["name"][:3] for x in eclad_json("find", run.path, "--missed")["images"]) == [
        "005",
        "009",
        "013",
    ]
    assert sorted(run.find(false_alarms=True).index) == [1, 5, 9]
    cases = page_data(eclad.write_report(run))["cases"]
    drawn = {
        x["id"]: (bool(x["misses"]), bool(x["alarms"])) for x in cases if x["outcome"] == "wrong"
    }
    assert drawn == {1: (False, True), 5: (True, True), 9: (True, True), 13: (True, False)}


def test_a_box_under_the_confidence_is_missed_but_counts_for_the_ap(data, run, tmp_path):
    strict = eclad.extract(
        Squares(boxes), data, out=tmp_path / "a.zarr", min_confidence=0.99, **QUICKLY
    )
    assert strict.images.at[3, "box_errors"].count("too unsure") == 2
    assert strict.performance["recall"].max() == 0
    assert strict.performance["ap"].equals(run.performance["ap"])


@pytest.mark.parametrize("seed", range(3))
def test_scoring_by_blocks_equals_pycocotools_on_the_whole(seed, capsys):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 0.6, (80, 2))
    truth = pd.DataFrame(
        np.c_[corners, corners + rng.uniform(0.1, 0.4, (80, 2))], columns=box_scores.CORNERS
    )
    truth = truth.assign(
        image=rng.integers(0, 12, 80),
        is_unscored=rng.random(80) < 0.1,
        **{"class": rng.integers(0, 3, 80)},
    )
    found = truth.sample(150, replace=True, random_state=seed).assign(odds=rng.normal(size=150))
    found[box_scores.CORNERS] += rng.normal(0, 0.02, (150, 4))
    parts = [
        box_scores.matched(*(x[x["image"] // 4 == k] for x in (truth, found)))[1] for k in range(3)
    ]
    sizes = truth["class"][~truth["is_unscored"]].value_counts()
    ours = [
        box_scores.average_precisions(own, sizes[k]) for k, own in pd.concat(parts).groupby("class")
    ]
    everything = list(range(12)), [0, 1, 2]
    judge = COCOeval(
        box_scores._as_coco(truth, *everything, iscrowd=truth["is_unscored"]),
        box_scores._as_coco(found, *everything, score=found["odds"]),
        "bbox",
    )
    judge.evaluate(), judge.accumulate(), judge.summarize()
    assert [np.mean(ours), np.mean(ours, axis=0)[0]] == pytest.approx(judge.stats[:2])
    assert 0.2 < np.mean(ours) < 0.8


def by_blue(cells):
    """Puts a red box into the middle of any image that has blue."""
    scores = (8 * counts_of(cells)[:, 2:] - 4).sigmoid()
    box = cells.new_tensor([[20, 20, 28, 28]])
    return [{"boxes": box, "labels": torch.ones(1, dtype=torch.long), "scores": x} for x in scores]


@pytest.mark.parametrize(
    ("head", "outcome"),
    [(boxes, "none-found"), (by_blue, "shortcut"), (needing_blue(boxes), "doubt")],
)
@pytest.mark.slow_after(1)
def test_a_box_must_survive_its_surroundings_and_need_its_object(tmp_path, head, outcome):
    data = write_boxed(tmp_path / "data", 64, blue=lambda red: red)
    result = eclad.check(Squares(head), data / "coco.json", out=tmp_path / "a.zarr", **OPTIONS)
    found = [x for x in result.checks if x["kind"] == "surroundings" and "red" in x["classes"]]
    assert [each["outcome"] for each in found] == [outcome]
    if head is boxes:
        assert {x["outcome"] for x in result.checks if x["kind"] == "masks"} == {
            "none-found",
            "note",
        }
        (figures,) = (x["figures"] for x in result.checks if x["kind"] == "performance")
        assert (figures["map50"], figures["map"]) == (1, 1)


@pytest.mark.slow
def test_a_policy_can_set_a_floor_on_the_ap(data, tmp_path):
    (tmp_path / "policy.toml").write_text("[floors]\nap50 = 0.95\n")
    result = eclad.check(
        Squares(boxes), data, out=tmp_path / "a.zarr", policy=tmp_path / "policy.toml", **DETECTING
    )
    assert "AP50" in result.failure


@pytest.mark.slow
def test_a_segmenter_need_not_fill_a_loose_box(tmp_path):
    def loose(_, found):
        return [
            (k, max(0, a - 4), max(0, b - 4), min(SIZE, c + 4), min(SIZE, d + 4))
            for k, a, b, c, d in found
        ]

    data = write_boxed(tmp_path / "data", change=loose)
    result = eclad.check(
        Squares(regions), data, task="segmentation", out=tmp_path / "a.zarr", **DETECTING
    )
    (overlap,) = (each for each in result.checks if each["kind"] == "overlap")
    assert overlap["figures"]["iou"] < 0.4
    assert (overlap["outcome"], overlap["figures"]["inside"]) == ("note", 1)


def test_annotations_are_a_classifiers_masks_too(tmp_path):
    data, images, things = write_patches(tmp_path / "data", 8), [], []
    for k, file in enumerate(sorted(data.glob("red/*.png"))):
        images.append(
            {"id": k, "file_name": f"data/red/{file.stem}.jpg", "width": 32, "height": 32}
        )
        things.append({"image_id": k, "category_id": 1, "bbox": [0, 0, 12, 32]})
    document = {"images": images, "annotations": things, "categories": [{"id": 1, "name": "left"}]}
    (tmp_path / "left.json").write_text(json.dumps(document))
    options = {"size": 32, "layers": ["1", "2"], "workers": 0, "out": tmp_path / "a.zarr"}
    result = eclad.check(red_detector(), data, masks=tmp_path / "left.json", **options)
    assert result.shortcuts.index.tolist() == ["red"]
    assert result.shortcuts.at["red", "evidence_outside"] > 0.9
    assert eclad.audit(result.run, model=red_detector(), seeds=0).shortcuts.equals(result.shortcuts)


def test_polygons_and_run_lengths_are_drawn_as_pycocotools_draws_them(tmp_path):
    triangle = [[4, 4, 40, 8, 10, 44]]
    expected = mask.decode(mask.frPyObjects(triangle, SIZE, SIZE))[..., 0]
    packed = mask.encode(np.asfortranarray(expected))
    root = write_boxed(tmp_path, 4)
    document = json.loads((root / "coco.json").read_text())
    outlines = (triangle, packed | {"counts": packed["counts"].decode()})
    document["annotations"] = [
        {"image_id": k, "category_id": 1, "bbox": [4, 4, 36, 40], "segmentation": each}
        for k, each in enumerate(outlines)
    ]
    (root / "coco.json").write_text(json.dumps(document))
    (root / "labels" / "000.txt").write_text("0 " + " ".join(str(x / SIZE) for x in triangle[0]))
    for name, index, is_loose in (
        ("coco.json", 0, False),
        ("coco.json", 1, False),
        ("data.yaml", 0, True),
    ):
        masks = drawn_masks(root / name, ["000.png", "001.png"], np.full((2, 2), SIZE), None)
        drawn = np.asarray(masks._picture(index)) > 0
        assert (drawn & expected).sum() / (drawn | expected).sum() > 0.9
        assert masks.is_loose == is_loose


def test_a_changed_box_is_another_input(tmp_path):
    data = write_boxed(tmp_path / "data", 8)
    eclad.extract(Squares(boxes), data, out=tmp_path / "a.zarr", **QUICKLY)
    (data / "labels" / "001.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    with pytest.raises(InputError, match="other boxes"):
        eclad.extract(Squares(boxes), data, out=tmp_path / "a.zarr", **QUICKLY)


def test_yolos_layouts_and_names(tmp_path):
    root = write_boxed(tmp_path / "train", 4)
    (root / "data.yaml").unlink()
    assert open_source(root).label_names == ("0", "1")
    (tmp_path / "list.txt").write_text("./train/images/001.png\r\n./train/images/002.png\r\n")
    (tmp_path / "data.yaml").write_text("val: list.txt\ntest:\nnames:\n  0: no\n  1: 007\n")
    assert open_source(tmp_path / "data.yaml").labels.tolist() == [[1, 0], [0, 1]]
    (tmp_path / "data.yaml").write_text("train: ../train/images\nnames: [no, 007]\n")
    assert open_source(tmp_path).label_names == ("no", "007")


@pytest.mark.parametrize(
    ("file", "old", "new", "data", "message"),
    [
        ("labels/001.txt", "0 ", "7 ", "data.yaml", r"001\.txt .* no class 7"),
        ("labels/001.txt", "0 0.", "0 20.", "data.yaml", "outside its image"),
        ("labels/001.txt", "\n", " 0.9\n", "data.yaml", "6 numbers"),
        ("data.yaml", "names", "nom", "data.yaml", "lacks 'names'"),
        (
            "data.yaml",
            "val: images",
            "val: pictures",
            "data.yaml",
            "pictures, which does not exist",
        ),
        ("coco.json", '"image_id": 1', '"image_id": 91', "coco.json", "no image has the id 91"),
        ("coco.json", "002.png", "gone.png", "coco.json", r"gone\.png, which do not exist"),
        ("coco.json", '"width": 48', '"width": 96', "coco.json", "boxes would lie elsewhere"),
        ("Annotations/001.xml", "</size>", "", "Annotations/*.xml", r"001\.xml as Pascal VOC"),
    ],
)
def test_bad_annotations_are_named(tmp_path, file, old, new, data, message):
    root = write_boxed(tmp_path / "data", 4)
    (root / file).write_text((root / file).read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        eclad.extract(Squares(boxes), root / data, out=tmp_path / "a.zarr", **QUICKLY)


def test_keypoints_are_no_polygon_and_a_test_split_may_be_missing(tmp_path):
    root = write_boxed(tmp_path, 4)
    (root / "data.yaml").write_text(
        "val: images\ntest: ../test\nnames: [a, b]\nkpt_shape: [1, 2]\n"
    )
    (root / "labels" / "000.txt").write_text("0 0.5 0.5 0.5 0.5 0.9 0.9\n")
    assert open_source(root).annotations.images["000.png"].boxes[0, :4].tolist() == [
        0.25,
        0.25,
        0.75,
        0.75,
    ]


def test_voc_has_splits_and_images_with_no_file_of_their_own(tmp_path):
    root = write_boxed(tmp_path, 4)
    (root / "Annotations" / "000.xml").unlink()
    (lists := root / "ImageSets" / "Main").mkdir(parents=True)
    for split, stems in (
        ("train", "000\n001"),
        ("val", "002\r\n003\r\n"),
        ("trainval", "000\n002"),
    ):
        (lists / f"{split}.txt").write_text(stems)
    images = open_source(root / "Annotations" / "*.xml")
    assert images.manifest_columns()["split"].tolist() == ["train", "train", "val", "val"]
    assert images.labels.sum(axis=1).tolist() == [0, 1, 1, 2]


@pytest.mark.slow
def test_a_run_keeps_to_its_own_annotations_and_follows_them_when_they_move(tmp_path):
    root = write_boxed(tmp_path / "old", 8)
    run = eclad.check(Squares(boxes), root / "coco.json", out=tmp_path / "a.zarr", **OPTIONS).run
    (root := root.rename(tmp_path / "new")).joinpath("data.yaml").write_text("broken")
    again = eclad.audit(run, model=Squares(boxes), data=root / "coco.json", seeds=0)
    assert again.run.attributes["audit"]["masks"] == str(root / "coco.json")


def test_errors_of_boxes_need_boxes(red_run):
    assert "need a detector's run" in eclad_cli("find", red_run.path, "--missed").stderr
