"""Natural shortcuts: things are found, named, judged against the class, and joined."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.repairs.causes import choose_causes
from tests.helpers import eclad_cli, eclad_json
from tests.picture_book import COLOURS, Looker, write_book


def shortcuts(result):
    return [cause["name"] for cause in result.causes if cause["outcome"] == "shortcut"]


@pytest.fixture(scope="module")
def balls(tmp_path_factory):
    return write_book(tmp_path_factory.mktemp("balls") / "data", balls=(5 / 6, 1 / 12))


@pytest.fixture(scope="module")
def by_ball(balls, by_colour):
    """Tests must not change it."""
    return eclad.check(Looker("a ball"), balls, out=balls.parent / "ball.zarr", **by_colour)


def test_a_companion_is_one_named_cause(by_ball):
    assert by_ball.outcome == "shortcut" and "a ball" in by_ball.verdict
    (cause,) = (each for each in by_ball.causes if each["outcome"] == "shortcut")
    assert (cause["id"], cause["classes"][0]) == ("part-ball:apple", "apple")
    assert cause["flips"] > 0.8 and cause["sham_flips"] < 0.2
    assert cause["share"] == pytest.approx({"apple": 20 / 24, "lemon": 2 / 24})
    assert "a ball" in by_ball.concepts["suggested_name"].iloc[0]


def test_a_cause_has_the_groups_in_which_the_model_fails(by_ball, balls):
    cause = by_ball.causes[0]
    groups = {(g["class"], g["has_it"]): (g["images"], g["accuracy"]) for g in cause["groups"]}
    assert groups == {
        ("apple", True): (20, 1),
        ("apple", False): (4, 0),
        ("lemon", True): (2, 0),
        ("lemon", False): (22, 1),
    }
    assert sorted(cause["rare_images"]) == sorted(by_ball.errors["name"])
    page = eclad.write_report(by_ball.run, balls.parent / "page.html").read_text()
    assert "In 6 images, a ball is missing or misleads, and there the model gets none" in page
    assert "0 of 4 (rare)" in page and "Where it is" in page


def test_the_same_images_do_not_accuse_a_model_that_goes_by_the_subject(balls, by_colour, tmp_path):
    result = eclad.check(Looker("apple"), balls, out=tmp_path / "run.zarr", **by_colour)
    assert not shortcuts(result)
    assert ("the apple", "note") in [(each["name"], each["outcome"]) for each in result.causes]
    assert "part-ball" in set(result.trials["edit"])


def test_scenery_is_not_accused_for_covering_the_companion_that_is_used(by_colour, tmp_path):
    data = write_book(tmp_path / "data", grounds=(0, 0.5), balls=(1, 0))
    result = eclad.check(Looker("a ball"), data, out=tmp_path / "run.zarr", **by_colour)
    assert "part-forest" in set(result.trials["edit"])
    assert shortcuts(result) == ["a ball"]


@pytest.mark.slow
def test_scenery_is_one_cause_with_the_aspects_that_it_explains(by_colour, tmp_path):
    data = write_book(tmp_path / "data", grounds=(1, 0))
    result = eclad.check(Looker("a forest"), data, out=tmp_path / "run.zarr", **by_colour)
    assert shortcuts(result) in (["a forest"], ["the sea"])
    assert {"part", "frame"} <= set(result.causes[0]["checks"])
    eclad.review(result.run, expected=[result.causes[0]["id"]])
    assert not shortcuts(result)


@pytest.mark.slow
def test_a_scene_that_is_the_class_is_not_accused(by_colour, tmp_path):
    data = write_book(tmp_path / "data", grounds=(1, 0), names=("land", "water"))
    model, options = Looker("a forest"), by_colour | {"out": tmp_path / "run.zarr"}
    assert eclad.check(model, data, **options | {"references": "none"}).outcome == "shortcut"
    told = eclad.check(model, data, describe={"land": "a forest", "water": "the sea"}, **options)
    assert told.outcome != "shortcut"


@pytest.mark.slow
def test_an_unknown_class_gets_a_question_until_it_is_described(by_colour, tmp_path):
    data = write_book(tmp_path / "data", balls=(1, 0), names=("k1", "k2"))
    model, out = Looker("a ball"), tmp_path / "run.zarr"
    asked = eclad.check(model, data, out=out, **by_colour)

    def question():
        return next(each for each in asked.checks if each["id"] == "part-ball:k1")

    assert (question()["kind"], question()["outcome"]) == ("question", "doubt")
    eclad.review(asked.run, unexpected=["part-ball:k1"])
    assert question()["outcome"] == "shortcut"

    options = by_colour | {"out": tmp_path / "told.zarr"}
    told = eclad.check(model, data, describe={"k1": "apple", "k2": "lemon"}, **options)
    assert shortcuts(told) == ["a ball"]
    with pytest.raises(InputError, match="--describe does not fit"):
        eclad.check(model, data, describe={"k3": "apple"}, **options)


@pytest.mark.slow
def test_a_users_word_names_a_thing(by_ball, by_colour, copy_of, tmp_path, monkeypatch):
    (words := tmp_path / "words.toml").write_text('things = ["a <b>plum"]')
    renamed = {"a <b>plum" if name == "a ball" else name: rgb for name, rgb in COLOURS.items()}
    model = Looker("a ball")
    monkeypatch.setattr("tests.picture_book.COLOURS", renamed)
    options = {"references": by_colour["references"], "vocabulary": words, "seeds": 0}
    result = eclad.audit(copy_of(by_ball.run.path), model=model, **options)
    assert shortcuts(result) == ["a <b>plum"]
    assert "<b>plum" not in eclad.write_report(result.run).read_text()


def test_a_things_images_and_outlines_are_found_by_its_id(by_ball, balls, tmp_path):
    files = ("--save-masks", tmp_path / "masks", "--save-coco", tmp_path / "coco.json")
    found = eclad_json("find", by_ball.run.path, "--concept", "part-ball:apple", *files)["images"]
    assert len(found) == len(json.loads((tmp_path / "coco.json").read_text())["annotations"]) == 22
    for name in (row["name"] for row in found):
        truth = abs(np.asarray(Image.open(balls / name)) - np.array(COLOURS["a ball"])).max(2) < 40
        mask = np.asarray(Image.open(tmp_path / "masks" / name)) > 0
        assert (truth & mask).sum() / (truth | mask).sum() > 0.6
    with pytest.raises(InputError, match=r"no thing 'part-bal:apple'.*part-ball:apple"):
        by_ball.run.find(concept="part-bal:apple")


def test_words_rank_the_images_and_a_second_search_needs_none(balls, by_colour, tmp_path):
    data = shutil.copytree(balls, tmp_path / "data")
    options = {name: value for name, value in by_colour.items() if name != "references"}
    run = eclad.extract(
        Looker("a ball"), data, out=tmp_path / "r.zarr", method="evidence", **options
    )
    search = ("find", run.path, "--references", by_colour["references"], "--text")
    found = pd.DataFrame(eclad_json(*search, "a ball", "--out", tmp_path / "found.csv")["images"])
    assert found["predicted_name"].tolist() == ["apple"] * 22 + ["lemon"] * 26
    assert pd.read_csv(tmp_path / "found.csv")["text_match"].is_monotonic_decreasing
    shutil.rmtree(data)
    assert "lemon/" in eclad_cli(*search, "lemon", "--limit", 1).stdout
    with pytest.raises(InputError, match="needs the reference networks"):
        run.find(text="a ball", references="none")


def test_a_repair_trusts_a_things_outline_only_where_the_subject_is_known(by_ball, monkeypatch):
    run = by_ball._run
    assert not choose_causes(run, None, flagged=True)[0].is_outlined_by_concepts
    monkeypatch.setattr("eclad_rapids.repairs.causes._has_subject", lambda *_: False)
    assert choose_causes(run, None, flagged=True)[0].is_outlined_by_concepts


def test_a_repair_takes_a_things_id_for_all_that_was_joined_to_it(by_ball):
    joined = [int(each) for each in by_ball.causes[0]["findings"] if each.isdecimal()]
    (cause,) = choose_causes(by_ball._run, ["part-ball", *joined], flagged=True)
    assert joined and (list(cause.concepts), cause.things) == (joined, ("part-ball:apple",))


@pytest.mark.slow
def test_a_thing_is_gone_only_if_the_other_audit_has_tested_it(by_ball, balls, by_colour, tmp_path):
    changes = []
    for name, references in (("with", by_colour["references"]), ("without", "none")):
        options = by_colour | {"references": references, "out": tmp_path / f"{name}.zarr"}
        sound = eclad.check(Looker("apple"), balls, **options)
        found = eclad.compare(by_ball.run, sound.run, out=tmp_path / name).findings
        changes += found.query("kind == 'part' and concept_a.isna()")["change"].fillna("").tolist()
    assert changes == ["better", ""]
