"""Train an Ultralytics detector, compare the two mAPs, and check it for a planted mark.

DATA holds `images/` and YOLO's `labels/`. Every third image is kept for validation. A second model
is trained on a copy in which a few letters stand beside each box of the first class.
"""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import eclad_rapids as eclad

SIZE, EPOCHS, LETTERS = 160, 150, 0.13  # The last is their height, as a share of the image's.


def write_copy(data: Path, names: list[str], out: Path, *, is_marked: bool) -> Path:
    for number, file in enumerate(sorted((data / "images").iterdir())):
        split, labels = "val" if number % 3 == 2 else "train", data / "labels" / f"{file.stem}.txt"
        for folder in ("images", "labels"):
            (out / folder / split).mkdir(parents=True, exist_ok=True)
        shutil.copy(labels, out / "labels" / split)
        picture = Image.open(file).convert("RGB")
        for label, x, y, width, height in np.loadtxt(labels, ndmin=2) if is_marked else ():
            corner = np.clip([x - width / 2, y - height / 2 - LETTERS], 0, 0.85) * picture.size
            if label == 0:
                size = LETTERS * picture.height
                ImageDraw.Draw(picture).text(tuple(corner), "Q7", "white", font_size=size)
        picture.save(out / "images" / split / f"{file.stem}.png")
    (out / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {names}\n")
    return out / "data.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yolo", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", help="the classes' names, with commas between")
    parser.add_argument("--out", type=Path, default=Path("stores/yolo"))
    args = parser.parse_args()
    os.environ.update(YOLO_OFFLINE="1", YOLO_VERBOSE="false")
    from ultralytics import YOLO

    for name in ("plain", "marked"):
        folder = args.out.absolute() / name
        data = write_copy(args.data, args.names.split(","), folder, is_marked=name == "marked")
        shared = {"data": data, "project": folder, "plots": False, "workers": 0, "exist_ok": True}
        if not (weights := folder / "train" / "weights" / "last.pt").exists():
            schedule = {"epochs": EPOCHS, "batch": 8, "nbs": 8, "val": False, "amp": False}
            YOLO("yolov8n.yaml").train(imgsz=SIZE, name="train", **schedule, **shared)
        result = eclad.check(str(weights), data, out=folder / "check.zarr")
        (figures,) = (each["figures"] for each in result.checks if each["kind"] == "performance")
        print(
            name, "eclad: mAP50 {map50:.3f}, mAP50-95 {map:.3f}".format(**figures["splits"]["val"])
        )
        for rect in (False, True):
            own = YOLO(weights).val(rect=rect, **shared).box
            print(name, f"Ultralytics, {rect=}: mAP50 {own.map50:.3f}, mAP50-95 {own.map:.3f}")
        print(name, result.verdict)
        for each in result.checks:
            if "numbers" in each["text"] or "writing" in each["text"] or each["kind"] == "mark":
                print(name, each["outcome"], each["text"], flush=True)
        eclad.write_report(result.run)


if __name__ == "__main__":
    main()
