"""Train a small Faster R-CNN on generated shapes, and score three of its checkpoints.

It detects discs among squares. Nine in ten discs are red and nine in ten squares blue, so there is
a lean to find. The concept examples are patches of colour. No training image has a colour label.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.models.resnet import BasicBlock
from torchvision.ops import MultiScaleRoIAlign, box_iou
from torchvision.transforms.functional import to_tensor

import eclad_rapids as eclad

OUT, SIDE = Path("stores/detector"), 64
COLOURS = {"red": (210, 50, 50), "blue": (50, 50, 210)}
CHECKPOINTS = {"early": 15, "middle": 50, "late": 150}


def detector() -> FasterRCNN:
    stem = [
        layer
        for channels in (3, 24)
        for layer in (nn.Conv2d(channels, 24, 3, 2, 1), nn.BatchNorm2d(24), nn.ReLU())
    ]
    backbone = nn.Sequential(*stem, BasicBlock(24, 24))
    backbone.out_channels = 24
    return FasterRCNN(
        backbone,
        min_size=SIDE,
        max_size=SIDE,
        rpn_anchor_generator=AnchorGenerator(((16, 24),), ((1.0,),)),
        rpn_post_nms_top_n_train=32,
        rpn_post_nms_top_n_test=32,
        box_roi_pool=MultiScaleRoIAlign(["0"], 5, 2),
        box_head=TwoMLPHead(24 * 5 * 5, 64),
        box_predictor=FastRCNNPredictor(64, 2),
    )


def noise(rng: np.random.Generator, colour: tuple[int, ...], side: int = SIDE) -> Image.Image:
    return Image.fromarray(rng.normal(colour, 15, (side, side, 3)).clip(0, 255).astype(np.uint8))


def scene(rng: np.random.Generator) -> tuple[Image.Image, list[int]]:
    """An image, and the box of its disc."""
    image, halves = noise(rng, (128, 128, 128)), rng.permutation([0, SIDE // 2])
    draw = ImageDraw.Draw(image)
    for shape, half, odds in ((draw.rectangle, halves[0], 0.1), (draw.ellipse, halves[1], 0.9)):
        side = rng.integers(14, 26)
        x, y = half + rng.integers(SIDE // 2 - side), rng.integers(SIDE - side)
        box = [int(value) for value in (x, y, x + side, y + side)]
        shape(box, fill=COLOURS["red" if rng.random() < odds else "blue"])
    return image, box


def checkpoints(rng: np.random.Generator) -> Iterator[tuple[str, FasterRCNN]]:
    model = detector()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    names = {step: name for name, step in CHECKPOINTS.items()}
    for step in range(1, max(names) + 1):
        images, boxes = zip(*(scene(rng) for _ in range(8)), strict=True)
        targets = [
            {"boxes": torch.tensor([box]).float(), "labels": torch.tensor([1])} for box in boxes
        ]
        optimizer.zero_grad()
        sum(model.train()([to_tensor(image) for image in images], targets).values()).backward()
        optimizer.step()
        if step in names:
            yield names[step], model.eval()


@torch.no_grad()
def hit_rate(model: FasterRCNN, scenes: list[tuple[Image.Image, list[int]]]) -> float:
    """How often the most probable detection lies on the disc."""
    found = model([to_tensor(image) for image, _ in scenes])
    pairs = zip(found, scenes, strict=True)
    return np.mean(
        [(box_iou(f["boxes"][:1], torch.tensor([box])) > 0.5).any() for f, (_, box) in pairs]
    )


def save(images: list[Image.Image], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        image.save(folder / f"{index:02d}.png")


def main() -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    scenes = [scene(rng) for _ in range(30)]
    save([image for image, _ in scenes], OUT / "images")
    for name, colour in COLOURS.items():
        save([noise(rng, colour, rng.integers(32, 96)) for _ in range(20)], OUT / "concepts" / name)

    model, rows, weights = f"{__file__}:detector", [], []
    for name, trained in checkpoints(rng):
        weights.append(OUT / f"{name}.safetensors")
        save_file(trained.state_dict(), weights[-1])
        options = {"weights": weights[-1], "out": OUT / f"{name}.zarr", "overwrite": True}
        pair = eclad.fairness(model, OUT / "images", OUT / "concepts", **options).pairs.iloc[0]
        rows.append((name, hit_rate(trained, scenes), 1 - pair["score"], pair["verdict"]))
    agreement = eclad.consistency(
        model,
        OUT / "images",
        weights=weights,
        out=OUT / "consistency.zarr",
        steps=20,
        overwrite=True,
    )
    table = pd.DataFrame(rows, columns=["checkpoint", "hits", "TCAV(red - blue)", "verdict"])
    print(table.join(agreement.models.drop(columns="model")).round(2).to_string(index=False))
    print("Report:", eclad.write_report(agreement))


if __name__ == "__main__":
    main()
