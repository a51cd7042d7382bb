"""Whether a model is a fixed function of the image, in its frame, and covered by the layers."""

import random

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from eclad_rapids import InputError
from eclad_rapids.models.behaviour import aligned_layers, checked_trace, coverage_warnings
from eclad_rapids.models.layer_choice import choose_layers
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.sources.preprocessing import Preprocessing
from tests.helpers import Wrapped, assert_close, tiny_net

SMALL = Preprocessing((48, 48))


def examine(model, names=None):
    """The layers that a run would choose, and its cautions about them."""
    module, _ = ModelSource(model).load()
    traced = checked_trace(module, SMALL, 2)
    chosen = choose_layers(module, aligned_layers(traced, names), names)
    return [layer.name for layer in chosen], coverage_warnings(traced, chosen)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, x: net(functional.dropout(x, 0.1)), "is random"),
        (lambda net, x: net(x + 1e-2 * np.random.rand()), "is random"),
        (lambda net, x: net(x.flip(3) if random.random() < 0.5 else x), "is random"),
        (lambda net, x: net(x - x.mean(0)), "other images in the batch"),
        (lambda net, x: net(x / x.max()), "other images in the batch"),
        (lambda net, x: net(x).softmax(0), "other images in the batch"),
        (lambda net, x: net(x).squeeze().softmax(1), "fails on a single image"),
        (lambda net, x: net(x.flip(3)), "flipped, turned, cropped"),
        (lambda net, x: net(x.detach().flip(2)), "flipped, turned, cropped"),
        (lambda net, x: net(torch.no_grad()(torch.flip)(x, [3])), "flipped, turned, cropped"),
        (lambda net, x: net(x.flip(2, 3)), "flipped, turned, cropped"),
        (lambda net, x: net(x.transpose(2, 3)), "flipped, turned, cropped"),
        (lambda net, x: net(x[..., 6:-6, 6:-6]), "flipped, turned, cropped"),
        (lambda net, x: net(functional.pad(x, (0, 24, 0, 24))), "flipped, turned, cropped"),
    ],
)
def test_what_would_make_concepts_meaningless_is_refused(function, message):
    random.seed(0)
    with pytest.raises(InputError, match=message):
        examine(Wrapped(function))


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net(x) + 0 * torch.rand(1),
        lambda net, x: net(x) * (1 + len(x) / 200),  # as rounding that the batch size changes
        lambda net, x: net(x.flip(1).sub_(0.5)),
        lambda net, x: net(x / x.amax((1, 2, 3), keepdim=True)),
        lambda net, x: net(functional.interpolate(x, 32, mode="bilinear")),
        lambda net, x: net(torch.from_numpy(x.numpy())),
    ],
)
def test_harmless_steps_pass(function):
    assert examine(Wrapped(function)) == (["net.0", "net.1", "net.2", "net.3"], [])


@pytest.mark.parametrize("move", [lambda maps: maps.flip(3), lambda maps: maps[..., :24, :24]])
def test_layers_after_a_moved_map_are_left_out_and_said(move):
    layers, (warning,) = examine(Wrapped(lambda net, x: net[1:](move(net[0](x)))))
    assert {name[:5] for name in layers} == {"net.0"}
    assert "From net.1.0 on, the model sees the image flipped" in warning


def test_a_mirrored_pass_is_left_out_and_said():
    model = Wrapped(lambda net, x: net(x) + net(x.flip(3)))
    layers, (warning,) = examine(model)
    assert layers == ["net.0@1", "net.1@1", "net.2@1", "net.3@1"]
    assert "more than once, and net.3@2 gets a flipped" in warning
    with pytest.raises(InputError, match=r"For net.1@2 the image is flipped"):
        examine(model, ["net.1@2"])


def test_the_layers_that_a_warning_names_cover_the_rest():
    model = Wrapped(lambda net, x, other: net(x) + other(x), other=tiny_net(seed=1))
    layers, (warning,) = examine(model)
    assert "take others.other.3 into --layers" in warning
    assert examine(model, [*layers, "others.other.3"])[1] == []


def test_a_layer_inside_a_residual_block_covers_only_part():
    model = timm.create_model("test_resnet", num_classes=2)
    assert examine(model)[1] == []
    assert "cover only part" in examine(model, ["layer4.0.conv1"])[1][0]


class Transformer(nn.Module):
    """Cuts patches without a convolution, and can put its tokens first."""

    def __init__(self, batch_first):
        super().__init__()
        torch.manual_seed(0)
        self.batch_first = batch_first
        self.embed, self.head = nn.Linear(3 * 8 * 8, 8), nn.Linear(8, 2)
        self.block = nn.TransformerEncoderLayer(8, 2, 8, 0, "gelu", batch_first=batch_first)

    def forward(self, inputs):
        tokens = self.embed(functional.unfold(inputs, 8, stride=8).mT)
        if self.batch_first:
            return self.head(self.block(tokens).square().mean(1))
        return self.head(self.block(tokens.transpose(0, 1)).square().mean(0))


def test_tokens_may_come_first_and_from_a_linear_layer(extract):
    first, default = (extract(Transformer(b), layers="embed,block") for b in (False, True))
    assert first.read("lads/block").shape == (12, 4, 4, 8)
    for name in ("lads/block", "gradients/block", "gradients/embed"):
        assert_close(first.read(name), default.read(name), 1e-4)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpointing_without_a_flag_is_named(extract, reentrant):
    model = Wrapped(lambda net, x: checkpoint(net, x, use_reentrant=reentrant))
    with pytest.raises(InputError, match="gradient checkpointing"):
        extract(model)


def test_a_librarys_checkpointing_is_switched_off_in_the_copy():
    model = timm.create_model("test_resnet")
    model.set_grad_checkpointing(True)
    assert (ModelSource(model).load()[0].grad_checkpointing, model.grad_checkpointing) == (
        False,
        True,
    )


class NeedsAge(nn.Sequential):
    def forward(self, image, age):
        return super().forward(image) + age

    def train(self, mode=True):
        super().train(mode)


@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        (NeedsAge(*tiny_net()), "also needs 'age', so wrap it"),
        (Wrapped(lambda net, x: net(x["image"])), "expects a dict or a list, wrap it"),
        (tiny_net(channels=4), "takes 4 channels, and images can have 1 or 3"),
        (nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), "Set --size"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_a_model_that_fails_gets_the_remedy_for_its_cause(model, remedy):
    with pytest.raises(InputError, match=remedy):
        examine(model)
