"""The report, in headless Chromium."""

import pytest

import eclad_rapids as eclad
from eclad_rapids import InputError
from tests.helpers import red_detector, tiny_net, write_patches


def test_it_shows_the_ranking_examples_maps_and_settings(red_run, open_page, tmp_path):
    page = open_page(eclad.write_report(red_run, tmp_path / "report.html"))
    assert page.inner_text("#accuracy") == "100%"
    ranked = page.locator("#ranking tbody th").all_inner_texts()
    assert ranked == [f"Concept {number}" for number in red_run.concepts.index]
    first, *others = page.locator("section.concept").all()
    assert "Strong evidence for “red”" in first.inner_text()
    assert "100% of the “red” images and in 0% of the others" in first.inner_text()
    assert first.locator("img").count() == 4
    assert [other.locator("img").count() for other in others] == [8, 8]
    assert all("Little effect" in other.inner_text() for other in others)
    assert page.locator(".maps figure").count() == 12
    assert "bilinear" in page.inner_text("#settings")
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_names_stay_text_and_warnings_come_first(extract, open_page, tmp_path):
    names = ("<img src=x onerror=alert(1)>", '"><script>alert(2)')
    data = write_patches(tmp_path / "odd", 2, names)
    run = extract(red_detector(), data, n_concepts=3, class_map={names[0]: 1, names[1]: 0})
    page = open_page(eclad.write_report(run))
    assert all(name in page.inner_text(".facts") for name in names)
    assert page.locator("script, img[onerror]").count() == 0
    assert "below chance" in page.get_by_role("alert").inner_text()


def test_its_size_is_bounded_and_it_needs_only_the_store(extract, tmp_path):
    data = write_patches(tmp_path / "many", 3, [f"class {k}" for k in range(20)])
    run = extract(tiny_net(20), data, n_concepts=60)
    data.rename(tmp_path / "moved")
    assert 100 < eclad.write_report(run).read_text().count("<img") <= 200 + 2 * 12


def test_only_a_report_is_replaced(red_run, tmp_path):
    path = tmp_path / "index.html"
    path.write_text("mine")
    with pytest.raises(InputError, match="not a report"):
        eclad.write_report(red_run, path)
    assert path.read_text() == "mine"
    eclad.write_report(red_run, path, overwrite=True)
    assert "Concept 0" in eclad.write_report(red_run, path).read_text()
