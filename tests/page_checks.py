"""What must hold for every page: it fits, names things once, and says only what is so."""

import base64
import re
import shlex
from collections import Counter
from contextlib import chdir
from pathlib import Path
from urllib.parse import unquote, urlparse

from tests.helpers import eclad_cli

A4_WIDTH = 718  # in CSS pixels, within margins of 1 cm
VIEWS = {"phone": (390, "screen"), "desktop": (1280, "screen"), "print": (A4_WIDTH, "print")}
JARGON = r"(?i)\b(sham|halo|importance|log-odds|interval)\b|`"
NONSENSE = (
    r"`|\b0 of 0\b|between (\S+) and \1[^\d%]|\(from \S+ to \S+\)|\b(nan|None|undefined)\b(?! of)"
)

_LAYOUT_FAULTS = Path(__file__).with_name("layout_faults.js").read_text()


def layout_faults(page):
    """List what is cut off or overlaps in any view, both as the page opens and all unfolded."""
    faults = []
    for is_unfolded in (False, True):
        page.evaluate(
            "is => document.querySelectorAll('details').forEach(d => d.open = is)", is_unfolded
        )
        for view, (width, media) in VIEWS.items():
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(media=media)
            page.evaluate("scrollTo(0, 0)")  # The menu is meant to cover what scrolls under it.
            faults += [f"{view}: {fault}" for fault in page.evaluate(_LAYOUT_FAULTS)]
    page.emulate_media(media="screen")
    return faults


def repeated_labels(page):
    groups = [
        page.eval_on_selector_all("[id]", "all => all.map(each => each.id)"),
        page.locator(".cause h3").all_text_contents(),
        page.locator("h2").all_text_contents(),
        *(
            each.locator("thead th").all_text_contents()
            for each in page.locator("table").all()[:40]
        ),
    ]
    for named in ("#causes", "#classes", "#unedited", "#accuracy", "#ranking", ".edited"):
        groups += [
            each.locator("tbody th").all_text_contents() for each in page.locator(named).all()
        ]
    return [label for labels in groups for label, count in Counter(labels).items() if count > 1]


def dead_links(page):
    addresses = page.eval_on_selector_all("a[href]", "all => [...new Set(all.map(a => a.href))]")
    ids = {"", *page.eval_on_selector_all("[id]", "all => all.map(each => each.id)")}
    parts = map(urlparse, addresses)
    return [x for x in parts if not Path(unquote(x.path)).is_file() or x.fragment not in ids]


def numbers_in(sentence):
    return re.findall(r"\d[\d,.]*", re.sub(r"“[^”]*”", "", sentence))


def assert_sound(page):
    """Check all that needs no model. This leaves the page unfolded."""
    page.set_viewport_size({"width": 1280, "height": 800})
    assert not re.findall(JARGON, page.inner_text("#first-screen"))
    for question in page.locator("#first-screen .question, #first-screen .sentence").all():
        assert question.bounding_box()["y"] < 780, question.inner_text()
    page.set_viewport_size({"width": 390, "height": 800})
    for sentence in page.locator("#first-screen .sentence").all()[:1]:
        assert sentence.bounding_box()["y"] < 700
    assert all(len(numbers_in(each)) <= 2 for each in page.locator(".sentence").all_text_contents())
    assert layout_faults(page) == []
    assert not re.search(NONSENSE, page.inner_text("main"))
    assert (repeated_labels(page), dead_links(page)) == ([], [])


def run_commands(page, **blanks):
    """Run each command of a page as it stands, in the page's folder, and return their verbs."""
    texts = dict.fromkeys(filter(None, page.locator(".command").all_text_contents()))
    commands = [[blanks.get(word, word) for word in shlex.split(text)] for text in texts]
    with chdir(Path(unquote(urlparse(page.url).path)).parent):
        # A review may take away what a repair would remove, so it comes last.
        for program, *words in sorted(commands, key=lambda words: words[1] == "review"):
            result = eclad_cli(*words)
            is_done = result.exit_code == 0 or (words[0], result.exit_code) == ("repair", 1)
            assert program == "eclad" and is_done, (words, result.stderr)
    return {words[1] for words in commands}


def pictured_pair(card, folder):
    """Save the last two pictures of a card, and return each file with the answers below it."""
    found = []
    for place, figure in enumerate(card.locator(".story figure:has(strong)").all()):
        file = folder / f"{place}.jpg"
        file.write_bytes(base64.b64decode(figure.locator("img").get_attribute("src").split(",")[1]))
        found.append((file, figure.locator("strong").all_text_contents()))
    return found
