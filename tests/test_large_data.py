"""What matters once there are a million images: files, memory, resuming and reading labels."""

import errno
import logging
import os
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import Timeout
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

from eclad_rapids import InputError, RunError, StoreError
from eclad_rapids.execution.job import Job
from eclad_rapids.execution.pools import InProcess
from eclad_rapids.pipeline import budget, output
from eclad_rapids.sources import decoding, file_names, files, source
from eclad_rapids.sources.factory import open_source
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.store import locks
from eclad_rapids.store.group import Store
from tests.faults import disk_full, watching
from tests.helpers import assert_same_result, patch_image, write_patches


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"cache_size": 0}, {"descriptors": "recompute"}, {"scoring": "forward"}], ids=str
)
def test_the_estimate_of_files_is_just_above_the_count(extract, tmp_path, monkeypatch, options):
    counts, seal = [], output.seal

    def counting(store, **attributes):
        counts.append(store.inode_count())
        seal(store, **attributes)

    monkeypatch.setattr(output, "seal", counting)
    monkeypatch.setattr(budget, "block_size", lambda *_: 1)
    run = extract(data=write_patches(tmp_path / "data", per_class=20), **options)
    assert counts[0] <= budget.file_count(run._stored.plan) <= 1.2 * counts[0]


def test_too_few_inodes_are_refused_at_once(extract, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "free_inodes", lambda _: 100)
    with pytest.raises(InputError, match=r"only 100 inodes free\. Add --descriptors recompute"):
        extract(out=tmp_path / "run.zarr")
    assert not (tmp_path / "run.zarr").exists()


def test_a_million_images_take_larger_blocks(extract):
    plan = replace(extract(descriptors="recompute")._stored.plan, n_images=1_281_167)
    plan = replace(plan, block_size=budget.block_size(plan, InProcess("cpu"), None))
    assert budget.file_count(plan) < 190_000


def test_the_estimate_of_memory_counts_the_largest_image(extract, own_patches):
    plan, pool = extract()._stored.plan, InProcess("cpu")
    before = budget.host_memory_bytes(plan, pool, open_source(own_patches, None), None)
    Image.new("P", (8888, 8888)).save(own_patches / "red" / "003.png", transparency=0, bits=1)
    after = budget.host_memory_bytes(plan, pool, open_source(own_patches, None), None)
    assert before < 1e7 < 1.2e9 < after < 1.3e9


def test_large_images_take_turns_to_be_decoded(extract, monkeypatch):
    one_image, prepare, active, most = 8 * 32 * 32, files.prepare, [], []

    def counted(*args):
        active.append(threading.get_ident())
        most.append(len(active))
        time.sleep(0.002)
        active.pop()
        return prepare(*args)

    monkeypatch.setattr(decoding, "DECODING_LIMIT", 2 * one_image - 1)
    monkeypatch.setattr(files, "prepare", counted)
    extract()
    assert max(most) == 1


@pytest.fixture
def interrupted(extract, own_patches, tmp_path, monkeypatch):
    monkeypatch.setattr(file_names, "_CLOCK_TICK_SECONDS", 0)
    options = {"data": own_patches, "out": tmp_path / "run.zarr"}
    with watching("fit", 1, disk_full), pytest.raises(RunError):
        extract(**options)
    return options


def test_a_resume_hashes_only_the_files_that_were_touched(
    extract, interrupted, monkeypatch, caplog
):
    hashed, digest = [], files.ImageFiles.digest
    monkeypatch.setattr(files.ImageFiles, "digest", lambda s, i: hashed.append(i) or digest(s, i))
    caplog.set_level(logging.INFO, "eclad_rapids")
    os.utime(interrupted["data"] / "plain" / "004.png", (1, 1))
    extract(**interrupted)
    assert hashed == [4]
    assert "Checking the images: 1/1" in caplog.text


def test_an_edit_that_keeps_the_size_and_the_date_is_noticed(extract, interrupted):
    path = interrupted["data"] / "red" / "002.png"
    status, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match=r"changed: red/002\.png"):
        extract(**interrupted)


