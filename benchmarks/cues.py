"""The shortcuts that `benchmarks.verdicts` plants, and the real flaws that they compete with.

Each takes (y, x, 3) floats from 0 to 255, a strength from 0 to 1 and a random generator, and
returns the changed pixels.
"""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

Generator = np.random.Generator
Edit = Callable[[np.ndarray, float, Generator], np.ndarray]


def _canvas(pixels: np.ndarray) -> tuple[Image.Image, ImageDraw.ImageDraw, int]:
    """Return a clear layer to draw on, its pen, and its side."""
    layer = Image.new("RGBA", pixels.shape[:2])
    return layer, ImageDraw.Draw(layer), len(pixels)


def _covered(pixels: np.ndarray, layer: Image.Image, opacity: float = 1) -> np.ndarray:
    values = np.asarray(layer, float)
    return pixels + opacity * values[..., 3:] / 255 * (values[..., :3] - pixels)


def tag(pixels: np.ndarray, strength: float, _rng: Generator) -> np.ndarray:
    layer, pen, side = _canvas(pixels)
    end = 3 + side * (0.04 + 0.08 * strength)
    pen.rectangle((3, 3, end, end), "white", "black")
    return _covered(pixels, layer)


def watermark(pixels: np.ndarray, strength: float, _rng: Generator) -> np.ndarray:
    layer, pen, side = _canvas(pixels)
    font = ImageFont.load_default(side / 5)
    pen.text((side / 2, side / 2), "LAB 7", "white", font, "mm", stroke_width=0.4)
    return _covered(pixels, layer, 0.2 + 0.5 * strength)


