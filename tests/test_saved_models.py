"""Weights and folders as libraries and fine-tuning leave them."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_model
from torch import nn
from torchvision import models

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.models.weights import fingerprint
from tests.helpers import Wrapped, eclad_json, tiny_net
from tests.model_zoo import VIT, ZOO


def wide_ssdlite():
    backbone = models.mobilenet_v3_large().state_dict()
    with patch.object(models.WeightsEnum, "get_state_dict", return_value=backbone):
        return models.detection.ssdlite320_mobilenet_v3_large(num_classes=3)


def half_changed_deeplab():
    model = models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, aux_loss=True)
    model.classifier[-1] = nn.Conv2d(256, 2, 1)
    return model


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("ssdlite320_mobilenet_v3_large", wide_ssdlite),
        ("deeplabv3_mobilenet_v3_large", half_changed_deeplab),
        ("efficientnet_b0", lambda: models.efficientnet_b0(num_classes=2)),
    ],
)
def test_torchvisions_weights(tmp_path, name, build):
    model, inputs = build().eval(), torch.rand(1, 3, 64, 64)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    loaded = eclad.load_model(name, tmp_path / "w.pt")
    assert fingerprint(loaded) == fingerprint(model)
    torch.testing.assert_close(loaded(inputs), model(inputs))


@pytest.mark.parametrize(
    "name", ["detr", "conditional detr", "rt-detr", "segformer", "mask2former"]
)
@pytest.mark.slow_after(2)
def test_a_head_takes_its_size_from_the_weights(tmp_path, name):
    model = ZOO[name].build()
    torch.save(model.state_dict(), tmp_path / "w.pt")
    model.config.num_labels, model.config.architectures = 7, [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    assert fingerprint(eclad.load_model(str(tmp_path), tmp_path / "w.pt")) == fingerprint(model)


SMALL = VIT | {"image_size": 32, "patch_size": 8}


@pytest.mark.parametrize(
    ("build", "embed"),
    [
        (
            lambda: hf.CLIPModel(hf.CLIPConfig(text_config=VIT, vision_config=SMALL)),
            lambda model, x: model.get_image_features(x).pooler_output,
        ),
        (
            lambda: hf.ViTModel(hf.ViTConfig(**SMALL), add_pooling_layer=False),
            lambda model, x: model(x).last_hidden_state[:, 0],
        ),
        (
            lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**SMALL)),
            lambda model, x: model(x).image_embeds,
        ),
    ],
    ids=["clip", "no pooler", "image tower"],
)
@pytest.mark.slow_after(2)
def test_an_encoder_gives_its_librarys_embedding(tmp_path, extract, patches, build, embed):
    model, processor = build().eval(), hf.ViTImageProcessor(size=32)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    run = extract(str(tmp_path))
    inputs = processor([Image.open(f) for f in patches.glob("red/*")], return_tensors="pt")
    own = nn.functional.normalize(embed(model, inputs.pixel_values)).mean(dim=0)
    np.testing.assert_allclose(run.read("class_means")[1], own.detach(), atol=1e-3)
    assert eclad_json("layers", "--model", tmp_path)["layers"]


def test_a_model_of_text_is_refused_as_that(tmp_path):
    hf.BertModel(hf.BertConfig(**VIT, vocab_size=8)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"holds a BertModel, from which .* no model of images"):
        eclad.load_model(str(tmp_path))


@pytest.mark.slow
def test_a_folder_of_segmentation_models_pytorch(tmp_path):
    (model := ZOO["smp fpn"].build()).save_pretrained(tmp_path)
    assert fingerprint(eclad.load_model(str(tmp_path))) == fingerprint(model)


def with_aliases(seed=0):
    return Wrapped(lambda net, x, again: again(x), net := tiny_net(seed=seed), again=net)


def test_a_file_may_keep_one_name_of_each_tensor(tmp_path):
    save_model(model := with_aliases(seed=5), tmp_path / "w.safetensors")
    loaded = eclad.load_model(f"{__file__}:with_aliases", tmp_path / "w.safetensors")
    assert fingerprint(loaded) == fingerprint(model)


def test_a_model_may_keep_tensors_of_a_training_step():
    model = tiny_net()
    model.kept = {"features": [model(torch.rand(1, 3, 32, 32))]}
    copied, _ = ModelSource(model).load()
    assert torch.equal(copied.kept["features"][0], model.kept["features"][0])
