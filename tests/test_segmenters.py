"""How a segmenter's output is read: which map, over what area, and what its outputs mean."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.methods.evidence import locality
from eclad_rapids.models.weights import CARD_ATTRIBUTE, ModelCard
from eclad_rapids.options.checks import CheckOptions
from eclad_rapids.pipeline.inputs import open_inputs
from tests.counted_things import COLOURS, OPTIONS, SIZE, Squares, regions, write_squares
from tests.helpers import Wrapped


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Squares, with masks in `masks` that number red 1 and green 2."""
    root = write_squares(tmp_path_factory.mktemp("squares"), 16)
    (root / "masks").mkdir()
    for file, labels in zip(
        sorted(root.glob("images/*")), true_labels(root / "images"), strict=True
    ):
        Image.fromarray(labels).save(root / "masks" / file.name)
    return root / "images"


def true_labels(data):
    pixels = np.stack([Image.open(file) for file in sorted(data.iterdir())])
    red, green = ((pixels == COLOURS[name]).all(axis=3) for name in ("red", "green"))
    return (red + 2 * green).astype(np.uint8)


def opened(model, data, **options):
    options = CheckOptions(model, data, **OPTIONS | {"task": "segmentation"} | options)
    return open_inputs(model, None, data, options, asked=options, masks=options)


def reading(*arguments, **options):
    return opened(*arguments, **options).trace.logit_location


def found(model, data, tmp_path, **options):
    options = (
        OPTIONS | {"task": "segmentation", "test_concepts": False, "method": "evidence"} | options
    )
    return eclad.extract(model, data, out=tmp_path / "run.zarr", **options).read("found_class")


def each_alone(cells):
    return 12 * cells[:, :2] - 6


@pytest.mark.parametrize(
    "head",
    [
        regions,
        each_alone,
        lambda cells: regions(cells)[:, [1, 2, 0]],
        lambda cells: regions(cells).permute(0, 2, 3, 1),
        lambda cells: {"features": cells, "masks": regions(cells), "score": cells.mean((1, 2, 3))},
        lambda cells: (regions(cells).softmax(dim=1), regions(cells)),
    ],
    ids=["softmax", "sigmoids", "background last", "channels last", "dict", "with its softmax"],
)
def test_the_regions_are_the_models(data, tmp_path, head):
    model = Wrapped(lambda net, x: net(x), Squares(head))
    options = {"output": 1} if isinstance(head(torch.ones(1, 3, 4, 4)), tuple) else {}
    np.testing.assert_array_equal(found(model, data, tmp_path, **options), true_labels(data))


def test_a_single_map_may_lack_its_axes(data, tmp_path):
    model = Squares(lambda cells: each_alone(cells)[:, 0].squeeze())
    np.testing.assert_array_equal(
        found(model, data, tmp_path, batch_size=1), true_labels(data) == 1
    )


@pytest.mark.parametrize(
    ("cut", "margins"),
    [
        (lambda maps: maps, (0, 0, 0, 0)),
        (lambda maps: maps[..., 3:-3, 3:-3], (6, 6, 6, 6)),
        (lambda maps: maps[..., 6:-6, 6:-6], (12, 12, 12, 12)),
        (lambda maps: maps[..., :-4, :-4], (0, 0, 8, 8)),
        (lambda maps: functional.pad(maps, (0, 8, 0, 8)), (0, 0, -16, -16)),
        (lambda maps: functional.interpolate(maps, 20, mode="bilinear"), (0, 0, 0, 0)),
    ],
    ids=["whole", "middle", "half the side", "corner", "padded", "resized"],
)
def test_the_area_of_a_map_is_measured(data, tmp_path, cut, margins):
    model = Squares(lambda cells: cut(each_alone(cells)[:, :1]))
    assert reading(model, data).margins == margins
    if any(margins):
        top, left, bottom, right = np.clip(margins, 0, None)
        seen, expected = np.s_[:, top : SIZE - bottom, left : SIZE - right], 0 * true_labels(data)
        expected[seen] = true_labels(data)[seen] == 1
        np.testing.assert_array_equal(found(model, data, tmp_path), expected)


def test_an_area_that_no_patch_shows_must_be_given(data):
    model = Squares(lambda cells: 0 * cells[:, :1, 2:-2, 2:-2])
    with pytest.raises(InputError, match=r"map of 20 × 20.*--map-margin"):
        reading(model, data)
    assert reading(model, data, map_margin=4).margins == (4, 4, 4, 4)


class TwoMaps(Squares):
    """Returns a rough map of red, and then a fine one of red or of blue."""

    def __init__(self, colour, pooling):
        super().__init__(nn.Identity())
        self.pooling, self.rough, self.final = pooling, nn.Conv2d(3, 1, 1), nn.Conv2d(3, 1, 1)
        for head, channel in ((self.rough, 0), (self.final, colour)):
            head.weight.data[:], head.bias.data[:] = 12 * torch.eye(3)[channel, :, None, None], -6

    def forward(self, inputs):
        cells = super().forward(inputs)
        rough = self.rough(functional.avg_pool2d(cells, self.pooling))
        return [functional.interpolate(rough, cells.shape[2:]), self.final(cells)]


