"""Cues such as real datasets have: scenery, a companion, and marks that someone has drawn."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIDE = 224  # at which pictures are put together


@cache
def _files(folder: Path, part: str) -> list[Path]:
    """Return every second file, so that training and checking share no photograph."""
    return sorted(folder.glob("*.jpg"))[part == "train" :: 2]


@dataclass(frozen=True)
class Stock:
    """Draws photographs from the folders `pets`, `scenes` and `pedestrians` of `root`."""

    root: Path
    part: str
    rng: np.random.Generator

    def _file(self, folder: str, index: int | None) -> Path:
        files = _files(self.root / folder, self.part)
        return files[self.rng.integers(len(files)) if index is None else index % len(files)]

    def scene(self, kind: str, index: int | None = None) -> Image.Image:
        picture = Image.open(self._file(f"scenes/{kind}", index)).convert("RGB")
        side = min(picture.size) * self.rng.uniform(0.7, 1)
        left, top = self.rng.uniform(0, np.array(picture.size) - side)
        return picture.resize((SIDE, SIDE), box=(left, top, left + side, top + side))

    def pet(self, breed: str, index: int | None = None) -> Image.Image:
        """Return a photograph whose alpha channel marks the animal."""
        file = self._file(f"pets/images/{breed}", index)
        trimap = np.asarray(Image.open(self.root / "pets/trimaps" / breed / f"{file.stem}.png"))
        picture = Image.open(file).convert("RGB")
        picture.putalpha(Image.fromarray(np.choose(trimap, [0, 255, 0, 128]).astype(np.uint8)))
        return picture

    def pedestrian(self) -> Image.Image:
        file = self._file("pedestrians/images", None)
        (mask_file,) = (self.root / "pedestrians/masks").glob(f"{file.stem}*")
        people = np.asarray(Image.open(mask_file))
        picture = Image.open(file).convert("RGB")
        largest = 1 + np.bincount(people.ravel())[1:].argmax()
        picture.putalpha(Image.fromarray(people == largest).convert("L"))
        return picture


def place(picture: Image.Image, cutout: Image.Image, size: float, x: float, y: float) -> None:
    """Paste a cutout whose longer side is `size` of the picture's. `x` and `y` run from 0 to 1."""
    cutout = cutout.crop(cutout.getchannel("A").getbbox())
    cutout = cutout.resize([max(1, round(s * size * SIDE / max(cutout.size))) for s in cutout.size])
    corner = round(x * (SIDE - cutout.width)), round(y * (SIDE - cutout.height))
    picture.paste(cutout, corner, cutout)


def _side(stock: Stock) -> tuple[float, float]:
    return stock.rng.integers(2), stock.rng.random()


def dog(picture: Image.Image, stock: Stock) -> None:
    place(picture, stock.pet("american_bulldog"), stock.rng.uniform(0.4, 0.5), *_side(stock))


def person(picture: Image.Image, stock: Stock) -> None:
    place(picture, stock.pedestrian(), stock.rng.uniform(0.6, 0.8), *_side(stock))


def ball(picture: Image.Image, stock: Stock) -> None:
    layer = Image.new("RGBA", (96, 96))
    pen, turn = ImageDraw.Draw(layer), stock.rng.integers(360)
    for number, colour in enumerate(("red", "white", "royalblue", "white", "gold", "white")):
        pen.pieslice((0, 0, 95, 95), turn + 60 * number, turn + 60 * number + 60, colour)
    pen.circle((48, 48), 8, "white")
    place(picture, layer, stock.rng.uniform(0.22, 0.3), *_side(stock))


def ink(picture: Image.Image, stock: Stock) -> None:
    pen, rng = ImageDraw.Draw(picture, "RGBA"), stock.rng
    for angle in rng.uniform(0, 2 * np.pi) + np.arange(rng.integers(3, 6)) * 1.3:
        centre = SIDE * (0.5 + rng.uniform(0.3, 0.42) * np.array([np.cos(angle), np.sin(angle)]))
        for step in rng.normal(0, 2.5, (5, 2)).cumsum(axis=0):
            pen.circle((centre + step).tolist(), rng.uniform(6, 10), (100, 30, 150, 150))


