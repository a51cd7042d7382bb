"""Runs that are killed in each stage, and resumed."""

import shutil
import signal
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids import InputError, RunError, StoreError
from tests.faults import TASKS, disk_full, exit_code_after_signal, watching
from tests.helpers import MODEL_FILE, eclad_cli, write_patches
from tests.shared_runs import shared_run


@pytest.fixture(scope="module")
def three_blocks(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("data") / "patches", per_class=40)


def command(data, out, *more):
    options = ("--model", MODEL_FILE, "--size", 32, "--n-concepts", 6, "--max-passes", 2)
    return [str(a) for a in ("extract", data, *options, "--device", "cpu", "--out", out, *more)]


def counted_run(arguments):
    with ExitStack() as stack:
        calls = {task: stack.enter_context(watching(task)) for task in TASKS}
        assert eclad_cli(*arguments).exit_code == 0
    assert len(calls.pop("layout")) == 1
    return {task: len(made) for task, made in calls.items() if made}


def assert_identical(path, other):
    run, expected = eclad.open_run(path), eclad.open_run(other)
    assert run.attributes["arrays"] == expected.attributes["arrays"]
    for name in expected.attributes["arrays"]:
        np.testing.assert_array_equal(run.read(name), expected.read(name), err_msg=name)
    assert not (path / "unfinished").exists()


@pytest.mark.parametrize(
    ("task", "call", "fault", "more", "left_to_do"),
    [
        ("layout", 1, "SIGKILL", (), {"capture": 3, "fit": 1, "pass": 6, "score": 3}),
        ("capture", 2, "SIGKILL", (), {"capture": 2, "fit": 1, "pass": 6, "score": 3}),
        ("fit", 1, "SIGKILL", (), {"fit": 1, "pass": 6, "score": 3}),
        ("pass", 5, "SIGKILL", ("--descriptors", "recompute"), {"pass": 2, "score": 3}),
        ("score", 3, "SIGKILL", ("--overwrite",), {"score": 1}),
        ("score", 2, "SIGTERM", ("--scoring", "forward"), {"score": 2}),
        ("examples", 1, "SIGKILL", (), {}),
    ],
)
@pytest.mark.slow
def test_a_killed_run_resumes(three_blocks, tmp_path, task, call, fault, more, left_to_do):
    whole, out = tmp_path / "whole.zarr", tmp_path / "run.zarr"
    counted_run(command(three_blocks, whole, *more))
    arguments = command(three_blocks, out, *more)
    code = exit_code_after_signal(task, call, fault, arguments)
    assert code == (-signal.SIGKILL if fault == "SIGKILL" else 143)
    with pytest.raises(StoreError, match="unfinished"):
        eclad.open_run(out)
    assert counted_run(arguments) == left_to_do | {"examples": 1}
    assert_identical(out, whole)


@pytest.mark.slow
def test_a_full_disk_during_minibatches(three_blocks, tmp_path):
    whole, out = tmp_path / "whole.zarr", tmp_path / "run.zarr"
    counted_run(command(three_blocks, whole, "--clusterer", "minibatch"))
    arguments = command(three_blocks, out, "--clusterer", "minibatch")
    with watching("minibatch", 2, disk_full):
        result = eclad_cli(*arguments)
    assert (result.exit_code, "The disk is full" in result.stderr) == (3, True)
    assert counted_run(arguments) == {"minibatch": 1, "score": 3, "examples": 1}
    for name in ("labels", "sensitivity_sum"):
        np.testing.assert_allclose(*(eclad.open_run(p).read(name) for p in (out, whole)), rtol=1e-5)


@pytest.mark.slow
def test_an_interrupted_overwrite_keeps_the_old_run_and_resumes(three_blocks, tmp_path):
    out = tmp_path / "run.zarr"
    counted_run(command(three_blocks, out))
    arguments = command(three_blocks, out, "--seed", 1, "--overwrite")
    with watching("score", 2, disk_full):
        assert eclad_cli(*arguments).exit_code == 3
    assert eclad.open_run(out).settings["seed"] == 0
    assert counted_run(arguments) == {"score": 2, "examples": 1}
    assert eclad.open_run(out).settings["seed"] == 1


def test_an_unfinished_run_refuses_changes_and_keeps_its_work(extract, own_patches, tmp_path):
    options = {"data": own_patches, "out": tmp_path / "run.zarr"}
    with watching("fit", 1, disk_full), pytest.raises(RunError):
        extract(**options)
    with pytest.raises(InputError, match="--seed was 0, now 1"):
        extract(**options, seed=1)
    path = own_patches / "plain" / "003.png"
    original = path.read_bytes()
    Image.new("RGB", (8, 8)).save(path)
    with pytest.raises(InputError, match=r"changed: plain/003\.png"):
        extract(**options)
    path.write_bytes(original)
    with watching("capture") as calls:
        extract(**options).verify()
    assert calls == []


def test_the_records_of_another_release_are_made_again(extract, tmp_path, monkeypatch):
    out = tmp_path / "run.zarr"
    with monkeypatch.context() as earlier:
        earlier.setattr("eclad_rapids.execution.journal._REVISION", 0)
        with watching("score", 1, disk_full), pytest.raises(RunError):
            extract(out=out)
    with watching("capture") as calls:
        extract(out=out)
    assert len(calls) == 1
    assert_identical(out, shared_run().path)


def test_a_bad_image_keeps_the_finished_blocks(extract, three_blocks, tmp_path):
    data = shutil.copytree(three_blocks, tmp_path / "data")
    last = data / "red" / "039.png"
    content = last.read_bytes()
    last.write_bytes(content[:100])
    for name in ("repaired", "removed"):
        with pytest.raises(InputError, match=r"039\.png"):
            extract(data=data, out=tmp_path / name)
    last.write_bytes(content)
    with watching("capture") as calls:
        assert len(extract(data=data, out=tmp_path / "repaired").images) == 80
    assert len(calls) == 1
    last.unlink()
    assert len(extract(data=data, out=tmp_path / "removed").images) == 79
