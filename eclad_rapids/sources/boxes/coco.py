"""COCO's JSON, which lists images, categories and annotations."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids._formatting import distinct
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.boxes.annotations import Annotated, Annotations, checked_boxes, parsing


def read(path: Path) -> Annotations:
    with parsing(path, "COCO's JSON"):
        document, by_image = json.loads(path.read_bytes()), defaultdict(list)
        ids = [int(each["id"]) for each in document["categories"]]
        titles = [str(each["name"]).strip() for each in document["categories"]]
        names = dict(zip(ids, distinct(titles, [f" ({k})" for k in ids]), strict=True))
        for each in document["annotations"]:
            if int(each["category_id"]) not in names:
                raise ValueError(f"there is no category {each['category_id']}")
            by_image[str(each["image_id"])].append(each)
        images = {
            each["file_name"].replace("\\", "/"): _annotated(
                each, by_image.pop(str(each["id"]), [])
            )
            for each in document["images"]
        }
        if by_image or len(images) < len(document["images"]):
            raise ValueError(
                f"no image has the id {min(by_image)}" if by_image else "an image repeats"
            )
    return Annotations(path, names, images, partial(_files, path), are_outputs=True)


def _annotated(image: dict[str, Any], things: list[dict[str, Any]]) -> Annotated:
    sides, rows, outlines = np.array([image["width"], image["height"]], float), [], []
    if not sides.min() > 0:
        raise ValueError(f"{image['file_name']} has no width or height")
    for thing in things:
        corner, size = np.array(thing["bbox"], float).reshape(2, 2) / sides
        rows.append([*corner, *corner + size, int(thing["category_id"]), thing.get("iscrowd", 0)])
        outline = thing.get("segmentation") or None
        if isinstance(outline, list):
            outline = [np.reshape(polygon, (-1, 2)) / sides for polygon in outline]
        outlines.append(outline)
    try:
        return Annotated(checked_boxes(rows), outlines, (int(sides[1]), int(sides[0])))
    except ValueError as error:
        raise ValueError(f"in {image['file_name']}, {error}") from None


def _files(path: Path, names: Sequence[str]) -> list[Path]:
    """Find the folder that the names start at, which the format leaves open."""
    folder, split = path.absolute().parent, path.stem.rpartition("_")[2]
    inner = ("", split, f"images/{split}", "images", "data")
    starts = [start / name for name in inner for start in (folder, folder.parent)]
    if (start := next((each for each in starts if (each / names[0]).is_file()), None)) is None:
        raise InputError(
            f"{path} lists {some_of(names, 2)}, which are neither beside it nor in images/ or "
            f"{split}/, there or one folder up. Put it beside its images."
        )
    log.info("The images of %s are in %s", path, start)
    return [start / name for name in names]
