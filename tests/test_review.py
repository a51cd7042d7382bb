"""`review`: what it stores, what follows from it, and what it refuses."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids import InputError, StoreError
from eclad_rapids.store.claim import sole_writer
from tests import releases
from tests.helpers import eclad_cli, eclad_json, red_detector, snapshot
from tests.scenes import OPTIONS, Reader, write_scenes


@pytest.fixture
def run(red_run, copy_of):
    return copy_of(red_run.path)


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(releases.FIXTURES / "release-1.tar.xz", tmp_path, filter="data")
    return tmp_path


def review_file(run, path, /, **content):
    header = {"format": "eclad-rapids-review", "version": 1, "run": run._stored.store.identity}
    path.write_text(json.dumps(header | content))
    return path


def test_flags_are_stored_beside_untouched_results_and_undone_step_by_step(run):
    before, table = snapshot(run.path), run.concepts
    flags = ("--name", "0=tag, blue,1=x=y", "--expected", "1,frame", "--note", "frame=a, b=c")
    eclad_json("review", run.path, *flags, "--reviewer", "QA")
    rows = eclad_json("review", run.path, "--merge", "x=y,2", "--note", "run=Done")["review"]
    assert [tuple(value for value in row.values() if value is not None) for row in rows] == [
        ("concept", 0, "tag, blue"),
        ("concept", 1, "x=y", "expected", "QA"),
        ("concept", 2, 1),
        ("finding", "frame", "expected", "QA", "a, b=c"),
        ("run", "Done"),
    ]
    after = snapshot(run.path)
    assert [path.name for path in after if after[path] != before.get(path)] == ["zarr.json"]
    assert "0 (“tag, blue”)" in eclad_cli("info", run.path, "--verify").stdout

    assert len(eclad.review(run, undo=True).review) == 3
    pd.testing.assert_frame_equal(eclad.review(run, undo=True).concepts, table)
    with pytest.raises(InputError, match="nothing to undo"):
        eclad.review(run, undo=True)


def test_the_same_review_again_is_no_further_step(run):
    for _ in range(2):
        eclad.review(run, name={0: "tag"})
    assert eclad.review(run, undo=True).review.empty


@pytest.mark.parametrize("kind", ["eclad", "conceptshap"])
def test_a_merged_concept_is_the_union_everywhere(released, kind):
    run = eclad.open_run(released / f"{kind}.zarr")
    (strong, other, weak), before = run.concepts.index, run.concepts
    masks, image = run.masks().compute(), released / "images" / run.images["name"].iloc[-1]
    (plain,) = run.explain(red_detector(), image, device="cpu")
    union = masks[:, strong] | masks[:, weak]
    assert union.sum() > masks[:, strong].sum()

    eclad.review(run, merge=[weak, strong], name={strong: "both"})
    merged, table = run.masks().compute(), run.concepts
    np.testing.assert_array_equal(merged[:, weak], union)
    np.testing.assert_array_equal(merged[:, other], masks[:, other])
    assert not merged[:, strong].any()
    assert table.index.tolist() == [weak, other]
    assert table.loc[weak, ["name", "merged"]].tolist() == ["both", (strong,)]
    assert table.at[weak, "area"] == pytest.approx(union.mean())
    assert table.at[weak, "importance"] == before.at[strong, "importance"]
    found = run.find(concept="both")
    np.testing.assert_allclose(found["area"], union.mean(axis=(1, 2))[found.index])
    assert run.examples(strong).keys() == run.examples(weak).keys()

    (explained,) = run.explain(red_detector(), image, device="cpu")
    np.testing.assert_array_equal(explained.masks[weak], plain.masks[[strong, weak]].any(axis=0))
    assert explained.area[weak] == pytest.approx(explained.masks[weak].mean())
    assert explained.names == {weak: "both"}
    if kind == "eclad":
        parts = [strong, weak]
        pooled = np.average(plain.importance.loc[parts], axis=0, weights=plain.area[parts])
        np.testing.assert_allclose(explained.importance.loc[weak], pooled, rtol=1e-5)

    pd.testing.assert_frame_equal(
        eclad.review(run, separate=[strong], clear=[weak, strong]).concepts,
        before,
        check_dtype=False,
    )


def test_tables_of_measurements_keep_each_part_and_name_it(released):
    run = eclad.open_run(released / "eclad.zarr")
    before = eclad.read_audit(run)
    eclad.review(run.path, merge=[0, 1], name={0: "both"})
    audit = eclad.read_audit(run)
    for table in (audit.concepts, eclad.read_validation(run).concepts):
        assert table.loc[[0, 1], "name"].tolist() == ["both", "both"]
        assert table["merged_into"].dropna().to_dict() == {1: 0}
    np.testing.assert_allclose(audit.area_by("lot")[0], before.area_by("lot")[[0, 1]].sum(axis=1))
    assert "Concept 1 (part of concept 0, “both”)" in eclad.write_report(run).read_text()
    assert "0 (“both”)" in eclad_cli("validate", run.path, "--masks", released / "masks").stdout


def test_the_files_of_explain_follow_the_review(run, patches, tmp_path):
    eclad.review(run, merge=[0, 1], name={0: "=both"})
    model = ("--model", "tests/helpers.py:red_detector", "--device", "cpu")
    eclad_json("explain", run.path, patches / "red", "--out", tmp_path / "out", *model)
    table = pd.read_csv(tmp_path / "out/importance.csv")
    assert set(table["concept"]) == {0, 2} and set(table["concept_name"].dropna()) == {"'=both"}
    assert set(np.unique(Image.open(tmp_path / "out/labels/000.png"))) == {0, 2}


def test_an_unexpected_confirmed_concept_is_a_shortcut(checked_scenes, copy_of):
    run = copy_of(checked_scenes / "flaw.zarr")
    audit, top = eclad.read_audit(run), run.concepts.index[0]
    assert (audit.outcome, run.concepts.at[top, "outcome"]) == ("none-found", "confirmed")
    eclad.review(audit.run, unexpected=[top], name={top: "rust"}, reviewer="QA")
    assert audit.outcome == "shortcut"
    assert f"concept {top} (“rust”), which QA marked as unexpected" in audit.verdict
    first = audit.checks[0]
    assert (first["kind"], first["concept"], first["by"]) == ("review", top, "QA")


def test_an_opinion_alone_makes_no_shortcut(checked_scenes, copy_of, run, patches):
    checked = eclad.review(copy_of(checked_scenes / "flaw.zarr"), unexpected=["frame"])
    assert eclad.read_audit(checked).outcome == "none-found"
    # A review that comes before the audit counts too.
    eclad.review(run, unexpected=[idle := run.concepts.index[-1]])
    audit = eclad.audit(run, model=red_detector(), seeds=0, device="cpu", workers=0)
    assert run.concepts.at[idle, "outcome"] != "confirmed"
    (finding,) = (check for check in audit.checks if check["kind"] == "review")
    assert finding["outcome"] == "note"


def test_an_expected_concept_stops_counting_and_the_gate_follows(checked_scenes, copy_of):
    run = copy_of(checked_scenes / "sticker.zarr")

    def check():
        options = OPTIONS | {"out": run.path, "fail_on": "shortcut"}
        return eclad.check(Reader("blue"), checked_scenes / "images", **options)

    assert check().failed
    eclad.review(run, expected=run.concepts.index, reviewer="QA")
    audit = check()
    assert (audit.failed, audit.outcome) == (False, "none-found")
    assert "apart from what QA marked as expected" in audit.verdict
    eclad.review(run, undo=True)
    assert check().failed


def test_an_expected_finding_stops_counting_and_no_other(tmp_path):
    data = write_scenes(tmp_path, "cast", per_class=16)
    audit = eclad.check(Reader("cast"), data, out=tmp_path / "run.zarr", **OPTIONS)
    eclad.review(audit.run, expected=["frame", "texture"])
    assert (audit.outcome, audit.checks[0]["kind"]) == ("shortcut", "colour")
    eclad.review(audit.run, expected="colour", reviewer="QA")
    (colour,) = (check for check in audit.checks if check["kind"] == "colour")
    assert colour["outcome"] == "note" and "QA marked this as expected" in colour["text"]
    assert audit.outcome == "none-found"


def test_a_union_is_expected_only_if_all_parts_are_and_separating_restores_them(run, caplog):
    def judgements(**options):
        return eclad.review(run, **options).concepts["judgement"].dropna().to_dict()

    eclad.review(run, expected=[1], unexpected=[2], name={1: "tag"}, reviewer="first")
    before = run.review
    assert judgements(merge=[0, 1], reviewer="second") == {2: "unexpected"}
    assert "first had marked concept 1 (“tag”) as expected" in caplog.text
    assert judgements(merge=[1, 2]) == {0: "unexpected"}
    assert run.concepts.loc[0, ["name", "merged"]].tolist() == ["tag", (1, 2)]
    pd.testing.assert_frame_equal(eclad.review(run, separate=["tag"]).review, before)
    assert judgements(merge=[[0, 1], [1, 2]], expected=[2], settle=True) == {0: "expected"}
    assert judgements(separate=[0]) == {0: "expected", 1: "expected", 2: "unexpected"}


def test_a_second_reviewer_adds_to_the_first_and_only_settling_overrules(
    checked_scenes, copy_of, caplog
):
    run = copy_of(checked_scenes / "flaw.zarr")
    eclad.review(run, unexpected=[0], note={0: "Rust"}, reviewer="QA")
    assert "changes the verdict from none-found to shortcut" in caplog.text
    for _ in range(2):  # A script that runs again settles nothing.
        eclad.review(run, expected=[0], note={0: "A crack"}, reviewer="Lab")
    row, audit = run.review.iloc[0], eclad.read_audit(run)
    assert row[["judgement", "by", "disputed_by"]].tolist() == ["unexpected", "QA", "Lab"]
    assert row["note"] == "QA: Rust\nLab: A crack" and "--expected 0 --settle" in caplog.text
    assert audit.outcome == "shortcut" and "Lab marked it as expected" in audit.checks[0]["text"]
    eclad.review(run, expected=[0], settle=True, reviewer="Lead")
    assert (eclad.read_audit(run).outcome, run.review.at[0, "note"]) == ("none-found", row["note"])
    assert [each["step"] for each in run.attributes["review"]] == [1, 1, 2, 2, 3]


def test_files_written_by_hand_add_up_and_an_older_one_changes_nothing(run, tmp_path, caplog):
    def apply(reviewer, **fields):
        file = review_file(run, tmp_path / "r.json", reviewer=reviewer, findings={"frame": fields})
        return eclad.review(run, from_=file).review.loc[0, ["judgement", "by", "note"]].tolist()

    apply("QA", judgement="expected")
    assert apply("QA", judgement="unexpected", note="No") == ["unexpected", "QA", "No"]
    assert apply("QA", judgement="expected")[0] == "unexpected" and "applied before" in caplog.text
    assert apply("Lab", judgement=None, note="Yes") == ["unexpected", "QA", "QA: No\nLab: Yes"]
    assert "QA's judgement of frame stays" in caplog.text
    assert apply("QA", judgement="expected", note="") == ["expected", "QA", "Yes"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subject": 9}, "no concept '9'"),
        ({"field": "colour"}, "no field in entry 1 'colour'"),
        ({"value": "fine"}, "must be expected, unexpected or empty"),
        ({"by": ""}, "who made it"),
        ({"time": "noon"}, "a time as in ISO 8601"),
        ({"replaces": "e0"}, "must be a list"),
        ({"value": "unexpected"}, "applied with other content"),
    ],
)
def test_a_bad_entry_changes_nothing(run, tmp_path, change, message):
    entry = {"id": "e1", "by": "QA", "time": "2030-01-01T00:00Z", "about": "concept", "subject": 0}
    entry |= {"field": "judgement", "value": "expected"}
    eclad.review(run, from_=review_file(run, tmp_path / "a.json", version=2, entries=[entry]))
    before = snapshot(run.path)
    with pytest.raises(InputError, match=message):
        eclad.review(
            run, from_=review_file(run, tmp_path / "b.json", version=2, entries=[entry | change])
        )
    assert snapshot(run.path) == before


def test_two_files_that_merge_the_same_concepts_agree(run, tmp_path):
    for part, whole in ((1, 2), (2, 1)):
        concepts = {part: {"merged_into": whole}}
        eclad.review(run, from_=review_file(run, tmp_path / "review.json", concepts=concepts))
    assert run.concepts["merged"].to_dict() == {0: (), 2: (1,)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--name 3=x", "no concept '3'. Its concepts are 0 to 2"),
        ("--name tag", "as in 3=tag"),
        ("--name 0=7", "taken for a concept's number"),
        ("--name 0=a --name 0=b", "twice"),
        (f"--name 0={'x' * 81}", "over 80 characters"),
        ("--name 0=\udcff", "not text"),
        ("--expected fram", "Did you mean frame"),
        ("--expected 2 --unexpected 2", "Both --expected and --unexpected"),
        ("--merge 1,1", "two or more"),
        ("--undo --name 0=x", "cannot go with --name"),
        ("--settle", "needs a judgement"),
        ("--from nowhere.json", "Cannot read nowhere.json"),
    ],
)
def test_a_bad_flag_changes_nothing(run, flags, message):
    eclad.review(run, expected=[0], unexpected=[1])
    before = snapshot(run.path)
    result = eclad_cli("review", run.path, *flags.split())
    assert result.exit_code == 2 and message in result.stderr
    assert snapshot(run.path) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"run": "0" * 64}, "review of another run"),
        ({"format": "other"}, "is not a review"),
        ({"version": 3}, "newer release"),
        ({"concept": {}}, "Did you mean concepts"),
        ({"concepts": []}, "must be an object"),
        ({"concepts": {"9": {}}}, "no concept '9'"),
        ({"concepts": {"0": {"nmae": "x"}}}, "Did you mean name"),
        ({"concepts": {"0": {"name": 5}}}, "must be text"),
        ({"concepts": {"0": {"judgement": "fine"}}}, "must be expected, unexpected or empty"),
        ({"concepts": {"0": {"judgement": "expected"}}}, "who made it"),
        ({"findings": {"triplets": {}}}, "no finding 'triplets'"),
        ({"images": {"red/0.png": {"note": "x"}}}, "no image 'red/0.png'"),
    ],
)
def test_a_bad_file_changes_nothing(run, tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        eclad.review(run, from_=review_file(run, tmp_path / "review.json", **content))
    assert eclad.open_run(run.path).review.empty


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_may_have_been_saved_again_on_windows(run, tmp_path, encoding):
    path = review_file(run, tmp_path / "review.json", concepts={"0": {"name": "X"}})
    path.write_text(path.read_text().replace("X", "Riß"), encoding)
    assert eclad.review(run, from_=path).concepts.at[0, "name"] == "Riß"


def test_a_store_that_is_being_written_is_left_alone(run):
    with sole_writer(run.path), pytest.raises(StoreError, match="Another process"):
        eclad.review(run, name={0: "tag"})


def test_replacing_a_run_loses_no_review(extract, own_patches, tmp_path, caplog):
    options = {"data": own_patches, "out": tmp_path / "kept.zarr", "overwrite": True}
    notes = {name: {"note": "Odd"} for name in ("red/000.png", "red/001.png")}
    run = eclad.review(extract(**options), name={0: "tag"}, expected="frame")
    eclad.review(run, from_=review_file(run, tmp_path / "notes.json", images=notes))
    assert extract(**options).concepts.at[0, "name"] == "tag"
    assert not list(tmp_path.glob("kept-reviewed*"))

    (own_patches / "red" / "001.png").write_bytes((own_patches / "red" / "002.png").read_bytes())
    new = extract(**options)
    assert new.review["subject"].tolist() == ["red/000.png"]
    old = eclad.open_run(tmp_path / "kept-reviewed-1.zarr")
    old.verify()
    assert len(old.review) == 4 and f"{old.path} {new.path} --carry-review" in caplog.text
    eclad.compare(old, new, carry_review=True, out=tmp_path / "compared")
    assert "tag" in new.concepts["name"].tolist()
