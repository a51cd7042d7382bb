"""Folders and manifests as datasets ship them."""

import logging
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from eclad_rapids import InputError
from eclad_rapids._numbers import as_numbers
from eclad_rapids.sources.factory import loose_images, open_source
from eclad_rapids.sources.folders import find_class_folders
from eclad_rapids.sources.masks import match_masks
from eclad_rapids.sources.selection import limited_per_class
from tests.helpers import patch_image


def write(root, template, *, mask=False):
    """One file for each of two classes and two numbers. Returns their sorted names."""
    names = [template.format(c=c, n=n) for c in "ab" for n in (1, 2)]
    for seed, name in enumerate(names):
        pixels = patch_image(np.random.default_rng(seed), red=True, size=64)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(pixels[..., 0] > 200 if mask else pixels).convert("RGB")
        picture.save(root / name, None if "." in name else "PNG")
    return sorted(names)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{c}/{n}.jpg", "{c}/{n}.png"),
        ("{c}/{n}.png", "{c}/{n}_mask.png"),
        ("{c}/x ({n}).png", "{c}/x ({n})_mask_1.png"),
        ("{c}/img_{n}.png", "{c}/gt_{n}.jpg"),
        ("{c}/img{n}.jpg", "{c}/img{n}Mask.png"),
        ("{c}/img{n}.jpg", "{c}/mask{n}.png"),
        ("{c}/images/{n}.png", "{c}/masks/{n}.png"),
        ("{c}/{n}.png", "{c}/Ground Truth/{n}.bmp"),
        ("{c}/{n}.png", "masks/{c}/{n}.png"),
    ],
)
def test_masks_are_left_out_counted_and_found_again(tmp_path, caplog, images, masks):
    names, mask_names = write(tmp_path, images), write(tmp_path, masks, mask=True)
    assert find_class_folders(tmp_path).names == names
    assert "Leaving out 4 files" in caplog.text
    assert match_masks(tmp_path, names, "aabb", names, ()) == mask_names


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{c}/{n}_sat.jpg", "{c}/{n}_mask.png"),
        ("{c}/{n}.jpg", "{c}/{n}.jpg.png"),
        ("{c}/{n}.jpg", "{c}/{n}_lesion.png"),
        ("{c}/{n}.jpg", "{c}/SegmentationClass/{n}.png"),
    ],
)
def test_masks_under_looser_names_are_left_out(tmp_path, images, masks):
    names = write(tmp_path, images)
    write(tmp_path, masks, mask=True)
    assert find_class_folders(tmp_path).names == names


@pytest.mark.parametrize(
    "templates",
    [
        ("{c}/{n}.jpg", "{c}/{n}.png"),
        ("{c}/{n}.png", "{c}/{n}_mask.png"),
        ("face/{c}{n}.png", "mask/{c}{n}.png"),
        ("{c}/{n}", "{c}/9{n}.png"),
        ("test_ok/x{c}/{n}.png", "test_fail/y{c}/{n}.png"),
        ("freight_train/{c}{n}.png", "steam_train/{c}{n}.png"),
    ],
)
def test_real_images_are_kept_whatever_their_names(tmp_path, caplog, templates):
    names = [name for template in templates for name in write(tmp_path, template)]
    assert find_class_folders(tmp_path).names == sorted(names)
    is_doubtful = templates[1] in ("{c}/{n}.png", "{c}/{n}_mask.png")
    assert ("do not look like masks" in caplog.text) == is_doubtful


@pytest.mark.parametrize(
    "splits", [("seg_train", "seg_test"), ("Fold1", "Fold2"), ("TrainSet", "dev")]
)
def test_splits_are_refused_by_the_words_in_their_names(tmp_path, splits):
    for split in splits:
        write(tmp_path / split, "{c}/{n}.png")
    with pytest.raises(InputError, match=rf"You probably mean .*{splits[0]}\."):
        find_class_folders(tmp_path)


def test_splits_under_other_names_are_doubted_by_their_structure(tmp_path, extract, caplog):
    for split in ("lernen", "pruefen", "rest"):
        write(tmp_path / "data" / split, "{c}/{n}.png")
    with pytest.raises(InputError, match=r"each holds the folders a, b.*probably mean .*lernen"):
        extract(data=tmp_path / "data")
    assert "as the splits of a dataset do" in caplog.text


