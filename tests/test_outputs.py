"""Finding the logits in whatever a model returns."""

from collections import namedtuple

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn.functional import normalize

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.behaviour import output_warnings
from eclad_rapids.models.logits import logits_for
from eclad_rapids.models.tracing import trace
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.tasks.classification import CLASSIFIER
from eclad_rapids.tasks.head import Head
from tests.helpers import Wrapped, assert_close, model_inputs, red_detector, tiny_net

SMALL = Preprocessing((16, 16))
Pair = namedtuple("Pair", "scores logits")


def traced(model, n_classes=3):
    return trace(model.requires_grad_(False), SMALL, n_classes=n_classes)


def saturated(n_outputs):
    """So sure of itself that its probabilities round to 0 and 1."""
    net = tiny_net(n_outputs)
    net[-1].bias.data[0] += 200
    return net


@pytest.mark.parametrize(
    ("n_outputs", "function"),
    [
        (3, lambda net, x: net(x).softmax(1)),
        (3, lambda net, x: nn.LogSoftmax(dim=1)(net(x))),
        (3, lambda net, x: net(x).log_softmax(1).exp()),
        (3, lambda net, x: net(x).softmax(1).softmax(1)),
        (3, lambda net, x: torch.sigmoid(net(x))),
        (1, lambda net, x: net(x).squeeze().sigmoid()),
        (1, lambda net, x: torch.cat([1 - (p := net(x).sigmoid()), p], dim=1)),
        (1, lambda net, x: nn.functional.logsigmoid(net(x))),
        (2, lambda net, x: net(x).softmax(1)[:, 1]),
        (2, lambda net, x: (z := net(x), (z @ torch.ones(2, 1)).sigmoid())),
        (3, lambda net, x: (features := net[:-1](x), net[-1](features))),
        (3, lambda net, x: (normalize(features := net[:-1](x)), net[-1](features))),
        (3, lambda net, x: ((z := net(x)).argmax(1), z.softmax(1), z)),
        (3, lambda net, x: {"map": (m := net[:4](x)), "heads": [net[4:](m).softmax(1)]}),
        (3, lambda net, x: Pair(net(x / 2), net(x))),
    ],
)
def test_the_logits_are_recovered_exactly_even_where_probabilities_saturate(n_outputs, function):
    found = traced(Wrapped(function, saturated(n_outputs)), max(2, n_outputs))
    np.testing.assert_array_equal(found.logits, traced(saturated(n_outputs)).logits)
    assert found.found.rivals == ()


@pytest.mark.parametrize(
    ("n_outputs", "function"),
    [
        (3, lambda net, x: (net(x).softmax(1) + net(x / 2).softmax(1)) / 2),
        (1, lambda net, x: (net(x).sigmoid() + net(x / 2).sigmoid()) / 2),
        (1, lambda net, x: 1 / (1 + torch.exp(-net(x)))),
    ],
)
def test_other_probabilities_are_inverted_with_a_warning(n_outputs, function):
    model, inputs = Wrapped(function, tiny_net(n_outputs)), torch.ones(2, 3, 16, 16)
    head = Head(CLASSIFIER, (), traced(model).logit_location)
    probabilities = head.probabilities(logits_for(head, model, inputs))[:, -n_outputs:]
    assert_close(probabilities, model(inputs), 1e-5)
    assert "saturate at 0 or 1" in head.location.warnings()[0]


def test_a_gate_inside_the_model_is_not_its_ending():
    model = Wrapped(lambda net, x: net[-1]((f := net[:-1](x)) * f.sigmoid()), tiny_net(12))
    assert traced(model).logit_location.ending is None


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, x: 100 * net(x).sigmoid(), "neither logits nor probabilities"),
        (lambda net, x: normalize(net(x)), "embedding of 12 features.*length of 1"),
        (lambda net, x: {"pooler_output": net(x)}, "embedding.*named 'pooler_output'"),
        (lambda net, x: {"a": net(x), "b": net(x / 2)}, "several parts.*a, b.*--output a"),
        (lambda net, x: net(x).argmax(1), "not one row of class scores"),
    ],
)
def test_outputs_that_do_not_determine_the_logits_are_refused(function, message):
    with pytest.raises(InputError, match=message):
        traced(Wrapped(function, tiny_net(12)))


def test_the_number_of_classes_chooses_between_two_heads():
    model = Wrapped(lambda net, x, other: (other(x), net(x)), tiny_net(3), other=tiny_net(5))
    assert (traced(model, 3).logit_location.part, traced(model, 5).n_outputs) == ((1,), 5)
    (warning,) = output_warnings(traced(model, 4), is_width_explained=False)
    assert "The first is explained, and not part 1" in warning


def test_a_backbone_is_no_classifier(patches, tmp_path):
    backbone = timm.create_model("test_resnet", num_classes=0)
    with pytest.raises(InputError, match=r"embedding.*num_classes is 0"):
        eclad.consistency(backbone, patches, out=tmp_path / "c", size=32)
    headless = nn.Sequential(nn.Conv2d(3, 40, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    with pytest.raises(InputError, match="embedding of 40 features"):
        output_warnings(traced(headless), is_width_explained=False)
    assert output_warnings(traced(headless), is_width_explained=True) == []


@pytest.mark.parametrize("scoring", ["backward", "forward"])
def test_a_sigmoid_changes_nothing_in_a_run(extract, patches, scoring):
    net = red_detector()
    single = Wrapped(lambda net, x: net(x).diff(dim=1), net)
    squashed = Wrapped(lambda net, x: (x.mean((2, 3)), net(x).diff(dim=1).sigmoid()), net)
    options = {"layers": ["net.1"], "n_concepts": 3, "scoring": scoring}
    run, plain = extract(squashed, **options), extract(single, **options)
    np.testing.assert_array_equal(run.read("sensitivity_sum"), plain.read("sensitivity_sum"))
    assert (run.warnings, run.accuracy) == ([], 1)
    assert run.images["predicted_name"].equals(run.images["class"])
    red = squashed(model_inputs(run, patches).float())[1][:, 0].detach()
    assert_close(run.images["confidence"], torch.maximum(red, 1 - red), 1e-5)
    assert run.explain(squashed, patches / "plain" / "000.png")[0].predicted == "plain"
