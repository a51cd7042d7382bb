"""`--policy`: the user's own limits, floors, expected causes and gate; and the figures for it."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import confusion_matrix, roc_auc_score

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.training_record import TrainingRecord
from eclad_rapids.models.weights import CARD_ATTRIBUTE, ModelCard
from eclad_rapids.sources.decoding import digest
from eclad_rapids.verdicts.policy import Policy
from tests.helpers import Wrapped, eclad_json, model_inputs, tiny_net, write_patches
from tests.scenes import OPTIONS, Reader, write_scenes


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    """A check of a sound model, on images of which a fifth of one class shows nothing."""
    root = tmp_path_factory.mktemp("ordinary")
    data = write_scenes(root, per_class=40)
    for index in range(10):
        (data / "sound" / f"{index:03d}.png").rename(data / "flawed" / f"hidden{index}.png")
    eclad.check(Reader("red"), data, out=root / "run.zarr", **OPTIONS)
    return root


@pytest.fixture
def check(ordinary, copy_of, tmp_path):
    store = copy_of(ordinary / "run.zarr").path

    def run(text=None):
        if text is not None:
            (tmp_path / "policy.toml").write_text(text, encoding="utf-8-sig")
        policy = None if text is None else tmp_path / "policy.toml"
        return eclad.check(Reader("red"), ordinary / "images", out=store, policy=policy, **OPTIONS)

    return run


def test_an_ordinary_accuracy_is_a_figure_and_no_doubt(check):
    result = check()
    assert (result.run.accuracy, result.outcome, result.run.warnings) == (0.875, "none-found", [])
    assert result.run.confusion.values.tolist() == [[40, 10], [0, 30]]
    rates = result.run.performance[["sensitivity", "specificity"]]
    assert rates.values.tolist() == [[0.8, 1], [1, pytest.approx(0.8)]]


def test_floors_fail_the_gate_and_are_kept_until_another_policy_is_given(check):
    assert not check("[floors]\nsensitivity = 0.8\naccuracy = 0.85").failed
    result = check("[floors]\nsensitivity = 0.7\n[floors.flawed]\nsensitivity = 0.9")
    assert (result.outcome, result.failed) == ("doubt", True)
    assert "sensitivity for “flawed” is at least 90%, and it is 80%" in result.failure
    assert [each["outcome"] for each in result.classes] == ["doubt", "none-found"]
    assert check().policy == result.policy and check().failed
    assert "sensitivity 0.9 for flawed" in eclad.write_report(result.run).read_text()
    assert not check("fail_on = []").failed


def test_accepting_one_missed_floor_accepts_no_other(check):
    result = check("[floors.flawed]\nsensitivity = 0.9\naccuracy = 0.9")
    eclad.review(result.run, expected="floor-sensitivity:flawed")
    assert "mark floor-accuracy:flawed as expected" in result.failure


@pytest.mark.parametrize("name", ["twin-splits", "outside-masks:flawed"])
def test_a_named_test_that_was_not_made_fails(check, name):
    assert "names a test that was not made" in check(f"fail_on = {name!r}").failure


@pytest.mark.parametrize("known_by", ["split", "record"])
@pytest.mark.slow_after(1)
def test_floors_leave_out_the_training_images(ordinary, tmp_path, known_by):
    files = sorted(ordinary.glob("images/*/*.png"))
    is_test = [file.stem.startswith("hidden") or file.stem.endswith("1") for file in files]
    table = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    model = Reader("red")
    if known_by == "split":
        table["split"] = np.where(is_test, "test", "train")
    else:
        seen = tuple(digest(file.read_bytes()) for file in table["path"][~np.array(is_test)])
        setattr(model, CARD_ATTRIBUTE, ModelCard("reader", record=TrainingRecord(seen)))
    table.to_csv(data := tmp_path / "list.csv", index=False)
    (policy := tmp_path / "policy.toml").write_text("[floors]\naccuracy = 0.8\nauc = 1")
    result = eclad.check(model, data, policy=policy, out=tmp_path / "run.zarr", **OPTIONS)
    missed = {each["id"]: each["figures"].get("value") for each in result.checks}
    assert result.run.accuracy == 0.875 and missed["floor-accuracy"] == pytest.approx(7 / 17)
    odds = result.run.read("class_odds")[is_test, 0]
    expected = roc_auc_score(table["label"][is_test] == "flawed", odds)
    assert missed["floor-auc:flawed"] == pytest.approx(expected)


@pytest.mark.slow
def test_limits_and_expected_causes_decide_the_verdict(check):
    strict = "[limits]\nat_edge = 0.01"
    result = check(f'fail_on = "doubt"\n{strict}')
    assert result.failed and result.checks[0]["kind"] == "artefact"
    assert result.policy["limits"]["at_edge"] == 0.01
    assert not check(strict).failed
    assert check(f'fail_on = ["artefact"]\n{strict}').failed
    assert check(f'fail_on = "doubt"\nexpected = ["artefact:sound"]\n{strict}').outcome == "doubt"
    accepted = check(f'fail_on = "doubt"\nexpected = ["artefact:flawed", "frame"]\n{strict}')
    assert "apart from what the policy marked as expected" in accepted.verdict
    assert not accepted.failed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fail_on = shortcut", "not valid TOML"),
        ("", "It is empty"),
        ('failon = "doubt"', "Did you mean fail_on"),
        ("[limits]\nmin_flip = 0.1", "Did you mean min_flips"),
        ("[limits]\nmin_flips = 25", "must be a share"),
        ("[limits]\nmin_flips = nan", "must be a share"),
        ("[limits]\nmax_pairs = 8", "at least as large"),
        ("[floors]\nauc = '0.9'", "must be a number"),
        ("floors = 0.9", "must be a table"),
        ("expected = [3]", "list of names"),
        ("expected = ['colour:rust']", "no finding 'colour:rust'"),
        ("fail_on = 'shortcuts'", "Did you mean shortcut"),
        ("[floors.flaw]\nauc = 0.9", "Did you mean flawed"),
        ("[floors]\nr2 = 0.9", "no figure 'r2'"),
    ],
)
def test_nothing_in_a_policy_is_ignored(ordinary, tmp_path, text, message):
    (path := tmp_path / "policy.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Policy.read(path).require_fit(eclad.open_run(ordinary / "run.zarr")._stored)


@pytest.mark.parametrize("gain", [1, 1e4], ids=["unsure", "saturated"])
def test_the_figures_are_scikit_learns(extract, tmp_path, gain):
    data = write_patches(tmp_path / "data", 8, "abc")
    model = Wrapped(lambda net, x: gain * net(x), tiny_net(3).double())
    run = extract(model, data, batch_size=5, descriptors="recompute")
    logits = model(model_inputs(run, data)).detach()
    true = np.repeat(range(3), 8)
    assert np.array_equal(run.confusion, confusion_matrix(true, logits.argmax(dim=1)))
    for k, auc in enumerate(run.performance["auc"]):
        odds = logits[:, k] - torch.logsumexp(logits[:, np.arange(3) != k], dim=1)
        assert auc == pytest.approx(roc_auc_score(true == k, odds), abs=0.01)


def test_the_document_has_the_figures_and_the_policy(ordinary, copy_of):
    store, model = copy_of(ordinary / "run.zarr").path, "tests/scenes.py:reads_red"
    document = eclad_json("audit", store, "--model", model, "--seeds", 0, "--no-report")
    assert document["confusion"][1] == {"class": "flawed", "predicted": "sound", "images": 10}
    assert document["performance"][0]["auc"] > 0.85 and document["policy"]["name"] is None
