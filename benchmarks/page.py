"""Measure the report of a large run: its size, and the time to write it and to open it.

The images hold a badge in one of 1,000 colours, and the model is built to read that colour.
This needs chromium.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from playwright.sync_api import sync_playwright
from torch import nn

import eclad_rapids as eclad

_LEVELS = np.arange(70, 251, 20)  # of each channel, so there are 10 × 10 × 10 colours
_MISLABELLED = 0.05
_SMALL_RUN = 1000
_REPEATS = 5


class ColourReader(nn.Module):
    """Tells which of the 1,000 colours an image holds, from pixels between 0 and 1."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("levels", torch.tensor(_LEVELS / 255).float()[:, None, None])
        self.seen, self.pooled = nn.Identity(), nn.AvgPool2d(2)
        self.gain = nn.Parameter(torch.tensor(120.0))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        nearness = (-(((x[:, :, None] - self.levels) * 30) ** 2)).exp().flatten(1, 2)
        red, green, blue = self.pooled(self.seen(nearness)).mean((2, 3)).split(len(_LEVELS), 1)
        sums = red[:, :, None, None] + green[:, None, :, None] + blue[:, None, None, :]
        return self.gain * sums.flatten(1)


def write_images(root: Path, n_images: int, n_classes: int) -> Path:
    """Draw a picture for each class, and list it again and again, at times under another class."""
    rng = np.random.default_rng(0)
    (root / "originals").mkdir(parents=True)
    for k in range(n_classes):
        pixels = rng.integers(45, size=(360, 480, 3), dtype=np.uint8)
        top, left = rng.integers(240), rng.integers(320)
        colour = _LEVELS[np.array(np.unravel_index(k, (len(_LEVELS),) * 3))]
        pixels[top : top + 120, left : left + 160] = colour
        Image.fromarray(pixels).save(root / "originals" / f"{k}.jpg", quality=90)
        (root / "images" / f"colour {k:03d}").mkdir(parents=True)
    for index in range(n_images):
        label = index % n_classes
        shown = rng.integers(n_classes) if rng.random() < _MISLABELLED else label
        link = root / "images" / f"colour {label:03d}" / f"{index:07d}.jpg"
        os.link(root / "originals" / f"{shown}.jpg", link)
    return root / "images"


def colour_run(root: Path, n_images: int, n_classes: int = 1000) -> eclad.Run:
    return eclad.extract(
        ColourReader(),
        write_images(root, n_images, n_classes),
        out=root / "run.zarr",
        method="evidence",
        test_concepts=False,
        layers=["seen", "pooled"],
        class_map={f"colour {k:03d}": k for k in range(n_classes)},
        size=32,
        mean=0,
        std=1,
        device="cpu",
        workers=0,
    )


def seconds_to_open(report: Path) -> float:
    """Return the median time until a new browser has loaded the page and decoded its pictures."""
    times = []
    with sync_playwright() as playwright:
        for _ in range(_REPEATS):
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page()
            start = time.perf_counter()
            page.goto(report.as_uri())
            page.wait_for_selector("#case-list .tile")
            page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
            times.append(time.perf_counter() - start)
            browser.close()
    return statistics.median(times)


def measure(run: eclad.Run) -> dict[str, float]:
    start = time.perf_counter()
    report = eclad.write_report(run)
    return {
        "seconds to write": time.perf_counter() - start,
        "MB": report.stat().st_size / 1e6,
        "seconds to open": seconds_to_open(report),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    results = []
    for n_images in (_SMALL_RUN, parser.parse_args().images):
        with tempfile.TemporaryDirectory() as scratch:
            results.append(measure(colour_run(Path(scratch), n_images)))
        print(f"{n_images:,} images:", ", ".join(f"{v:.2f} {k}" for k, v in results[-1].items()))
    small, large = (result["seconds to open"] for result in results)
    print(f"The large run's page takes {large / small:.2f} times as long to open.")


if __name__ == "__main__":
    main()
