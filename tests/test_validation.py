"""Validating runs against masks in each supported layout."""

import shutil

import numpy as np
import pytest
import xarray
from PIL import Image, ImageFilter

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.sources.mask_legend import MaskLegend
from eclad_rapids.sources.masks import MaskFiles
from tests.helpers import eclad_json, red_detector, snapshot, write_patches


def write_images(root):
    """The classes are "good" and "red", at twice the model's size."""
    return write_patches(root / "set" / "test", 10, ("good", "red"), size=64)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def store(data, tmp_path_factory):
    options = {"size": 32, "n_concepts": 3, "layers": ["1"], "device": "cpu"}
    out = tmp_path_factory.mktemp("runs") / "run.zarr"
    return eclad.extract(red_detector(), data, out=out, test_concepts=False, **options).path


@pytest.fixture
def run(store, copy_of):
    return copy_of(store)


def label_map(image):
    pixels = np.asarray(Image.open(image))
    return (1 * (pixels[..., 0] == 230) + 2 * (pixels[..., 2] == 230)).astype(np.uint8)


def white_on_red(image):
    return Image.fromarray((label_map(image) == 1).astype(np.uint8) * 255)


def write_masks(data, folder, draw, suffix=".png", classes="*"):
    for image in sorted(data.glob(f"{classes}/*")):
        (folder / image.parent.name).mkdir(parents=True, exist_ok=True)
        draw(image).save(folder / image.parent.name / f"{image.stem}{suffix}")
    return folder


def assert_only_the_top_concept_is_aligned(result):
    assert result.concepts["aligned_pixels"].tolist() == [True, False, False]
    assert result.concepts["jaccard"].iloc[0] > 0.8
    assert result.per_pixel.rc > -0.2
    assert result.per_pixel.ic > 0.95


def with_palette(image):
    picture = Image.fromarray(label_map(image))
    picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return picture


@pytest.mark.parametrize(
    "draw",
    [
        lambda image: Image.fromarray(label_map(image)),
        lambda image: Image.fromarray(label_map(image)).convert("RGB"),
        lambda image: Image.fromarray(label_map(image).astype(np.uint16)),
        with_palette,
    ],
    ids=["grey", "three channels", "16 bits", "palette"],
)
def test_label_maps(run, data, tmp_path, draw):
    masks = write_masks(data, tmp_path / "maps", draw)
    with pytest.raises(InputError, match=r"primitives 0, 1, 2\. Say which"):
        eclad.validate(run, masks)
    result = eclad.validate(run, masks, important=[1])
    assert_only_the_top_concept_is_aligned(result)
    assert result.primitives["images"].to_dict() == {0: 20, 1: 10, 2: 20}


def test_mvtec_needs_no_flags(extract, tmp_path, device_name):
    run = extract(red_detector(), data := write_images(tmp_path), n_concepts=3, layers=["1"])
    write_masks(data, data.parent / "ground_truth", white_on_red, "_mask.png", "red")
    assert_only_the_top_concept_is_aligned(eclad.validate(run, device=device_name, workers=0))


def test_anti_aliased_masks_beside_the_images(extract, tmp_path):
    data = write_images(tmp_path)
    for index, image in enumerate(sorted(data.glob("*/*.png"))):
        soft = white_on_red(image).filter(ImageFilter.GaussianBlur(0.5 + index / 20))
        Image.open(image).save(image.with_suffix(".bmp"))
        soft.save(image)
    run = extract(red_detector(), data, n_concepts=3, layers=["1"], pattern="*.bmp")
    assert_only_the_top_concept_is_aligned(eclad.validate(run))
    assert_only_the_top_concept_is_aligned(
        eclad.validate(run, shutil.move(data, data.parent / "moved"))
    )


def test_images_are_never_taken_for_their_own_masks(run):
    with pytest.raises(InputError, match=r"no mask for good/000\.png"):
        eclad.validate(run)


