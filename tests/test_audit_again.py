"""A later audit is never weaker by accident, and never costs a store its verdict."""

import itertools
import shutil

import numpy as np
import pandas as pd
import pytest

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.store.group import Store
from tests.scenes import OPTIONS, Reader, write_scenes


@pytest.mark.slow
def test_masks_and_groups_are_kept_until_they_are_dropped(tmp_path):
    names = sorted(write_scenes(tmp_path, "tag", 6).glob("*/*.png"))
    table = pd.DataFrame({"path": names, "label": [name.parent.name for name in names]})
    table.assign(lot=range(12)).to_csv(data := tmp_path / "list.csv", index=False)
    model, options = Reader("blue"), OPTIONS | {"out": tmp_path / "run.zarr"}
    strict = {"masks": tmp_path / "masks", "margin": 1, "group": "lot", "fail_above": 0.2}
    first = eclad.check(model, data, **strict, **options)

    def kept(audit):
        return [audit._details[name] for name in ("margin", "group", "outside_limit")]

    assert eclad.check(model, data, **options)._details["seconds"] == first._details["seconds"]
    assert kept(eclad.check(model, data, overwrite=True, **options)) == [1, "lot", 0.2]
    again = eclad.audit(options["out"], model=model, seeds=0)
    assert kept(again) == [1, "lot", 0.2] and again.checks == first.checks
    shutil.rmtree(tmp_path / "masks")
    with pytest.raises(InputError, match="no longer there"):
        eclad.check(model, data, **options)
    dropped = eclad.check(model, data, ignore_masks=True, group="", **options)
    assert (dropped.shortcuts, dropped._details["group"]) == (None, None)


def test_a_section_is_old_or_new_wherever_its_writer_dies(red_run, copy_of, monkeypatch):
    path = copy_of(red_run.path).path

    def write(value):
        arrays = {name: (np.full(value + 1, value), ("row",)) for name in "ab"}
        Store(path, writable=True).replace_section("validation", arrays, {"value": value})

    def dying(function, calls, last):
        def call(*arguments, **options):
            if next(calls) == last:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return call

    seen = []
    for last in range(8):
        write(0)
        with monkeypatch.context() as patch:
            calls = itertools.count()
            for owner, name in (
                (Store, "put"),
                (Store, "update"),
                (shutil, "rmtree"),
                (type(path), "rename"),
            ):
                patch.setattr(owner, name, dying(getattr(owner, name), calls, last))
            try:
                write(1)
            except KeyboardInterrupt:
                seen.append(Store(path).attributes["validation"]["value"])
        store = Store(path)
        store.verify(checksums=True)
        value = store.attributes["validation"]["value"]
        assert store.read("validation/b").tolist() == [value] * (value + 1)
    assert seen == [0, 0, 0, 0, 1, 1, 1]


def test_an_audit_of_another_revision_is_made_again(checked_scenes, copy_of, caplog):
    run = copy_of(checked_scenes / "flaw.zarr")
    details = run.attributes["audit"]
    details["request"]["revisions"]["frame"] -= 1
    Store(run.path, writable=True).update(audit=details)
    again = eclad.check(Reader("red"), checked_scenes / "images", out=run.path, **OPTIONS)
    assert again._details["seconds"] != details["seconds"]


@pytest.mark.slow
def test_overwriting_keeps_the_standard_wherever_it_stops(tmp_path):
    data, others = (write_scenes(tmp_path / name, per_class=4) for name in "ab")
    (policy := tmp_path / "policy.toml").write_text('fail_on = "shortcut"')
    model, options = Reader("red"), OPTIONS | {"out": tmp_path / "run.zarr"}
    eclad.check(model, data, policy=policy, masks=tmp_path / "a/masks", **options)
    for _ in range(2):  # Each leaves a run without an audit, as an interruption would.
        eclad.extract(model, data, overwrite=True, test_concepts=False, n_concepts=2, **options)
    again = eclad.audit(options["out"], model=model, seeds=0)
    assert again.failed and again.shortcuts is not None
    with pytest.raises(InputError, match="was of other images"):
        eclad.check(model, others, overwrite=True, **options)
    elsewhere = eclad.check(model, others, ignore_masks=True, **options)
    assert elsewhere.failed and elsewhere.policy["name"] == "policy.toml"
