"""A run's report as a reader uses it, in headless Chromium."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import eclad_rapids as eclad
from benchmarks.page import colour_run
from tests.helpers import SIZE, red_detector, write_patches


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A run of wide images, of which the model sees the middle, with splits and four errors."""
    root = tmp_path_factory.mktemp("mixed")
    data = write_patches(root / "images", 15)
    rows = []
    for index, path in enumerate(sorted(data.rglob("*.png"))):
        wide = Image.new("RGB", (192, 96), "grey")
        wide.paste(Image.open(path).resize((96, 96), Image.Resampling.NEAREST), (48, 0))
        wide.save(path)
        is_red = (path.parent.name == "red") != (index in (0, 1, 2, 20))
        rows.append((path, "red" if is_red else "plain", "test" if index % 3 else "train"))
    pd.DataFrame(rows, columns=["path", "label", "split"]).to_csv(root / "list.csv", index=False)
    options = {"size": SIZE, "crop": 1.0, "n_concepts": 3, "layers": ["1", "2"], "device": "cpu"}
    return eclad.extract(red_detector(), root / "list.csv", out=root / "mixed.zarr", **options)


@pytest.fixture(scope="module")
def mixed_report(mixed):
    return eclad.write_report(mixed)


@pytest.fixture(scope="module")
def red_report(red_run, tmp_path_factory):
    return eclad.write_report(red_run, tmp_path_factory.mktemp("red") / "page.html")


