"""Tar shards and Parquet give what the same images give as a folder."""

import gzip
import json
import pickle
import sys
from collections import Counter

import numpy as np
import pytest

import eclad_rapids as eclad
from eclad_rapids import InputError, RunError
from eclad_rapids.sources import parquet
from eclad_rapids.sources.factory import open_source
from tests import faults
from tests.helpers import SIZE, assert_same_result, eclad_json, page_data, red_detector
from tests.packing import write_parquet, write_shards, write_tar

PACKERS = {
    "shards": lambda folder, out: write_shards(folder, out / "shards"),
    "parquet": lambda folder, out: write_parquet(folder, out / "data" / "train.parquet"),
}


@pytest.fixture(params=PACKERS)
def pack(request, tmp_path):
    return lambda folder: PACKERS[request.param](folder, tmp_path)


@pytest.fixture
def png(patches):
    return (patches / "red" / "000.png").read_bytes()


def test_an_archive_gives_the_folders_result_and_cases(extract, patches, pack):
    loose, packed = extract(), extract(data=pack(patches))
    assert_same_result(loose, packed, agreement=1, gap=0)
    assert packed.attributes["data"]["fingerprint"] == loose.attributes["data"]["fingerprint"]
    assert packed.find(class_="red").equals(loose.find(class_="red"))
    ours, theirs = (page_data(eclad.write_report(run))["cases"] for run in (packed, loose))
    assert ours == theirs
    assert not any(case["isPreview"] for case in ours)


def test_a_folder_of_archives_is_audited_again_and_explained(patches, pack, tmp_path):
    data, model = pack(patches).parent, red_detector()
    options = {"size": SIZE, "layers": ["1", "2"], "workers": 0}
    first, second = (
        eclad.check(model, each, out=tmp_path / f"{k}.zarr", **options)
        for k, each in enumerate((patches, data))
    )
    assert eclad.audit(second.run, model=model, seeds=0).checks == first.checks
    assert [x.predicted for x in second.run.explain(model, data)] == ["plain"] * 6 + ["red"] * 6


def test_a_run_resumes_and_notices_a_changed_image(extract, own_patches, pack, tmp_path):
    data, out = pack(own_patches), tmp_path / "resumed.zarr"
    with faults.watching("examples", 1, faults.disk_full), pytest.raises(RunError):
        extract(data=data, out=out)
    with faults.watching("capture") as calls:
        assert_same_result(extract(data=data, out=out), extract(data=own_patches, out=out), 1, 0)
    assert not calls
    (own_patches / "red/001.png").write_bytes((own_patches / "red/002.png").read_bytes())
    with pytest.raises(InputError, match=r"images were changed: red/001\.png"):
        extract(data=pack(own_patches), out=out)


def test_a_worker_reads_what_it_is_sent(patches, pack):
    images = open_source(pack(patches))
    sent = pickle.loads(pickle.dumps(images))
    assert [sent.content(k) for k in range(12)] == [(patches / x).read_bytes() for x in sent.names]


def test_each_row_group_is_unpacked_once_unless_the_disk_is_short(patches, tmp_path, monkeypatch):
    path, calls, unpack = (
        write_parquet(patches, tmp_path / "a.parquet"),
        Counter(),
        parquet._Unpacked._unpack,
    )
    monkeypatch.setattr(parquet._Unpacked, "_unpack", lambda *x: calls.update([x[3]]) or unpack(*x))
    contents = list(map(open_source(path).content, range(12)))
    assert calls == {0: 1, 1: 1, 2: 1}
    monkeypatch.setattr(parquet, "_SHARE_OF_DISK", 0)
    assert list(map(open_source(path).content, range(12))) == contents
    assert calls.total() > 6


def test_a_class_label_names_the_outputs_and_other_columns_are_kept(extract, patches, tmp_path):
    path = write_parquet(patches, tmp_path / "a.parquet", ["red", "plain"], lot=[7] * 12)
    run = extract(data=path)
    assert dict(zip(run.class_names, run.attributes["class_outputs"], strict=True)) == {
        "red": 0,
        "plain": 1,
    }
    assert set(run.images["lot"]) == {"7"}


