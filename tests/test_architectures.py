"""One contract for many architectures, and loading them by name."""

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.loading import preprocessing_of
from eclad_rapids.models.weights import fingerprint
from eclad_rapids.sources.preprocessing import normalise
from eclad_rapids.sources.source import prepare
from eclad_rapids.store.group import read_attributes
from tests.helpers import (
    assert_close,
    assert_matches_oracle,
    assert_same_result,
    eclad_json,
    patch_image,
    tiny_net,
    write_patches,
)

tv = torchvision.models
SMALL_VIT = {"patch_size": 8, "embed_dim": 24, "depth": 5, "num_heads": 2}


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=2, **options)


def channels_first(maps):
    return maps


def channels_last(maps):
    return maps.permute(0, 3, 1, 2)


def tokens(height, width):
    return lambda maps: maps[:, -height * width :].mT.unflatten(2, (height, width))


def hugging_face_vit(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, patch_size=8, **sizes, **options)
    return transformers.ViTForImageClassification(config)


def hugging_face_resnet():
    config = transformers.ResNetConfig(depths=[1] * 4, hidden_sizes=[8, 16, 24, 32])
    return transformers.ResNetForImageClassification(config)


def swin_with_equal_axes():
    """Its first stage is 16 × 16 × 16."""
    shape = {"embed_dim": 16, "depths": (1,) * 4, "num_heads": (1,) * 4, "window_size": 2}
    return from_timm("swin_tiny_patch4_window7_224", img_size=64, **shape)()


ARCHITECTURES = {
    "resnet18": (from_timm("resnet18", zero_init_last=False), 40, channels_first),
    "resnet34": (from_timm("resnet34", zero_init_last=False), 40, channels_first),
    "densenet121": (from_timm("densenet121"), (32, 64), channels_first),
    "efficientnet_b0": (from_timm("efficientnet_b0"), 40, channels_first),
    "vgg16": (from_timm("vgg16", mlp_ratio=1 / 64), (32, 64), channels_first),
    "convnext": (from_timm("convnext_atto", ls_init_value=1.0), (32, 64), channels_first),
    "swin": (swin_with_equal_axes, 64, channels_last),
    "vit with registers": (
        from_timm("vit_tiny_patch16_224", img_size=(32, 48), reg_tokens=4, **SMALL_VIT),
        (32, 48),
        tokens(4, 6),
    ),
    "torchvision mobilenet": (lambda: tv.mobilenet_v3_small(num_classes=2), 40, channels_first),
    "torchvision shufflenet": (lambda: tv.shufflenet_v2_x0_5(num_classes=2), 40, channels_first),
    "torchvision vit": (
        lambda: tv.VisionTransformer(32, 8, 5, 2, 16, 16, num_classes=2),
        32,
        tokens(4, 4),
    ),
    "hugging face resnet": (hugging_face_resnet, 64, channels_first),
    "hugging face vit": (hugging_face_vit, 32, tokens(4, 4)),
}


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("data") / "few", per_class=2, size=64)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_automatic_layers_match_the_oracle(extract, few, name):
    build, size, to_nchw = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = build().double()
    for part in model.modules():
        if isinstance(part, nn.Linear) and part.out_features == 2:  # Some start at zero.
            nn.init.normal_(part.weight)
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1
    with torch.no_grad():  # Without fitted statistics, deep activations fade to nothing.
        model(torch.randn(4, 3, *(size if isinstance(size, tuple) else (size, size))).double())
    run = extract(model, few, size=size, max_passes=1)
    assert len(run.layers) == 4
    assert all(run.read(f"gradients/{layer}").any() for layer in run.layers)
    assert_matches_oracle(run, model, few, 1e-6, to_nchw=to_nchw)


@pytest.mark.parametrize(
    "name", ["torchvision/shufflenet_v2_x0_5", "squeezenet1_1", "mobilenet_v3_small"]
)
def test_torchvision_by_name_takes_its_head_from_the_weights(tmp_path, name):
    model = tv.get_model(name.removeprefix("torchvision/"), num_classes=3)
    torch.save(model.state_dict(), tmp_path / "best.pt")
    assert fingerprint(eclad.load_model(name, tmp_path / "best.pt")) == fingerprint(model)


def test_a_pretrained_torchvision_model_gets_a_new_head_for_training(tmp_path, few, monkeypatch):
    pretrained = tv.shufflenet_v2_x0_5().state_dict()
    monkeypatch.setattr(tv.WeightsEnum, "get_state_dict", lambda *_, **__: pretrained)
    out = tmp_path / "tuned.safetensors"
    eclad.train("torchvision/shufflenet_v2_x0_5", few, out=out, epochs=1, size=32, device="cpu")
    tuned = eclad.load_model(weights=out)
    assert tuned.fc.out_features == 2
    torch.testing.assert_close(
        tuned.conv5[0].weight, pretrained["conv5.0.weight"], rtol=0, atol=0.01
    )


