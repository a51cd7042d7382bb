"""Work that a fast run must not do. It is counted here, and timed in the benchmarks."""

import threading
from collections import Counter

import array_api_strict as strict
import numpy as np
import pytest
import torch

from eclad_rapids.execution.cache import BlockCache
from eclad_rapids.methods.base.worker import ExtractionWorker
from eclad_rapids.methods.eclad import worker as tasks
from eclad_rapids.store.group import Store
from tests.helpers import assert_same_result, write_patches
from tests.shared_runs import shared_run
from tests.strict import StrictDevice

TASKS = ("capture", "lloyd_pass", "score")


@pytest.fixture(scope="module")
def three_blocks(tmp_path_factory):
    return write_patches(tmp_path_factory.mktemp("data") / "patches", per_class=40)


@pytest.fixture
def waits(monkeypatch):
    """For each task that ran on the stand-in device, its name and what made the host wait."""
    log, current = [], []

    def note(owner, name):
        original = getattr(owner, name)

        def noted(*args):
            for waits in current:
                waits.append(name)
            return original(*args)

        monkeypatch.setattr(owner, name, noted)

    class Watched(StrictDevice):
        def fetch(self, arrays):
            free = []
            other = threading.Thread(target=lambda: free.append(self._is_free()))
            other.start()
            other.join()
            for waits in current:
                waits.append("fetch" if free[0] else "fetch, holding the device")
            return {name: StrictDevice.to_host(self, array) for name, array in arrays.items()}

        def _is_free(self):
            return self._lock.acquire(blocking=False) and not self._lock.release()

    def watch(name, task):
        def watched(*args):
            log.append((name, []))
            current.append(log[-1][1])
            try:
                return task(*args)
            finally:
                current.pop()

        monkeypatch.setattr(tasks, name, watched)

    for name in TASKS:
        watch(name, getattr(tasks, name))
    note(Watched, "to_host")
    for name in ("__bool__", "__int__", "__float__", "__index__"):
        note(type(strict.zeros(1)), name)
        note(torch.Tensor, name)
    for name in ("cpu", "item", "tolist"):
        note(torch.Tensor, name)
    monkeypatch.setattr("eclad_rapids.backend.device.Device", Watched)
    return log


@pytest.mark.parametrize("cache_size", [0, 1])
@pytest.mark.parametrize("descriptors", ["store", "recompute"])
@pytest.mark.parametrize("scoring", ["backward", "forward"])
@pytest.mark.slow_after(2)
def test_a_block_waits_once_and_lets_others_compute(
    extract, waits, scoring, descriptors, cache_size
):
    extract(scoring=scoring, descriptors=descriptors, cache_size=cache_size)
    assert {name for name, _ in waits} == set(TASKS)
    for name, found in waits:
        asks_for_areas = (name, scoring) == ("score", "forward")
        assert found == ["fetch"] * (1 + asks_for_areas), name


@pytest.mark.parametrize(
    "options",
    [
        {"cache_size": 0},
        {"scoring": "forward"},
        {"descriptors": "recompute"},
        {"descriptors": "recompute", "cache_size": 0.0005},  # Every pixel fits, and no more.
    ],
    ids=str,
)
@pytest.mark.slow_after(1)
def test_a_block_is_decoded_once(extract, three_blocks, monkeypatch, options):
    expected = shared_run(per_class=40)
    decoded, decode = Counter(), ExtractionWorker.decode

    def counted(worker, block):
        decoded[block] += 1
        return decode(worker, block)

    monkeypatch.setattr(ExtractionWorker, "decode", counted)
    assert_same_result(extract(data=three_blocks, **options), expected)
    assert decoded == {0: 1, 1: 1, 2: 1}


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("cache_size", [0, 1])
@pytest.mark.parametrize(
    "options", [{}, {"scoring": "forward"}, {"clusterer": "minibatch"}], ids=str
)
@pytest.mark.slow_after(1)
def test_a_gpu_never_reads_descriptors_back(extract, monkeypatch, options, cache_size):
    expected, read, names = shared_run(**options), Store.read, set()
    monkeypatch.setattr(Store, "read", lambda s, n, *a, **k: names.add(n) or read(s, n, *a, **k))
    run = extract(device="cuda", cache_size=cache_size, descriptors="store", **options)
    assert names and not [name for name in names if name.startswith(("lads/", "gradients/"))]
    assert_same_result(run, expected)
    np.testing.assert_allclose(run.read("lads/2"), expected.read("lads/2"), atol=1e-6)


def test_shrinking_halves_the_cache_for_good_and_drops_bulky_entries_first():
    cache = BlockCache(100)
    for key, evictable in zip("abcd", (True, False, True, False), strict=True):
        cache.offer(key, [np.zeros(10, np.uint8)], evictable=evictable)
    left = []
    while cache.shrink():
        left.append("".join(key for key in "abcd" if cache.get(key)))
    assert left == ["bd", "b", ""]
    assert not cache.has_room(10)


def test_only_bulky_entries_make_way_and_only_for_others():
    cache, keys = BlockCache(10), "abcdef"

    def offer(key, size, **kind):
        cache.offer(key, [np.zeros(size, np.uint8)], **kind)
        return "".join(key for key in keys if cache.get(key))

    assert offer("a", 4, evictable=True) + offer("b", 4, evictable=True) == "a" + "ab"
    assert offer("c", 4, evictable=True) == "ab"
    assert offer("d", 3) == "ad"
    assert offer("e", 7) == "de"
    assert offer("f", 1) == "de"


@pytest.mark.simulated_gpu
def test_only_a_cpu_stores_descriptors_by_default_and_each_takes_over_the_others_run(extract):
    for device, other, expected in (("cuda", "cpu", "recompute"), ("cpu", "cuda", "store")):
        run = extract(device=device)
        assert extract(device=other, out=run.path).settings["descriptors"] == expected
        assert ("lads/2" in run.attributes["arrays"]) == (expected == "store")
