"""A review as one person makes it, and as two share it, in Chromium and in Firefox."""

import json
import shlex
import shutil
from contextlib import chdir

import numpy as np
import pytest
import zarr

import eclad_rapids as eclad
from eclad_rapids.runs.review import Review
from eclad_rapids.store.review_entries import Entry
from tests.helpers import eclad_json
from tests.releases import FIXTURES, unpack

MARKUP = "</script><img src=x onerror=alert(1)>"
pytestmark = pytest.mark.parametrize(
    "browser", ["chromium", pytest.param("firefox", marks=pytest.mark.slow)], indirect=True
)


class Reader:
    """Uses a run's page as a person does."""

    def __init__(self, page, browser, run):
        self.page, self.browser, self.run = page, browser, run

    def card(self, concept):
        return self.page.locator(f'.concept[data-concept="{concept}"]').first

    def sign(self, name):
        self.page.get_by_label("Your name").clear()
        self.page.get_by_label("Your name").press_sequentially(f"{name}\n")

    def judge(self, concept, word):
        self.card(concept).get_by_label(word, exact=True).click()

    def note(self, concept, text):
        self.card(concept).get_by_label("Your note").fill(text)

    def merge(self, part, whole):
        self.card(part).get_by_label("Merge into").select_option(str(whole))
        self.card(part).get_by_role("button", name="Merge", exact=True).click()

    def save(self):
        """Save, and move the download beside the store under the name that the browser gave it."""
        folder = self.run.path.parent
        if not hasattr(self.browser, "downloads"):
            with self.page.expect_download() as download:
                self.page.click("nav .save-review")
            download.value.save_as(path := folder / download.value.suggested_filename)
            return path
        self.page.click("nav .save-review")
        for _ in range(200):
            for file in self.browser.downloads.glob("*.json"):
                if file.stat().st_size:
                    return folder / shutil.move(file, folder)
            self.page.wait_for_timeout(50)
        raise AssertionError("Nothing was saved.")

    def apply(self):
        """Run the page's command."""
        with chdir(self.run.path.parent):
            return eclad_json(*shlex.split(self.page.inner_text("#command"))[1:])

    def send(self):
        self.save()
        return self.apply()

    def open(self, file, answer="Opened"):
        self.page.set_input_files("#review-file", file)
        self.page.locator("#review-message", has_text=answer).wait_for()

    @property
    def pending(self):
        return self.page.text_content("#pending")

    @property
    def decisions(self):
        return self.page.inner_text("#decisions")


@pytest.fixture
def run(checked_scenes, copy_of):
    """A model that rightly goes by concept 0."""
    return copy_of(checked_scenes / "flaw.zarr")


@pytest.fixture
def several(red_run, copy_of):
    return copy_of(red_run.path)


@pytest.fixture
def reader(browser, open_page):
    def start(run, name=None, beside=None):
        new = Reader(open_page(eclad.write_report(run), beside and beside.page), browser, run)
        if name:
            new.sign(name)
        return new

    return start


def rows(result, *fields):
    return [tuple(row[field] for field in fields) for row in result["review"]]


def test_a_review_goes_from_the_page_to_the_store_and_back(run, reader):
    qa = reader(run)
    page = qa.page
    qa.card(0).get_by_label("Name").fill(MARKUP)
    page.locator(".cause .judge summary").first.click()
    page.locator(".cause").first.get_by_label("Unexpected").click()
    qa.note(0, "Rust,\nnot a crack")
    page.get_by_text("What was tested, with nothing found").click()
    page.locator("[data-finding=frame] summary").click()
    page.locator("[data-finding=frame]").get_by_label("Expected", exact=True).click()
    page.locator("#case-list .tile").first.click()
    page.get_by_label("Your note on this image").press_sequentially(
        "open no-go"
    )  # These are no keys.
    image = page.inner_text("#viewer-name")

    page.reload()
    assert qa.card(0).get_by_label("Name").input_value() == MARKUP
    assert qa.pending.startswith("5 changes")
    page.click("nav .save-review")
    assert "Enter your name" in page.inner_text("#review-message")
    page.get_by_label("Your name").fill("Line QA")
    result = qa.send()
    assert result["outcome"] == "shortcut"
    assert {each["by"] for each in result["entries"]} == {"Line QA"}
    assert rows(result, "subject", "by", "note") == [
        (0, "Line QA", "Rust,\nnot a crack"),
        ("frame", "Line QA", None),
        (image, None, "open no-go"),
    ]

    page.reload()
    assert f"(“{MARKUP}”), which Line QA marked as unexpected" in page.inner_text("#headline")
    assert qa.pending == "" and qa.card(0).get_by_label("Unexpected").is_checked()
    assert all(MARKUP in page.text_content(each) for each in ("#ranking", ".cause", "#filters"))
    assert page.locator("script").count() == 2 and page.locator("[onerror]").count() == 0
    qa.judge(0, "Undecided")
    assert qa.send()["outcome"] == "none-found"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.slow_after(1)
