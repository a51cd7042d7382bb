"""Layers, weights and classes."""

import copy
from types import SimpleNamespace

import pytest
import timm
import torch
import torchvision
from torch import nn

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.classes import match_outputs
from eclad_rapids.models.folding import fold_batch_norms
from eclad_rapids.models.layer_choice import PRESETS, choose_layers
from eclad_rapids.models.tracing import trace
from eclad_rapids.models.weights import fingerprint
from eclad_rapids.sources.preprocessing import Preprocessing
from tests.helpers import (
    MODEL_FILE,
    SIZE,
    assert_close,
    assert_matches_oracle,
    assert_same_result,
    tiny_net,
)


def default_layers(model, side=64):
    found = trace(model.eval(), Preprocessing((side, side))).layers
    return [layer.name for layer in choose_layers(model, found)]


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_the_papers_architectures_get_its_layers(name):
    assert default_layers(timm.create_model(name)) == list(PRESETS[name])


def test_other_models_get_a_spread_of_four():
    stages = [f"layer{i}" for i in (1, 2, 3, 4)]
    assert default_layers(torchvision.models.resnet50()) == stages
    assert default_layers(timm.create_model("resnet26")) == stages
    assert default_layers(timm.create_model("convnext_atto")) == [f"stages.{i}" for i in range(4)]
    vit = timm.create_model("vit_tiny_patch16_224", img_size=64)
    assert default_layers(vit) == [f"blocks.{i}" for i in (2, 5, 8, 10)]
    assert default_layers(tiny_net()) == ["0", "1", "2", "3"]


class Wrapped(nn.Module):
    def __init__(self, finish, inner=None):
        super().__init__()
        self.inner, self.finish = inner or tiny_net(), finish

    def forward(self, x):
        return self.finish(self.inner(x))


@pytest.fixture(scope="module")
def plain(patches, tmp_path_factory):
    """What the fixture `extract` gives without arguments."""
    options = {"size": SIZE, "n_concepts": 4, "device": "cpu", "workers": 0, "test_concepts": False}
    out = tmp_path_factory.mktemp("plain") / "plain.zarr"
    return eclad.extract(tiny_net(), patches, out=out, **options)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: Wrapped(lambda y: (y, None)),
        lambda: Wrapped(lambda y: {"features": 2 * y, "logits": y}),
        lambda: Wrapped(lambda y: SimpleNamespace(logits=y)),
        lambda: nn.DataParallel(tiny_net()),
        lambda: torch.compile(tiny_net(), backend="eager"),
        lambda: tiny_net().requires_grad_(False),
    ],
)
@pytest.mark.slow_after(2)
def test_wrappers_change_nothing(extract, plain, wrap):
    assert_same_result(extract(wrap()), plain, 1, 1e-6)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(extract, plain, mode):
    with mode():
        run = extract(tiny_net())
    assert_same_result(run, plain, 1, 0)


def test_in_place_activation_after_a_tapped_convolution(extract):
    runs = [
        extract(tiny_net(activation=lambda flag=flag: nn.ReLU(flag)), layers=["0.0", "2.0"])
        for flag in (False, True)
    ]
    assert runs[1].read("lads/0.0").min() < 0
    for name in ("lads/0.0", "gradients/0.0", "gradients/2.0"):
        assert_close(runs[1].read(name), runs[0].read(name), 1e-7)


def test_one_logit_equals_two(extract):
    two = tiny_net()
    with torch.no_grad():
        two[6].weight[0], two[6].bias[0] = -two[6].weight[1], -two[6].bias[1]
    expected = extract(two).read("contrastive_sensitivity")
    for finish in (lambda y: 2 * y[:, 1], lambda y: 2 * y[:, 1:], lambda y: 2 * y[:, 1:].squeeze()):
        assert_close(
            extract(Wrapped(finish, two), batch_size=11).read("contrastive_sensitivity"),
            expected,
            1e-6,
        )


def test_softmax_gets_a_warning(extract):
    assert any("saturate" in w for w in extract(Wrapped(lambda y: y.softmax(dim=1))).warnings)


def test_the_users_model_is_left_as_it_was(extract):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), tiny_net()).train()
    before = copy.deepcopy(model)
    run = extract(model)
    assert fingerprint(model) == fingerprint(before)
    assert all(m.training and not m._forward_hooks for m in model.modules())
    assert all(p.requires_grad and p.grad is None and p.is_contiguous() for p in model.parameters())
    assert_same_result(run, extract(before.eval()), 1, 0)


def test_a_module_called_twice_needs_its_call(extract):
    model = torchvision.models.resnet18(num_classes=2)
    with pytest.raises(InputError, match=r"layer1.0.relu@1, layer1.0.relu@2"):
        extract(model, layers=["layer1.0.relu"])
    run = extract(model, layers=["layer1.0.relu@2", "layer1.0"])
    assert_close(run.read("gradients/layer1.0.relu@2"), run.read("gradients/layer1.0"), 1e-7)


def test_a_model_that_views_its_activations(extract, patches):
    body = Wrapped(lambda y: y.view(len(y), -1), tiny_net()[:4])
    model = nn.Sequential(body, nn.Linear(12 * 4 * 4, 2))
    assert_matches_oracle(extract(model), model, patches)


