"""Whole extractions, against the oracle and against known answers."""

import logging
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

import eclad_rapids as eclad
from eclad_rapids import InputError, RunError
from eclad_rapids.methods.eclad.engine import Engine
from tests import oracle
from tests.helpers import (
    SIZE,
    assert_close,
    assert_matches_oracle,
    assert_same_result,
    model_inputs,
    red_detector,
    snapshot,
    tiny_net,
    write_patches,
)
from tests.shared_runs import shared_run


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"upsample": "nearest", "cache_size": 0},
        {"upsample": "bicubic", "size": (24, 40), "scoring": "forward"},
        {"align_corners": True, "target": "log-prob", "descriptors": "recompute"},
        {"standardize": True, "descriptors": "recompute", "cache_size": 0, "batch_size": 5},
        {
            "clusterer": "minibatch",
            "scoring": "forward",
            "descriptors": "recompute",
            "cache_size": 0,
        },
    ],
    ids=str,
)
@pytest.mark.slow_after(6)
def test_matches_the_oracle(extract, patches, device_name, options):
    assert_matches_oracle(extract(device=device_name, **options), tiny_net(), patches)


def test_finds_the_planted_feature(red_run, patches):
    top, *others = (row for _, row in red_run.concepts.iterrows())
    assert (abs(top["importance"]), top["evidence_for"]) == (1, "red")
    assert (top["presence[red]"], top["presence[plain]"]) == (1, 0)
    assert top["area[red]"] == pytest.approx(1 / 16, rel=0.05)
    assert all(abs(other["importance"]) < 0.01 for other in others)
    assert red_run.concepts["evidence_for"].isna().tolist() == [False, True, True]
    pixels = np.stack([Image.open(patches / name) for name in red_run.images["name"]])
    assert ((red_run.read("labels") == top.name) == (pixels[..., 0] == 230)).mean() > 0.999
    assert (red_run.accuracy, red_run.warnings) == (1, [])


def test_evidence_does_not_follow_the_largest_cs(extract):
    model = red_detector()
    with torch.no_grad():
        model[5].weight[0, 0] = -80  # Red now lowers "plain" by more than it raises "red".
    top = extract(model, layers=["1"], n_concepts=3).concepts.iloc[0]
    assert top["contrastive_sensitivity[plain]"] > top["contrastive_sensitivity[red]"] > 0
    assert top["evidence_for"] == "red"


def test_examples_follow_equation_3(red_run, patches):
    concept, names = red_run.concepts.index[0], red_run.images["name"].tolist()
    examples = red_run.examples(concept, attenuation=0.3)
    assert len(examples) == 4
    for name, example in examples.items():
        mask = red_run.read("labels")[names.index(name)] == concept
        expected = oracle.example(np.asarray(Image.open(patches / name)), mask, 0.3)
        assert name.startswith("red/")
        np.testing.assert_allclose(example, expected, atol=0.501)


def test_batch_size_changes_nothing_and_the_seed_does(extract, tmp_path):
    data = write_patches(tmp_path / "many", per_class=25)
    runs = [extract(data=data, n_concepts=8, batch_size=size) for size in (1, 7, 50)]
    assert len({run.attributes["block_size"] for run in runs}) > 1
    for run in runs[1:]:
        assert_same_result(run, runs[0], 0.9999, 1e-4)
    reseeded = extract(data=data, n_concepts=8, seed=1)
    assert (reseeded.read("labels") != runs[0].read("labels")).mean() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("target", ["logit", "log-prob"])
@pytest.mark.parametrize("activation", [torch.nn.Tanh, lambda: torch.nn.ReLU(inplace=True)])
def test_forward_mode_equals_backward_mode_in_float64(
    extract, tmp_path, device_name, target, activation
):
    data = write_patches(tmp_path / "many", per_class=2, classes="abcdefghi")
    model = tiny_net(9, activation=activation).double()
    options = {"target": target, "layers": ["0.0", "1", "3.0"], "device": device_name}
    forward, backward = (extract(model, data, scoring=s, **options) for s in ("auto", "backward"))
    assert (forward.attributes["scoring"], backward.attributes["scoring"]) == (
        "forward",
        "backward",
    )
    assert_close(forward.read("sensitivity_sum"), backward.read("sensitivity_sum"), 1e-8)
    assert_matches_oracle(forward, model, data, 1e-8)


class _BackwardOnly(torch.nn.Module):
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, gradient: 2 * gradient)

    def forward(self, x):
        return self.Function.apply(x)


def test_a_model_without_a_forward_mode_rule_gets_backward_passes(extract, patches, caplog):
    model = tiny_net(activation=_BackwardOnly)
    run = extract(model, scoring="forward")
    assert "no forward-mode rule" in caplog.text
    assert run.attributes["scoring"] == "backward"
    assert_matches_oracle(run, model, patches)


