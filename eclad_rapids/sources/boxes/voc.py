"""Pascal VOC's layout: an XML file for each image."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from eclad_rapids._remote import as_path
from eclad_rapids.errors import InputError
from eclad_rapids.sources.archives import files_matching
from eclad_rapids.sources.boxes.annotations import Annotated, Annotations, checked_boxes, parsing
from eclad_rapids.sources.file_names import is_image_name


def read(path: Path) -> Annotations:
    """Read the files that a pattern such as `Annotations/*.xml` names."""
    numbers: dict[str, int] = {}
    images = {}
    for file in files_matching(path):
        with parsing(file, "Pascal VOC's XML"):
            # The name inside the file is often out of date, so its own name counts.
            images[str(file)] = _annotated(file, numbers)
    names = {number: name for name, number in sorted(numbers.items())}
    return Annotations(path, names, images, _files)


def _annotated(file: Path, numbers: dict[str, int]) -> Annotated:
    root = ElementTree.fromstring(file.read_bytes())

    def text(element: ElementTree.Element, name: str) -> str:
        if not (found := (element.findtext(name) or "").strip()):
            raise KeyError(name)
        return found

    sides = np.array([float(text(root, f"size/{name}")) for name in ("width", "height")])
    if not sides.min() > 0:
        raise ValueError("the image has no width or height")
    rows, outlines = [], []
    for thing in root.findall("object"):
        box = [float(text(thing, f"bndbox/{name}")) for name in ("xmin", "ymin", "xmax", "ymax")]
        corners = (np.reshape(box, (2, 2)) - [[1], [0]]).clip(0) / sides  # Pixels count from 1.
        number = numbers.setdefault(text(thing, "name"), len(numbers))
        rows.append([*corners.ravel(), number, (thing.findtext("difficult") or "").strip() == "1"])
        points = [float(x.text or "") for x in thing.iterfind("polygon//*") if x.tag[0] in "xy"]
        outlines.append([np.reshape(points, (-1, 2)) / sides] if points else None)
    return Annotated(checked_boxes(rows), outlines, (int(sides[1]), int(sides[0])))


def _files(names: Sequence[str]) -> list[Path]:
    """Find each XML file's image, which lies beside it or in JPEGImages/ or images/."""

    @cache
    def by_stem(folder: Path) -> dict[str, Path]:
        places = (folder.parent / "images", folder.parent / "JPEGImages", folder)
        found = (file for place in places if place.is_dir() for file in sorted(place.iterdir()))
        return {file.stem: file for file in found if is_image_name(file.name)}

    listed = [as_path(name) for name in names]
    if lonely := [file for file in listed if file.stem not in by_stem(file.parent)]:
        raise InputError(
            f"{lonely[0]} has no image of that name beside it, or in JPEGImages/ or images/ one "
            "folder up. Add the image, or remove the file."
        )
    return [by_stem(file.parent)[file.stem] for file in listed]
