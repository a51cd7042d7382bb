"""Appendix F of the ECLAD paper: DST keeps rising where the overlap scores go flat.

This also shows how to validate masks from any method, with `validate_masks`.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import distance_transform_edt

import eclad_rapids as eclad

OVERLAP_SCORES = ["jaccard", "nmi", "ari"]


def letter(character: str, x: int) -> np.ndarray:
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans:bold"), 80)
    canvas = Image.new("L", (224, 224))
    ImageDraw.Draw(canvas).text((x, 112), character, 255, font, anchor="mm")
    return np.asarray(canvas) > 127


def scores(primitive: np.ndarray, concepts: dict[int, np.ndarray]) -> pd.DataFrame:
    masks = np.stack(list(concepts.values()))
    result = eclad.validate_masks([masks], np.ones(len(masks)), [primitive], important=[1])
    columns = {name: getattr(result, name).loc[1] for name in ("dst", *OVERLAP_SCORES)}
    return pd.DataFrame(columns).set_axis(list(concepts))


def shifted(character: str) -> pd.DataFrame:
    """The concept is the letter itself, moved to the right."""
    return scores(letter(character, 40), {d: letter(character, 40 + d) for d in range(0, 141, 5)})


def surrounded(character: str) -> pd.DataFrame:
    """The concept is a ring, five pixels wide, at some distance from the letter."""
    primitive = letter(character, 112)
    distance = distance_transform_edt(~primitive)
    return scores(primitive, {d: (distance > d) & (distance <= d + 5) for d in range(0, 61, 5)})


def main() -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    cases = ((shifted, "Offset of the same letter"), (surrounded, "Distance of a ring"))
    for row, (experiment, label) in zip(figure.subplots(2, 2), cases, strict=True):
        for axes, character in zip(row, "AO", strict=True):
            table = experiment(character)
            lines = axes.plot(table[OVERLAP_SCORES], label=["Jaccard", "NMI", "ARI"])
            axes.set(
                title=character, xlabel=f"{label} (pixels)", ylabel="Overlap", ylim=(-0.1, 1.05)
            )
            right = axes.twinx()
            lines += right.plot(table["dst"] / 1000, "k--", label="DST")
            right.set_ylabel("DST (thousands)")
    figure.legend(handles=lines, loc="outside upper center", ncols=4, frameon=False)
    path = Path("stores/distances.png")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"DST and the overlap scores are drawn in {path}")


if __name__ == "__main__":
    main()