@pytest.mark.parametrize(
    ("link", "target"), [("a/a", "a"), ("a/up", "."), ("a/b", "b"), ("me", ".")]
)
def test_no_link_makes_an_image_count_twice(tmp_path, caplog, link, target):
    names = write(tmp_path, "{c}/{n}.png")
    (tmp_path / link).symlink_to(tmp_path / target)
    assert find_class_folders(tmp_path).names == names
    assert f"Not following the link {tmp_path / link}" in caplog.text


def test_options_say_how_many_images_they_leave_out(tmp_path, caplog):
    caplog.set_level(logging.INFO, "eclad_rapids")
    names = write(tmp_path, "{c}/day/{n}.png")
    write(tmp_path, "{c}/night/{n}.png")
    found = find_class_folders(tmp_path, "day/*")
    assert (found.names, len(limited_per_class(found, 1, 0))) == (names, 2)
    assert "'day/*' leaves out 4 of 8 images" in caplog.text
    assert "--max-per-class leaves out 2 of 4 images" in caplog.text


@pytest.mark.parametrize(
    ("header", "files", "cell"),
    [
        ("image,class", "{c}{n}.png", "{c}{n}.png"),
        ("File Name,Category", "{c}{n}.png", "{c}{n}"),
        ("id_code,diagnosis", "train_images/{c}{n}.jpg", "{c}{n}"),
        ("sep=,\nfilepaths,labels", "{c}{n}.png", "{c}{n}.png"),
        (",path,label", "{c}{n}.png", "{n},{c}{n}.png"),
        ("filename,label", "data/{c}/{n}.png", "{n}.png"),
    ],
)
def test_usual_headers_and_ids_find_their_files(tmp_path, header, files, cell):
    names = write(tmp_path, files)
    rows = [f"{cell.format(c=c, n=n)},{c}" for c in "ab" for n in (1, 2)]
    (tmp_path / "m.csv").write_text("\n".join([header, *rows]))
    found, expected = open_source(tmp_path / "m.csv", None), [tmp_path / name for name in names]
    assert [found.root / name for name in found.names] == expected
    assert (found.class_names, found.classes.tolist()) == (("a", "b"), [0, 0, 1, 1])
    loose = loose_images(tmp_path / "m.csv")
    assert [loose.root / name for name in loose.names] == expected


def test_an_id_that_fits_two_files_is_not_guessed(tmp_path):
    write(tmp_path / "x", "{c}{n}.png")
    write(tmp_path / "x", "{c}{n}.jpg")
    (path := tmp_path / "m.csv").write_text("id,label\na1,good\nb1,bad")
    with pytest.raises(InputError, match=r"Line 2 .* --pattern '\*\.jpg'"):
        open_source(path, None)
    assert open_source(path, "*.jpg").names == ["b1.jpg", "a1.jpg"]
    shutil.copytree(tmp_path / "x", tmp_path / "y")
    with pytest.raises(InputError, match="are in each of"):
        open_source(path, "*.jpg")


@pytest.mark.parametrize("typo", ["good.", "\uff47ood"])
def test_a_typing_error_is_no_class(tmp_path, typo):
    write(tmp_path, "{c}{n}.png")
    (tmp_path / "m.csv").write_text(f"path,label\na1.png,good\nb1.png,{typo}", encoding="utf-8")
    with pytest.raises(InputError, match="Spell each class one way"):
        open_source(tmp_path / "m.csv", None)


def test_numbers_with_either_decimal_mark():
    found = as_numbers(pd.Series(["4,25", "4.25", "1.234,5", "1,234.5", "-1 000", "inf", ""]))
    np.testing.assert_array_equal(found, [4.25, 4.25, 1234.5, 1234.5, -1000, np.nan, np.nan])


def test_a_missing_number_is_no_class(tmp_path):
    write(tmp_path, "{c}{n}.png")
    (tmp_path / "m.csv").write_text("path,label\na1.png,1.0\nb1.png,nan")
    with pytest.raises(InputError, match=r"line 3 .* is nan"):
        open_source(tmp_path / "m.csv", None)
