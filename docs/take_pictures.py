"""Take the manual's pictures of reports, which are all of synthetic data.

This needs chromium. Run the commands in tutorial.md first, and then these:

    eclad review stores/demo/tagged.zarr --undo
    eclad extract stores/demo/data/train --weights stores/demo/weights.safetensors \
        --method evidence --out stores/demo/evidence.zarr
"""

import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

DOCS, STORES = Path(__file__).parent, Path("stores")
_WIDTH, _MARGIN = 1100, 8
# For each picture: the report, and the first and the last element that it shows.
_PICTURES = {
    "concept.png": ("demo/demo.html", ".concept", ".concept"),
    "evidence.png": ("demo/evidence.html", ".concept", ".concept"),
    "report.png": ("demo/tagged.html", "nav", "#first-screen"),
    "repair.png": ("demo/fixed-repair.html", "#first-screen", "#first-screen"),
    "compare.png": ("demo/compared/comparison.html", "#first-screen", "#first-screen"),
}


def _save(screenshot: bytes, name: str) -> None:
    picture = Image.open(io.BytesIO(screenshot))
    picture.quantize(method=Image.Quantize.FASTOCTREE).save(DOCS / name, optimize=True)


def main() -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": _WIDTH, "height": 800})
        for name, (report, first, last) in _PICTURES.items():
            page.goto((STORES / report).resolve().as_uri())
            if name == "evidence.png":
                page.locator(".concept summary").first.click()
                page.evaluate("scrollTo(0, 0)")
            top, bottom = (page.locator(each).first.bounding_box() for each in (first, last))
            start, end = max(0, top["y"] - _MARGIN), bottom["y"] + bottom["height"] + _MARGIN
            clip = {"x": 0, "y": start, "width": _WIDTH, "height": end - start}
            _save(page.screenshot(clip=clip, full_page=True), name)
        page.goto((STORES / "demo/evidence.html").resolve().as_uri())
        page.set_viewport_size({"width": _WIDTH, "height": 510})
        page.locator(".concept .tile").first.click()
        page.keyboard.type("eb")
        _save(page.screenshot(), "viewer.png")
        browser.close()


if __name__ == "__main__":
    main()