@pytest.mark.slow
def test_a_synthetic_set_needs_no_flags_and_goes_into_the_store_and_report(
    extract, tmp_path, open_page
):
    run = extract(data=eclad.synthesize("AB", tmp_path / "AB", per_class=20, size=48), size=48)
    assert eclad.read_validation(run) is None
    document = eclad_json("validate", run.path, "--threshold-pixels", 0.01)
    assert [p["name"] for p in document["primitives"] if p["important"]] == ["A", "B"]
    assert (document["per_pixel"]["ic"], document["per_pixel"]["aligned"]) == (None, 0)

    maps = [Image.open(tmp_path / "AB" / "components" / name) for name in run.images["name"]]
    masks = run.read("labels")[:, None] == np.arange(4)[:, None, None]
    expected = eclad.validate_masks(masks, run.read("relative_importance"), maps, important=[1, 2])
    stored = xarray.open_zarr(run.path, group="validation", consolidated=False)
    for name in ("dst", "dst_pixels"):
        assert stored[name].dims == ("primitive", "concept")
        np.testing.assert_allclose(stored[name], getattr(expected, name), rtol=1e-6)
    assert eclad.read_validation(run.path).summed.ic == document["summed"]["ic"]
    eclad.open_run(run.path).verify()
    section = open_page(eclad.write_report(run)).locator("#validation")
    assert "No concept is aligned" in section.inner_text()
    assert section.locator("img").count() == 1


def test_part_of_the_images(run, data, tmp_path):
    masks = write_masks(data, tmp_path / "masks", white_on_red)
    result = eclad.validate(run, masks, max_per_class=3)
    assert_only_the_top_concept_is_aligned(result)
    assert result.primitives["images"].tolist() == [6, 3]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), r"no mask for red/004\.png"),
        (
            lambda path: Image.new("L", (64, 63)).save(path),
            r"004\.png is 64 × 63, but its image is 64 × 64",
        ),
        (lambda path: Image.new("RGB", (64, 64), "red").save(path), "0, 255, #ff0000. Say which"),
        (lambda path: Image.new("L", (64, 64), 90).save(path), "0, 90, 255. Say which"),
        (lambda path: path.write_text("no"), r"004\.png: it is damaged"),
        (lambda path: shutil.copy(path, path.with_suffix(".tif")), "several masks"),
        (lambda path: shutil.rmtree(path.parent.with_name("good")), "--unmasked"),
    ],
)
def test_a_bad_mask_is_named_and_the_earlier_result_stays(run, data, tmp_path, spoil, message):
    masks = write_masks(data, tmp_path / "masks", white_on_red)
    eclad.validate(run, masks)
    before = snapshot(run.path)
    spoil(masks / "red" / "004.png")
    with pytest.raises(InputError, match=message):
        eclad.validate(run, masks)
    assert snapshot(run.path) == before


def test_a_class_without_masks_can_be_named(run, data, tmp_path):
    masks = write_masks(data, tmp_path / "masks", white_on_red, classes="red")
    assert_only_the_top_concept_is_aligned(eclad.validate(run, masks, unmasked=["good"]))


def test_a_faint_mask_is_named_and_not_emptied(run, data, tmp_path):
    masks = write_masks(data, tmp_path / "masks", white_on_red)
    Image.new("L", (64, 64), 90).save(masks / "red" / "004.png")
    with pytest.raises(InputError, match=r"004\.png reaches 90 only"):
        eclad.validate(run, masks, mask_type="binary", important=np.array([1]))


def test_a_thin_crack_survives_shrinking(tmp_path):
    crack = np.zeros((400, 400), np.uint8)
    crack[:, 203] = 255
    Image.fromarray(crack).save(tmp_path / "crack.png")
    files = MaskFiles(tmp_path, ["crack.png"], np.array([[400, 400]]), np.array([[0, 0, 400, 400]]))
    shrunk = files.read(0, (40, 40), MaskLegend(255, {}, {1}))
    assert np.argwhere(shrunk).tolist() == [[y, 20] for y in range(40)]
