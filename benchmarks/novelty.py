"""How well `explain` marks something that the run has never seen."""

from pathlib import Path

import numpy as np
from PIL import Image

import eclad_rapids as eclad

_PASTED_SIDE = 40


def novelty_rates(run: eclad.Run, files: list[Path], objects: list[Path]) -> dict[str, float]:
    """Return how often `explain` marks a pasted square as novel, and how often a plain image."""
    rng = np.random.default_rng(0)
    height, width = run.settings["size"]
    plain = [Image.open(f).convert("RGB").resize((width, height), Image.BILINEAR) for f in files]
    pasted = np.stack(plain)
    squares = []
    for index, pixels in enumerate(pasted):
        y, x = rng.integers([height - _PASTED_SIDE, width - _PASTED_SIDE])
        squares.append((slice(y, y + _PASTED_SIDE), slice(x, x + _PASTED_SIDE)))
        photo = Image.open(objects[index % len(objects)]).convert("RGB")
        pixels[squares[-1]] = photo.resize((_PASTED_SIDE, _PASTED_SIDE))
    marked = zip(run.explain(None, pasted), squares, strict=True)
    return {
        "pasted marked": np.mean([result.novel[square].any() for result, square in marked]),
        "ordinary marked": np.mean([result.novel.any() for result in run.explain(None, plain)]),
    }