def test_shards_may_repeat_keys_and_hold_json_masks_and_splits(png, tmp_path):
    for name, label in (("train-0", 1), ("val-0", 0)):
        facts = json.dumps({"label": label, "site": name}).encode()
        write_tar(tmp_path / f"{name}.tar", {"./0.png": png, "0.mask.png": png, "0.json": facts})
    images = open_source(tmp_path / "*.tar")
    assert (images.names, images.class_names, images.numbered) == (
        ["val-0/0.png", "train-0/0.png"],
        ("0", "1"),
        True,
    )
    assert images.manifest_columns().to_dict("list") == {
        "site": ["val-0", "train-0"],
        "split": ["val", "train"],
    }


@pytest.mark.parametrize("length", [0, 700, 0.45, "between members"])
def test_a_shard_that_was_cut_short_loses_no_images_silently(png, tmp_path, length):
    path = write_tar(tmp_path / "a.tar", {f"red/{k}.png": png for k in range(8)})
    content = path.read_bytes()
    length = content.index(b"red/3.png") if isinstance(length, str) else length
    path.write_bytes(content[: int(length * len(content)) if 0 < length < 1 else length])
    with pytest.raises(InputError, match=r"Cannot read the shard .*a\.tar"):
        open_source(path)


def test_a_file_of_the_label_outranks_json_and_no_signature_is_kept(png, tmp_path):
    facts = json.dumps({"label": "batch", "url": "https://host/a.png?Signature=secret"}).encode()
    members = {
        "1.cls": b"0",
        "1.json": facts,
        "1.png": png,
        "2.json": facts,
        "2.cls": b"1",
        "2.png": png,
    }
    images = open_source(write_tar(tmp_path / "a.tar", members))
    assert images.class_names == ("0", "1")
    assert images.manifest_columns().drop_duplicates().to_dict("records") == [
        {"label_json": "batch", "url": "https://host/a.png"}
    ]


def test_bad_archives_are_named(patches, png, tmp_path):
    with pytest.raises(InputError, match=r"no file .*train-003\.tar"):
        open_source(write_shards(patches, tmp_path).with_name("train-{000..003}.tar"))
    with pytest.raises(InputError, match="over 100,000 files"):
        open_source(tmp_path / "{0..99999999999}.tar")
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress((tmp_path / "train-000.tar").read_bytes()))
    with pytest.raises(InputError, match="gunzip"):
        open_source(tmp_path / "a.tar.gz")
    with pytest.raises(InputError, match=r"2\.png has no label"):
        open_source(write_tar(tmp_path / "b.tar", {"1.png": png, "1.cls": b"0", "2.png": png}))
    (tmp_path / "c.parquet").write_bytes(png)
    with pytest.raises(InputError, match="as Parquet"):
        open_source(tmp_path / "c.parquet")


def test_a_damaged_image_in_a_shard_can_be_skipped(extract, own_patches, pack):
    (own_patches / "red/001.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"#red/001\.png"):
        extract(data=pack(own_patches))
    run = extract(data=pack(own_patches), skip_unreadable=True)
    assert run.attributes["data"]["skipped"] == ["red/001.png"]


def test_the_default_store_is_named_after_the_shards(patches, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    document = eclad_json("check-data", write_shards(patches, tmp_path / "parts"), "--no-report")
    assert document["store"] == str(tmp_path / "stores" / "parts_train-data.zarr")
    np.testing.assert_array_equal([row["images"] for row in document["performance"]], 6)


@pytest.mark.parametrize(
    ("library", "module", "extra"),
    [
        ("pyarrow", "sources.parquet", "parquet"),
        ("onnx2torch", "models.files.onnx_files", "onnx"),
    ],
)
def test_a_missing_extra_gives_its_install_command(monkeypatch, library, module, extra):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"eclad_rapids.{module}", raising=False)
    with pytest.raises(InputError, match=rf'pip install "\.\[{extra}\]"'):
        __import__(f"eclad_rapids.{module}")
