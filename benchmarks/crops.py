"""Cut scenes with masks into two classes of square crops: with a marked object, and without.

SCENES holds `images/` and `masks/`, as the Penn-Fudan pedestrians do. OUT gets the folders `object`
and `none`, with a mask x.png beside each x.jpg, which is what `benchmarks.quality` takes.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

_SIDE, _TRIES = 112, 200
_LEAST_COVER = 0.2  # the share of a crop that its objects must fill


def cut(picture: Image.Image, mask: np.ndarray, name: str, out: Path, seed: int) -> None:
    """Write one crop of each class, as far as random places in the scene give them."""
    rng = np.random.default_rng(seed)
    boxes = {}
    for top, left in rng.integers(np.array(mask.shape) - _SIDE + 1, size=(_TRIES, 2)):
        cover = mask[top : top + _SIDE, left : left + _SIDE].mean()
        if cover == 0 or cover >= _LEAST_COVER:
            boxes.setdefault("object" if cover else "none", (left, top, left + _SIDE, top + _SIDE))
    for label, box in boxes.items():
        (out / label).mkdir(parents=True, exist_ok=True)
        picture.crop(box).save(out / label / f"{name}.jpg", quality=95)
        Image.fromarray(mask).crop(box).convert("L").save(out / label / f"{name}.png")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crops", description=__doc__)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    images, masks = (sorted((args.scenes / part).iterdir()) for part in ("images", "masks"))
    for seed, (image, mask) in enumerate(zip(images, masks, strict=True)):
        picture = Image.open(image).convert("RGB")
        cut(picture, np.asarray(Image.open(mask)) > 0, image.stem, args.out, seed)


if __name__ == "__main__":
    main()