def test_two_people_are_both_kept_until_one_settles_it(run, reader, order):
    people = [reader(run, "Ann"), reader(run, "Bo")]
    for person, word in zip(people, ("Unexpected", "Expected"), strict=True):
        person.judge(0, word)
        person.note(0, f"It is {word}")
    _, result = (person.send() for person in people[::order])
    assert rows(result, "judgement", "by", "disputed_by") == [("unexpected", "Ann", "Bo")]
    assert sorted(result["review"][0]["note"].split("\n")) == [
        "Ann: It is Unexpected",
        "Bo: It is Expected",
    ]
    assert result["outcome"] == "shortcut"

    lead = reader(run, "Cy")
    assert "disagree on 1 point" in lead.page.inner_text("#disputes")
    cause = lead.page.locator(".cause").first
    assert all(text in cause.inner_text() for text in ("by Ann", "Note by Bo: It is Expected"))
    cause.get_by_text("Settle as expected").click()
    result = lead.send()
    assert rows(result, "judgement", "by", "disputed_by") == [("expected", "Cy", None)]
    assert (
        people[0].apply()["outcome"] == "none-found" and "Ann: It is" in result["review"][0]["note"]
    )


def test_one_person_who_says_both_in_two_browsers_is_told(run, reader):
    for person, word in [(reader(run, "Ann"), word) for word in ("Unexpected", "Expected")]:
        person.judge(0, word)
        result = person.send()
    assert rows(result, "judgement", "disputed_by") == [("unexpected", "Ann")]
    person.page.reload()
    person.judge(0, "Expected")
    assert rows(person.send(), "judgement", "disputed_by") == [("expected", None)]


def test_an_applied_edit_never_comes_back(run, reader):
    eclad.review(run, unexpected=[0], reviewer="Ann")
    first = reader(run, "Ann")
    first.judge(0, "Undecided")
    assert first.send()["review"] == []
    second = reader(run, "Bo")
    second.judge(0, "Unexpected")
    second.send()
    first.page.reload()
    assert first.pending == ""
    first.note(0, "Seen")
    assert rows(first.send(), "judgement", "by", "note") == [("unexpected", "Bo", "Seen")]


def test_a_saved_edit_stays_in_the_page_until_it_is_applied(run, reader):
    first = reader(run, "Ann")
    first.judge(0, "Expected")
    first.note(0, "Mine")
    first.save()
    eclad.write_report(eclad.review(run, unexpected=[0], note={0: "Theirs"}, reviewer="Bo"))
    first.page.reload()
    assert first.pending.startswith("2 changes")
    assert all(
        text in first.decisions for text in ("expected by Ann", "Mine", "Theirs", "disagree")
    )


def test_each_save_has_its_own_name_and_an_older_one_undoes_nothing(run, reader, caplog):
    ann = reader(run, "Ann")
    ann.judge(0, "Expected")
    older = ann.save()
    ann.judge(0, "Unexpected")
    newer = ann.save()
    assert newer.name != older.name and ann.page.inner_text("#command").endswith(newer.name)
    assert ann.apply()["outcome"] == "shortcut"
    for file in (older, newer.rename(older.with_stem(f"{older.stem} (1)"))):
        assert eclad.read_audit(eclad.review(run, from_=file)).outcome == "shortcut"
        assert f"{file.name} has been applied before" in caplog.text
    assert eclad.review(run, undo=True).review.empty


