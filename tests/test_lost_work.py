"""Unfinished runs that meet damage, bad images or a refusal."""

import json
import os
import shutil
from unittest.mock import patch

import numpy as np
import pytest

import eclad_rapids as eclad
from eclad_rapids import InputError, RunError, StoreError
from eclad_rapids.execution.journal import Journal
from eclad_rapids.report import explanation_files
from tests.faults import disk_full, watching
from tests.helpers import MODEL_FILE, eclad_cli, red_detector, snapshot, tiny_net, write_patches


def run_on(data, out, model=None, **options):
    default = {"size": 32, "n_concepts": 3, "max_passes": 1, "layers": "1", "device": "cpu"}
    if "method" in options:
        del default["max_passes"], default["layers"]
    return eclad.extract(model or tiny_net(), data, out=out, **default | options)


def assert_identical(run, other):
    run.verify()
    assert run.attributes["checksum"] == other.attributes["checksum"]
    np.testing.assert_array_equal(
        run.read("relative_importance"), other.read("relative_importance")
    )


@pytest.fixture(scope="module")
def three_blocks(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("data") / "patches", per_class=33)


@pytest.fixture(scope="module")
def whole(three_blocks, tmp_path_factory):
    return run_on(three_blocks, tmp_path_factory.mktemp("whole") / "run.zarr")


@pytest.fixture(scope="module")
def nearly_done(three_blocks, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped") / "run.zarr"
    with watching("score", 3, disk_full), pytest.raises(RunError):
        run_on(three_blocks, out)
    return out


@pytest.fixture
def unfinished(nearly_done, tmp_path):
    return shutil.copytree(nearly_done, tmp_path / "run.zarr")


def flip_a_bit(path, position=-40):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("files", "captures", "scores"),
    [
        (["gradients/1/c/1/1/0/0/0", "sensitivity_sum/c/0/0/0"], 1, 2),
        (["unfinished/capture/0.npz", "unfinished/score/1.npz", "image_digest/c/2"], 2, 2),
        (["unfinished/fit.npz"], 0, 3),
        (["image_name/c/0", "lads/1/zarr.json", "lads/zarr.json", "labels/zarr.json"], 0, 1),
    ],
)
@pytest.mark.slow_after(1)
def test_only_damaged_work_is_done_again(three_blocks, whole, unfinished, files, captures, scores):
    for name in files:
        flip_a_bit(unfinished / name, -5)
    with watching("capture") as captured, watching("score") as scored:
        assert_identical(run_on(three_blocks, unfinished), whole)
    assert (len(captured), len(scored)) == (captures, scores)


def test_a_lost_chunk_is_written_again(three_blocks, whole, unfinished):
    (unfinished / "lads/1/c/0/0/0/0").unlink()
    assert_identical(run_on(three_blocks, unfinished), whole)


def test_damage_during_the_run_is_never_sealed(three_blocks, whole, unfinished):
    with (
        watching("examples", 1, lambda: flip_a_bit(unfinished / "sensitivity_sum/c/1/0/0")),
        pytest.raises(StoreError, match=r"sensitivity_sum/c/1/0/0.*same command again"),
    ):
        run_on(three_blocks, unfinished)
    assert_identical(run_on(three_blocks, unfinished), whole)


def test_any_flipped_bit_in_a_record_is_found(tmp_path):
    journal = Journal(tmp_path)
    journal.save("x", {"a": np.arange(3), "b": 2})
    for position in range((tmp_path / "x.npz").stat().st_size):
        flip_a_bit(tmp_path / "x.npz", position)
        assert journal.damaged() == ["x"]
        flip_a_bit(tmp_path / "x.npz", position)
    np.savez(tmp_path / "first-release", a=5)
    assert (journal.damaged(), journal.get("first-release")) == (["first-release"], None)


