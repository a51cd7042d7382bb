"""Every kind of page, for every outcome and task, on a phone, on a desktop and in print."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.data import ImageNetInfo

import eclad_rapids as eclad
from benchmarks.page import ColourReader, write_images
from eclad_rapids.repairs.conclusion import OUTCOMES
from eclad_rapids.report.commands import path_from
from tests import counted_things, scenes
from tests.counted_things import TASKS, Squares, write_squares
from tests.helpers import eclad_cli, instead_of_training, page_data
from tests.page_checks import assert_sound, layout_faults, pictured_pair, run_commands
from tests.scenes import OPTIONS, Learner, Reader, write_scenes

LEARNER = f"{scenes.__file__}:learner"
QUICK = {"learning_rate": 0.2, "steps": 30, "device": "cpu", "workers": 0}
# The cue and other options of the images, what the model reads, and how its page must open.
SCENES = {
    "tag": ({"cue": "tag"}, "blue", "shortcut", "A blue tag in the top left corner"),
    "clean": ({"cue": "sticker"}, "red", "none-found", "red"),
    "doubt": ({"central": True}, "red", "doubt", "red"),
    "cast": ({"cue": "cast"}, "cast", "shortcut", "The overall colour"),
    "watermark": ({"cue": "watermark"}, "watermark", "shortcut", "patch"),
    "surround": ({"cue": "surround"}, "surround", "shortcut", "The frame"),
    "few": ({"per_class": 4}, "red", "doubt", "red"),
}


def gives(run, model, file, name):
    """Ask the model itself whether it gives a picture a class."""
    (explanation,) = run.explain(model, file, device="cpu")
    if run.task == "regression":
        mean = run.attributes["task"]["means"][0]
        return (float(explanation.predicted.split()[-1]) > mean) == name.startswith("higher")
    return name in explanation.predicted.split("|")


def flips_as_claimed(page, run, model, folder):
    """Check each sentence against the trials, and its pair against the model. Count flips."""
    n_flips, audit = 0, eclad.read_audit(run)
    for card in page.locator(".cause:has(.story strong)").all():
        sentence = card.locator(".sentence").text_content()
        result, count = re.search(r"the answer (.*) in (.*?) tries", sentence).groups()
        name, n = re.search("“(.*)”", result)[1], int(count.split()[-1])
        k = (
            {"all": n, "none": 0}.get(count.split()[0])
            if count[0].isalpha()
            else int(count.split()[0])
        )
        if audit is not None:
            start = "donor" if result.startswith("turned") else "image"
            edits = ["paste"] if start == "donor" else ["take_out", "take_out_sham"]
            measured = {
                (int((rows[f"{edit}_wins"] != rows[f"{start}_wins"]).sum()), len(rows))
                for _, rows in audit.trials.groupby(list(audit.trials.columns[:2]), dropna=False)
                for edit in edits
            }
            assert (n - k if result.endswith("stayed") else k, n) in measured, sentence
        pair = pictured_pair(card, folder)
        shown = [captions[0].startswith(f"Says “{name}”") for _, captions in pair]
        assert [gives(run, model, file, name) for file, _ in pair] == shown, sentence
        if k and not result.endswith("stayed"):
            assert shown == [not result.startswith("turned"), result.startswith("turned")], sentence
            n_flips += 1
    return n_flips


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.slow_after(1)
def test_a_check_opens_with_its_answer_and_shows_what_it_claims(scene, open_page, tmp_path):
    options, reads, tone, title = SCENES[scene]
    data = write_scenes(tmp_path, **options)
    run = eclad.check(Reader(reads), data, out=tmp_path / "my run.zarr", **OPTIONS).run
    page = open_page(eclad.write_report(run))
    assert page.locator("#first-screen .question").all_inner_texts()[::-1][:2] == [
        "What do I do?",
        "How bad is that?",
    ]
    assert page.locator(f"#answer.{tone}").count() == 1
    assert title in page.locator(".cause h3").first.inner_text()
    assert_sound(page)
    assert flips_as_claimed(page, run, Reader(reads), tmp_path) > 0


def test_once_room_is_short_only_the_first_causes_have_pictures(
    checked_scenes, open_page, tmp_path, monkeypatch
):
    monkeypatch.setattr("eclad_rapids.report.stored_pairs._ROOM_BYTES", 1)
    page = open_page(eclad.write_report(checked_scenes / "sticker.zarr", tmp_path / "page.html"))
    assert (
        page.locator("#verdict img").count()
        == page.locator(".cause").first.locator("img").count()
        == 9
    )


def test_the_layout_check_sees_a_bad_page(red_run, open_page, tmp_path):
    for style, fault in [
        ("td { white-space: nowrap !important }", "cut off"),
        (".sentence { margin-top: -60px !important }", "overlap"),
    ]:
        page = open_page(eclad.write_report(red_run, tmp_path / "page.html"))
        page.add_style_tag(content=style + " .stacked td { display: table-cell !important }")
        assert any(fault in each for each in layout_faults(page))


def test_the_outline_goes_round_the_thing_and_hides_none_of_it(checked_scenes, open_page, tmp_path):
    page = open_page(eclad.write_report(checked_scenes / "sticker.zarr", tmp_path / "page.html"))
    page.locator(".story img").first.screenshot(path=tmp_path / "outlined.png")
    red, green, blue = np.asarray(Image.open(tmp_path / "outlined.png").convert("RGB"), int).T
    (x, y), (line_x, line_y) = np.nonzero(blue - red > 150), np.nonzero(green - blue > 120)
    assert len(x) > 0.8 * (150 * 6 / 48) ** 2
    assert line_x.min() < x.min() < x.max() < line_x.max() < line_x.min() + 60
    assert line_y.min() < y.min() < y.max() < line_y.max() < line_y.min() + 60


def test_open_questions_are_not_green_and_come_first(open_page, tmp_path):
    data, policy = write_scenes(tmp_path), tmp_path / "policy.toml"
    policy.write_text("[limits]\nmax_pairs = 16\nmin_flips = 0.18\n")  # Too few to rule that out.
    audit = eclad.check(Reader("red"), data, out=tmp_path / "run.zarr", policy=policy, **OPTIONS)
    assert audit.outcome == "none-found" and "No answer came from the tests of" in audit.verdict
    page = open_page(eclad.write_report(audit.run))
    assert page.locator("#answer.open").count() == 1
    first, second = page.locator("#first-screen .cause").all()
    assert "Open question" in first.inner_text() and first.locator(".story img").count() == 3
    assert "In use" in second.inner_text()
    assert_sound(page)


@pytest.mark.slow
def test_masks_and_a_suspect_have_their_own_words(open_page, tmp_path):
    data, overlay = write_scenes(tmp_path, "sticker"), tmp_path / "sticker.png"
    Image.new("RGBA", (6, 6), (20, 20, 230, 255)).crop((-1, -1, 7, 7)).save(overlay)
    options = {"masks": tmp_path / "masks", "suspect": {"sticker": overlay}, **OPTIONS}
    run = eclad.check(Reader("blue"), data, out=tmp_path / "run.zarr", **options).run
    page = open_page(eclad.write_report(run))
    sentences = " ".join(page.locator(".sentence").all_text_contents())
    assert "When we added it" in sentences and "region out, the answer “flawed” stayed" in sentences
    assert_sound(page)
    assert flips_as_claimed(page, run, Reader("blue"), tmp_path) > 0


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_every_task(task, open_page, tmp_path):
    head, data, options = TASKS[task]
    options = options | counted_things.OPTIONS | {"data": write_squares(tmp_path) / data}
    run = eclad.check(Squares(head), out=tmp_path / "run.zarr", **options).run
    page = open_page(eclad.write_report(run))
    assert_sound(page)
    assert flips_as_claimed(page, run, Squares(head), tmp_path) > 0
    other = eclad.extract(Squares(head), out=tmp_path / "other.zarr", **options)
    assert_sound(open_page(eclad.write_report(other)))
    for later in (run, other):
        folder = eclad.compare(run, later, out=tmp_path / later.path.stem).folder
        assert_sound(open_page(folder / "comparison.html"))


@pytest.mark.slow
def test_a_thousand_classes_by_their_names(open_page, tmp_path):
    data, synsets = write_images(tmp_path, 3000, 1000), ImageNetInfo().label_names()
    for k, synset in enumerate(synsets):
        (data / f"colour {k:03d}").rename(data / synset)
    shutil.rmtree(data / synsets[822])  # Some images are still of that colour.
    shutil.copy(tmp_path / "originals/822.jpg", data / synsets[309] / "drum.jpg")
    options = {"layers": ["seen", "pooled"], "size": 32, "mean": 0, "std": 1, "workers": 0}
    run = eclad.check(ColourReader(), data, out=tmp_path / "run.zarr", device="cpu", **options).run
    report = eclad.write_report(run)
    assert report.stat().st_size < 15_000_000
    content, page = page_data(report), open_page(report)
    cases = {case["id"]: case for case in content["cases"]}
    pictured = {each["concept"] for case in cases.values() for each in case["outlines"]}
    assert {each["number"] for each in content["concepts"]} <= pictured
    classes = run.concepts.filter(like="presence[").rename(columns=lambda title: title[9:-1])
    for group in content["classes"]:
        assert (classes.loc[group["concepts"], group["synonyms"][:9]] > 0).all()

    rows = page.locator("#classes tbody tr")
    assert rows.count() == 999 and "100% right" not in rows.first.inner_text()
    page.get_by_label("Find a class").fill("BEE")
    section = page.locator("#class-list .class").first
    assert section.locator("h3").inner_text().startswith(f"Class “bee” {synsets[309]}")
    section.locator("h3").get_by_text("See its cases").click()
    assert set(page.locator("#case-list .tile strong").all_inner_texts()) == {"bee"}
    assert "said “steel drum”" in page.inner_text("#case-list")
    assert_sound(page)
    assert not re.search(r"output \d|“n\d{8}”", page.inner_text("main"))
    assert_sound(open_page(eclad.compare(run, run, out=tmp_path / "vs").folder / "comparison.html"))


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    """A checked model that reads a tag, its repair, and their pages."""
    root = tmp_path_factory.mktemp("repaired")
    save_file(Learner().state_dict(), root / "old.safetensors")
    options = {"weights": root / "old.safetensors", "out": root / "stores/tag's.zarr", **OPTIONS}
    run = eclad.check(LEARNER, write_scenes(root, "tag", 40), **options).run
    data = {"train": write_scenes(root / "more", "tag", 70, seed=1)}
    result = eclad.repair(
        run, flagged=True, model=LEARNER, out=root / "new.safetensors", **data, **QUICK
    )
    for each in (run, result, result.check.run, result):
        eclad.write_report(each)
    return run, result


@pytest.mark.slow
def test_a_repair_says_that_it_worked_and_shows_both_models(repaired, open_page, tmp_path):
    run, result = repaired
    page = open_page(eclad.write_report(result))
    assert "Yes. The model no longer goes by a blue tag in the top" in page.inner_text("#answer")
    card = page.locator(".cause").first
    assert re.search(
        r"changed 100% of the old model's answers, and changes \d(\.\d)?%", card.inner_text()
    )
    new = Learner()
    new.load_state_dict(load_file(result.weights))
    answers = [captions for _, captions in pictured_pair(card, tmp_path)]
    for file, captions in pictured_pair(card, tmp_path):
        for own, model, caption in zip(
            (run, result.check.run), (Learner(), new), captions, strict=True
        ):
            assert gives(own, model, file, caption.split()[1])
    assert answers[0][0] != answers[1][0] and answers[0][1] == answers[1][1]
    assert_sound(page)
    assert "concept 0" not in page.inner_text("#first-screen").lower()
    page.get_by_text("The new model's report").click()
    page.get_by_text("a repair, which has a page of its own").click()
    page.get_by_text("The old model's report").click()
    assert "a blue tag" in page.inner_text("#headline")


@pytest.mark.slow
def test_no_other_outcome_of_a_repair_looks_like_success(
    repaired, open_page, tmp_path, monkeypatch
):
    instead_of_training(monkeypatch, lambda *_: None)
    options = {"model": LEARNER, "train": repaired[1].weights.parent / "more/images", **QUICK}
    failed = eclad.repair(repaired[0], flagged=True, out=tmp_path / "same.safetensors", **options)
    page = open_page(eclad.write_report(failed))
    assert "No. Without a blue tag in the top left corner, the model has little" in page.inner_text(
        "#answer"
    )
    for _, (old, new) in pictured_pair(page.locator(".cause").first, tmp_path):
        assert old[4:] == new[4:]
    answers = set()
    for outcome in OUTCOMES:
        page = open_page(eclad.write_report(replace(failed, outcome=outcome, left=[])))
        assert page.locator("#answer.none-found").count() == (outcome == "repaired")
        answers.add(page.inner_text("#answer"))
        assert_sound(page)
    assert len(answers) == len(OUTCOMES)


@pytest.mark.slow
def test_a_comparison_says_which_is_safer_and_what_both_get_wrong(repaired, open_page, tmp_path):
    old, new = repaired[0], repaired[1].check.run
    page = open_page(
        eclad.compare(old, new, out=old.path.with_name("vs")).folder / "comparison.html"
    )
    assert "Run b (new-check.zarr) is safer" in page.inner_text("#answer")
    assert "Only in run a" in page.locator(".cause").first.inner_text()
    assert_sound(page)
    assert flips_as_claimed(page, old, Learner(), tmp_path) > 0
    page.get_by_text("Open run b's report").click()

    data = write_scenes(tmp_path, "tag")
    for index in range(3):
        (data / f"sound/{index:03d}.png").rename(data / f"flawed/mislabelled-{index}.png")
    runs = [
        eclad.check(Reader(what), data, out=tmp_path / f"{name}.zarr", **OPTIONS).run
        for name, what in (("a", "blue"), ("b", "red or blue"), ("c", "blue"))
    ]
    for more in ([], runs[2:]):
        result = eclad.compare(*runs[:2], more_runs=more, out=tmp_path / "vs")
        page = open_page(result.folder / "comparison.html")
        assert "both get 3 of their 48 shared images wrong" in page.inner_text("#stakes")
        assert "share a weakness: a blue tag" in page.inner_text("#answer")
        assert page.locator("#both-wrong img").count() == 3
        assert_sound(page)


@pytest.mark.slow
def test_each_command_runs_as_it_is_shown(repaired, open_page, tmp_path):
    root = shutil.copytree(repaired[1].weights.parent, tmp_path / "sent on")
    blanks = {"MODEL": LEARNER, "TRAINING_IMAGES": root / "more/images"}
    assert run_commands(open_page(root / "stores/tag's.html"), **blanks) == {"repair"}
    assert run_commands(open_page(root / "new-repair.html")) == {"compare"}

    data = write_scenes(tmp_path, "tag", 130)
    run = eclad.extract(
        LEARNER, data, out=tmp_path / "-plain.zarr", weights=root / "old.safetensors", **OPTIONS
    )
    compared = eclad.compare(run, run, out=tmp_path / "vs").folder / "comparison.html"
    page = open_page(eclad.write_report(run, cases=0))
    assert run_commands(page, **blanks) == {"audit", "find", "report"}
    assert run_commands(open_page(compared), **blanks) == {"audit", "report"}

    eclad.review(run, unexpected=run.concepts.index[:1], reviewer="`eclad it's` <b>")
    assert eclad_cli("report", run.path).exit_code == 0
    page = open_page(run.path.with_suffix(".html"))
    assert "`eclad it's` <b> marked" in page.inner_text("#headline")
    assert "repair" in run_commands(page, **blanks)


def test_a_page_gives_no_path_from_the_root_or_through_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "homes" / "jane"))
    assert path_from(home / "vs/page.html", home / "stores/a.zarr") == "../stores/a.zarr"
    assert path_from(home / "page.html", tmp_path / "data/a.zarr") is None
    assert path_from(tmp_path / "page.html", home / "a.zarr") is None
    assert path_from(tmp_path / "scratch/page.html", tmp_path / "scratch/jane/a.zarr") is None