@pytest.fixture(scope="module")
def sticker_report(checked_scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("sticker") / "page.html"
    return eclad.write_report(checked_scenes / "sticker.zarr", out)


def red_patch(run):
    return int(run.concepts["area"].idxmin())


def listed(page):
    while page.locator("#case-list .more").count():
        page.click("#case-list .more")
    return page.locator("#case-list .tile").evaluate_all("tiles => tiles.map(tile => tile.title)")


def card(page, concept):
    return page.locator(f'.concept[data-concept="{concept}"]').first


def pixels_of(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB"), int)


def test_it_shows_the_verdict_then_concepts_by_class_then_cases(red_run, red_report, open_page):
    page = open_page(red_report)
    assert page.locator("#verdict .story img").first.bounding_box()["y"] < 400
    tops = [page.locator(each).bounding_box()["y"] for each in ("#verdict", "#concepts", "#cases")]
    assert tops == sorted(tops)
    red, plain, loose = page.locator("section.class").all()
    assert "Class “red”" in red.inner_text() and "May speak for “red”" in red.inner_text()
    assert "100% of the “red” images and in 0% of the others" in red.inner_text()
    assert red.locator(".tile strong").all_inner_texts() == ["red"] * 4
    assert plain.locator(".tile strong").all_inner_texts() == ["plain"] * 4
    assert loose.inner_text().count("Little effect") == 2
    ranked = page.locator("#ranking tbody th").all_inner_texts()
    assert ranked == [f"Concept {number}" for number in red_run.concepts.index]
    assert page.inner_text("#accuracy") == "100%" and "bilinear" in page.inner_text("#settings")


@pytest.mark.slow
def test_the_filters_give_what_find_gives(mixed, mixed_report, open_page):
    page, top = open_page(mixed_report), red_patch(mixed)
    assert "30 of 30 images. It has all of the wrong answers (4)" in page.inner_text("#census")
    assert listed(page) == mixed.find()["name"].tolist()
    assert all("Wrong" in text for text in page.locator("#case-list .tile").all_inner_texts()[:4])
    steps = [
        ("concept", str(top), {"concept": top}, 15),
        ("label", "red", {"class_": "red"}, 14),
        ("split", "test", {"split": "test"}, 9),
        ("outcome", "wrong", {"wrong": True}, 0),
        ("label", "plain", {"class_": "plain"}, 1),
    ]
    filters = {}
    for name, value, argument, count in steps:
        page.select_option(f"#filters [name={name}]", value)
        filters |= argument
        assert set(listed(page)) == set(mixed.find(**filters)["name"])
        assert page.inner_text("#case-count").startswith(f"{count} case")
    card(page, top).get_by_text("See its cases").click()
    assert len(listed(page)) == 15


def test_the_viewer_by_keyboard(mixed, mixed_report, open_page):
    page, (first, second) = open_page(mixed_report), mixed.find()[:2].to_dict("records")
    page.locator("#case-list .tile").first.focus()
    page.keyboard.press("Enter")
    assert page.inner_text("#viewer-name") == first["name"]
    label, predicted, confidence, *_ = page.locator("#viewer-facts dd").all_inner_texts()
    assert (label, predicted) == (first["class"], first["predicted_name"])
    assert float(confidence.strip(">%")) == pytest.approx(100 * first["confidence"], abs=0.6)

    picture = page.locator("#pane .picture")
    fitted = picture.bounding_box()
    assert fitted["width"] / fitted["height"] == pytest.approx(2, abs=0.01)
    assert fitted["width"] > 900
    page.click("#zoom-in")
    assert picture.bounding_box()["width"] == pytest.approx(1.5 * fitted["width"], rel=0.02)
    left = picture.bounding_box()["x"]
    page.keyboard.press("Shift+ArrowRight")
    assert picture.bounding_box()["x"] == left - 60
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#viewer-name") == second["name"]

    page.keyboard.press("Escape")
    assert not page.is_visible("#viewer")
    assert page.evaluate("document.activeElement.title") == first["name"]


def test_back_closes_the_viewer_and_only_then_leaves(mixed_report, open_page):
    page = open_page(mixed_report)
    for close in (page.go_back, page.locator("#close-viewer").click):
        page.locator("#case-list .tile").first.click()
        close()
        page.locator("#viewer").wait_for(state="hidden")
        page.locator("#case-list").hover()
        assert (page.url, page.evaluate("history.state")) == (mixed_report.as_uri(), None)
    page.go_back()
    assert page.url == "about:blank"


def test_an_outline_lies_on_its_concept_and_can_be_switched_off(mixed, mixed_report, open_page):
    page = open_page(mixed_report)
    card(page, red_patch(mixed)).locator(".tile").first.click()
    assert "only the part inside the dashed line" in page.inner_text("#viewer-remark")
    picture = page.locator("#pane .picture")
    outlined, origin = pixels_of(picture), picture.bounding_box()
    line = page.locator("#pane .outline").evaluate("path => path.getBoundingClientRect().toJSON()")
    assert page.inner_text("#pane") == ""  # A label would look like a tag in the image.
    page.keyboard.press("o")
    plain = pixels_of(picture)
    y, x = np.nonzero(plain[..., 0] - plain[..., 1] > 100)
    drawn = [line["top"] - origin["y"], line["bottom"] - origin["y"]]
    drawn += [line["left"] - origin["x"], line["right"] - origin["x"]]
    np.testing.assert_allclose(drawn, [y.min(), y.max(), x.min(), x.max()], atol=20)
    assert 0 < (outlined != plain).any(axis=2).mean() < 0.05  # Nothing is dimmed.


def test_the_evidence_map_and_the_original_beside_it(sticker_report, open_page):
    page = open_page(sticker_report)
    page.locator(".concept .tile").first.click()
    page.uncheck("#show-outlines")
    plain = pixels_of(page.locator("#pane .picture"))
    page.check("#show-evidence")
    change = np.abs(pixels_of(page.locator("#pane .picture")) - plain).sum(axis=2)
    is_sticker = plain[..., 2] - plain[..., 1] > 80
    assert change[is_sticker].mean() > 10 * change[~is_sticker].mean()
    page.check("#show-original")
    assert page.locator("#viewer .picture:visible").count() == 2
    assert page.locator("#original-pane .overlay").count() == 0

    page.click("#close-viewer")
    page.locator("#verdict .enlarge").nth(2).click()
    assert page.inner_text("#viewer-name") == "With it taken out Says “sound”"


def test_it_fits_a_phone_and_prints_its_decisions(sticker_report, open_page):
    page = open_page(sticker_report)
    page.set_viewport_size({"width": 360, "height": 700})
    page.locator(".concept").first.get_by_label("Name").fill("a long name " * 6)
    page.locator(".concept").first.get_by_label("Unexpected").check()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.locator("#case-list .tile").first.click()
    for part in ("#pane .picture", "#next", "#close-viewer"):
        box = page.locator(part).bounding_box()
        assert box["x"] + box["width"] <= 360 and box["y"] + box["height"] <= 700

    page.click("#close-viewer")
    page.get_by_label("Find a class").fill("flaw")
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    text = page.inner_text("body")
    assert "Marked as unexpected" in text and "Zooming in by a tenth" in text
    assert "Only what matches “flaw” is shown" in text
    assert "Undecided" not in text and "Save review" not in text


def test_class_names_stay_text_and_warnings_come_first(extract, open_page, tmp_path):
    names = ("<img src=x onerror=alert(1)>", '"><script>alert(2)')
    data = write_patches(tmp_path / "odd", 2, names)
    run = extract(red_detector(), data, n_concepts=3, class_map={names[0]: 1, names[1]: 0})
    page = open_page(eclad.write_report(run))
    for part in (".facts", "#class-list", "#case-list"):
        assert all(name in page.inner_text(part) for name in names)
    assert page.locator("script").count() == 2 and page.locator("[onerror]").count() == 0
    assert "below chance" in page.locator("#verdict").get_by_role("alert").inner_text()


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_search_shows_a_class_with_its_own_examples(n_classes, open_page, tmp_path):
    report = eclad.write_report(colour_run(tmp_path, 3 * n_classes, n_classes))
    assert report.stat().st_size < 15_000_000
    page, name = open_page(report), f"colour {n_classes - 2:03d}"
    assert name not in page.locator("#class-list h3").all_inner_texts()
    page.get_by_label("Find a class").fill(name.upper())
    (section,) = page.locator("#class-list .class").all()
    assert f"for “{name}”" in section.inner_text()
    assert section.locator(".tile").first.get_attribute("title").startswith(f"{name}/")
    assert section.locator(".tile").first.locator(".outline").count() == 1
