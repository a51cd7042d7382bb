"""Checkpoints as training libraries save them."""

import argparse
import re
from collections import defaultdict, deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.loading import card_of, preprocessing_of

NAME = "test_resnet"


class AttributeDict(dict):
    pass


def state(seed=0):
    torch.manual_seed(seed)
    return timm.create_model(NAME, num_classes=3).state_dict()


def prefixed(prefix, keys):
    return {prefix + key: value for key, value in keys.items()}


@pytest.fixture
def saved(tmp_path):
    def save(checkpoint):
        torch.save(checkpoint, tmp_path / "w.ckpt")
        return tmp_path / "w.ckpt"

    return save


def assert_loads(path, expected, name=NAME):
    module = eclad.load_model(name, path)
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)
    return module


EXTRAS = {
    "args": argparse.Namespace(lr=0.1, output=Path("runs")),
    "hyper_parameters": AttributeDict(optimiser=partial(torch.optim.SGD, lr=1)),
    "best": np.float64(0.9),
    "history": defaultdict(list, loss=deque([np.arange(3)])),
    "step": torch.tensor(5),
    "optimizer": {"state": {0: {"momentum_buffer": torch.ones(3)}}},
}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda keys: EXTRAS | {"state_dict": keys},
        lambda keys: EXTRAS | {"weights": keys},
        lambda keys: {"state_dict": prefixed("model.", keys) | {"criterion.weight": torch.ones(3)}},
        lambda keys: {"state_dict": prefixed("encoder.net._orig_mod.", keys)},
        lambda keys: keys | {"layer1.total_ops": torch.ones(1)},
    ],
)
def test_wrappers_and_harmless_extras(saved, wrap):
    assert_loads(saved(wrap(state())), state())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda raw, ema: {"state_dict": raw, "state_dict_ema": prefixed("module.", ema)},
        lambda raw, ema: {"model": raw, "modelEMA": ema},
        lambda raw, ema: raw | prefixed("ema.", ema),
        lambda raw, ema: {"state_dict": raw | {"loss.weight": torch.ones(3)}, "ema_weights": ema},
        lambda raw, ema: {
            "model": raw,
            "ema": prefixed("ema_model.", ema) | prefixed("online.", raw),
        },
        lambda raw, ema: {"state_dict": prefixed("net.", raw) | prefixed("ema.module.", ema)},
    ],
)
def test_ema_weights_are_used_and_the_others_can_be_chosen(saved, caplog, wrap):
    path = saved(wrap(state(0), state(1)))
    assert_loads(path, state(1))
    remedies = re.findall("give --weights (.*)", caplog.text)
    assert remedies
    for remedy in remedies:
        assert_loads(remedy, state(0))


def test_the_plain_weights_that_the_first_release_took_can_be_chosen(saved):
    path = saved({"state_dict": state(0), "state_dict_ema": state(1)})
    assert_loads(f"{path}:state_dict", state(0))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a, b: {"student": a, "teacher": b},
        lambda a, b: prefixed("student.", a) | prefixed("teacher.", b),
    ],
)
def test_several_models_must_be_chosen_from(saved, wrap):
    path = saved(wrap(state(0), state(1)))
    with pytest.raises(InputError, match="several models: student, teacher") as caught:
        eclad.load_model(NAME, path)
    assert_loads(str(caught.value).rpartition("--weights ")[2], state(0))
    assert_loads(f"{path}:teacher", state(1))
    with pytest.raises(InputError, match=r"student, teacher"):
        eclad.load_model(NAME, f"{path}:other")


@pytest.mark.parametrize(("prefix", "head"), [("", "fc.1."), ("backbone.", "classifier.")])
def test_a_replaced_head_loads_with_a_caution(saved, prefix, head):
    keys = {(head + k[3:] if k.startswith("fc.") else prefix + k): v for k, v in state().items()}
    (warning,) = card_of(assert_loads(saved(keys), state())).warnings
    assert f"last layer is {head[:-1]}" in warning


def test_entries_that_may_change_the_computation_are_refused_or_warned_of(saved):
    with pytest.raises(InputError, match=r"unexpected: global_pool\.p"):
        eclad.load_model(NAME, saved(state() | {"global_pool.p": torch.ones(1)}))
    keys = prefixed("model.", state()) | {"mean": torch.ones(1, 3, 1, 1)}
    (warning,) = card_of(assert_loads(saved(keys), state())).warnings
    assert "no place for the checkpoint's mean" in warning


def with_extra_layer():
    parts = {"backbone": timm.create_model(NAME, num_classes=3), "fc": nn.Linear(3, 2)}
    return nn.ModuleDict(parts)


def test_an_extra_layer_is_never_dropped_and_the_remedy_works(saved):
    keys = with_extra_layer().state_dict()
    with pytest.raises(InputError, match=r"unexpected: \(outer\) fc\.weight.*file\.py:function"):
        eclad.load_model(NAME, saved(keys))
    assert_loads(saved(keys), keys, f"{__file__}:with_extra_layer")


def test_a_transformer_takes_its_size_from_the_weights(saved):
    keys = timm.create_model("test_vit", img_size=48, num_classes=2).state_dict()
    module = assert_loads(saved(prefixed("backbone.", keys)), keys, "test_vit")
    assert preprocessing_of(module).size == (48, 48)


def test_hugging_face_weights_load_under_their_saved_names(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, intermediate_size=8, **sizes)
    model = transformers.ViTForImageClassification(config)
    model.save_pretrained(tmp_path)
    assert_loads(tmp_path / "model.safetensors", model.state_dict(), str(tmp_path))


def touch(path):
    Path(path).touch()


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return touch, (self.path,)


def test_what_a_checkpoint_names_is_never_called(saved, tmp_path):
    assert_loads(saved({"state_dict": state(), "x": Planted(tmp_path / "ran")}), state())
    assert not (tmp_path / "ran").exists()


def test_weights_given_as_the_model_are_named(saved, tmp_path):
    with pytest.raises(InputError, match="Give the file as --weights"):
        eclad.load_model(str(saved(state())))
    (tmp_path / "adapter_config.json").touch()
    with pytest.raises(InputError, match="adapter without its base model"):
        eclad.load_model(str(tmp_path))
