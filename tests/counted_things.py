"""Drawn images with red, green and blue squares, and a model for each task that reads them.

The models ignore blue. Each has known weights, so the cause of every answer is known too.
"""

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

SIZE, SIDE = 48, 8
COLOURS = {"red": (230, 20, 20), "green": (20, 230, 20), "blue": (20, 20, 230)}
OPTIONS = {
    "size": SIZE,
    "mean": 0.5,
    "std": 0.5,
    "device": "cpu",
    "workers": 0,
    "precision": "fp32",
}


def draw(rng, counts):
    """Grey noise, with that many squares of each colour in random cells of a grid."""
    pixels = rng.integers(110, 140, (SIZE, SIZE, 3), dtype=np.uint8)
    cells = iter(rng.permutation(16))
    for colour, count in counts.items():
        for _ in range(count):
            top, left = 12 * np.array(divmod(next(cells), 4)) + 2 * rng.integers(0, 3, 2)
            pixels[top : top + SIDE, left : left + SIDE] = COLOURS[colour]
    return pixels


def write_squares(root, count=48, seed=0):
    """Write `images/`, a manifest for each kind of label, and `folders/` for red and green."""
    rng, rows = np.random.default_rng(seed), []
    for folder in ("images", "folders/red", "folders/green"):
        (root / folder).mkdir(parents=True)
    for i in range(count):
        counts = {"red": (0, 0, 1, 2)[i % 4], "green": i // 4 % 2, "blue": 1}
        picture = Image.fromarray(draw(rng, counts))
        picture.save(root / "images" / f"{i:03d}.png")
        names = [name for name in ("green", "red") if counts[name]]
        if len(names) == 1:
            picture.save(root / "folders" / names[0] / f"{i:03d}.png")
        flags = {name: int(name in names) for name in ("red", "green")}
        net = counts["red"] - 0.5 * counts["green"]
        rows.append({"path": f"images/{i:03d}.png", "label": "|".join(names), "net": net} | flags)
    table = pd.DataFrame(rows)
    table[["path", "red", "green"]].to_csv(root / "columns.csv", index=False)
    table[["path", "label"]].to_csv(root / "names.csv", index=False)
    table[["path", "net"]].to_csv(root / "numbers.csv", index=False)
    return root


class Squares(nn.Module):
    """Gives the red, green and blue in each cell to `head`, each as about 1 inside a square."""

    def __init__(self, head):
        super().__init__()
        self.head = head
        self.fine = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Softplus(beta=20))
        self.coarse = nn.AvgPool2d(2)
        with torch.no_grad():
            self.fine[0].weight.copy_((1.5 * torch.eye(3) - 0.5)[..., None, None])
            self.fine[0].bias.fill_(-0.65)

    def forward(self, inputs):
        return self.head(self.coarse(self.fine(inputs)))


def counts_of(cells):
    return cells.sum(dim=(2, 3)) / (SIDE // 2) ** 2


def labels(cells):
    """Red, and then green."""
    return 8 * counts_of(cells)[:, :2] - 4


def net_count(cells):
    return counts_of(cells)[:, :1] - 0.5 * counts_of(cells)[:, 1:2]


def regions(cells):
    """Background, red and green."""
    return 8 * torch.cat([torch.full_like(cells[:, :1], 0.5), cells[:, :2]], dim=1)


def boxes(cells):
    """Label 1 for red and 2 for green, on each square."""
    odds = 8 * functional.avg_pool2d(cells[:, :2], SIDE // 2, 1) - 5
    is_peak = (odds >= functional.max_pool2d(odds, 5, 1, 2)) & (odds > -2)
    found = []
    for own, peaks in zip(odds, is_peak, strict=True):
        label, y, x = peaks.nonzero().T
        corners = 2 * torch.stack([x, y, x, y], dim=1) + x.new_tensor([0, 0, SIDE, SIDE])
        found.append({"boxes": corners, "labels": label + 1, "scores": own[peaks].sigmoid()})
    return found


def features(cells):
    red, green, _ = counts_of(cells).T
    return {"embedding": torch.stack([red, green, torch.ones_like(red)], dim=1)}


def needing_blue(head):
    """Return a head that sees red only in images that also have blue, which is context."""

    def read(cells):
        gate = counts_of(cells)[:, 2, None, None]
        return head(torch.stack([cells[:, 0] * gate, cells[:, 1], cells[:, 2]], dim=1))

    return read


# For each task: the model's head, the data, and the options that it takes.
TASKS = {
    "multilabel": (labels, "columns.csv", {"targets": ["red", "green"]}),
    "regression": (net_count, "numbers.csv", {"targets": ["net"]}),
    "segmentation": (regions, "images", {"task": "segmentation"}),
    "detection": (boxes, "images", {}),
    "embedding": (features, "folders", {}),
}
