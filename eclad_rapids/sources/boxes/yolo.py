"""YOLO's layout: a `data.yaml`, and for each file in `images/` a text file in `labels/`."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from eclad_rapids._progress import log
from eclad_rapids._remote import as_path
from eclad_rapids.errors import InputError
from eclad_rapids.sources.boxes.annotations import Annotated, Annotations, checked_boxes, parsing
from eclad_rapids.sources.file_names import files_below, is_image_name, without_suffix

_SPLITS = ("train", "val", "test")


def read(path: Path) -> Annotations:
    """Read a `data.yaml`, or a folder that holds only `images/` and `labels/`."""
    names: dict[int, str] = {}
    config: dict[str, Any] = {}
    if path.is_dir():
        if (listing := path / "labels" / "classes.txt").is_file():  # as labelImg writes it
            with parsing(listing, "a list of classes"):
                lines = listing.read_text(encoding="utf-8-sig").strip().splitlines()
            names = dict(enumerate(map(str.strip, lines)))
        splits: dict[Path, tuple[str, ...]] = dict.fromkeys(_images_in(path / "images"), ())
    else:
        with parsing(path, "YOLO's data.yaml"):
            config = _config(path)
            listed = config["names"]
            pairs = listed.items() if isinstance(listed, dict) else enumerate(listed)
            names = {int(number): name for number, name in pairs}
            splits = _splits(path, config)
    with ThreadPoolExecutor() as threads:
        found = list(
            threads.map(lambda file: _labels_of(file, names, "kpt_shape" in config), splits)
        )
    if missing := sum(each is None for each in found):
        log.warning("%d images have no file of labels, and so count as showing nothing.", missing)
    images = {
        str(file): (own or Annotated(checked_boxes([])))._replace(splits=split)
        for (file, split), own in zip(splits.items(), found, strict=True)
    }
    numbers = {int(k) for each in images.values() for k in each.boxes[:, 4]}
    return Annotations(path, names or {k: str(k) for k in sorted(numbers)}, images, _as_paths)


def _as_paths(names: Sequence[str]) -> list[Path]:
    return list(map(as_path, names))


def _config(path: Path) -> Any:
    try:
        # This loader leaves every value text, so that a class "no" or "007" keeps its name.
        return yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
    except yaml.YAMLError as error:
        raise ValueError(
            " ".join(str(error).replace('in "<byte string>",', "at").split())
        ) from error


def _splits(path: Path, config: dict[str, Any]) -> dict[Path, tuple[str, ...]]:
    """Return the splits that list each image."""
    found: dict[Path, tuple[str, ...]] = {}
    for split in _SPLITS:
        entries = config.get(split) or []
        for entry in [entries] if isinstance(entries, str) else entries:
            if entry in ("null", "~"):
                continue
            if not (place := _located(path, config.get("path") or "", entry)).exists():
                if split != "test":
                    raise InputError(
                        f"{path} names {place}, which does not exist. Correct its path."
                    )
                log.warning("There is no %s, so the split test is left out.", place)
                continue  # Exports name that split even if it is empty.
            for file in _images_in(place):
                found[file] = tuple(dict.fromkeys((*found.get(file, ()), split)))
    if not found:
        raise ValueError("its train, val and test name no images")
    return found


def _located(path: Path, start: str, entry: str) -> Path:
    """Find a split's folder or list. The file's own `path` is often that of another machine."""
    folder, entry = path.absolute().parent, entry.replace("\\", "/")
    # Roboflow writes ../train/images for a folder beside the file.
    places = (folder / start / entry, folder / entry, folder / entry.removeprefix("../"))
    return next((each for each in places if each.resolve().exists()), places[0]).resolve()


def _images_in(place: Path) -> list[Path]:
    if place.is_dir():
        return [place / name for name in sorted(files_below(place)) if is_image_name(name)]
    lines = place.read_text(encoding="utf-8-sig").replace("\\", "/").splitlines()
    return [place.parent / line.strip() for line in lines if line.strip()]


def _labels_of(image: Path, names: dict[int, str], has_keypoints: bool) -> Annotated | None:
    text = without_suffix(str(image))
    file = as_path(re.sub(r"(.*)/images/", r"\1/labels/", text) + ".txt")
    if not file.is_file():
        return None
    rows, outlines = [], []
    with parsing(file, "YOLO's labels, a class and a box or polygon in shares of the image"):
        lines = file.read_text(encoding="utf-8-sig").splitlines()
        for words in dict.fromkeys(tuple(line.split()) for line in lines if line.strip()):
            number, *values = map(float, words[:5] if has_keypoints else words)
            if number < 0 or number % 1 or (names and number not in names):
                raise ValueError(f"the dataset has no class {words[0]}")
            if len(values) < 4 or len(values) % 2:
                raise ValueError(f"a line has {len(words)} numbers")
            points = np.reshape(values, (-1, 2))
            is_box = len(points) == 2  # its centre, and then its sides
            reach = points[0] + points[1] * [[-0.5], [0.5]] if is_box else points
            corners = reach if is_box else (reach.min(axis=0), reach.max(axis=0))
            rows.append([*corners[0], *corners[1], number, 0])
            outlines.append(None if is_box else [points])
        return Annotated(checked_boxes(rows), outlines)
