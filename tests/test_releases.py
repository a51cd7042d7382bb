"""The two promises: documented programs keep working or have an upgrade step, and stores open."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import zarr

import eclad_rapids as eclad
from tests import format_2, releases
from tests.counted_things import Squares
from tests.helpers import eclad_json, red_detector, snapshot
from tests.releases import FIXTURES, KINDS, RUNS, unpack

RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in FIXTURES.glob("release-*.tar.xz"))
CANNOT_TELL = "The tests cannot tell which thing in the frame does that."
REQUIRED = r"keyword|position \d+|.*, required"
CHANGELOG = (FIXTURES.parents[1] / "CHANGELOG.md").read_text()
# Each default that has changed: its commands, the new value, and the changelog's upgrade step.
BREAKS = {
    "precision": (("extract",), "auto", "`--precision` defaults to `auto`"),
    "descriptors": (("extract", "check"), "auto", "add `--descriptors store`"),
    "min_confidence": (("extract", "check"), None, "`--min-confidence` defaults to"),
    "turns": (("train",), False, "add `--turns --brightness 0.3`"),
    "carry_review": (("compare",), False, "Add `--carry-review`"),
}


def with_upgrade_steps(released, changelog):
    """Return a release's interface as it must be today, given the steps in a changelog."""
    changed = {}
    for name, (commands, value, step) in BREAKS.items():
        kind, flag = "flag" if value is False else "value", name.replace("_", "-")
        for command in commands if step in changelog else ():
            changed[f"python/{command}/{name}"] = f"keyword, {value!r}"
            for prefix in ("--", "--no-"):
                changed[f"commands/{command}/{prefix}{flag}"] = f"{kind}, optional, {value}"
    public = (key for key in released if not key.rpartition("/")[2].startswith("_"))
    return {key: changed.get(key, released[key]) for key in public}


@pytest.fixture(params=RELEASES)
def folder(request, tmp_path):
    """A release's store, the inputs that it was made from, and what the release read from it."""
    kind = request.node.callspec.params.get("kind", "eclad")
    unpack(FIXTURES / f"{request.param}.tar.xz", tmp_path, kind)
    if not (tmp_path / f"{kind}.zarr").exists():
        assert kind not in json.loads((tmp_path / "readings.json").read_text())
        pytest.skip(f"{request.param} had no such store")
    return tmp_path


def flattened(value, path=()):
    if not isinstance(value, dict | list):
        return {"/".join(map(str, path)): value}
    items = (
        value.items() if isinstance(value, dict) else [*enumerate(value), ("length", len(value))]
    )
    return {k: v for key, item in items for k, v in flattened(item, (*path, key)).items()}


def assert_reads_as_released(folder, kind, tolerance, apart_from=()):
    """A later release may say more about a store, but nothing else."""
    then = flattened(json.loads((folder / "readings.json").read_text())[kind])
    now = flattened(releases.readings(kind, folder / f"{kind}.zarr"))
    assert len(then) > 20
    for key, value in then.items():
        if key.startswith(apart_from):
            continue
        is_float = isinstance(value, float)
        assert now[key] == (pytest.approx(value, tolerance, tolerance) if is_float else value), key


@pytest.mark.parametrize("release", RELEASES)
def test_what_was_documented_is_unchanged_or_has_an_upgrade_step(release):
    """The docstrings and `--help` document every public name, argument and flag."""
    then = flattened(json.loads((FIXTURES / f"{release}-interface.json").read_text()))
    now = flattened(releases.interface())
    expected = with_upgrade_steps(then, CHANGELOG)
    assert {key: now.get(key) for key in expected} == expected
    assert expected != with_upgrade_steps(then, "A changelog without the steps.")
    owners = {key.rpartition("/")[0] for key in then}
    added = [key for key in now.keys() - then if key.rpartition("/")[0] in owners]
    assert [key for key in added if re.fullmatch(REQUIRED, now[key])] == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_released_store_reads_the_same(folder, kind):
    store = folder / f"{kind}.zarr"
    before = snapshot(store)
    assert_reads_as_released(folder, kind, 1e-12)
    assert eclad_json("info", store, "--verify")["complete"]
    assert "<table" in eclad.write_report(store).read_text()
    assert snapshot(store) == before


@pytest.mark.parametrize("kind", KINDS)
def test_the_call_that_made_it_finds_it_done(folder, kind):
    before = snapshot(folder / f"{kind}.zarr")
    releases.write_store(kind, folder)
    assert snapshot(folder / f"{kind}.zarr") == before


@pytest.mark.parametrize("kind", RUNS)
def test_a_released_run_explains_its_own_image_as_it_did(folder, kind):
    run = eclad.open_run(folder / f"{kind}.zarr")
    image = folder / "images" / run.images["name"].iloc[-1]
    (explanation,) = run.explain(red_detector(), image, device="cpu")
    assert explanation.masks.any()
    assert (explanation.masks == run.masks()[-1].compute()).mean() > 0.999