def test_a_file_that_has_just_changed_gets_no_stamp(own_patches):
    images = open_source(own_patches, None)
    (own_patches / images.names[0]).touch()
    assert images.stamp(0) == source.NO_STAMP


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs /proc")
def test_a_blocks_chunks_are_on_the_disk_before_its_record(extract, monkeypatch):
    flushed = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: flushed.append(Path(f"/proc/self/fd/{fd}").resolve())
    )
    run = extract()
    files = {path.resolve() for path in run.path.rglob("*") if path.is_file()}
    assert files <= set(flushed)
    for stage, array in [("capture", "lads/1"), ("capture", "image_digest"), ("score", "labels")]:
        record = next(i for i, path in enumerate(flushed) if path.parent.name == stage)
        chunks = {path for path in files if path.is_relative_to(run.path.resolve() / array / "c")}
        assert chunks and chunks <= set(flushed[:record])


def test_checksums_are_taken_of_bytes_long_enough_to_release_the_gil(tmp_path, monkeypatch):
    import google_crc32c

    parts, extend = [], google_crc32c.extend
    monkeypatch.setattr(google_crc32c, "extend", lambda c, p: parts.append(p) or extend(c, p))
    store, values = (
        Store.create(tmp_path / "s", {"kind": "test"}),
        np.arange(2**19, dtype="float32")[None],
    )
    store.declare("a", {"image": 1, "x": 2**19}, "float32", [1], compress=False)
    store.write("a", values, slice(0, 1))
    np.testing.assert_array_equal(store.read("a", slice(0, 1)), values)
    assert [(type(part), len(part)) for part in parts] == [(bytes, 2**20)] * 4 + [(bytes, 4)]


@pytest.mark.parametrize("flock", ["missing", "local to each node"])
@pytest.mark.slow_after(1)
def test_without_flock_a_live_job_keeps_its_lock_and_a_dead_one_loses_it(
    tmp_path, monkeypatch, flock
):
    def useless(*_):
        if flock == "missing":
            raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", useless)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.5)
    path, marker = tmp_path / ".run.lock", tmp_path / ".run.lease"
    alive = locks.acquire_lock(path)
    with pytest.raises(Timeout):
        locks.acquire_lock(path)
    shutil.copy(marker, tmp_path / "left")
    alive.close()
    # Nobody renews this marker, and it names a process that exists, as one from another node may.
    (tmp_path / "left").rename(marker)
    locks.acquire_lock(path).close()
    assert not marker.exists()


def test_a_job_that_has_lost_its_lease_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.3)
    steps, job = [], Job(command="test", path=tmp_path)

    def step(_worker, number):
        steps.append(number)
        time.sleep(0.05)

    with (
        pytest.raises(StoreError, match="lost its lock"),
        locks.locked(tmp_path / "run"),
        InProcess("cpu").session(job) as session,
    ):
        (tmp_path / ".run.lease").unlink()  # Another job has taken it for dead.
        list(session.map(step, range(400)))
    assert len(steps) < 400


class Listed(Dataset):
    def __init__(self, count=40, relabelled=()):
        rng = np.random.default_rng(0)
        self.targets = [index % 2 for index in range(count)]
        self.images = [patch_image(rng, red=label) for label in self.targets]
        self.relabelled, self.read = relabelled, set()

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        self.read.add(index)
        return self.images[index], self.targets[index] ^ (index in self.relabelled)


def labels_of(dataset):
    options = {"knows_normalisation": False, "use_listed_labels": True}
    images = open_source(dataset, **options).ready_for(Preprocessing((32, 32)), None)
    return {int(name): k for name, k in zip(images.names, images.classes.tolist(), strict=True)}


def test_listed_labels_spare_reading_the_items():
    first, second = Listed(), Listed()
    found = labels_of(ConcatDataset([Subset(first, torch.arange(39, 0, -3).tolist()), second]))
    assert found == dict(enumerate([1, 0] * 6 + [1] + [0, 1] * 20))
    assert len(first.read) + len(second.read) == 2


def test_a_list_that_the_items_contradict_is_not_used():
    assert labels_of(Listed(4, relabelled=range(4))) == {0: 1, 1: 0, 2: 1, 3: 0}


@pytest.mark.slow
def test_one_item_that_contradicts_the_list_still_gives_the_right_run(extract, caplog):
    dataset = Listed(relabelled=[37])
    run = extract(data=dataset)
    assert "Item 37 has another label" in caplog.text
    assert run.images.set_index("name").loc["37", "class"] == "0"
    assert_same_result(run, extract(data=[dataset[index] for index in range(40)]))
    assert extract(data=dataset, out=run.path).attributes == run.attributes