def test_a_record_is_on_the_disk_before_it_has_its_name(tmp_path):
    journal, events = Journal(tmp_path), []
    with patch("os.fsync", lambda file: events.append((os.fstat(file).st_ino, "x" in journal))):
        journal.save("x", {})
    assert events == [((tmp_path / "x.npz").stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def without_settings(path):
    root = json.loads(path.read_text())
    del root["attributes"]["settings"]
    path.write_text(json.dumps(root))


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b""), without_settings])
def test_overwrite_gets_past_damaged_attributes(three_blocks, whole, unfinished, damage):
    damage(unfinished / "zarr.json")
    with pytest.raises(StoreError, match=r"is damaged.*--overwrite"):
        run_on(three_blocks, unfinished)
    assert_identical(run_on(three_blocks, unfinished, overwrite=True), whole)


def test_a_refusal_never_lets_the_next_command_delete_the_run(three_blocks, unfinished):
    with (
        patch("eclad_rapids.pipeline.budget.available_memory", return_value=1),
        pytest.raises(InputError, match="finished blocks are kept"),
    ):
        run_on(three_blocks, unfinished)
    before = snapshot(unfinished)
    with pytest.raises(InputError, match="--seed was 0, now 1"):
        run_on(three_blocks, unfinished, seed=1)
    assert snapshot(unfinished) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bad", "options", "captures"),
    [
        ("red/032.png", {"skip_unreadable": True}, 1),
        ("red/005.png", {"descriptors": "recompute"}, 2),
        pytest.param("red/032.png", {"method": "ace"}, 0, marks=pytest.mark.slow),
    ],
)
def test_leaving_a_bad_image_out_keeps_the_finished_blocks(
    three_blocks, tmp_path, bad, options, captures
):
    data, out = shutil.copytree(three_blocks, tmp_path / "data"), tmp_path / "run.zarr"
    (data / bad).write_bytes(b"broken")
    with pytest.raises(InputError, match=bad):
        run_on(data, out, red_detector(), **options | {"skip_unreadable": False})
    if "skip_unreadable" not in options:
        (data / bad).unlink()
    with watching("capture") as calls:
        run = run_on(data, out, red_detector(), **options)
    assert (len(calls), len(run.images)) == (captures, 65)
    assert_identical(run, run_on(data, tmp_path / "fresh.zarr", red_detector(), **options))


@pytest.mark.parametrize("version", [eclad.__version__, "after an upgrade"])
def test_explain_goes_on_without_taking_its_own_pictures_for_images(whole, own_patches, version):
    images, out = len(list(own_patches.rglob("*.png"))), own_patches / "explained"
    command = ("explain", whole.path, own_patches, "--model", MODEL_FILE, "--out", out)
    with patch.object(explanation_files, "_write_legend", side_effect=KeyboardInterrupt):
        assert eclad_cli(*command).exit_code == 130
    with patch.object(explanation_files, "__version__", version):
        assert eclad_cli(*command).exit_code == 0
    assert len(list((out / "labels").rglob("*.png"))) == images


def test_explain_goes_on_and_redoes_only_what_has_changed(whole, own_patches, tmp_path):
    shutil.copy(own_patches / "red" / "000.png", own_patches / "red" / "000.jpg")

    def explain(out):
        return eclad_cli("explain", whole.path, own_patches, "--model", MODEL_FILE, "--out", out)

    def contents(out):
        return {path.relative_to(out): content for path, content in snapshot(out).items()}

    rows, out = explanation_files._rows, tmp_path / "stopped"
    (last := own_patches / "red" / "005.png").write_bytes(b"broken")
    with patch.object(explanation_files, "_write_legend", side_effect=KeyboardInterrupt):
        assert "005.png" in explain(out).stderr
        last.unlink()
        assert explain(out).exit_code == 130
    shutil.copy(own_patches / "red" / "001.png", own_patches / "plain" / "001.png")
    (out / "labels" / "red" / "000.jpg.png").write_bytes(b"")
    with patch.object(explanation_files, "_rows", side_effect=rows) as written:
        assert explain(out).exit_code == 0
    assert written.call_count == 2
    explain(tmp_path / "fresh")
    found, expected = contents(out), contents(tmp_path / "fresh")
    table = next(path for path in expected if path.suffix == ".csv")
    assert found.pop(table).count(b"\n") == expected.pop(table).count(b"\n")
    assert found == expected