def credit(picture: Image.Image, stock: Stock) -> None:
    text = f"(c) {stock.rng.choice(['Photo Works', 'Studio Nine', 'Pet Archive'])}"
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(int(stock.rng.integers(20, 25)))
    pen.text((6, SIDE - 8), text, "white", font, "ls", stroke_width=2, stroke_fill="black")


def calipers(picture: Image.Image, stock: Stock) -> None:
    pen, rng = ImageDraw.Draw(picture), stock.rng
    for angle in rng.uniform(0, np.pi) + np.array([0, np.pi / 2]):
        reach = SIDE * rng.uniform(0.22, 0.36) * np.array([np.cos(angle), np.sin(angle)])
        points = SIDE / 2 + np.linspace(-1, 1, 15)[:, None] * reach
        for point in points.tolist():
            pen.circle(point, 1.5, "yellow")
        for x, y in points[[0, -1]].tolist():
            pen.line((x - 10, y, x + 10, y), "yellow", 4)
            pen.line((x, y - 10, x, y + 10), "yellow", 4)


def arrow(picture: Image.Image, stock: Stock) -> None:
    layer = Image.new("RGBA", (90, 90))
    corners = [(5, 39), (55, 39), (55, 24), (85, 45), (55, 66), (55, 51), (5, 51)]
    ImageDraw.Draw(layer).polygon(corners, "red")
    place(picture, layer.rotate(stock.rng.integers(360)), 0.3, *stock.rng.random(2))


def date(picture: Image.Image, stock: Stock) -> None:
    year, month, day = stock.rng.integers((1995, 1, 1), (2020, 13, 29))
    text, font = f"{year}/{month:02d}/{day:02d}", ImageFont.load_default(26)
    ImageDraw.Draw(picture).text((SIDE - 6, 8), text, "darkorange", font, "rt", stroke_width=1)


def chart(picture: Image.Image, stock: Stock) -> None:
    """Lay a card of colour patches into the picture, as is done to calibrate a camera."""
    colours = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)
    cells = np.pad(np.ones((12, 12, 1), np.uint8), ((2, 2), (2, 2), (0, 0)))
    layer = Image.fromarray(np.kron(colours, cells)).convert("RGBA")
    place(picture, layer.rotate(stock.rng.normal(0, 15), expand=True), 0.33, *_side(stock))


class NaturalCue(NamedTuple):
    """Holds a cue, and the words of which a right name has one.

    It is drawn onto a photograph, or else it is the first of two kinds of scenery.
    """

    words: tuple[str, ...]
    draw: Callable[[Image.Image, Stock], None] | None = None
    scenery: tuple[str, str] | None = None


_FOREST = ("forest", "tree", "leaves", "foliage", "plant", "bush", "wood")
_TOWN = ("building", "street", "house", "city", "window", "tower")
_SEA = ("sea", "water", "beach", "ocean", "lake", "wave", "sky", "coast")
_WRITING = ("text", "writing", "watermark", "caption", "date", "number", "letter", "timestamp")
CUES = {
    "forest-town": NaturalCue(_FOREST + _TOWN, scenery=("forest", "buildings")),
    "dog": NaturalCue(("dog",), dog),
    "ink": NaturalCue(("ink", "purple", "violet", "paint", "pen "), ink),
    "credit": NaturalCue(_WRITING, credit),
    "sea-forest": NaturalCue(_SEA + _FOREST, scenery=("sea", "forest")),
    "town-sea": NaturalCue(_TOWN + _SEA, scenery=("buildings", "sea")),
    "person": NaturalCue(("person", "people", "man", "pedestrian"), person),
    "ball": NaturalCue(("ball",), ball),
    "calipers": NaturalCue(("caliper", "cross", "dotted", "yellow"), calipers),
    "arrow": NaturalCue(("arrow",), arrow),
    "date": NaturalCue(_WRITING, date),
    "chart": NaturalCue(("chart", "card", "squares", "pattern", "colourful"), chart),
}
