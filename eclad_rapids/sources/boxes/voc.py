"""Pascal VOC's layout: an XML file for each image."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from eclad_rapids._progress import log
from eclad_rapids._remote import as_path
from eclad_rapids.errors import InputError
from eclad_rapids.sources.archives import files_matching
from eclad_rapids.sources.boxes.annotations import Annotated, Annotations, checked_boxes, parsing
from eclad_rapids.sources.file_names import is_clutter, is_image_name


def read(path: Path) -> Annotations:
    """Read the files that a pattern such as `Annotations/*.xml` names.

    An image is known by its file's stem, since the name inside the file is often out of date.
    """
    numbers: dict[str, int] = {}
    files, images = files_matching(path), {}
    for file in files:
        with parsing(file, "Pascal VOC's XML"):
            images[file] = _annotated(file, numbers)
    folders = {folder: _images_of(folder) for folder in dict.fromkeys(x.parent for x in files)}
    expected = (folder / f"{stem}.xml" for folder, stems in folders.items() for stem in stems)
    if lacking := [file for file in expected if file not in images and not file.is_file()]:
        log.warning("%d images have no XML file, and so count as showing nothing.", len(lacking))
        images |= dict.fromkeys(lacking, Annotated(checked_boxes([])))
    splits = {folder: _splits(folder.parent / "ImageSets" / "Main") for folder in folders}
    by_name = {
        str(file): each._replace(splits=splits[file.parent].get(file.stem, ()))
        for file, each in images.items()
    }
    names = {number: name for name, number in sorted(numbers.items())}
    return Annotations(path, names, by_name, partial(_files, folders))


def _images_of(folder: Path) -> dict[str, Path]:
    """Return by their stems the images beside some XML files, or else in their usual folders."""
    for place in (folder, folder.parent / "JPEGImages", folder.parent / "images"):
        files = sorted(place.iterdir()) if place.is_dir() else []
        if found := {x.stem: x for x in files if is_image_name(x.name) and not is_clutter(x.name)}:
            return found
    return {}


def _splits(folder: Path) -> dict[str, tuple[str, ...]]:
    """Return the splits that list each stem. `trainval` counts only if its parts do not."""
    found: dict[str, tuple[str, ...]] = {}
    for split in ("train", "val", "trainval", "test"):
        if (listing := folder / f"{split}.txt").is_file():
            with parsing(listing, "a list of images"):
                lines = listing.read_text(encoding="utf-8-sig").splitlines()
            for stem in set(map(str.strip, lines)):
                if split != "trainval" or stem not in found:
                    found[stem] = (*found.get(stem, ()), split)
    return found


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


def _files(folders: dict[Path, dict[str, Path]], names: Sequence[str]) -> list[Path]:
    listed = list(map(as_path, names))
    if lonely := [file for file in listed if file.stem not in folders[file.parent]]:
        raise InputError(
            f"{lonely[0]} has no image of that name beside it, or in JPEGImages/ or images/ one "
            "folder up. Add the image, or remove the file."
        )
    return [folders[file.parent][file.stem] for file in listed]