@pytest.mark.slow
def test_a_saved_hugging_face_model_brings_its_classes_and_preprocessing(tmp_path, few):
    model, folder = hugging_face_vit(id2label={0: "red", 1: "plain"}), tmp_path / "saved"
    model.save_pretrained(folder)
    statistics = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}
    transformers.ViTImageProcessor(size=32, **statistics).save_pretrained(folder)
    eclad_json("extract", few, "--model", folder, "--out", tmp_path / "a.zarr", "--no-report")
    run = eclad.open_run(tmp_path / "a.zarr")
    assert (run.settings["size"], run.settings["mean"]) == ((32, 32), (0.1, 0.2, 0.3))
    assert run.attributes["class_outputs"] == [1, 0]
    assert len(run.explain(None, few)) == 4
    loaded = transformers.AutoModelForImageClassification.from_pretrained(folder)
    assert_same_result(eclad.extract(loaded, few, out=tmp_path / "b.zarr"), run)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViTImageProcessor", {"size": 32, "resample": 3}),
        (
            "ViTImageProcessor",
            {"size": 32, "do_rescale": False, "image_mean": 120, "image_std": 60},
        ),
        ("ViTImageProcessor", {"size": 32, "rescale_factor": 1 / 127.5, "do_normalize": False}),
        ("MobileViTImageProcessor", {"size": 32, "do_center_crop": False}),
        (
            "EfficientNetImageProcessor",
            {"size": 32, "rescale_factor": 1 / 127.5, "rescale_offset": True},
        ),
    ],
)
def test_the_inputs_are_those_of_a_hugging_face_processor(tmp_path, kind, options):
    hugging_face_vit().save_pretrained(tmp_path)
    processor = getattr(transformers, kind)(**options)
    processor.save_pretrained(tmp_path)
    used = preprocessing_of(eclad.load_model(str(tmp_path)))
    picture = Image.fromarray(patch_image(np.random.default_rng(0), red=True, size=48))
    expected = processor(picture, return_tensors="pt")["pixel_values"]
    for image in (picture, expected[0]):  # A Dataset's tensors must come through unchanged.
        pixels = torch.tensor(prepare(image, used, None, "image").pixels)
        assert_close(normalise(used, pixels[None]), expected, 0.02)


def test_a_processor_that_cannot_be_described_needs_mean_and_std(tmp_path, extract):
    hugging_face_vit().save_pretrained(tmp_path)
    transformers.EfficientNetImageProcessor(size=32, rescale_offset=True).save_pretrained(tmp_path)
    with pytest.raises(eclad.InputError, match="does more than resize"):
        extract(str(tmp_path))
    assert preprocessing_of(eclad.load_model(str(tmp_path)), sets_colours=True).size == (
        32,
        32,
    )


def test_loading_from_hugging_face_fetches_no_kernels(tmp_path, monkeypatch):
    hugging_face_vit().save_pretrained(tmp_path)
    asked = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *rest: asked.append(use)
    )
    eclad.load_model(str(tmp_path))
    assert asked == [False]


@pytest.mark.parametrize(
    ("name", "wanted"), [("resnet18.a1_in1k", "bicubic"), ("resnet18.tv_in1k", "bilinear")]
)
def test_timms_interpolation_is_the_default(name, wanted):
    assert preprocessing_of(timm.create_model(name)).interpolation == wanted


@pytest.mark.slow
@pytest.mark.parametrize("command", [eclad.extract, eclad.consistency])
def test_a_bilinear_store_is_kept_or_replaced_only_when_asked(tmp_path, few, command):
    model, out = tiny_net(), tmp_path / "run.zarr"

    def interpolation(**options):
        command(model, few, out=out, size=32, device="cpu", **options)
        attributes = read_attributes(out)
        return attributes.get("preprocessing", attributes["settings"])["interpolation"]

    assert interpolation() == "bilinear"
    model.pretrained_cfg = {"interpolation": "bicubic"}
    with pytest.raises(InputError, match="--interpolation was bilinear, now bicubic"):
        interpolation()
    assert interpolation(interpolation="bilinear") == "bilinear"
    assert interpolation(overwrite=True) == "bicubic"


def test_hugging_face_pickles_and_missing_weights_are_refused(tmp_path):
    model = hugging_face_vit()
    model.vit.save_pretrained(tmp_path / "backbone")
    model.config.architectures = ["ViTForImageClassification"]
    model.config.save_pretrained(tmp_path / "backbone")
    with pytest.raises(InputError, match="not a trained model"):
        eclad.load_model(str(tmp_path / "backbone"))
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    with pytest.raises(InputError, match="needs safetensors"):
        eclad.load_model(str(tmp_path / "pickled"))
