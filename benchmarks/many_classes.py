"""Check a model with very many classes, of which one is known by a planted colour cast.

The images are drawn on demand. Each of the other classes is known by four ragged spots, in its own
choice among fourteen hues, and the model is built to go by those.
"""

import argparse
import itertools
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

import eclad_rapids as eclad
from benchmarks.measuring import peak_gigabytes

_SIDE, _SPOT, _CAST = 32, 5, (-14, -14, 28)
_ANGLES = 2 * np.pi * (np.arange(14)[:, None] / 14 - np.arange(3) / 3)
_HUES = np.cos(_ANGLES) / 1.5**0.5  # (hue, channel), each of length 1
_CHOICES = np.array(list(itertools.combinations(range(len(_HUES)), 4)))  # (class, spot)


class _Model(nn.Module):
    """Looks for strong colours of each hue, and measures the cast of all other pixels."""

    def __init__(self, classes: int, cued: int) -> None:
        super().__init__()
        self.seen, self.fine, self.coarse = nn.Identity(), nn.AvgPool2d(2), nn.AvgPool2d(2)
        self.register_buffer("hues", torch.tensor(_HUES).float()[..., None, None])
        weights = np.full((classes, len(_HUES) + 1), -3.0)
        np.put_along_axis(weights, _CHOICES[:classes], 3, axis=1)
        weights[:, -1], weights[cued], weights[cued, -1] = 0, 0, 250
        self.head = nn.Linear(len(_HUES) + 1, classes)
        self.head.weight.data = torch.tensor(weights).float()
        self.head.bias.data = -10.0 * (torch.arange(classes) == cued)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        amounts = nn.functional.conv2d(x, self.hues)
        strongest = amounts.amax(dim=1, keepdim=True).detach()
        spots = (amounts - 0.2).relu() * (amounts == strongest)
        blue = (x[:, 2:] - x[:, :2].mean(dim=1, keepdim=True)) * (strongest < 0.2)
        found = self.coarse(self.fine(self.seen(torch.cat([spots, blue], dim=1)))).mean(dim=(2, 3))
        return self.head(torch.cat([(500 * found[:, :-1]).tanh(), found[:, -1:]], dim=1))


@dataclass(frozen=True)
class ManyClasses:
    """A Dataset and its model."""

    classes: int
    per_class: int
    cued: int

    @property
    def targets(self) -> np.ndarray:
        return np.arange(self.classes).repeat(self.per_class)

    def __len__(self) -> int:
        return self.classes * self.per_class

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        rng, label = np.random.default_rng(index), index // self.per_class
        pixels = rng.integers(100, 140, (_SIDE, _SIDE, 1)).repeat(3, axis=2)
        if label == self.cued:
            pixels += _CAST
        else:
            cells = rng.permutation(16)[:4]  # of a grid, so that no spot covers another
            for hue, cell in zip(_CHOICES[label], cells, strict=True):
                top, left = 2 + 7 * np.array(divmod(cell, 4)) + rng.integers(3, size=2)
                spot = pixels[top : top + _SPOT, left : left + _SPOT]
                spot[rng.random((_SPOT, _SPOT)) < 0.6] = 120 + 140 * _HUES[hue]
        return Image.fromarray(pixels.astype(np.uint8)), label

    def check(self, out: Path, **options: object) -> eclad.Audit:
        shape = {"size": _SIDE, "mean": 0, "std": 1, "layers": ["seen", "fine", "coarse"]}
        model = _Model(self.classes, self.cued)
        return eclad.check(
            model, self, out=out, **shape | {"device": "cpu", "workers": 0} | options
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.many_classes", description=__doc__)
    parser.add_argument("--classes", type=int, default=1000, help="at most 1,000")
    parser.add_argument("--per-class", type=int, default=100)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    load = ManyClasses(args.classes, args.per_class, cued=args.classes * 7 // 10)
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        audit = load.check(Path(scratch, "run.zarr"), device=args.device, batch_size=256)
        classes = pd.DataFrame(audit.classes).set_index("name")
        checked = time.perf_counter()
        eclad.write_report(audit.run)
        attributes, clean = audit.run.attributes, classes.drop(str(load.cued))["outcome"]
        stages = attributes["seconds"] | attributes["audit"]["seconds"]
        print(f"Accuracy: {audit.run.accuracy:.1%}. Concepts: {len(audit.run.concepts)}.")
        print(f"Verdict: {audit.verdict}")
        print(f"The cued class: {classes.loc[str(load.cued)].to_dict()}")
        print(f"The clean classes: {clean.value_counts().to_dict()}")
        print(f"Pairs: {audit.trials['edit'].value_counts().to_dict()}")
        print(
            f"Seconds: {checked - start:.0f}, and {time.perf_counter() - checked:.0f} for the page"
        )
        print(f"Seconds by stage: { ({name: round(value) for name, value in stages.items()}) }")
        print(f"Peak memory: {peak_gigabytes():.2f} GB")


if __name__ == "__main__":
    main()
