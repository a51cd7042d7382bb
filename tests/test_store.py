"""The store's format, its checks, and what may happen to `--out`."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import xarray
import zarr
from PIL import Image
from torch import nn

import eclad_rapids as eclad
from eclad_rapids import InputError, StoreError
from eclad_rapids.store.claim import sole_writer
from eclad_rapids.store.group import FORMAT_VERSION, Store
from tests.helpers import assert_close, dense_reference, red_detector, snapshot, tiny_net
from tests.shared_runs import shared_run

FIXTURES = Path(__file__).parent / "fixtures"


def test_plain_zarr_and_xarray_read_it(red_run):
    group = zarr.open_group(red_run.path, mode="r")
    assert group.attrs["format_version"] == FORMAT_VERSION
    assert group["image_name"][:][7] == "red/001.png"
    dataset = xarray.open_zarr(red_run.path, consolidated=False)
    expected = {
        "centroids": ("concept", "channel"),
        "labels": ("image", "y", "x"),
        "image_class": ("image",),
        "pixel_count": ("image", "concept"),
        "sensitivity_sum": ("image", "concept", "class"),
        "contrastive_sensitivity": ("concept", "class"),
        "relative_importance": ("concept",),
    }
    for name, dimensions in expected.items():
        assert dataset[name].dims == dimensions
        np.testing.assert_array_equal(dataset[name], red_run.read(name))
    tree = xarray.open_datatree(red_run.path, engine="zarr", consolidated=False)
    assert tree["gradients"]["2"].shape == (12, 2, 16, 16, 2)


@pytest.mark.parametrize("arrange", [np.asarray, lambda rows: np.split(rows, len(rows))])
def test_chunks_written_directly_are_those_that_zarr_writes(tmp_path, arrange):
    store, values = (
        Store.create(tmp_path / "s", {"kind": "test"}),
        np.random.default_rng(0).random((5, 2, 3)),
    )
    for name in ("ours", "theirs"):
        store.declare(name, {"a": 5, "b": 2, "c": 3}, "float32", [2], compress=False)
    store.array("theirs")[...] = values
    for rows in (slice(0, 2), slice(2, 4), slice(4, 5)):
        store.write("ours", arrange(values[rows]), rows)
    ours, theirs = (list(snapshot(store.path / name / "c").values()) for name in ("ours", "theirs"))
    assert len(ours) == 3
    assert ours == theirs


def test_the_specification_names_every_array_and_attribute(red_run):
    text = (Path(__file__).parents[1] / "stores" / "README.md").read_text()
    groups = ("lads/", "gradients/", "upsampling/")
    arrays = [name for name in red_run.attributes["arrays"] if not name.startswith(groups)]
    assert [name for name in (*arrays, *red_run.attributes) if f"`{name}`" not in text] == []


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_version_has_a_fixture(version):
    assert list(FIXTURES.glob(f"store-v{version}.*"))


def test_a_store_of_format_1_opens_whole(tmp_path):
    shutil.unpack_archive(FIXTURES / "store-v1.zip", tmp_path / "old.zarr")
    run = eclad.open_run(tmp_path / "old.zarr")
    run.verify()
    assert run.concepts["evidence_for"].iloc[0] == "red"
    products = (run.lads() * run.gradients("red")).sum(axis=(1, 2, 3)).compute()
    assert_close(run.read("sensitivity_sum")[..., 1].sum(axis=1), products, 1e-5)
    (explanation,) = run.explain(red_detector(), run.read("examples/pixels")[-1], device="cpu")
    np.testing.assert_array_equal(explanation.labels, run.read("examples/labels")[-1])
    assert "May speak for “red”" in eclad.write_report(run).read_text()


def test_a_newer_format_is_refused(copy_of):
    run = copy_of(shared_run().path)
    zarr.open_group(run.path, mode="r+").attrs["format_version"] = FORMAT_VERSION + 1
    with pytest.raises(StoreError, match="Install a newer release"):
        eclad.open_run(run.path)


def test_dense_views_equal_the_oracle(extract, patches):
    run = extract(upsample="bicubic", size=(24, 40), batch_size=4)
    lads, gradients = dense_reference(run, tiny_net(), patches)
    assert run.lads().chunksize[0] == 1
    assert_close(run.lads().compute(), lads, 1e-5)
    assert_close(run.gradients("red").compute(), gradients[1], 1e-5)
    assert_close(run.gradients(0)[3:5].compute(), gradients[0][3:5], 1e-5)
    np.testing.assert_array_equal(run.labels().compute(), run.read("labels"))


def test_views_that_were_not_stored_say_how_to_get_them(extract):
    with pytest.raises(InputError, match="--descriptors store"):
        extract(descriptors="recompute").lads()
    with pytest.raises(InputError, match="--scoring backward"):
        shared_run(scoring="forward").gradients(0)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize(
    ("chunk", "read"),
    [
        ("lads/1/c/0/0/0/0", lambda run: run.lads().compute()),
        ("labels/c/0/0/0", lambda run: run.labels().compute()),
        ("pixel_count/c/0/0", lambda run: run.concepts),
    ],
)
def test_damage_is_an_error(red_run, tmp_path, damage, chunk, read):
    path = shutil.copytree(red_run.path, tmp_path / "copy.zarr")
    damage(path / chunk)
    for action in (read, eclad.Run.verify):
        with pytest.raises(StoreError, match=f"damaged: .*{chunk.split('/c/')[0]}"):
            action(eclad.open_run(path))


def test_the_same_call_again_changes_nothing(extract):
    run = extract()
    before = snapshot(run.path)
    extract(out=run.path, batch_size=3)
    assert snapshot(run.path) == before


def repaint(root):
    Image.new("RGB", (9, 9)).save(root / "red" / "001.png")


def other_weight():
    model = tiny_net()
    model[1][0].weight.data[0, 0, 0, 0] += 1e-3
    return {"model": model}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"n_concepts": 5}, "--n-concepts was 4, now 5"),
        (lambda _: {"layers": "0,1"}, "--layers was 0,1,2,3, now 0,1"),
        (lambda _: {"std": 0.5}, "--std was"),
        (lambda _: {"class_map": {"plain": 1, "red": 0}}, "--class-map"),
        (lambda _: other_weight(), "weights differ"),
        (lambda _: {"model": tiny_net(activation=nn.Sigmoid)}, "other outputs"),
        (repaint, "images were changed: red/001.png"),
        (lambda root: (root / "red" / "001.png").unlink(), "images were removed: red/001.png"),
    ],
)
@pytest.mark.slow_after(3)
def test_a_change_is_named_until_overwrite(extract, copy_of, own_patches, change, message):
    run = copy_of(shared_run().path)
    before = snapshot(run.path)
    options = {"data": own_patches, "out": run.path, **(change(own_patches) or {})}
    with pytest.raises(InputError, match=message):
        extract(**options)
    assert snapshot(run.path) == before
    extract(**options, overwrite=True).verify()
    assert snapshot(run.path) != before
    assert [path for path in run.path.parent.glob(".*") if path.is_dir()] == []


def test_a_failed_overwrite_keeps_the_old_run(extract, copy_of, own_patches):
    run = copy_of(shared_run().path)
    before = snapshot(run.path)
    (own_patches / "red" / "005.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"005\.png"):
        extract(data=own_patches, out=run.path, overwrite=True)
    assert snapshot(run.path) == before


def test_other_folders_are_never_touched(extract, tmp_path, own_patches):
    zarr.create_group(tmp_path / "theirs.zarr")
    annotated = extract().path
    (annotated / "examples" / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    for out in (own_patches, own_patches / "red" / "000.png", tmp_path / "theirs.zarr", annotated):
        with pytest.raises(InputError, match=r"is not a run|also holds examples/notes\.txt"):
            extract(out=out, overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_second_writer_is_refused(extract, tmp_path):
    with sole_writer(tmp_path / "busy.zarr"), pytest.raises(StoreError, match="Another process"):
        extract(out=tmp_path / "busy.zarr")


def test_a_run_that_cannot_fit_is_refused_at_once(extract, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
    with pytest.raises(InputError, match=r"1\.0 MB is free\. Add --descriptors recompute"):
        extract(out=tmp_path / "large.zarr")
    assert not (tmp_path / "large.zarr").exists()
    extract(descriptors="recompute")
    monkeypatch.setattr("eclad_rapids.pipeline.budget.available_memory", lambda: 1000)
    with pytest.raises(InputError, match=r"of memory.*--cache-size"):
        extract(descriptors="recompute")


def test_attributes_are_strict_json_with_each_stages_time(red_run):
    text = (red_run.path / "zarr.json").read_text()
    attributes = json.loads(text, parse_constant=pytest.fail)["attributes"]
    stages = ["capture", "fit", "passes", "radii", "score", "twins", "examples"]
    assert list(attributes["seconds"]) == stages
    assert attributes["clustering"]["sample_backend"] == "scikit-learn"


@pytest.mark.parametrize("damage", [lambda b: b"\xff" + b[1:], lambda b: b[:-9], lambda b: b""])
def test_a_block_of_lads_reads_as_in_zarr_unless_it_is_damaged(copy_of, damage):
    run = copy_of(shared_run().path)
    expected = zarr.open_group(run.path, mode="r")["lads/1"][:]
    np.testing.assert_array_equal(run._stored.store.read("lads/1", slice(0, 12)), expected)
    chunk = run.path / "lads/1/c/0/0/0/0"
    chunk.write_bytes(damage(chunk.read_bytes()))
    with pytest.raises(StoreError, match="lads/1 fails its checksum"):
        run._stored.store.read("lads/1", slice(0, 12))
