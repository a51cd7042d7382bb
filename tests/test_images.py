"""Finding and decoding images."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from eclad_rapids import InputError
from eclad_rapids.sources.decoding import flatten, read_picture
from eclad_rapids.sources.folders import find_class_folders
from eclad_rapids.sources.preprocessing import Preprocessing

GREY = (np.arange(48).reshape(6, 8) * 5).astype(np.uint8)


def read(path, **options):
    return Preprocessing(GREY.shape, **options).resize(flatten(read_picture(path)))


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("L", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("LA", "PNG"), ("CMYK", "TIFF"), ("RGB", "BMP")],
)
def test_any_mode_under_any_suffix_reads_as_rgb(tmp_path, mode, file_format):
    Image.fromarray(GREY).convert(mode).save(tmp_path / "é x.JPG", file_format)
    np.testing.assert_array_equal(read(tmp_path / "é x.JPG"), np.dstack([GREY] * 3))


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_keep_their_range(tmp_path, suffix):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / f"full.{suffix}")
    np.testing.assert_allclose(read(tmp_path / f"full.{suffix}")[..., 0], GREY, atol=1e-3)
    Image.fromarray(GREY.astype(np.uint16) * 16).save(tmp_path / f"twelve.{suffix}")
    twelve = read(tmp_path / f"twelve.{suffix}", intensity_range=(0, 4080))
    np.testing.assert_allclose(twelve[..., 0], GREY, atol=1e-3)


def test_floats_need_a_range(tmp_path):
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "float.tif")
    with pytest.raises(InputError, match="--intensity-range"):
        read(tmp_path / "float.tif")


def test_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read(tmp_path / "turned.png")[..., 0], GREY)


def test_several_pages_and_too_many_pixels_are_refused(tmp_path, monkeypatch):
    page = Image.fromarray(GREY)
    page.save(tmp_path / "book.tif", save_all=True, append_images=[page])
    with pytest.raises(InputError, match=r"book\.tif: it has several pages"):
        read(tmp_path / "book.tif")
    monkeypatch.setattr("eclad_rapids.sources.decoding.MAX_IMAGE_PIXELS", 47)
    with pytest.raises(InputError, match="over the limit of 47 pixels"):
        read(tmp_path / "book.tif")


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def test_clutter_is_ignored_and_nested_images_are_found(tmp_path):
    clutter = (
        ".DS_Store",
        "a/._x.jpg",
        "a/Thumbs.db",
        "__MACOSX/a/x.jpg",
        "b/.ipynb_checkpoints/y.png",
    )
    root = tree(tmp_path, "b/z.JPG", "b/lot 1/y.png", "a/x.jpg", "a/notes.txt", *clutter)
    found = find_class_folders(root)
    assert found.names == ["a/x.jpg", "b/lot 1/y.png", "b/z.JPG"]
    assert (found.class_names, found.classes.tolist()) == (("a", "b"), [0, 1, 1])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test/a/x.png", "train/a/x.png"], r"You probably mean .*train\."),
        (["x.png"], "images but no class folders"),
        (["a/x.png", "b/notes.txt"], "b holds no images"),
        (["a/x.png", "b/x.nii.gz"], r"b holds no images, only \.nii\.gz files"),
    ],
)
def test_misleading_layouts(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        find_class_folders(tree(tmp_path, *names))


def test_pattern_leaves_the_masks_out(tmp_path):
    root = tree(tmp_path, "a/x.JPG", "a/x.png")
    assert find_class_folders(root, "*.jpg").names == ["a/x.JPG"]


def test_unreadable_images_are_skipped_only_on_request(extract, own_patches):
    path = own_patches / "red" / "002.png"
    path.write_bytes(path.read_bytes()[:400])
    with pytest.raises(InputError, match=r"002\.png: image file is truncated"):
        extract(data=own_patches)
    run = extract(data=own_patches, skip_unreadable=True)
    assert (len(run.images), run.attributes["data"]["skipped"]) == (11, ["red/002.png"])
    assert "red/002.png" in run.warnings[-1]


def test_sixteen_bit_colour_refuses_a_range_that_it_would_ignore(tmp_path):
    tifffile.imwrite(tmp_path / "deep.tif", np.dstack([GREY.astype(np.uint16) * 257] * 3))
    np.testing.assert_array_equal(read(tmp_path / "deep.tif")[..., 0], GREY)
    with pytest.raises(InputError, match="--intensity-range cannot apply"):
        read_picture(tmp_path / "deep.tif", (0, 4095))


def test_twelve_bit_data_is_noticed(extract, own_patches):
    for path in own_patches.rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(path))[..., 0].astype(np.uint16) * 16).save(path)
    for limits, is_dark in ((None, True), ((0, 4095), False)):
        run = extract(data=own_patches, intensity_range=limits)
        assert any("0,4095" in warning for warning in run.warnings) == is_dark
