"""Data, weights and stores in S3, against a real server."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest
import torch
from s3fs import S3FileSystem

import eclad_rapids as eclad
from eclad_rapids import InputError, RunError, StoreError, _remote
from tests import s3_server, scenes
from tests.helpers import (
    MODEL_FILE,
    SIZE,
    assert_same_result,
    eclad_cli,
    eclad_json,
    red_detector,
    tiny_net,
)
from tests.packing import write_parquet, write_shards
from tests.test_exported_models import export

SMALL = {"n_concepts": 2, "descriptors": "recompute"}
FLAGS = ["--model", MODEL_FILE, "--size", SIZE, "--workers", 0]


@pytest.fixture(scope="module")
def server():
    with s3_server.serving() as relay:
        yield relay


@pytest.fixture
def s3(server):
    return S3FileSystem(use_listings_cache=False)


@pytest.fixture
def bucket(server, s3, tmp_path, monkeypatch):
    server.fate = lambda _: None
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(_remote, "_WAITS", (0, 0))
    monkeypatch.setattr(S3FileSystem, "retries", 1)  # Ours are the retries that are tested.
    monkeypatch.chdir(tmp_path)
    s3.mkdir(name := uuid4().hex)
    return f"s3://{name}"


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """Go on as on a machine that has none of the local copies."""
    return lambda name="other": monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))


def is_whole(s3, url):
    return json.loads(s3.cat(f"{url}/zarr.json"))["attributes"]["complete"]


@pytest.mark.parametrize(
    "data", ["shards/train-{000..002}.tar", "images", "a.parquet", "list.csv", "shards"]
)
@pytest.mark.slow_after(2)
def test_data_in_a_bucket_gives_the_local_result(extract, patches, s3, bucket, tmp_path, data):
    shutil.copytree(patches, (root := tmp_path / "upload") / "images")
    write_shards(patches, root / "shards")
    write_parquet(patches, root / "a.parquet")
    rows = (f"images/{x.parent.name}/{x.name},{x.parent.name}\n" for x in patches.rglob("*.png"))
    (root / "list.csv").write_text("path,label\n" + "".join(rows))
    s3.put(f"{root}/", bucket, recursive=True)
    local, remote = extract(), extract(data=f"{bucket}/{data}")
    assert_same_result(local, remote, agreement=1, gap=0)
    assert remote.attributes["data"]["fingerprint"] == local.attributes["data"]["fingerprint"]
    assert '"isPreview":true' not in eclad.write_report(remote).read_text()


def test_a_store_is_uploaded_marker_last_and_read_a_chunk_at_a_time(
    extract, server, s3, bucket, elsewhere
):
    local, url = extract(**SMALL), f"{bucket}/runs/a.zarr"
    server.requests.clear()
    extract(out=url, **SMALL)
    assert [x for x in server.requests if x.startswith("PUT")][-1].endswith("a.zarr/zarr.json")
    elsewhere()
    server.requests.clear()
    remote = eclad.open_run(url)
    assert remote.images.equals(local.images)
    assert not any("/labels/c/" in each for each in server.requests)
    assert_same_result(local, remote, agreement=1, gap=0)
    remote.verify()
    s3.rm(f"{url}/centroids/c/0/0")
    elsewhere("third")
    assert "centroids/c/0/0 is missing" in eclad_cli("info", url).stderr


@pytest.mark.slow
def test_a_whole_check_holds_no_credential_and_is_reviewed_from_elsewhere(
    patches, s3, bucket, tmp_path, elsewhere
):
    torch.save(tiny_net(seed=3).state_dict(), tmp_path / "w.pt")
    s3.put(str(tmp_path / "w.pt"), f"{bucket}/w.pt")
    s3.put(f"{patches}/", f"{bucket}/images", recursive=True)
    url, given = f"{bucket}/a.zarr", [f"{bucket}/images", "--weights", f"{bucket}/w.pt"]
    result = eclad_cli("check", *given, *FLAGS, "--out", url, "--json")
    document = json.loads(result.stdout)
    assert (document["store"], document["report"]) == (url, f"{bucket}/a.html")
    written = (
        b"".join(s3.cat(bucket, recursive=True, on_error="omit").values()) + result.output.encode()
    )
    assert b"What the model goes by" in written
    for private in (s3_server.KEY, s3_server.SECRET, str(tmp_path / "cache")):
        assert private.encode() not in written
    elsewhere()
    eclad_json("review", url, "--note", "run=Seen it")
    eclad_json("audit", url, "--model", MODEL_FILE, "--seeds", 0)
    eclad_json("find", url, "--out", f"{bucket}/found.csv")
    assert f"{bucket}/images/red/000.png" in s3.cat(f"{bucket}/found.csv").decode()
    elsewhere("third")
    assert "would be replaced" in eclad_cli("find", url, "--out", f"{bucket}/found.csv").stderr
    assert eclad.open_run(url).review["note"].tolist() == ["Seen it"]
    eclad.open_run(url).verify()


def test_a_cut_upload_never_looks_whole_and_goes_on(extract, server, s3, bucket, elsewhere):
    url = f"{bucket}/a.zarr"
    server.fate = lambda request: "drop" if "PUT" in request and "/labels/c" in request else None
    with pytest.raises(RunError, match="Cannot reach"):
        extract(out=url, **SMALL)
    assert not is_whole(s3, url)
    elsewhere()
    with pytest.raises(StoreError, match="unfinished"):
        eclad.open_run(url)
    elsewhere("cache")
    server.fate, server.requests[:] = lambda _: None, []
    extract(out=url, **SMALL)
    assert not any("PUT" in each and "/centroids/" in each for each in server.requests)
    elsewhere()
    eclad.open_run(url).verify()


def test_a_cut_download_is_tried_again_and_is_no_unreadable_image(
    extract, patches, server, s3, bucket
):
    s3.put(f"{patches}/", bucket, recursive=True)
    fates = ["cut", "drop"]
    server.fate = lambda x: (
        fates.pop() if x.startswith("GET") and "red/003" in x and fates else None
    )
    assert_same_result(extract(data=bucket), extract(), agreement=1, gap=0)
    assert not fates
    server.fate = lambda request: "cut" if "red/003" in request else None
    with pytest.raises(RunError, match=r"Cannot reach .*red/003\.png"):
        extract(data=bucket, skip_unreadable=True)


@pytest.mark.slow
def test_replacing_a_run_leaves_no_old_chunk_and_keeps_a_reviewed_one(
    extract, s3, bucket, elsewhere
):
    url = f"{bucket}/a.zarr"
    old = extract(out=url, n_concepts=2)
    eclad.review(url, name={0: "speck"})
    elsewhere("reader")
    reader = eclad.open_run(url)
    elsewhere()
    with pytest.raises(InputError, match="other inputs"):
        extract(red_detector(), out=url, layers=["1", "2"], **SMALL)
    new = extract(red_detector(), out=url, layers=["1", "2"], overwrite=True, **SMALL)
    files = {
        file.relative_to(new.path).as_posix() for file in new.path.rglob("*") if file.is_file()
    }
    assert {name.partition("a.zarr/")[2] for name in s3.find(url)} == files
    elsewhere("reader")
    with pytest.raises(StoreError, match="replaced"):
        reader.read("labels")
    kept = eclad.open_run(f"{bucket}/a-reviewed-1.zarr")
    assert kept.concepts.at[0, "name"] == "speck"
    assert_same_result(kept, old, agreement=1, gap=0)


def test_a_file_that_cannot_be_uploaded_is_kept(red_run, server, bucket, tmp_path):
    server.fate = lambda request: "drop" if request.startswith("PUT") else None
    with pytest.raises(RunError, match="kept as not-uploaded"):
        red_run.find(out=f"{bucket}/found.csv")
    assert "red/000.png" in next(tmp_path.glob("not-uploaded-*-found.csv")).read_text()


def test_two_machines_do_not_overwrite_each_others_review(extract, bucket, elsewhere):
    url = f"{bucket}/a.zarr"
    stale = extract(out=url, **SMALL)
    elsewhere()
    eclad.review(url, name={0: "first"})
    elsewhere("cache")
    with pytest.raises(StoreError, match="changed elsewhere"):
        eclad.review(stale, name={1: "second"})
    eclad.review(url, name={1: "second"})
    elsewhere()
    assert sorted(eclad.open_run(url).concepts["name"]) == ["first", "second"]


def test_what_is_in_the_way_or_missing_is_named_before_any_work(patches, s3, bucket):
    s3.pipe(f"{bucket}/a.zarr/thesis.txt", b"years of work")
    s3.pipe(f"{bucket}/b.html", b"a page of the user's")
    outs = {
        f"{bucket}/a.zarr": "is not a run",
        f"{bucket}/b.zarr": "not a report",
        "s3://nowhere/a.zarr": "no bucket",
    }
    for out, message in outs.items():
        result = eclad_cli("check", patches, *FLAGS, "--out", out, "--overwrite")
        assert (result.exit_code, message in result.stderr) == (2, True)
    assert len(s3.find(bucket)) == 2
    assert "does not exist" in eclad_cli("check", f"{bucket}/none", *FLAGS).stderr


@pytest.mark.parametrize(
    "url",
    [
        "s3://me:hunter2@bucket/a",
        "s3://me:with/hunter2@bucket/a",
        "s3://bucket/a?X-Amz-Signature=hunter2",
        "simplecache::s3://me:hunter2@b/a",
    ],
)
def test_a_url_with_a_credential_is_refused_and_not_repeated(patches, bucket, url):
    places = ([url, *FLAGS], [patches, *FLAGS, "--out", url], [patches, *FLAGS, "--weights", url])
    for arguments in (
        *places,
        [patches, "--model", f"{url}.onnx"],
        [patches, *FLAGS, "--masks", url],
    ):
        result = eclad_cli("check", *arguments, "--json")
        assert (result.exit_code, "may hold a credential" in result.stderr) == (2, True)
        assert "hunter2" not in result.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "code", "outcome"), [("reads_blue", 1, "shortcut"), ("reads_red", 0, "none-found")]
)
def test_the_example_goes_from_shards_and_onnx_to_a_verdict_in_the_bucket(
    s3, bucket, tmp_path, model, code, outcome
):
    """ECLAD_INSTALLED_IN names a folder with the package as pip has installed it, to try that."""
    write_shards(scenes.write_scenes(tmp_path, "tag"), tmp_path / "upload" / "shards")
    shape = (3, scenes.SIDE, scenes.SIDE)
    export(getattr(scenes, model)(), tmp_path / "upload" / "model.onnx", shape=shape)
    s3.put(f"{tmp_path / 'upload'}/", bucket, recursive=True)
    script = Path(__file__).parents[1] / "examples" / "ci" / "check-bucket.sh"
    installed = os.environ.get("ECLAD_INSTALLED_IN")
    programs = Path(installed, "bin") if installed else Path(sys.executable).parent
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    environment |= {"PYTHONPATH": installed} if installed else {}
    command = [script, bucket, "build-7", "--mean", "0.5", "--std", "0.25", "--workers", "0"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    shutil.rmtree(tmp_path / "cache")
    assert eclad.read_audit(f"{bucket}/checks/build-7.zarr").outcome == outcome
    assert s3.exists(f"{bucket}/checks/build-7.html")
