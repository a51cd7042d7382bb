"""Measure how often a check's outcome changes with its seed, for models that sit on a limit.

Each model goes by a real flaw, and is built to respond to a cue just as much as a limit allows.
"""

import argparse
import logging
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import nn

import eclad_rapids as eclad

_SIDE, _PER_CLASS, _FLAW_PIXELS = 48, 60, 40


class _Model(nn.Module):
    """Adds up the red flaw, the green cast and the brightness of the frame's top."""

    def __init__(self, weights: tuple[float, float, float]) -> None:
        super().__init__()
        self.seen, self.fine, self.coarse = nn.Identity(), nn.AvgPool2d(2), nn.AvgPool2d(4)
        self.weights = nn.Parameter(torch.tensor(weights))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        flaw = (5 * (x[:, 0] - x[:, 1]) - 2).clamp(0, 1)
        cast = (x[:, 1] - x[:, 2]).clamp(-0.2, 0.2) * 255 / 20
        top = (x[:, 2] - x[:, 0]) * (torch.arange(_SIDE, device=x.device) < 2)[:, None]
        maps = torch.stack([flaw * _SIDE**2 / _FLAW_PIXELS, cast, top * _SIDE / 2 * 255 / 60], 1)
        amounts = self.coarse(self.fine(self.seen(maps))).mean(dim=(2, 3))
        score = 4 * (amounts - 0.5) @ self.weights
        return torch.stack([score, -score], dim=1)


@dataclass(frozen=True)
class Case:
    """One model, with images whose flaws vary in size by `spread`."""

    weights: tuple[float, float, float]
    spread: float

    def images(self) -> list[tuple[Image.Image, int]]:
        rng, items = np.random.default_rng(0), []
        for label in np.arange(2).repeat(_PER_CLASS).tolist():
            ground = ndimage.gaussian_filter(rng.normal(size=(_SIDE, _SIDE)), 1.5)
            pixels = np.repeat(
                rng.uniform(90, 160) + 16 * ground[..., None] / ground.std(), 3, axis=2
            )
            cast, band, size = rng.normal(1 - label, (self.spread, self.spread, self.spread))
            pixels[..., 1] += 20 * cast * bool(self.weights[1])
            pixels[:2, :, 2] += 60 * band * bool(self.weights[2])
            if label == 0:
                top, left = rng.integers(8, _SIDE - 19, 2)
                y, x = np.divmod(rng.permutation(121)[: max(0, round(_FLAW_PIXELS * size))], 11)
                pixels[top + y, left + x] = (230, 20, 20)
            items.append((Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8)), label))
        return items

    def check(self, out: Path, seed: int) -> eclad.Audit:
        shape = {"size": _SIDE, "mean": 0, "std": 1, "layers": ["seen", "fine", "coarse"]}
        model = _Model(self.weights)
        return eclad.check(model, self.images(), out=out, seed=seed, device="cpu", **shape)


CASES = {
    "effect": Case((0.79, 0.21, 0), 0.15),  # The colour has an effect of about 0.2.
    "colour flips": Case((0.585, 0.415, 0), 0.15),  # It flips about a quarter of the answers.
    "frame flips": Case((0.62, 0, 0.38), 0.22),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.near_limits", description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    args = parser.parse_args()
    logging.getLogger("eclad_rapids").setLevel(logging.ERROR)
    for name, case in CASES.items():
        outcomes, findings, figures = Counter[str](), Counter[str](), []
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                audit = case.check(Path(scratch, "run.zarr"), seed)
                kind = "frame" if case.weights[2] else "colour"
                found = next(check for check in audit.checks if check["kind"] == kind)
                findings[found["outcome"]] += 1
                row = found["figures"]
                flips = (row[f"{d}_flips"] - row[f"{d}_sham_flips"] for d in ("paste", "take_out"))
                outcomes[audit.outcome] += 1
                figures.append((row["effect"], max(flips)))
        low, high = np.min(figures, axis=0), np.max(figures, axis=0)
        print(
            f"{name}: verdicts {dict(outcomes)}, findings {dict(findings)}, effects of "
            f"{low[0]:.2f} to {high[0]:.2f}, flips of {low[1]:.0%} to {high[1]:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
