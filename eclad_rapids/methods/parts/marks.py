"""Drawing marks such as people and scanners burn into images, for a finder to learn from.

What a real cause can look like is drawn too, so that the finder learns to pass that over.
"""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

Pen = ImageDraw.ImageDraw
Generator = np.random.Generator
_BOTH_WAYS = np.array([[-1], [1]])
_CHARACTERS = list(string.ascii_letters + 3 * string.digits + "  .:/-")
_WORDS = ("LEFT", "R", "AP", "Gain", "depth", "Camera", "Sample", "lot", "images", "mm", "Scan")


def _line(pen: Pen, points: np.ndarray, colour: str, width: int) -> None:
    pen.line(points.ravel().tolist(), colour, width, joint="curve")


def _reach(rng: Generator, shortest: float, longest: float) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.6 else np.pi / 2 * rng.integers(4)
    return rng.uniform(shortest, longest) * np.array([np.cos(angle), np.sin(angle)])


def _text(pen: Pen, at: np.ndarray, colour: str, rng: Generator) -> None:
    text = "".join(rng.choice(_CHARACTERS, rng.integers(3, 15)))
    text = text if rng.random() < 0.5 else " ".join(rng.choice(_WORDS, rng.integers(1, 4)))
    font, rim = ImageFont.load_default(rng.uniform(8, 26)), int(rng.choice([0, 0, 1, 2]))
    rim_colour = str(rng.choice([colour, "black"]))
    pen.text(tuple(at), text, colour, font, "mm", stroke_width=rim, stroke_fill=rim_colour)


def _calipers(pen: Pen, at: np.ndarray, colour: str, rng: Generator) -> None:
    ends, arm = at + _BOTH_WAYS * _reach(rng, 12, 50), _reach(rng, 4, 10)
    width = int(rng.integers(1, 4))
    for end in ends:
        for stroke in (arm, arm[::-1] * (1, -1)):
            _line(pen, end + _BOTH_WAYS * stroke, colour, width)
    for point in np.linspace(ends[0], ends[1], 12 * rng.integers(2)):
        pen.circle(point.tolist(), 0.5 + width / 3, colour)


def _arrow(pen: Pen, at: np.ndarray, colour: str, rng: Generator) -> None:
    shaft = _reach(rng, 20, 55)
    _line(pen, np.array([at + 0.3 * shaft, at + shaft]), colour, int(rng.integers(2, 8)))
    wings = at + 0.4 * shaft + 0.22 * _BOTH_WAYS * (shaft[::-1] * (1, -1))
    pen.polygon([*at, *wings.ravel()], colour)


def _ruler(pen: Pen, at: np.ndarray, colour: str, rng: Generator) -> None:
    ends = at + _BOTH_WAYS * (half := _reach(rng, 25, 70))
    tick = half[::-1] * (1, -1) / np.linalg.norm(half) * rng.uniform(4, 9)
    _line(pen, ends, colour, int(rng.integers(1, 3)))
    for number, point in enumerate(np.linspace(ends[0], ends[1], rng.integers(8, 22))):
        _line(pen, point + [[0], [1 + 0.6 * (number % 5 == 0)]] * tick, colour, 1)


def _box(pen: Pen, at: np.ndarray, colour: str, rng: Generator) -> None:
    corners = at + _BOTH_WAYS * rng.uniform(8, 35, 2)
    pen.rectangle(corners.ravel().tolist(), None, colour, int(rng.integers(1, 4)))


def _pen_marks(pen: Pen, at: np.ndarray, _colour: str, rng: Generator) -> None:
    colour, width = f"hsl({rng.integers(100, 300)}, 70%, 38%)", int(rng.integers(4, 14))
    for start in at + rng.normal(0, 20, (rng.integers(1, 4), 2)):
        angles = rng.uniform(0, 7) + np.linspace(0, rng.uniform(0, 3), 16)
        steps = rng.choice([0.3, 2.5]) * np.column_stack([np.cos(angles), np.sin(angles)])
        for point in start + steps.cumsum(axis=0):
            pen.circle(point.tolist(), width / 2, colour)


def _flaws(side: int, rng: Generator) -> Image.Image:
    """Draw a soft spot and a crooked line."""
    grey = int(rng.choice([0, 20, 50, 235]))
    layer = Image.new("RGBA", (side, side), (grey, grey, grey, 0))
    pen, colour = ImageDraw.Draw(layer), (grey, grey, grey)
    pen.circle(rng.uniform(0, side, 2).tolist(), rng.uniform(3, 14), colour)
    layer = layer.filter(ImageFilter.GaussianBlur(rng.uniform(1, 3)))
    steps = _reach(rng, 3, 7) + rng.normal(0, 2.5, (14, 2))
    points = rng.uniform(0, side, 2) + steps.cumsum(axis=0)
    ImageDraw.Draw(layer).line(points.ravel().tolist(), colour, int(rng.integers(1, 5)))
    return layer.filter(ImageFilter.GaussianBlur(0.7))


KINDS = {
    "writing": _text,
    "measurement calipers": _calipers,
    "an arrow": _arrow,
    "a ruler": _ruler,
    "a drawn box": _box,
    "pen marks": _pen_marks,
}
_LOTS = (0, 0, 0, 1, 1, 2, 3, 4, 5)  # The commonest kinds are drawn most often.


def drawn_marks(side: int, detail: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a (y, x, 4) RGBA layer with some marks and flaws, and a mask for each kind.

    The layer is no sharper than an image of `detail` pixels, or a finder would go by sharpness.
    """
    marks, masks = Image.new("RGBA", (side, side)), np.zeros((len(KINDS), side, side), bool)
    for kind in rng.permutation(_LOTS)[:3]:
        bright, one = f"hsl({rng.integers(360)}, 100%, 50%)", Image.new("RGBA", (side, side))
        colour = str(rng.choice(["white", "black", bright], p=[0.45, 0.15, 0.4]))
        [*KINDS.values()][kind](ImageDraw.Draw(one), rng.uniform(0.05, 0.95, 2) * side, colour, rng)
        marks.alpha_composite(one)
        masks[kind] |= np.asarray(one)[..., 3] > 127
    shrunk = round(min(side, detail) * rng.uniform(0.7, 1))
    both = Image.alpha_composite(_flaws(side, rng), marks).resize((shrunk, shrunk))
    layer = np.array(both.resize((side, side), Image.Resampling.BILINEAR))
    layer[..., 3] = layer[..., 3] * rng.uniform(0.65, 1)
    return layer, masks
