"""Images with coloured shapes, and a model whose evidence is known to be those shapes."""

import numpy as np
import torch
from PIL import Image
from torch import nn

SIDE = 48
COLOURS = {"red": (230, 20, 20), "green": (20, 230, 20), "blue": (20, 20, 230)}
OPTIONS = {"size": SIDE, "layers": ["1", "2", "3"], "mean": 0.5, "std": 0.25, "n_concepts": None}


def colour_detector(weights=((0, 0, 0), (1, 1, 0)), bias=(1, -1)):
    """Each output adds up the red, green and blue that it sees, by its row of `weights`.

    By default, output 1 needs red or green and output 0 wins when there is neither.
    """
    model = nn.Sequential(
        *(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.AvgPool2d(2), nn.AvgPool2d(4)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, len(bias))),
    )
    with torch.no_grad():
        model[0].weight.copy_((1.5 * torch.eye(3) - 0.5)[..., None, None])
        model[0].bias.fill_(-1)
        model[6].weight.copy_(300 * torch.tensor(weights, dtype=torch.float32))
        model[6].bias.copy_(torch.tensor(bias))
    return model.eval()


def write_shapes(root, classes, per_class=12, shape=(8, 8)):
    """Write grey noise with a rectangle. A class's images take its colours in turn, or have none.

    Every image also has a small blue square, and a mask of its rectangle in `ground_truth`.
    """
    rng = np.random.default_rng(0)
    for name, colours in classes.items():
        for index in range(per_class):
            pixels = rng.integers(110, 140, (SIDE, SIDE, 3), dtype=np.uint8)
            mask = np.zeros((SIDE, SIDE), bool)
            top, left = rng.integers((1, 10), SIDE - np.array(shape))
            pixels[rng.integers(SIDE - 4) :][:4, :4] = COLOURS["blue"]
            if colours:
                mask[top : top + shape[0], left : left + shape[1]] = True
                pixels[mask] = COLOURS[colours[index % len(colours)]]
            for folder, values in (("images", pixels), ("ground_truth", mask)):
                (root / folder / name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(values).save(root / folder / name / f"{index:03d}.png")
    return root / "images"


def true_masks(run, data):
    return np.stack([Image.open(data.parent / "ground_truth" / n) for n in run.images["name"]])
