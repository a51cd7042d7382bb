"""Large images, cut into overlapping tiles. A run takes each tile for an image of its own."""

import math
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.sources.boxes.annotations import boxes_in_window
from eclad_rapids.sources.decoding import decode, digest, flatten, for_display, reading
from eclad_rapids.sources.files import ImageFiles
from eclad_rapids.sources.labels import main_classes
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.sources.source import Decoded, Source, prepare
from eclad_rapids.sources.transforms import UserTransform
from eclad_rapids.sources.windows import Size, Window, shrunk_to

OVERLAP = 0.25  # the least share of a tile that the next one repeats
_TILE_NAME = re.compile(r"(.*)@y(\d+)x(\d+)", re.DOTALL)


def corners(size: Size, side: int) -> list[tuple[int, int]]:
    """Return the top and left of evenly spaced tiles that cover an image."""
    rooms = [max(0, length - side) for length in size]
    ys, xs = (
        np.linspace(0, room, math.ceil(room / (side * (1 - OVERLAP))) + 1).round().astype(int)
        for room in rooms
    )
    return [(y, x) for y in ys.tolist() for x in xs.tolist()]


def place_of(name: str) -> tuple[str, int, int]:
    """Return the image, the top and the left that a tile's name stands for."""
    found = _TILE_NAME.fullmatch(name)
    assert found is not None
    return found[1], int(found[2]), int(found[3])


class _LastImage:
    """The image that was decoded last, from which the next tiles are usually cut too."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.name = ""
        self.decoded: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


@dataclass(frozen=True)
class Tiles(Source):
    """Tiles, whose size is that of their whole image and whose window is their place in it."""

    images: ImageFiles
    last: _LastImage = field(default_factory=_LastImage, compare=False)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.images.names)}

    def _image_of(self, index: int) -> int:
        return self._positions[place_of(self.names[index])[0]]

    @property
    def location(self) -> str:
        return self.images.location

    def address(self, index: int) -> str:
        return self.images.address(self._image_of(index))

    def exists(self, index: int) -> bool:
        return self.images.exists(self._image_of(index))

    def stamp(self, index: int) -> int:
        return self.images.stamp(self._image_of(index))

    def file_format(self, index: int) -> str:
        return self.images.file_format(self._image_of(index))

    def decoding_bytes(self, threads: int) -> int:
        return self.images.decoding_bytes(1)

    def ready_for(self, preprocessing: Preprocessing, transform: UserTransform | None) -> Source:
        return self.prepared_by(preprocessing, transform)

    def _cut(self, index: int) -> tuple[Image.Image, Image.Image, int]:
        """Return a tile, its whole image, and its digest."""
        (name, top, left), side = place_of(self.names[index]), self.preprocessing.tile or 0
        with self.last.lock:
            if self.last.name != name:
                self.last.name, self.last.decoded = "", None  # Two at once would double the memory.
                content = self.images.content(self._image_of(index))
                with reading(self.address(index)):
                    picture = flatten(decode(content, self.preprocessing.intensity_range))
                    picture.load()
                self.last.name, self.last.decoded = name, (picture, digest(content))
            picture, of_file = self.last.decoded
        box = (left, top, min(left + side, picture.width), min(top + side, picture.height))
        with reading(self.address(index)):
            return picture.crop(box), picture, digest(f"{of_file} {top} {left}".encode())

    def picture(self, index: int) -> Image.Image:
        return self._cut(index)[0]

    def read(self, index: int) -> Decoded:
        tile, whole, own = self._cut(index)
        pixels, _, window = prepare(tile, self.preprocessing, self.transform, self.address(index))
        moved = np.add(window, place_of(self.names[index])[1:] * 2)
        return Decoded(pixels, whole.size[::-1], Window(*moved.tolist()), own)

    def digest(self, index: int) -> int:
        return self._cut(index)[2]

    def _unchanged(self, index: int) -> tuple[Image.Image, Image.Image]:
        tile, whole, own = self._cut(index)
        if self.digests is not None and own != self.digests[index]:
            raise InputError(f"{self.address(index)} has changed since the run. Put it back.")
        return tile, whole

    def whole(self, index: int, side: int = 0) -> np.ndarray:
        return for_display(self._unchanged(index)[1], self.preprocessing)

    def with_overview(self, index: int, side: int) -> tuple[Image.Image, Image.Image]:
        """Return a tile for a page, and its whole image with no side over `side`."""
        tile, whole = self._unchanged(index)
        small = whole.resize(shrunk_to(whole.size, side), Image.Resampling.NEAREST)
        first, second = (Image.fromarray(for_display(x, self.preprocessing)) for x in (tile, small))
        return first, second


def image_names(names: Sequence[str], preprocessing: Preprocessing) -> list[str]:
    """Return the image that each of a run's names is, or is a tile of."""
    return [place_of(name)[0] for name in names] if preprocessing.tile else list(names)


def tiled(images: Source, *, skip_unreadable: bool = False) -> Tiles:
    """Cut images into tiles. Only boxes can label a tile, and other labels become a column."""
    side = images.preprocessing.tile or 0
    if not isinstance(images, ImageFiles) or getattr(images, "in_memory", None):
        raise InputError("Tiles are cut from files. Save the images, and give their folder.")

    def size_of(index: int) -> Size:
        try:
            size = images.upright_size(index)
        except InputError:
            if skip_unreadable:
                return side, side  # Its one tile is skipped when it is read.
            raise
        if images.annotations is not None:
            images.annotations.require_size(images.names[index], size)
        return size

    with ThreadPoolExecutor() as threads:
        sizes = list(threads.map(size_of, range(len(images))))
    places = [(k, *corner) for k, size in enumerate(sizes) for corner in corners(size, side)]
    names = [f"{images.names[k]}@y{top:05d}x{left:05d}" for k, top, left in places]
    log.info("%d images are cut into %d tiles of %d px", len(images), len(names), side)
    rows = np.array(places)
    columns = images.manifest_columns().reindex(rows[:, 0]).set_axis(names)
    columns = columns.assign(tile_top=rows[:, 1].astype(str), tile_left=rows[:, 2].astype(str))
    labels, classes = None, np.zeros(len(names), int)
    if images.annotations is not None and images.labels is not None:
        labels = np.array([_labels_in(images, sizes[k], k, y, x, side) for k, y, x in places])
        classes = main_classes(labels > 0)
    elif images.labels is None and any(images.class_names):
        columns["image_label"] = np.take(images.class_names, images.classes[rows[:, 0]])
    shared = {each.name: getattr(images, each.name) for each in fields(Source)}
    own = {"names": names, "classes": classes, "labels": labels, "columns": pd.DataFrame(columns)}
    return Tiles(images=replace(images, columns=None), **shared | own)


def _labels_in(images: Source, size: Size, image: int, y: int, x: int, side: int) -> list[float]:
    """Label a tile for each class: 1, 0, or NaN if it shows only the lesser part of such a box."""
    assert images.annotations is not None
    boxes = images.annotations.images[images.names[image]].boxes
    seen = boxes_in_window(boxes, Window(y, x, y + side, x + side), size)
    numbers = {name: number for number, name in images.annotations.class_names.items()}
    unscored = [seen[seen[:, 4] == numbers[name], 5] for name in images.class_names]
    return [0 if not len(each) else np.nan if each.all() else 1 for each in unscored]