def test_a_corrected_name_takes_its_judgements_along_and_the_next_person_does_not(several, reader):
    ann = reader(several, "Anm")
    ann.judge(0, "Expected")
    with_typo = ann.save()
    ann.sign("Ann")
    ann.page.click("nav .save-review")
    assert "Say whose they are" in ann.page.inner_text("#review-message")
    ann.page.get_by_text("That was me, Ann").click()
    ann.judge(1, "Expected")

    bo = reader(several, beside=ann)
    assert bo.page.get_by_label("Your name").input_value() == ""
    bo.judge(2, "Unexpected")
    bo.sign("Bo")
    assert "2 changes, not saved yet as “Ann”" in bo.page.inner_text("#other-authors")
    bo.page.click("#discard")  # That leaves the others' alone.
    bo.judge(2, "Unexpected")
    bo.send()
    table = eclad.review(several.path, from_=with_typo).review
    assert table[["subject", "by"]].values.tolist() == [[0, "Ann"], [1, "Ann"], [2, "Bo"]]


def test_the_next_person_in_one_tab_claims_only_their_own(several, reader):
    person = reader(several, "Ann")
    person.judge(0, "Unexpected")
    person.save()
    person.judge(1, "Expected")
    assert not person.page.is_visible("#command")  # The saved file lacks that.
    person.sign("Bo")
    asked = person.page.locator("#other-authors p")
    asked.filter(has_text="not saved yet").get_by_text("That was me").click()
    asked.get_by_text("That was someone else").click()
    assert rows(person.send(), "subject", "by") == [(0, "Ann"), (1, "Bo")]


def test_only_a_button_that_says_so_removes_someone_elses_judgement(several, reader):
    bo = reader(eclad.review(several, unexpected=[0], reviewer="Ann"), "Bo")
    for word in ("Undecided", "Expected", "Undecided", "Undecided"):
        bo.judge(0, word)
    assert bo.pending == "" and "unexpected by Ann" in bo.decisions
    bo.card(0).get_by_text("Remove the judgement of Ann").click()
    assert bo.send()["review"] == []


def test_discarding_takes_back_what_was_saved(several, reader):
    before = eclad.review(several, unexpected=[0], reviewer="Ann").review
    ann = reader(several, "Ann")
    ann.judge(0, "Expected")
    ann.merge(2, 1)
    file = ann.save()
    ann.apply()
    ann.note(1, "Unsaved")
    ann.page.click("#discard")
    ann.open(file)
    assert (
        ann.pending.startswith("2 changes")
        and ann.card(0).get_by_label("Expected", exact=True).is_checked()
    )
    ann.page.click("#discard")
    assert ann.pending == "" and "save again" in ann.page.inner_text("#review-message")
    assert ann.card(0).get_by_label("Unexpected").is_checked()
    ann.send()
    assert eclad.open_run(several.path).review.equals(before)


def test_a_merge_hides_no_judgement_and_destroys_none(several, reader):
    ann, bo = reader(several, "Ann"), reader(several, "Bo")
    ann.card(1).get_by_label("Name").fill("square")
    ann.judge(1, "Expected")
    ann.note(1, "A real cause")
    bo.merge(1, 0)
    assert bo.page.locator(".concept").count() == 2
    bo.send(), ann.send()
    ann.page.reload()
    text = ann.card(0).inner_text()
    assert "Marked as expected by Ann (on concept 1, a part)" in text and "A real cause" in text
    assert "It unites concepts" in text and ann.card(0).get_by_label("Undecided").is_checked()

    ann.card(0).get_by_label("Name").fill("both")
    ann.judge(0, "Unexpected")
    ann.note(0, "Not both")
    ann.send()
    ann.page.reload()
    ann.page.get_by_text("Separate concept 1").click()
    assert rows(ann.send(), "subject", "name", "judgement", "note") == [
        (0, "both", "unexpected", "Not both"),
        (1, "square", "expected", "A real cause"),
    ]