def test_datasets_give_the_folders_result(extract, patches):
    from_folder = shared_run()
    settings = from_folder.settings
    normalise = transforms.Normalize(settings["mean"], settings["std"])
    labels = torch.arange(12) // 6
    for dataset, names in [
        (datasets.ImageFolder(patches), ["plain", "red"]),
        (
            datasets.ImageFolder(patches, transforms.Compose([transforms.ToTensor(), normalise])),
            ["plain", "red"],
        ),
        (torch.utils.data.TensorDataset(model_inputs(from_folder, patches), labels), ["0", "1"]),
    ]:
        run = extract(data=dataset)
        assert run.class_names == names
        assert_same_result(run, from_folder)


def test_a_datasets_labels_are_outputs_and_set_the_order(extract):
    images = torch.randn(4, 3, 16, 24, generator=torch.Generator().manual_seed(0))
    run = extract(
        tiny_net(9), torch.utils.data.TensorDataset(images, torch.tensor([7, 2, 7, 2])), size=None
    )
    assert run.read("image_class").tolist() == [2, 2, 7, 7]
    assert run.images["name"].tolist() == ["1", "3", "0", "2"]
    assert run.settings["size"] == (16, 24)


def test_a_dataset_is_read_by_one_thread_at_a_time(extract, patches):
    class SharedCursor(datasets.ImageFolder):
        def __getitem__(self, index):
            self.cursor = index
            time.sleep(0.002)
            return super().__getitem__(self.cursor)

    assert_same_result(extract(data=SharedCursor(patches), seed=np.int64(0)), shared_run())


def test_random_augmentation_is_refused(extract, patches):
    with pytest.raises(InputError, match="without random augmentation"):
        extract(data=datasets.ImageFolder(patches, transforms.RandomRotation(90)))


def test_max_per_class_draws_from_each_class(extract):
    images = extract(max_per_class=2).images
    assert images["class"].tolist() == ["plain", "plain", "red", "red"]
    assert images["name"].is_monotonic_increasing


def test_a_single_class_scores_its_mean_sensitivity(extract, tmp_path):
    run = extract(data=write_patches(tmp_path / "one", classes=["only"]), class_map={"only": 1})
    means = run.read("sensitivity_sum").sum(axis=0) / run.read("pixel_count").sum(axis=0)[:, None]
    assert_close(run.read("contrastive_sensitivity"), means, 1e-6)
    assert any("single class" in warning for warning in run.warnings)


def test_swapped_classes_get_a_warning(extract, caplog):
    run = extract(red_detector(), n_concepts=3, class_map={"plain": 1, "red": 0})
    assert "below chance" in run.warnings[0]
    assert ("eclad_rapids", logging.WARNING, run.warnings[0]) in caplog.record_tuples


def test_blank_images(extract, own_patches):
    for path in own_patches.rglob("*.png"):
        Image.new("RGB", (SIZE, SIZE), "navy").save(path)
    with pytest.raises(InputError, match="Every image is blank"):
        extract(data=own_patches)


def test_more_concepts_than_distinct_descriptors(extract):
    with pytest.raises(InputError, match="only 3 distinct descriptors"):
        extract(red_detector(), layers=["1"], n_concepts=4)


def limit_batches(monkeypatch, limit):
    describe = Engine._describe_batch

    def cramped(engine, pixels, *args):
        if len(pixels) > limit:
            raise torch.OutOfMemoryError
        return describe(engine, pixels, *args)

    monkeypatch.setattr(Engine, "_describe_batch", cramped)


def test_running_out_of_memory_halves_the_batch(extract, monkeypatch, caplog):
    roomy = shared_run()
    limit_batches(monkeypatch, 3)
    assert_same_result(extract(batch_size=12), roomy)
    assert [m for m in caplog.messages if "Out of memory" in m] == [
        f"Out of memory: going on with batches of {size}" for size in (6, 3)
    ]
    limit_batches(monkeypatch, 0)
    with pytest.raises(RunError, match="single image"):
        extract()


def test_the_words_and_the_order_follow_a_test_of_the_concepts(extract, tmp_path, caplog):
    data = write_patches(tmp_path / "data", 16)
    options = {"model": red_detector(), "data": data, "layers": ["1", "2"], "n_concepts": 3}
    plain = extract(**options)
    importance = plain.read("relative_importance")
    assert set(plain.concepts["outcome"]) == {"untested"}
    run = extract(**options, out=plain.path, test_concepts=True)
    assert np.array_equal(run.read("relative_importance"), importance)
    assert run.concepts["outcome"].tolist() == ["confirmed", "without effect", "without effect"]
    assert run.concepts["evidence_for"].fillna("").tolist() == ["red", "", ""]
    assert eclad.read_audit(run) is None
    page = eclad.write_report(run).read_text()
    assert "Confirmed evidence for “red”" in page and "Sham: taken out elsewhere" in page
    before = snapshot(run.path)
    extract(**options, out=run.path, test_concepts=True)
    assert snapshot(run.path) == before


def test_only_the_first_concepts_are_tested(extract, monkeypatch):
    monkeypatch.setattr("eclad_rapids.api.extract._MAX_CONCEPTS", 1)
    run = extract(red_detector(), layers=["1", "2"], n_concepts=3, test_concepts=True)
    assert run.concepts["outcome"].tolist().count("untested") == 2
    assert "<table" in eclad.write_report(run).read_text()
