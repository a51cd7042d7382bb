"""The edits that a repair trains on, and their Dataset."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import eclad_rapids as eclad
from eclad_rapids.experiments.filling import at_size, on_grid
from eclad_rapids.repairs.edits import RegionInPlace, RegionSmudged, counterfactuals, draws_for
from eclad_rapids.repairs.looks import shading, tinting
from eclad_rapids.repairs.mask_growth import telltale_colours
from eclad_rapids.repairs.masked_images import Scenes
from tests.scenes import OPTIONS, Reader, reads_blue, reads_red, write_scenes

BLUE = torch.tensor([20.0, 20, 230])


def share_with(reader, dataset, passes=3):
    """Return for each class how often a reader finds its thing in the items."""
    torch.manual_seed(0)
    batches = (batch for _ in range(passes) for batch in DataLoader(dataset, 64))
    inputs, labels = map(torch.cat, zip(*batches, strict=True))
    is_found = reader(inputs).argmax(dim=1) == 0
    return [float(is_found[labels == label].float().mean()) for label in (0, 1)]


def of_sticker(root, **options):
    return eclad.Counterfactuals(
        root / "sticker.zarr", root / "images", model=reads_blue(), **options
    )


def test_only_training_images_are_wrapped(checked_scenes):
    with pytest.raises(eclad.InputError, match="Pass your training images"):
        eclad.Counterfactuals(checked_scenes / "sticker.zarr", flagged=True)


def test_the_sticker_no_longer_tells_the_class_and_the_flaw_still_does(checked_scenes):
    dataset = of_sticker(checked_scenes, flagged=True)
    assert len(dataset) == 48 and dataset[0][0].shape == (3, 48, 48)
    assert share_with(reads_blue(), dataset) == pytest.approx([0.5, 0.5], abs=0.15)
    flawed, sound = share_with(reads_red(), dataset)
    assert flawed > 0.7 and sound < 0.2
    with pytest.raises(IndexError):
        dataset[48]


def test_it_wraps_another_dataset_in_its_own_order(checked_scenes, tmp_path):
    folder = ImageFolder(write_scenes(tmp_path, "sticker", seed=5))
    items = [folder[index] for index in np.random.default_rng(0).permutation(48)]
    run, options = checked_scenes / "sticker.zarr", {"remove": [0], "device": "cpu"}
    dataset = eclad.Counterfactuals(run, items, model=reads_blue(), **options)
    assert [label for _, label in dataset] == [label for _, label in items]
    assert share_with(reads_blue(), dataset) == pytest.approx([0.5, 0.5], abs=0.15)
    with pytest.raises(eclad.InputError, match="only for the model that they came from"):
        eclad.Counterfactuals(run, items, model=reads_red(), **options)


@pytest.mark.slow
def test_items_follow_the_seed_in_worker_processes(checked_scenes):
    dataset = of_sticker(checked_scenes, remove=[0, "pattern"])

    def first_batch(seed):
        torch.manual_seed(seed)
        loader = DataLoader(dataset, 8, num_workers=1, multiprocessing_context="spawn")
        return next(iter(loader))[0]

    first = first_batch(0)
    assert torch.equal(first, first_batch(0)) and not torch.equal(first, first_batch(1))


def test_a_changed_file_is_refused(tmp_path):
    data = write_scenes(tmp_path, "tag", 6, into="train")
    run = eclad.extract(Reader("blue"), data, out=tmp_path / "run.zarr", **OPTIONS)
    dataset = eclad.Counterfactuals(run, remove="frame")
    (data / "flawed" / "000.png").write_bytes((data / "flawed" / "001.png").read_bytes())
    with pytest.raises(eclad.InputError, match=r"000\.png changed"):
        dataset[0]


@pytest.fixture
def corners():
    """Grey images with a large tag whose mask marks one corner of it, and images with neither."""
    pixels = 120 + 10 * torch.rand(16, 48, 48, 1, generator=torch.Generator().manual_seed(0))
    pixels, masks = pixels.repeat(1, 1, 1, 3), torch.zeros(16, 3, 64, 64, dtype=bool)
    pixels[:8, 4:14, 4:14], masks[:8, 0, 6, 6] = BLUE, True
    scenes = Scenes(pixels, masks, np.zeros((16, 6)))
    return scenes.at(slice(8)), scenes.at(slice(8, 16))


def edited(kind, corners, scenes, is_given):
    having, lacking = corners
    colours = telltale_colours(
        having.pixels, at_size(having.masks[:, 0], having.pixels), lacking.pixels
    )
    draws = draws_for(np.random.default_rng(0), 8, 1)
    return counterfactuals([[kind(having, lacking, 0, colours)]], scenes, draws, is_given)


@pytest.mark.parametrize("kind", [RegionInPlace, RegionSmudged])
def test_a_thing_goes_whole_although_its_mask_marks_a_corner(corners, kind):
    taken_out = edited(kind, corners, corners[0], False)
    assert taken_out.min() >= 120 and taken_out.max() <= 130
    pasted = edited(kind, corners, corners[1], True)
    assert torch.allclose(pasted[:, 4:14, 4:14], BLUE)
    assert torch.equal(pasted[:, 20:], corners[1].pixels[:, 20:])


@pytest.mark.parametrize("kind", [RegionInPlace, RegionSmudged])
def test_every_image_gets_a_seam_and_other_evidence_stays(corners, kind):
    plain = corners[1]
    assert (edited(kind, corners, plain, False) != plain.pixels).flatten(1).any(dim=1).sum() >= 4
    flawed = plain._replace(pixels=plain.pixels.clone(), masks=plain.masks.clone())
    flawed.pixels[:, 12:15, 12:15] = 0
    flawed.masks[:, -1] = on_grid(flawed.pixels[..., 0] == 0)
    pasted = edited(kind, corners, flawed, True)
    assert not pasted[:, 12:15, 12:15].any() and torch.allclose(pasted[:, 4:11, 4:11], BLUE)


@pytest.mark.parametrize(
    ("edit", "cue"),
    [(shading, lambda x: 0.5 * x + 10), (tinting, lambda x: x * torch.tensor([1.2, 1, 0.8]))],
)
def test_a_look_is_exchanged_without_a_trace(edit, cue):
    grey = 40 + 150 * torch.rand(8, 32, 32, 1, generator=torch.Generator().manual_seed(0))
    images, donors = grey.repeat(1, 1, 1, 3).chunk(2)
    assert (cue(images) - images).abs().mean() > 10
    assert (edit(cue(images), donors) - edit(images, donors)).abs().mean() < 2
    assert (edit(images, cue(donors)) - cue(images)).abs().mean() < 3
