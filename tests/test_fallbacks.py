"""Every fallback is told to the user and kept in the store. Those on workers: test_workers.py."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import numpy as np
import pytest
import torch
from torch import nn

import eclad_rapids as eclad
from eclad_rapids import RunError
from eclad_rapids._fallbacks import collecting_fallbacks, report_fallback
from eclad_rapids._progress import quiet
from eclad_rapids.backend import rapids
from eclad_rapids.methods.eclad.engine import Engine
from eclad_rapids.models.network import Network
from eclad_rapids.validation import blocks as validation
from tests.faults import disk_full, watching
from tests.helpers import Cramped, assert_same_result, eclad_cli, tiny_net, write_patches
from tests.shared_runs import shared_run


def messages(fallbacks):
    return [fallback["message"] for fallback in fallbacks]


def test_each_is_logged_once_from_any_lane_and_even_in_a_quiet_run(caplog):
    with quiet(), collecting_fallbacks() as found, ThreadPoolExecutor(4) as concurrency:
        for _ in range(8):
            concurrency.submit(copy_context().run, report_fallback, "kernel", "Slow.")
    assert (found, caplog.messages) == ([("kernel", "Slow.")], ["Slow."])


def test_an_ordinary_run_has_none(red_run):
    assert red_run.fallbacks == red_run.attributes["fallbacks"] == []


def test_those_of_an_earlier_attempt_reach_the_store_the_log_and_the_report(
    extract, tmp_path, caplog, monkeypatch
):
    out, notice = tmp_path / "run.zarr", "Out of memory: going on with batches of 6"
    monkeypatch.setattr(Cramped, "limit", 6)
    with watching("fit", 1, disk_full), pytest.raises(RunError):
        extract(Cramped(), out=out)
    monkeypatch.setattr(Cramped, "limit", 100)
    caplog.clear()
    run = extract(Cramped(), out=out)
    assert {"kind": "memory", "message": notice} in run.fallbacks
    assert caplog.messages.count(notice) == 1
    assert notice in eclad.write_report(run).read_text()
    assert notice in eclad_cli("info", out).stderr


def test_one_from_planning_is_kept(extract, monkeypatch):
    monkeypatch.setattr(Network, "forward_mode_obstacle", lambda _: "no rule")
    (fallback,) = extract(scoring="forward").fallbacks
    assert fallback["kind"] == "model" and "(no rule)" in fallback["message"]


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("is_installed", "cause"),
    [(False, "cuML is not installed"), (True, "cuML failed (no libcuml)")],
)
def test_the_built_in_k_means_stands_in_for_cuml(extract, monkeypatch, is_installed, cause):
    def broken():
        raise ImportError("no libcuml")

    monkeypatch.setattr(rapids, "has_cuml", lambda: is_installed)
    monkeypatch.setattr(rapids, "import_cuml", broken)
    run = extract(device="cuda")
    assert messages(run.fallbacks) == [f"{cause}, so the built-in k-means clustered the sample."]
    assert run.attributes["clustering"]["sample_backend"] == "built-in"
    assert_same_result(run, shared_run())


def test_the_cache_gives_way_before_the_batch(extract, tmp_path, monkeypatch):
    options = {"data": write_patches(tmp_path / "data", per_class=40), "descriptors": "recompute"}
    roomy, describe, calls = extract(**options), Engine._describe_batch, []

    def full_at_the_third_block(engine, pixels, *args):
        calls.append(len(pixels))
        if len(calls) == 3:
            raise torch.OutOfMemoryError
        return describe(engine, pixels, *args)

    monkeypatch.setattr(Engine, "_describe_batch", full_at_the_third_block)
    run = extract(**options, batch_size=32)
    assert messages(run.fallbacks) == ["Out of memory: going on with a smaller cache"]
    assert calls[:5] == [32, 32, 16, 16, 32]  # and then the network runs again for a dropped block
    assert_same_result(run, roomy)


def test_validation_goes_on_in_smaller_batches(tmp_path, monkeypatch):
    data = eclad.synthesize("isA", tmp_path / "isA", per_class=4, size=48)
    run = eclad.extract(tiny_net(), data, out=tmp_path / "r", size=32, n_concepts=3, device="cpu")
    roomy, measure = eclad.validate(run, device="cpu"), validation.measure

    def cramped(concepts, *args):
        if len(concepts) > 4:
            raise torch.OutOfMemoryError
        return measure(concepts, *args)

    monkeypatch.setattr(validation, "measure", cramped)
    np.testing.assert_allclose(eclad.validate(run, device="cpu").dst, roomy.dst)
    recorded = eclad.open_run(run.path).attributes["validation"]["fallbacks"]
    assert messages(recorded) == ["Out of memory: going on with batches of 4"]


def test_a_score_records_them_too(patches, tmp_path, monkeypatch):
    monkeypatch.setattr(Cramped, "limit", 8)
    options = {"size": 32, "steps": 2, "device": "cpu", "batch_size": 12}
    result = eclad.consistency(Cramped(), patches, out=tmp_path / "c", **options)
    assert "Out of memory: going on with batches of 6" in messages(result.attributes["fallbacks"])


class FullWhen(nn.Module):
    """Runs out of memory in one of the trial runs."""

    def __init__(self, trial):
        super().__init__()
        self.net, self.trial = tiny_net(), trial

    def forward(self, inputs):
        outputs = self.net(inputs)
        if {
            "trace": True,
            "layout": not self.net[1][0].weight.is_contiguous(),
            "forward mode": torch.autograd.forward_ad.unpack_dual(outputs).tangent is not None,
        }[self.trial]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return outputs


@pytest.mark.parametrize("trial", ["trace", "layout", "forward mode"])
def test_a_lack_of_memory_is_not_blamed_on_the_model(extract, caplog, trial):
    with pytest.raises(RunError, match="Out of memory while trying the model"):
        extract(FullWhen(trial), scoring="forward")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