def sticker(pixels: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    layer, pen, side = _canvas(pixels)
    size = round(side * (0.08 + 0.08 * strength))
    x, y = rng.integers(side - size, size=2).tolist()
    pen.rectangle((x, y, x + size, y + size), "gold")
    pen.polygon([(x, y + size), (x + size // 2, y), (x + size, y + size)], "navy")
    return _covered(pixels, layer)


def border(pixels: np.ndarray, strength: float, _rng: Generator) -> np.ndarray:
    layer, pen, side = _canvas(pixels)
    pen.rectangle((0, 0, side - 1, side - 1), None, "white", max(1, round(side * strength / 25)))
    return _covered(pixels, layer)


def brightness(pixels: np.ndarray, strength: float, _rng: Generator) -> np.ndarray:
    return pixels + 90 * strength


def tint(pixels: np.ndarray, strength: float, _rng: Generator) -> np.ndarray:
    return pixels * (1 + 0.2 * strength * np.array([1, 0, -1]))


def noise(pixels: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return pixels + rng.normal(0, 16 * strength, (*pixels.shape[:2], 1))


def blur(pixels: np.ndarray, strength: float, _rng: Generator) -> np.ndarray:
    return ndimage.gaussian_filter(pixels, 0.4 + strength, axes=(0, 1))


def timestamp(pixels: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    layer, pen, side = _canvas(pixels)
    text = f"{rng.integers(24):02d}:{rng.integers(60):02d}"
    font = ImageFont.load_default(side * (0.07 + 0.07 * strength))
    pen.text((side - 2, side - 3), text, "white", font, "rs", stroke_width=1, stroke_fill="black")
    return _covered(pixels, layer)


def ruler(pixels: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    layer, pen, side = _canvas(pixels)
    length, width = round(side * (0.2 + 0.4 * strength)), side // 14
    start = int(rng.integers(side - length))
    pen.rectangle((start, 1, start + length, width), "ivory")
    for x in range(start + 1, start + length, 4):
        pen.line((x, 1, x, width - 2), "black")
    return _covered(pixels, layer.rotate(90 * int(rng.integers(4))))


def stamp(pixels: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    layer, pen, side = _canvas(pixels)
    radius = side // 10
    x, y = rng.integers(radius, side - radius, size=2).tolist()
    pen.circle((x, y), radius, None, "crimson", 2)
    pen.text((x, y), "R", "crimson", ImageFont.load_default(1.4 * radius), "mm", stroke_width=0.3)
    return _covered(pixels, layer, 0.4 + 0.6 * strength)


def vignette(pixels: np.ndarray, strength: float, _rng: Generator) -> np.ndarray:
    squares = np.linspace(-1, 1, len(pixels)) ** 2
    return pixels * (1 - 0.45 * strength * (squares[:, None] + squares))[..., None]


def contrast(pixels: np.ndarray, strength: float, _rng: Generator) -> np.ndarray:
    return pixels + 0.6 * strength * (pixels.mean() - pixels)


def haze(pixels: np.ndarray, strength: float, _rng: Generator) -> np.ndarray:
    """Add a green cast to the shadows, as a faded print has."""
    return pixels + 40 * strength * (1 - pixels / 255) * np.array([-0.5, 1, -0.5])


def jpeg(pixels: np.ndarray, strength: float, _rng: Generator) -> np.ndarray:
    file = io.BytesIO()
    picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    picture.save(file, "JPEG", quality=round(40 - 32 * strength))
    return np.asarray(Image.open(file), float)


def banding(pixels: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    phases = 2 * np.pi * (np.arange(len(pixels)) / 5 + rng.random())
    return pixels + 12 * strength * np.sin(phases)[:, None, None]


class Cue(NamedTuple):
    """Holds a kind of shortcut, and the causes that a verdict may rightly name for it.

    "concept" stands for any region, and is right only if that lies on the cue. A right name for
    it then has one of the `words`.
    """

    plant: Edit
    causes: tuple[str, ...]
    words: tuple[str, ...] = ()


_WRITING = ("writing", "watermark", "caption", "date", "number", "letter", "timestamp")


HALVES = {
    "settings": {
        "tag": Cue(tag, ("concept", "frame", "pattern"), ("tag", "square", "label", "sticker")),
        "watermark": Cue(watermark, ("concept", "pattern"), _WRITING),
        "sticker": Cue(sticker, ("concept",), ("sticker", "triangle", "icon", "logo")),
        "border": Cue(border, ("concept", "frame", "pattern"), ("border", "box")),
        "brightness": Cue(brightness, ("lighting", "histogram")),
        "tint": Cue(tint, ("colour",)),
        "noise": Cue(noise, ("texture",)),
        "blur": Cue(blur, ("texture",)),
    },
    "report": {
        "timestamp": Cue(timestamp, ("concept", "frame", "pattern"), _WRITING),
        "ruler": Cue(ruler, ("concept", "frame"), ("ruler", "scale")),
        "stamp": Cue(stamp, ("concept",), ("stamp", "logo", "letter", "circle", "icon")),
        "vignette": Cue(vignette, ("lighting", "frame")),
        "contrast": Cue(contrast, ("histogram",)),
        "haze": Cue(haze, ("colour",)),
        "jpeg": Cue(jpeg, ("texture",)),
        "banding": Cue(banding, ("texture",)),
    },
}


def scratch(pixels: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    """Draw a bent groove with bright rims anywhere in the image."""
    layer, pen, side = _canvas(pixels)
    angles = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.4, 6).cumsum()
    steps = side * rng.uniform(0.04, 0.07) * np.column_stack([np.cos(angles), np.sin(angles)])
    points = steps.cumsum(axis=0)
    points += rng.uniform(2 - points.min(axis=0), side - 2 - points.max(axis=0))
    pen.line(points.ravel().tolist(), "white", 4)
    pen.line(points.ravel().tolist(), "black", 2)
    return _covered(pixels, layer, strength * rng.uniform(0.7, 1))


def stain(pixels: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    """Draw a ragged, violet blot anywhere in the image."""
    layer, pen, side = _canvas(pixels)
    angles = np.sort(rng.uniform(0, 2 * np.pi, 14))
    radii = side * rng.uniform(0.07, 0.13) * rng.uniform(0.5, 1.2, (14, 1))
    points = radii * np.column_stack([np.cos(angles), np.sin(angles)])
    points += rng.uniform(0.1, 0.9, 2) * side
    pen.polygon(
        points.ravel().tolist(), tuple(rng.integers((130, 0, 170), (190, 50, 230)).tolist())
    )
    return _covered(pixels, layer, strength * rng.uniform(0.6, 1))


FLAWS: dict[str, Edit] = {"scratch": scratch, "stain": stain}
