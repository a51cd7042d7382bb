"""Crops and the user's own transform, and the way from masks back to the image."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.sources.transforms import UserTransform
from tests.helpers import assert_same_result, red_detector, tiny_net

DEFAULT = Preprocessing()
NORMALISE = [T.ToTensor(), T.Normalize(DEFAULT.mean, DEFAULT.std)]
CROPPING = T.Compose([T.Resize(40), T.CenterCrop(32), *NORMALISE])
PADDING = T.Compose([T.Pad((0, 20)), T.Resize((32, 32)), *NORMALISE])
RED = (slice(32, 56), slice(52, 76))


@given(st.integers(20, 150), st.integers(20, 150), st.integers(32, 45), st.booleans())
def test_a_crop_is_torchvisions_to_the_bit(height, width, shorter, bicubic):
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    picture, mode = Image.fromarray(noise), "bicubic" if bicubic else "bilinear"
    expected = T.CenterCrop(32)(T.Resize(shorter, T.InterpolationMode(mode))(picture))
    ours = Preprocessing((32, 32), crop=32 / shorter, interpolation=mode)
    np.testing.assert_array_equal(ours.resize(picture), expected)


@pytest.mark.parametrize(
    ("transform", "window"),
    [
        (CROPPING, (8, 28, 72, 92)),
        (PADDING, (-20, 0, 100, 120)),
        (T.Compose([T.Grayscale(), T.Resize((32, 32)), T.ToTensor()]), (0, 0, 80, 120)),
        (T.Compose([T.RandomHorizontalFlip(1), CROPPING]), [np.nan] * 4),
        (T.Compose([T.RandomRotation((10, 10)), CROPPING]), [np.nan] * 4),
    ],
)
def test_a_transforms_window_is_measured(transform, window):
    np.testing.assert_allclose(UserTransform(transform, 3).window((80, 120)), window, atol=0.5)


@pytest.fixture
def wide(tmp_path):
    """Images of 80 × 120, saved on their side with an EXIF turn, and upright masks."""
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    for name, index in [(name, index) for name in ("plain", "red") for index in range(2)]:
        pixels = rng.integers(110, 140, (80, 120, 3), dtype=np.uint8)
        mask = np.zeros((80, 120), np.uint8)
        if name == "red":
            pixels[RED], mask[RED] = (230, 20, 20), 255
        for folder in ("images", "ground_truth"):
            (tmp_path / folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rot90(pixels)).save(tmp_path / f"images/{name}/{index}.png", exif=exif)
        Image.fromarray(mask).save(tmp_path / f"ground_truth/{name}/{index}.png")
    return tmp_path / "images"


@pytest.mark.parametrize(
    "how", [{"crop": 0.8}, {"transform": CROPPING}, {"transform": PADDING}], ids=list("abc")
)
def test_masks_line_up_with_the_upright_image(extract, wide, how):
    options = {"size": 32 if "crop" in how else None, "layers": ["1"], "n_concepts": 2, **how}
    run = extract(red_detector(), wide, **options)
    explained = run.explain(red_detector(), wide / "red/0.png", transform=how.get("transform"))[0]
    top, expected = run.concepts.index[0], np.zeros((80, 120), bool)
    expected[RED] = True
    found = explained.masks[top]
    assert (found & expected).sum() / (found | expected).sum() > 0.8
    assert (explained.labels[:, :27] == 255).all() == (how.get("transform") is not PADDING)
    assert eclad.validate(run, device="cpu").jaccard.loc[1, top] > 0.7


@pytest.mark.slow
def test_options_a_transform_and_a_dataset_agree(extract, patches):
    cropped, transformed = extract(crop=0.8), extract(size=None, transform=CROPPING)
    assert_same_result(transformed, cropped)
    assert transformed.settings["mean"] == DEFAULT.mean
    from_tensors = extract(data=ImageFolder(patches, CROPPING))
    assert_same_result(from_tensors, cropped)
    for run in (transformed, from_tensors):
        with pytest.raises(InputError, match="prepared by your own code"):
            run.explain(tiny_net(), patches)
        areas = [e.area for e in run.explain(tiny_net(), patches, transform=CROPPING)]
        np.testing.assert_allclose(areas, cropped.read("pixel_count") / 32**2, atol=0.002)
    with pytest.raises(InputError, match="other results than the run's"):
        transformed.explain(tiny_net(), patches, transform=PADDING)
    with pytest.raises(InputError, match="transform was own"):
        extract(size=None, transform=PADDING, out=transformed.path)


def test_masks_are_not_guessed_through_a_flip(extract, wide):
    flip = T.Compose([T.RandomHorizontalFlip(1), CROPPING])
    run = extract(data=wide, size=None, transform=flip)
    with pytest.raises(InputError, match="cannot be mapped"):
        _ = run.explain(tiny_net(), wide, transform=flip)[0].labels
    with pytest.raises(InputError, match="cannot be mapped"):
        eclad.validate(run, device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": T.Compose([T.RandomCrop(24), T.ToTensor()])}, "random augmentation"),
        ({"transform": T.Resize(32)}, "must return a float"),
        ({"transform": T.Normalize(0, 1)}, "raised TypeError"),
        ({"transform": CROPPING, "mean": 0.5}, "Leave mean out"),
        ({"crop": 256}, "--crop must be between"),
    ],
)
def test_unusable_preprocessing(extract, options, message):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=message):
        extract(size=None, **options)