@pytest.mark.parametrize("name", format_2.RUNS)
def test_a_store_of_format_2_opens_whole(tmp_path, name):
    unpack(format_2.ARCHIVE, tmp_path, name)
    run = eclad.open_run(tmp_path / f"{name}.zarr")
    run.verify()
    then = flattened(json.loads((tmp_path / "readings.json").read_text())[name])
    now = flattened(format_2.readings(run.path))
    assert {key: now[key] for key in then} == pytest.approx(then)
    model, last = Squares(format_2.RUNS[name][0]), run.images["name"].iloc[-1]
    image = tmp_path / ("folders" if name == "embedding" else "images") / last
    np.testing.assert_array_equal(
        run.explain(model, image, device="cpu")[0].labels, run.labels()[-1]
    )
    assert "<table" in eclad.write_report(run).read_text()


@pytest.mark.parametrize("folder", ["release-1"], indirect=True)
def test_a_released_audit_says_what_it_lacks(folder):
    audit = eclad.read_audit(folder / "eclad.zarr")
    assert (audit.outcome, audit.checks[0]["kind"], audit.twins) == ("doubt", "older-audit", None)
    assert "eclad audit" in audit.next_step


@pytest.mark.slow_after(1)
def test_a_released_run_takes_a_new_validation_and_audit(folder):
    store = folder / "eclad.zarr"
    zarr.open_group(store, mode="r+").attrs.update(validation=None, audit=None)
    releases.validate_and_audit(store, folder)
    # Those releases measured removal with a flat colour, in place of another image's pixels.
    removal = ("audit/concepts/removal", "audit/concepts/random_removal")
    assert_reads_as_released(folder, "eclad", 1e-3, removal)


@pytest.mark.parametrize("kind", ["focus", "ace", "conceptshap"])
@pytest.mark.slow_after(2)
def test_a_stored_run_is_not_held_to_todays_defaults_or_limits(folder, kind):
    """It is as if the release had had other defaults, and one more option."""
    store = folder / f"{kind}.zarr"
    expected = eclad.open_run(store).read("relative_importance")
    attributes = zarr.open_group(store, mode="r+").attrs
    attributes["settings"] |= {"max_passes": 7, "clusterer": "retired", "one_more": True}
    np.testing.assert_array_equal(eclad.open_run(store).read("relative_importance"), expected)
    assert eclad.write_report(store).is_file()
    before = snapshot(store)
    releases.write_store(kind, folder)
    assert snapshot(store) == before
    attributes["preprocessing"] |= {"interpolation": "retired", "crop": 0.01}
    assert eclad.open_run(store).settings["interpolation"] == "retired"


@pytest.mark.parametrize("name", ["tag", "casts"])
def test_an_audit_without_trials_and_its_review_give_the_same_verdict(tmp_path, name):
    shutil.unpack_archive(FIXTURES / "audits-of-release-2.tar.xz", tmp_path, filter="data")
    audit = eclad.read_audit(tmp_path / f"{name}.zarr")
    then = json.loads((tmp_path / "readings.json").read_text())[name]
    now = releases.as_json({key: getattr(audit, key) for key in then})
    # What that release left to its note on the scope is now listed as a test that was not made.
    assert [each["outcome"] for each in now["checks"] if each["kind"] == "part"] == ["untested"]
    for reading in (then, now):
        reading["checks"] = [c for c in reading["checks"] if c["kind"] not in ("part", "scope")]
        for each in reading["checks"]:
            each["text"] = each["text"].replace(f" {CANNOT_TELL}", "")
            if each["kind"] in ("top-concept", "stability"):  # These are now in plainer words.
                each["text"] = sorted(set(re.findall(r"\d[\d.]*\d%?", each["text"])))
    now = flattened(now)
    assert {key: now[key] for key in flattened(then)} == pytest.approx(flattened(then))
    assert audit.trials is None and audit.causes[0]["outcome"] == audit.outcome
    assert "none-found" not in {each["outcome"] for each in audit.classes}
    assert eclad.write_report(audit.run).read_text().count("Sham: with its own class") >= 12


@pytest.mark.parametrize("folder", ["release-2"], indirect=True)
@pytest.mark.parametrize("kind", ["evidence"])
def test_a_run_that_recorded_no_twins_is_searched_for_them(folder, kind):
    options = {"model": red_detector(), "data": folder / "images", "seeds": 0, "device": "cpu"}
    old = eclad.audit(folder / "evidence.zarr", **options)
    new = eclad.audit(releases.write_store("focus", folder), **options)
    assert "twin_group" in new.run.attributes["arrays"]
    assert "twin_group" not in old.run.attributes["arrays"]
    np.testing.assert_array_equal(old.run.read("audit/twin_group"), new.run.read("twin_group"))
    first, second = (pd.DataFrame(each._details["predictors"]) for each in (old, new))
    pd.testing.assert_frame_equal(first, second)


@pytest.mark.parametrize("folder", ["release-2"], indirect=True)
def test_a_review_that_was_stored_as_states_opens_whole_and_goes_on(folder):
    then, store = (
        json.loads((FIXTURES / "review-of-release-2.json").read_text()),
        folder / "eclad.zarr",
    )
    zarr.open_group(store, mode="r+").attrs.update(review=then["stored"])
    (file := folder / "saved.json").write_text(json.dumps(then["saved"]))

    def table(**options):
        return eclad.review(store, **options).review.drop(columns="disputed_by").values.tolist()

    before = snapshot(store)
    assert table() == then["tables"][-1] and snapshot(store) == before
    assert table(from_=file) == table(from_=file) == then["table_after_saved"]
    assert [table(undo=True) for _ in range(4)] == [*then["tables"][::-1], []]