def test_a_saved_file_adds_to_another_page_and_a_bad_one_changes_nothing(several, reader, tmp_path):
    ann, bo = reader(several, "Ann"), reader(several, "Bo")
    ann.note(0, "First")
    bo.note(0, "Second")
    bo.open(file := ann.save())
    header = {key: json.loads(file.read_text())[key] for key in ("format", "run")} | {"version": 1}
    before = bo.decisions
    for content, reason in [
        ({"concepts": {"1": {"merged_into": 9}}}, "no concept 9"),
        ({"concepts": {"1": {"note": "x"}, "tag": {"note": "x"}}}, "no concept tag"),
        ({"findings": {"fram": {"note": "x"}}}, "no finding “fram”"),
        ({"concepts": {"1": {"judgement": "fine"}}}, "not “fine”"),
        ({"findings": {"frame:blue": {"note": "x"}}}, "no finding “frame:blue”"),
        ({"images": {"nope.png": {"note": "x"}}}, "no image “nope.png”"),
        ({"concept": {}}, "no key “concept”"),
        ({"version": 2, "entries": [None]}, "it is damaged"),
        ({"run": "0"}, "another run"),
    ]:
        (tmp_path / "bad.json").write_text(json.dumps(header | content))
        bo.open(tmp_path / "bad.json", reason)
        assert (bo.decisions, bo.page.locator(".concept").count()) == (before, 3)
    assert rows(bo.send(), "note") == [("Bo: Second\nAnn: First",)]


def test_an_older_tab_cancels_nothing(several, reader):
    old = reader(several, "Ann")
    new = reader(eclad.review(several, expected=[0], reviewer="Ann"), "Ann", beside=old)
    new.judge(0, "Undecided")
    new.card(1).get_by_label("Name").fill("square")
    old.page.locator("#decisions", has_text="square").wait_for()
    new.page.reload()
    assert new.pending.startswith("2 changes")


@pytest.mark.parametrize("source", ["saved", "in_browser"])
@pytest.mark.slow_after(1)
def test_the_page_takes_what_the_last_release_saved_or_left_unsaved(reader, tmp_path, source):
    then = json.loads((FIXTURES / "review-of-release-2.json").read_text())
    unpack(FIXTURES / "release-2.tar.xz", tmp_path, "eclad")
    zarr.open_group(tmp_path / "eclad.zarr", mode="r+").attrs.update(review=then["stored"])
    qa = reader(eclad.open_run(tmp_path / "eclad.zarr"))
    if source == "saved":
        (tmp_path / "old.json").write_text(json.dumps(then["saved"]))
        qa.open(tmp_path / "old.json")
    else:
        qa.page.evaluate("items => Object.assign(localStorage, items) && null", then["in_browser"])
        qa.page.reload()
    fields = ("about", "subject", "name", "merged_into", "judgement", "by", "note")
    assert list(map(list, rows(qa.send(), *fields))) == then["table_after_saved"]


def random_entries(rng):
    entries = []
    for number in range(14):
        field = rng.choice(["name", "merged_into", "judgement", "judgement", "withdraws"])
        values = {"name": ["a", "b"], "merged_into": range(4), "withdraws": [f"e{number - 1}"]}
        value = rng.choice(
            [*values.get(field, ["expected", "unexpected"]), None][: 4 + (number > 5)]
        )
        earlier = [each.id for each in entries if each.field == field and rng.random() < 0.3]
        parts = tuple(rng.permutation(4)[: rng.integers(3)].tolist())
        said = (
            "concept",
            int(rng.integers(4)),
            str(field),
            np.asarray(value).item(),
            "AB"[number % 2],
        )
        entries.append(Entry(*said, id=f"e{number}", replaces=tuple(earlier), parts=parts))
    return entries


def test_the_page_and_the_store_read_entries_alike(browser):
    scripts = FIXTURES.parents[1] / "eclad_rapids/report/scripts"
    page = browser.new_page()
    page.add_script_tag(content=(scripts / "entries.js").read_text())
    read = """entries => (readEntries(entries), [0, 1, 2, 3].map(n => {
        const topic = ["concept", wholeOf(n)];
        return [wholeOf(n), nameOf(n), judgementOf(topic), isDisputed(topic)];
    }))"""
    seen = set()
    for seed in range(150):
        review = Review(tuple(random_entries(np.random.default_rng(seed))))
        stances = [(review.whole(n), review.stance(n)) for n in range(4)]
        expected = [[whole, x.name, x.judgement, bool(x.disputed_by)] for whole, x in stances]
        assert (
            page.evaluate(read, json.loads(json.dumps([e.as_json() for e in review.entries])))
            == expected
        )
        seen.update((whole != n, *row[1:]) for n, (whole, *row) in enumerate(expected))
    assert len(seen) == 8
