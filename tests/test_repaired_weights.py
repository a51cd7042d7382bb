"""A repair's weights load wherever the old ones did."""

import argparse
import copy

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

import eclad_rapids as eclad
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.models.weights import ModelCard, WeightsFile, fingerprint
from eclad_rapids.models.weights_layout import WeightsLayout
from tests.helpers import MODEL_FILE, SIZE, Wrapped, tiny_net

RECORD = {"removed": [{"label": "the frame"}], "outcome": "repaired"}
QUICK = {"remove": "frame", "steps": 2, "batch_size": 4, "device": "cpu", "workers": 0}


def prefixed(prefix, module):
    return {prefix + key: value.clone() for key, value in module.state_dict().items()}


def rewritten(weights, out, model=MODEL_FILE):
    """Write other weights in the layout of a file, and return the module that has them."""
    source = ModelSource(model, weights)
    module, _ = source.load()
    layout, new = WeightsLayout.of(source, module, out), copy.deepcopy(module)
    for weight in new.parameters():
        weight.fill_(0.5)
    layout.write(out, new, ModelCard("new", repairs=(RECORD,)))
    assert fingerprint(eclad.load_model(model, layout.weights(out))) == fingerprint(new)
    assert WeightsFile.read(out).repairs == (RECORD,)
    return new


def is_new(state):
    return all((value == 0.5).all() for value in state.values())


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_prefixes_and_number_formats_are_kept(tmp_path, suffix):
    wrapped = nn.DataParallel(tiny_net()).half()
    torch.save(wrapped.state_dict(), tmp_path / "old.pt")
    rewritten(tmp_path / "old.pt", out := tmp_path / f"new{suffix}")
    state = load_file(out) if suffix == ".safetensors" else torch.load(out, weights_only=True)
    wrapped.load_state_dict(state)
    assert is_new(state) and {value.dtype for value in state.values()} == {torch.float16}


def test_a_training_checkpoint_keeps_its_form_and_both_copies_are_repaired(tmp_path, caplog):
    states = {"model": prefixed("", tiny_net()), "model_ema": prefixed("module.", tiny_net(seed=1))}
    rest = {"epoch": 7, "history": [(0.5, torch.ones(1))]}
    torch.save(states | rest | {"args": argparse.Namespace(lr=1)}, tmp_path / "old.ckpt")
    rewritten(tmp_path / "old.ckpt", tmp_path / "new.ckpt")
    new = torch.load(tmp_path / "new.ckpt", weights_only=True)
    assert all(list(new[key]) == list(states[key]) and is_new(new[key]) for key in states)
    assert (new["epoch"], new["history"], new["args"]) == (7, rest["history"], None)
    assert "None for these objects: args" in caplog.text


def test_a_copy_under_another_key_is_repaired_too(tmp_path):
    torch.save(
        {key: prefixed("", tiny_net()) for key in ("model", "state_dict")}, tmp_path / "a.pt"
    )
    rewritten(tmp_path / "a.pt", tmp_path / "b.pt")
    assert all(map(is_new, torch.load(tmp_path / "b.pt", weights_only=True).values()))


def test_another_model_in_the_file_stays_as_it_was(tmp_path):
    teacher = prefixed("teacher.", tiny_net(seed=1))
    save_file(prefixed("student.", tiny_net()) | teacher, tmp_path / "old.safetensors")
    rewritten(f"{tmp_path / 'old.safetensors'}:student", tmp_path / "new.safetensors")
    new = load_file(tmp_path / "new.safetensors")
    torch.testing.assert_close({key: new[key] for key in teacher}, teacher)


def test_a_renamed_last_layer_keeps_its_name(tmp_path):
    model = timm.create_model("resnet10t", num_classes=2)
    model.fc = nn.Sequential(nn.Dropout(), model.fc)
    torch.save(model.state_dict(), tmp_path / "old.pth")
    rewritten(tmp_path / "old.pth", tmp_path / "new.pth", "resnet10t")
    model.load_state_dict(torch.load(tmp_path / "new.pth", weights_only=True))
    assert is_new(dict(model.named_parameters()))


@pytest.mark.slow
def test_a_hugging_face_folder_takes_the_file_in_place_of_its_own(tmp_path, extract, patches):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "patch_size": 8}
    config = ViTConfig(image_size=SIZE, num_hidden_layers=4, num_labels=2, **sizes)
    ViTForImageClassification(config).save_pretrained(folder := tmp_path / "vit")
    own = folder / "model.safetensors"
    for weights in (None, own):
        run = extract(str(folder), weights=weights, mean=0.5, std=0.5)
        result = eclad.repair(
            run, out=tmp_path / "new.safetensors", overwrite=True, train=patches, **QUICK
        )
        expected = fingerprint(eclad.load_model(str(folder), result.weights))
        assert load_file(result.weights).keys() == load_file(own).keys()
        assert expected != run.attributes["model"]["fingerprint"]
        result.weights.replace(own)
        assert fingerprint(ViTForImageClassification.from_pretrained(folder)) == expected


@pytest.mark.slow
def test_a_file_from_train_still_describes_itself(tmp_path, patches):
    weights, out = tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    eclad.train("resnet10t", patches, out=weights, from_scratch=True, size=SIZE, epochs=1)
    run = eclad.extract(None, patches, weights=weights, out=tmp_path / "run.zarr", workers=0)
    result = eclad.repair(run, out=out, last_layer=True, learning_rate=0.1, **QUICK)
    old, new = load_file(weights), load_file(result.weights)
    assert {key for key in old if not torch.equal(old[key], new[key])} == {"fc.weight", "fc.bias"}
    again = eclad.repair(result.check.run, out=tmp_path / "third.pt", learning_rate=0.01, **QUICK)
    cards = [WeightsFile.read(each) for each in (weights, again.weights)]
    assert cards[1].card.preprocessing == cards[0].card.preprocessing
    assert set(cards[1].record.digests) >= set(cards[0].record.trained_on)
    assert len(cards[1].repairs) == 2


@pytest.mark.slow
def test_a_module_with_one_sigmoid_is_repaired_on_a_datasets_tensors(tmp_path, extract):
    images = torch.rand(24, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(images, torch.arange(24) % 2)
    model = Wrapped(lambda net, x: {"p": net(x).sigmoid()}, tiny_net(1)).double()
    run = extract(model, data)
    concept = int(run.concepts["area"].idxmax())
    options = QUICK | {"remove": concept, "model": model, "data": data, "train": data}
    result = eclad.repair(run, out=tmp_path / "new.safetensors", **options)
    before = fingerprint(model)
    model.load_state_dict(load_file(result.weights))
    assert before != fingerprint(model) == result.check.run.attributes["model"]["fingerprint"]
