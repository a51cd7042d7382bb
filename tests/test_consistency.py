import itertools

import numpy as np
import pytest
import torch
from captum import attr
from PIL import Image
from torch import nn

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.scores.consistency import bootstrap_interval
from eclad_rapids.scores.worker import ExplainedModel
from tests.faults import disk_full, watching
from tests.helpers import MODEL_FILE, assert_close, eclad_json, tiny_net
from tests.simulated_gpu import REAL_AND_SIMULATED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum")


@pytest.fixture
def consistency(patches, tmp_path):
    def run(model, data=patches, **options):
        defaults = {
            "out": tmp_path / "c.zarr",
            "size": 32,
            "steps": 8,
            "device": "cpu",
            "workers": 0,
        }
        return eclad.consistency(model, data, **defaults | options)

    return run


@pytest.mark.parametrize("where", ["cpu", *REAL_AND_SIMULATED])
@pytest.mark.parametrize("signed", [False, True])
def test_cosines_equal_those_of_captums_own_maps(consistency, patches, signed, where):
    result = consistency(
        tiny_net(activation=lambda: nn.ReLU(inplace=True)).double(),
        signed=signed,
        mean=0.5,
        std=0.5,
        device=where,
        workers=0,
        batch_size=5,
    )
    model = tiny_net(activation=nn.ReLU).double()
    pixels = np.stack([Image.open(patches / name) for name in result.images["name"]])
    inputs = torch.from_numpy(pixels / 127.5 - 1).permute(0, 3, 1, 2).requires_grad_()
    target = model(inputs).argmax(dim=1)
    maps = [
        attr.IntegratedGradients(model).attribute(inputs, target=target, n_steps=8),
        attr.Saliency(model).attribute(inputs, target=target, abs=not signed),
        *(
            m(model).attribute(inputs, target=target)
            for m in (attr.InputXGradient, attr.Deconvolution, attr.GuidedBackprop)
        ),
    ]
    flat = [(m if signed else m.abs()).sum(dim=1).flatten(1).detach() for m in maps]
    expected = {
        (i, j): torch.cosine_similarity(flat[i], flat[j], eps=0)
        for i, j in itertools.combinations(range(5), 2)
    }
    for (i, j), values in expected.items():
        np.testing.assert_allclose(result.read("cosine")[0, :, i, j], values, atol=1e-6)
    assert result.score == pytest.approx(torch.stack(list(expected.values())).mean().item())
    assert_close(result.maps()[3, 1].compute().ravel(), flat[1][3] / flat[1][3].abs().max(), 1e-3)
    assert result.warnings == []
    # Shuffled maps are independent, so their cosine is near the product of their means.
    levels = [f.mean(dim=1) / f.square().mean(dim=1).sqrt() for f in flat]
    independent = torch.stack([a * b for a, b in itertools.combinations(levels, 2)]).mean()
    assert result.baseline == pytest.approx(independent.item(), abs=0.01)


def test_a_model_without_relu_gets_the_warning(consistency):
    result = consistency(tiny_net())
    assert "no nn.ReLU" in result.warnings[0]
    assert result.matrix.loc["Saliency", "Deconvolution"] == pytest.approx(1)


def test_the_interval_is_that_of_a_mean():
    values = np.random.default_rng(0).normal(size=400)
    reach = 1.96 * values.std() / 20
    assert bootstrap_interval(values, 0) == pytest.approx(
        values.mean() + np.array([-reach, reach]), abs=0.01
    )


def test_several_weights_on_a_flat_folder(patches, tmp_path, open_page):
    for seed in (1, 2):
        torch.save(tiny_net(seed=seed).state_dict(), tmp_path / f"<{seed}>.pt")
    options = ("--model", MODEL_FILE, "--size", 32, "--steps", 4, "--label", 1, "--device", "cpu")
    first, second = (("--weights", tmp_path / f"<{seed}>.pt") for seed in (1, 2))
    both = eclad_json(
        "consistency", patches / "red", *options, *first, *second, "--out", tmp_path / "both"
    )
    alone = eclad_json("consistency", patches / "red", *options, *second, "--out", tmp_path / "one")
    assert (
        both["score"]
        == both["results"][0]["score"]
        != alone["score"]
        == both["results"][1]["score"]
    )
    assert eclad_json("info", tmp_path / "one", "--verify")["baseline"] == alone["baseline"]
    page = open_page(tmp_path / "both.html")
    assert page.locator("#models tbody th").all_inner_texts() == ["<1>.pt", "<2>.pt"]
    assert page.locator(".strips img").count() == 2 * 6 * 7
    with pytest.raises(eclad.StoreError, match="holds consistency, not concepts"):
        eclad.open_run(tmp_path / "one")


def test_it_resumes_and_refuses_changes(consistency, extract, tmp_path):
    whole = consistency(tiny_net(), out=tmp_path / "whole.zarr")
    with watching("compare", 3, disk_full), pytest.raises(eclad.RunError):
        consistency(tiny_net(), batch_size=3)
    for change, message in (
        ({"signed": True}, "--signed was False"),
        ({"max_per_class": 2}, "images differ"),
    ):
        with pytest.raises(InputError, match=message):
            consistency(tiny_net(), **change)
    with pytest.raises(InputError, match="weights differ"):
        consistency(tiny_net(seed=1))
    with watching("compare") as calls:
        resumed = consistency(tiny_net())
    assert len(calls) == 2
    for name in ("score", "baseline"):
        assert_close(resumed.read(name), whole.read(name), 1e-5)
    with pytest.raises(InputError, match="it holds consistency"):
        extract(out=resumed.path)


@pytest.mark.parametrize("gpu", REAL_AND_SIMULATED)
def test_each_checkpoint_leaves_the_device_before_the_next(consistency, tmp_path, monkeypatch, gpu):
    moves = []

    def move(explained, device):
        moves.append(explained)
        return nn.Module.to(explained, device)

    monkeypatch.setattr(ExplainedModel, "to", move)
    weights = [tmp_path / f"{seed}.pt" for seed in range(2)]
    for seed, path in enumerate(weights):
        torch.save(tiny_net(seed=seed).state_dict(), path)
    consistency(MODEL_FILE, weights=weights, device=gpu, workers=0)
    first, back, second, back_again = moves
    assert first is back is not second is back_again
