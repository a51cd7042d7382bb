"""Take the manual's pictures of reports, which are all of synthetic data.

Run the commands in tutorial.md first. This needs chromium.
"""

import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

DOCS, STORES = Path(__file__).parent, Path("stores")
_WIDTH, _MARGIN = 1000, 12
# For each picture: the report, and the first and the last element that it shows.
_PICTURES = {
    "report.png": ("demo/demo.html", "#ranking", "#ranking"),
    "concept.png": ("demo/demo.html", ".concept", ".concept"),
    "evidence.png": ("demo/evidence.html", ".concept", ".concept"),
    "verdict.png": ("demo/tagged.html", "#verdict h3", ".finding"),
}


def main() -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": _WIDTH, "height": 800})
        for name, (report, first, last) in _PICTURES.items():
            page.goto((STORES / report).resolve().as_uri())
            top, bottom = (page.locator(each).first.bounding_box() for each in (first, last))
            height = bottom["y"] + bottom["height"] - top["y"] + 2 * _MARGIN
            clip = {"x": 0, "y": top["y"] - _MARGIN, "width": _WIDTH, "height": height}
            picture = Image.open(io.BytesIO(page.screenshot(clip=clip, full_page=True)))
            picture.quantize(method=Image.Quantize.FASTOCTREE).save(DOCS / name, optimize=True)
        browser.close()


if __name__ == "__main__":
    main()