def test_nan_names_the_layer(extract):
    model = tiny_net()
    model[2][1] = Wrapped(torch.log, nn.Tanh())
    with pytest.raises(InputError, match="The layer 2 gives NaN"):
        extract(model, layers=["1", "2", "3"])
    model[1][0].weight.data[0, 0, 0, 0] = torch.nan
    with pytest.raises(InputError, match=r"NaN or infinite weights in 1\.0\.weight"):
        extract(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_with_large_activations(extract, patches, dtype):
    model = tiny_net(activation=nn.Softplus)
    model[0][0].bias.data += 300
    run = extract(model.to(dtype))
    assert run.read("lads/0").mean() > 290
    assert_matches_oracle(run, model, patches, 1e-3)
    assert next(model.parameters()).dtype == dtype


def test_a_tapped_layer_that_returns_a_tuple(extract, plain):
    paired = tiny_net()
    paired[1] = Wrapped(lambda y: (y, "more"), paired[1])
    paired[2].register_forward_pre_hook(lambda _, arguments: arguments[0][:1])
    run = extract(paired, layers=["1", "3"])
    assert_close(run.read("gradients/1"), plain.read("gradients/1"), 1e-7)


def test_an_error_in_the_second_batch_surfaces_and_leaves_no_hook(extract):
    batches, copies = [], []

    class Failing(Wrapped):
        def forward(self, x):
            batches.extend([x] * (len(x) == 5))
            copies.append(self)
            if len(batches) == 2:
                raise KeyError("second batch")
            return self.inner(x)

    model = Failing(None)
    with pytest.raises(KeyError, match="second batch"):
        extract(model, batch_size=5)
    assert not any(part._forward_hooks for m in (model, copies[-1]) for part in m.modules())


def test_a_layer_cut_off_from_the_output(extract):
    with pytest.raises(InputError, match=r"No gradient reaches the layer inner\.0"):
        extract(Wrapped(torch.Tensor.detach))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": {f"model.{k}": v for k, v in state.items()}},
        lambda state: {f"module._orig_mod.{k}": v for k, v in state.items()},
    ],
)
def test_checkpoints_load_whole(tmp_path, wrap):
    model = tiny_net(seed=5)
    torch.save(wrap(model.state_dict()), tmp_path / "best.pt")
    assert fingerprint(eclad.load_model(MODEL_FILE, tmp_path / "best.pt")) == fingerprint(model)


def test_the_head_and_the_input_come_from_the_weights(tmp_path, extract):
    model = timm.create_model("resnet10t", num_classes=2, in_chans=1)
    torch.save(model.state_dict(), tmp_path / "grey.pt")
    run = extract("resnet10t", weights=tmp_path / "grey.pt")
    assert len(run.settings["mean"]) == 1
    assert run.attributes["model"]["fingerprint"] == fingerprint(model)


def test_a_pickled_model_is_refused_without_running_it(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(Trap(), tmp_path / "whole.pt")
    with pytest.raises(InputError, match=r"model.state_dict\(\)"):
        eclad.load_model("resnet18", tmp_path / "whole.pt")
    assert not (tmp_path / "ran").exists()


def test_matching_classes():
    assert match_outputs(["Bee", "n02219486", "zebra", "tiger_cat"], 1000) == (309, 310, 340, 282)
    assert match_outputs(["a", "c"], 3, trained_names=["c", "b", "a"]) == (2, 0)
    assert match_outputs(["a", "b"], 2) == (0, 1)
    assert match_outputs(["a", "b"], 2, ["a", "b"], {"a": 1, "b": 0}) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["ants", "bee"], 1000), "exactly one ImageNet class: ants"),
        ((["maillot"], 1000), "exactly one ImageNet class: maillot"),
        ((["a", "b"], 3), "3 outputs, but the data has 2"),
        ((["a", "b"], 2, ["a", "c"]), "names a, c, but not b"),
        ((["a", "b"], 2, None, {"a": 0, "b": 2}), "no output 2"),
        ((["a", "b"], 2, None, {"a": 1, "b": 1}), "share an output"),
    ],
)
def test_unmatched_classes(arguments, message):
    with pytest.raises(InputError, match=message):
        match_outputs(*arguments)


class Branching(nn.Module):
    """Of four convolutions before a BatchNorm, only the last feeds nothing else."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(4))
        for norm in self.norms:
            norm.running_mean.normal_()
            norm.running_var.uniform_(0.3, 3)

    def forward(self, x):
        reused = self.convs[0](x)
        x = torch.cat([self.norms[0](reused), reused]).view(2, *x.shape).sum(dim=0).tanh()
        x = self.norms[1](self.convs[1](x)).tanh()
        x = self.norms[2](self.convs[2](x)).tanh() * self.convs[2].weight.mean()
        return self.norms[3](self.convs[3](x)).tanh().mean(dim=(2, 3))[:, :2]


def test_batch_norm_is_folded_only_where_that_changes_nothing(extract, patches):
    torch.manual_seed(0)
    model = Branching().eval().double()
    folded = copy.deepcopy(model).requires_grad_(False)
    fold_batch_norms(folded, torch.zeros(1, 3, 8, 8).double(), {"convs.1"})
    pairs = zip(model.convs, folded.convs, strict=True)
    assert [torch.equal(a.weight, b.weight) for a, b in pairs] == [True, True, True, False]
    assert_matches_oracle(extract(model, layers=["convs.1", "norms.3"]), model, patches, 1e-8)
