"""How well the concepts find small defects, and how well `explain` marks pasted objects.

DATA has a folder per class, with a mask x.png beside each x.jpg, as the magnetic tile set does.
The second of every two images is extracted from. The first, on which the constants of --focus
were chosen, is what gets explained.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import eclad_rapids as eclad

_IMPORTANT = 0.5  # the |RI| from which a concept counts as important
_PASTED_SIDE = 40


def defect_scores(run: eclad.Run, files: list[Path]) -> dict[str, float]:
    """Score how well the union of the important concepts covers the defects.

    IoU is pooled over all pixels. `touched` is the share of defective images with any overlap.
    """
    size = run.settings["size"][::-1]
    nearest = Image.Resampling.NEAREST
    masks = [Image.open(f.with_suffix(".png")).convert("L").resize(size, nearest) for f in files]
    defects = np.stack(masks) > 127
    found = (abs(run.read("relative_importance")) >= _IMPORTANT)[run.read("labels")]
    touched = pd.Series((found & defects).any(axis=(1, 2)))[defects.any(axis=(1, 2))]
    by_class = touched.groupby(run.images["class"]).mean().add_prefix("touched in ")
    iou = (found & defects).sum() / (found | defects).sum()
    return {"IoU": iou, "touched": touched.mean(), **by_class}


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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.defects", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("weights", type=Path, help="from `eclad train`")
    parser.add_argument("objects", type=Path, help="a folder of photographs to paste")
    args = parser.parse_args()
    classes = {
        folder.name: sorted(folder.resolve().rglob("*.jpg"))
        for folder in sorted(args.data.iterdir())
    }
    table = pd.DataFrame(
        [{"path": f, "label": name} for name, fs in classes.items() for f in fs[1::2]]
    )
    others = [file for files in classes.values() for file in files[::2]]
    objects = sorted(args.objects.glob("*.*"))
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        manifest = Path(scratch, "half.csv")
        table.to_csv(manifest, index=False)
        for mode, seed in itertools.product(("default", "focus"), range(3)):
            out = Path(scratch, f"{mode}-{seed}")
            run = eclad.extract(
                None,
                manifest,
                weights=args.weights,
                out=out,
                focus=mode == "focus",
                seed=seed,
                descriptors="recompute",
            )
            scores = defect_scores(run, table["path"].tolist())
            scores |= novelty_rates(run, others, objects)
            rows.append({"mode": mode, "seed": seed, **scores})
    results = pd.DataFrame(rows).set_index(["mode", "seed"])
    print(results.round(3).to_string(), "\n\nMedians")
    print(results.groupby("mode").median().round(3).to_string())


if __name__ == "__main__":
    main()
