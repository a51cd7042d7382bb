"""Textured scenes with a real flaw and a planted cue, and models that each read one thing."""

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import nn
from torch.nn import functional

SIDE = 48
OPTIONS = {"size": SIDE, "layers": ["seen", "fine", "coarse"], "mean": 0.5, "std": 0.25}
OPTIONS |= {"device": "cpu", "workers": 0}


def _tag(pixels, _rng):
    pixels[1:6, 1:6] = (20, 20, 230)


def _sticker(pixels, rng):
    top, left = rng.integers(8, 34, 2)
    pixels[top : top + 6, left : left + 6] = (20, 20, 230)


def _border(pixels, _rng):
    pixels[[0, 1, -2, -1]] = pixels[:, [0, 1, -2, -1]] = (20, 20, 230)


def _surround(pixels, _rng):
    pixels[np.r_[:6, -6:0]] = pixels[:, np.r_[:6, -6:0]] = (75, 75, 225)


def _vignette(pixels, _rng):
    squares = np.linspace(-1, 1, SIDE) ** 2
    pixels += 25 * (2 / 3 - squares[:, None] - squares)[..., None]


def _contrast(pixels, _rng):
    pixels += pixels - pixels.mean()


def _cast(pixels, _rng):
    pixels += (0, 12, -12)


def _noise(pixels, rng):
    pixels += rng.normal(0, 5, (SIDE, SIDE, 1))


WATERMARK = np.zeros((SIDE, SIDE, 1))
WATERMARK[8:40, 8:40, 0] = (
    np.random.default_rng(1).choice([-1, 1], (16, 16)).repeat(2, 0).repeat(2, 1)
)


def _watermark(pixels, _rng):
    pixels += 20 * WATERMARK


def _blocks(pixels, rng):
    pixels += rng.choice([-9, 9], (SIDE // 8, SIDE // 8, 1)).repeat(8, 0).repeat(8, 1)


CUES = {
    "blocks": _blocks,
    "watermark": _watermark,
    "tag": _tag,
    "sticker": _sticker,
    "border": _border,
    "surround": _surround,
    "vignette": _vignette,
    "contrast": _contrast,
    "cast": _cast,
    "noise": _noise,
}


def write_scenes(root, cue=None, per_class=24, *, central=False, seed=0, into="images"):
    """Write "sound" and "flawed" images. The latter have a ragged red flaw, and the cue if any.

    The flaws' masks go into `masks`, which no command finds by itself.
    """
    rng = np.random.default_rng(seed)
    for name in ("flawed", "sound"):
        for index in range(per_class):
            ground = ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE)), 1.5)
            pixels = np.repeat(125 + 16 * ground[..., None] / ground.std(), 3, axis=2)
            mask = np.zeros((SIDE, SIDE), bool)
            if name == "flawed":
                top, left = rng.integers(19, 21, 2) if central else rng.integers(SIDE - 9, size=2)
                mask[top : top + 9, left : left + 9] = rng.random((9, 9)) < 0.5
                pixels[mask] = (230, 20, 20)
                if cue:
                    CUES[cue](pixels, rng)
            for folder, values in (
                (into, pixels.clip(0, 255).astype(np.uint8)),
                ("masks", mask),
            ):
                (root / folder / name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(values).save(root / folder / name / f"{index:03d}.png")
    return root / into


def _spot(channel):
    return lambda x: (1.5 * x[:, [channel]] - 0.5 * x.sum(1, keepdim=True) - 1).relu()


def _grey(x):
    return x.mean(1, keepdim=True)


def _centre_over_edges(x):
    squares = torch.linspace(-1, 1, SIDE).to(x) ** 2
    return _grey(x) * (2 / 3 - squares[:, None] - squares)


def _roughness(x):
    smooth = functional.avg_pool2d(_grey(x), 3, 1, 1, count_include_pad=False)
    return (_grey(x) - smooth).abs().clamp(max=0.15)


def _blockiness(x):
    steps = _grey(x).diff(dim=3, prepend=_grey(x)[..., :1]).abs().clamp(max=0.3)
    return steps * torch.where(torch.arange(SIDE) % 8 == 0, 7, -1).to(x)


# What each model averages over the image, and the level above which it answers "flawed".
READERS = {
    "red": (_spot(0), 0.008),
    "blue": (_spot(2), 0.008),
    "red or blue": (lambda x: _spot(0)(x) + _spot(2)(x), 0.008),
    "border": (_spot(2), 0.15),
    "surround": (_spot(2), 0.3),
    "vignette": (_centre_over_edges, 0.035),
    "contrast": (lambda x: (_grey(x) - x.mean((1, 2, 3), keepdim=True)).abs(), 0.3),
    "cast": (lambda x: x[:, [1]] - x[:, [2]], 0.19),
    "noise": (_roughness, 0.05),
    "blocks": (_blockiness, 0.018),
    "watermark": (lambda x: _grey(x) * torch.tensor(WATERMARK[..., 0]).to(x), 0.07),
}


class Reader(nn.Module):
    """Answers "flawed" if one measure of the image is above a level."""

    def __init__(self, what):
        super().__init__()
        self.what = what
        self.seen, self.fine, self.coarse = nn.Identity(), nn.AvgPool2d(2), nn.AvgPool2d(4)
        self.gain = nn.Parameter(torch.tensor(4.0))

    def forward(self, x):
        measure, level = READERS[self.what]
        mean = self.coarse(self.fine(self.seen(measure(x)))).mean((1, 2, 3))
        score = self.gain * (mean / level - 1)
        return torch.stack([score, -score], dim=1)


def reads_red():
    return Reader("red")


def reads_blue():
    return Reader("blue")


class Learner(nn.Module):
    """Weighs several of the readers' measures in its last layer, and starts with only one."""

    def __init__(self, what="blue", others=("red",)):
        super().__init__()
        self.measures = (what, *others)
        self.seen, self.fine, self.coarse = nn.Identity(), nn.AvgPool2d(2), nn.AvgPool2d(4)
        self.head = nn.Linear(len(self.measures), 2)
        with torch.no_grad():
            self.head.weight.zero_()[:, 0] = torch.tensor([4.0, -4.0])
            self.head.bias.zero_()

    def forward(self, x):
        maps = [READERS[what][0](x) / READERS[what][1] for what in self.measures]
        return self.head(self.coarse(self.fine(self.seen(torch.cat(maps, 1)))).mean((2, 3)) - 1)


def learner():
    return Learner()