def test_the_final_map_is_the_finest_of_like_ones_or_the_one_that_fits_the_masks(data):
    masks = data.with_name("masks")
    assert reading(TwoMaps(0, 2), data).part == (1,)
    for model in (TwoMaps(2, 1), TwoMaps(2, 2)):
        with pytest.raises(InputError, match=r"several maps.*--output"):
            reading(model, data)
        assert reading(model, data, masks=masks).part is None  # which is the first
        assert reading(model, data, output=1).part == (1,)
    with pytest.raises(InputError, match=r"no part 'final'\. Choose from 0, 1"):
        reading(model, data, output="final")


def test_low_logits_alone_do_not_make_a_sigmoid(data):
    model = Squares(lambda cells: regions(cells) - 20)
    with pytest.raises(InputError, match="--activation softmax or --activation sigmoid"):
        reading(model, data)
    assert reading(model, data, masks=data.with_name("masks")).competes
    assert reading(model, data, activation="softmax").competes
    assert not reading(model, data, activation="sigmoid").competes


def halves(cells):
    """Output 0 on the left and output 1 on the right, but output 2 on red."""
    x = torch.linspace(-1, 1, cells.shape[3]).expand_as(cells[:, 0])
    return torch.stack([2 - x, 2 + x, 8 * cells[:, 0]], dim=1)


def test_a_background_that_nothing_shows_must_be_named(data):
    with pytest.raises(InputError, match=r"which is the background.*--class-map"):
        reading(Squares(halves), data)
    assert opened(Squares(halves), data, class_map={"red": 2}).class_outputs == (2,)


def named(model, *names):
    setattr(model, CARD_ATTRIBUTE, ModelCard("named", class_names=names))
    return model


def test_names_show_the_background_or_that_there_is_none(data):
    assert reading(named(Squares(halves), "road", "Unlabeled", "car"), data).background == 1
    assert reading(named(Squares(halves), "road", "sky", "car"), data).background is None


def overlap(model, data, masks, out, **options):
    result = eclad.check(
        model, data, masks=masks, out=out, task="segmentation", **OPTIONS, **options
    )
    (finding,) = (each for each in result.checks if each["kind"] == "overlap")
    return result, finding


def test_a_model_that_finds_nothing_is_doubted_and_not_its_masks(data, tmp_path):
    blind = Squares(lambda cells: cells[:, :1] - 100)
    result, finding = overlap(
        blind, data, data.with_name("masks"), tmp_path / "r.zarr", fail_above=0.5
    )
    assert (result.outcome, finding["outcome"], finding["figures"]["iou"]) == ("doubt", "doubt", 0)
    assert result.failed and "IoU of 0.00" in eclad.write_report(result.run).read_text()


@pytest.mark.parametrize(("is_right", "iou"), [(True, 1), (False, 1 / 3)])
@pytest.mark.slow
def test_a_scene_is_compared_class_by_class(data, tmp_path, is_right, iou):
    (tmp_path / "masks").mkdir()
    side = np.indices((SIZE, SIZE))[int(is_right)] >= SIZE // 2
    for file, labels in zip(sorted(data.iterdir()), true_labels(data), strict=True):
        Image.fromarray(np.where(labels == 1, 2, side).astype(np.uint8)).save(
            tmp_path / "masks" / file.name
        )
    model = named(Squares(halves), "road", "sky", "car")
    _, finding = overlap(model, data, tmp_path / "masks", tmp_path / "r.zarr")
    assert finding["figures"]["iou"] == pytest.approx(iou, abs=0.03)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("void", [255, 7])
def test_the_void_is_left_out_of_the_overlap(data, tmp_path, void):
    (tmp_path / "masks").mkdir()
    for file, labels in zip(sorted(data.iterdir()), true_labels(data), strict=True):
        labels[20:30, 4:-4] = void
        Image.fromarray(labels).save(tmp_path / "masks" / file.name)
    options = {} if void == 255 else {"void": [void]}
    _, finding = overlap(Squares(regions), data, tmp_path / "masks", tmp_path / "r.zarr", **options)
    assert finding["figures"]["iou"] == 1


@pytest.mark.parametrize(
    "class_map",
    [{"red": 1}, {"background": 0, "red": 1, "green": 2}, {"wall": 0, "red": 1, "green": 2}],
)
@pytest.mark.slow
def test_the_overlap_is_that_of_the_chosen_classes(data, tmp_path, class_map):
    masks, out = data.with_name("masks"), tmp_path / "r.zarr"
    _, finding = overlap(Squares(regions), data, masks, out, class_map=class_map)
    assert finding["figures"]["iou"] == 1


def test_a_class_that_is_found_in_a_place_has_local_evidence(data, tmp_path, monkeypatch):
    monkeypatch.setattr(locality, "stand_out", lambda *_: False)
    model = Squares(lambda cells: each_alone(cells) * torch.tensor([50, 1])[:, None, None])
    found(model, data, tmp_path)
    assert not eclad.open_run(tmp_path / "run.zarr").no_local_evidence
