"""What the model is fed, and what the report shows of it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from eclad_rapids import InputError
from eclad_rapids.models import image_processors
from eclad_rapids.pipeline.provenance import ModelRecord
from eclad_rapids.sources.preprocessing import Preprocessing, normalise
from eclad_rapids.sources.previews import preview
from eclad_rapids.sources.transforms import UserTransform, is_same_transform
from tests.helpers import Wrapped, opened_inputs, tiny_net

to_tensor = transforms.ToTensor()
TRANSFORMS = {
    "plain": to_tensor,
    "halves": lambda picture: 2 * to_tensor(picture) - 1,
    "caffe": lambda p: 255 * to_tensor(p).flip(0) - torch.tensor([104, 117, 123])[:, None, None],
    "per image": lambda picture: ((x := to_tensor(picture)) - x.mean()) / (x.std() + 1e-6),
    "grey": lambda picture: to_tensor(ImageOps.grayscale(picture)).expand(3, -1, -1),
}


def opened(data, model=None, **options):
    return opened_inputs(model or tiny_net(), data, **options)


def assert_true_colours(images, patches):
    original = np.asarray(Image.open(patches / "red" / "005.png"))
    np.testing.assert_allclose(preview(images, 11).astype(int), original, atol=1)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_needs_no_resize_and_pictures_keep_their_colours(patches, name):
    images = opened(patches, transform=TRANSFORMS[name]).images
    assert images.preprocessing.size == (32, 32)
    assert_true_colours(images, patches)


@pytest.mark.parametrize("name", ["plain", "halves", "caffe"])
def test_a_datasets_own_normalisation_is_undone_for_pictures(patches, name):
    folder = ImageFolder(patches, TRANSFORMS[name])
    assert_true_colours(opened(folder).images, patches)
    if name != "caffe":  # Bare tensors do not show the order of their channels.
        tensors = TensorDataset(torch.stack([x for x, _ in folder]), torch.tensor(folder.targets))
        assert_true_colours(opened(tensors).images, patches)


def test_fingerprints_see_colour(patches):
    rgb, bgr = (
        UserTransform(function, 3).described(Preprocessing()).transform
        for function in (to_tensor, lambda picture: to_tensor(picture).flip(0))
    )
    assert not is_same_transform(rgb, bgr)
    assert is_same_transform(" ".join(rgb.split()[:5]), rgb)
    models = (Wrapped(lambda net, x: net(x)), Wrapped(lambda net, x: net(x.flip(1))))
    inputs = (opened(patches, model, size=64) for model in models)
    same, swapped = (ModelRecord.of(i.module, i.card, i.trace) for i in inputs)
    assert (same.changes_from(same), len(swapped.changes_from(same))) == ([], 1)


def test_transparency_is_dropped_for_a_transform_and_otherwise_said(own_patches):
    Image.new("RGBA", (32, 32), (9, 9, 9, 0)).save(own_patches / "plain" / "000.png")
    own, default = opened(own_patches, transform=to_tensor), opened(own_patches)
    assert (own.images.read(0).pixels.round().max(), own.warnings) == (9, [])
    assert default.images.read(0).pixels.min() == 255
    assert "plain/000.png have transparent parts" in default.warnings[0]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_image_processor_is_followed_or_refused(monkeypatch, patches, name):
    transformers = pytest.importorskip("transformers")
    function = TRANSFORMS[name]

    def processor(pictures, return_tensors):
        return {"pixel_values": torch.stack([function(picture) for picture in pictures])}

    monkeypatch.setattr(
        transformers.AutoImageProcessor, "from_pretrained", lambda *_, **__: processor
    )
    module = SimpleNamespace(config=SimpleNamespace(name_or_path="owner/name"))
    if name in ("per image", "grey"):
        with pytest.raises(InputError, match=r"does more than resize.*transform="):
            image_processors.preprocessing(module, sets_colours=False)
        assert image_processors.preprocessing(module, sets_colours=True).size == (64, 64)
    else:
        found = image_processors.preprocessing(module, sets_colours=False)
        picture = Image.open(patches / "red" / "000.png").resize((64, 64))
        ours = normalise(found, torch.tensor(found.resize(picture))[None])[0]
        torch.testing.assert_close(ours, function(picture), atol=1e-3, rtol=1e-4)
