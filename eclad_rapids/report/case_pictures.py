"""Reading a run's images for its pages: the originals, or else the store's small previews."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.report.pictures import jpeg_uri, outlined
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.preprocessing import FROM_DATASET
from eclad_rapids.sources.previews import preview
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.tiles import Tiles, place_of
from eclad_rapids.sources.windows import Size, Window

_MAX_SIDE, _OVERVIEW_SIDE = 1536, 320
_ONLY_EXAMPLES = "so the page has only the store's small examples"


class CasePicture(NamedTuple):
    """Holds an image in its own aspect ratio, and the part of it that the model saw."""

    picture: Image.Image
    window: Window  # in shares of the picture's height and width
    is_preview: bool  # whether it is only that part, at no more than the model's size
    place: Image.Image | None = None  # for a tile: its whole image, with the tile marked


def case_picture(source: Source, image: int, window: Window, size: Size) -> CasePicture:
    """Read an original, whose `window` is in pixels of its own `size`."""
    if isinstance(source, Tiles) and window.is_known:
        return _tile_picture(source, image, window, size)
    if (pixels := source.whole(image, _MAX_SIDE)) is None:
        return preview_picture(preview(source, image), window)
    if not window.is_known:
        address = source.address(image)
        raise InputError(f"The run's transform hides which part of {address} the model saw.")
    picture = Image.fromarray(pixels)
    picture.thumbnail((_MAX_SIDE, _MAX_SIDE), Image.Resampling.LANCZOS)
    return CasePicture(picture, Window(*np.divide(window, [*size, *size]).tolist()), False)


def _tile_picture(source: Tiles, image: int, window: Window, size: Size) -> CasePicture:
    """Show a tile with all its detail, which a picture of the whole image would lose."""
    tile, place = source.with_overview(image, _OVERVIEW_SIDE)
    _, top, left = place_of(source.names[image])
    corners = np.array([left, top, left + tile.width, top + tile.height]) * place.width / size[1]
    for grown, colour in ((3, "black"), (2, "yellow")):
        ImageDraw.Draw(place).rectangle(
            (corners + np.repeat([-grown, grown], 2)).tolist(), None, colour, grown
        )
    shares = np.subtract(window, [top, left] * 2) / (tile.size[::-1] * 2)
    tile.thumbnail((_MAX_SIDE, _MAX_SIDE), Image.Resampling.LANCZOS)
    return CasePicture(tile, Window(*shares.tolist()), False, place)


def preview_picture(pixels: np.ndarray, window: Window) -> CasePicture:
    """Stretch a preview of the model's input back to the shape that its window has in the image."""
    picture = Image.fromarray(pixels)
    if window.is_known:
        sides = np.array([window.right - window.left, window.bottom - window.top])
        width, height = (sides * max(picture.size) / sides.max()).round().clip(1).astype(int)
        picture = picture.resize((width, height), Image.Resampling.BICUBIC)
    return CasePicture(picture, Window.whole((1, 1)), True)


class CasePictures:
    """Finds the best picture of each image. `data` is as `write_report` takes it."""

    def __init__(self, run: StoredRun, data: Any) -> None:
        self._sizes, self._windows = map(run.store.read, ("image_size", "image_window"))
        self._previews = run.examples().previews()
        self._failures: list[str] = []
        self.remark = ""
        """Why the page lacks some or all of the originals, if it does."""
        self._source = self._originals(run, data)

    def _originals(self, run: StoredRun, data: Any) -> Source | None:
        """Return the run's images, or None if they are out of reach."""
        if run.image_root is None and data is None:
            self.remark = (
                f"The images came from a Dataset, {_ONLY_EXAMPLES}. For more, pass it as "
                "write_report(run, data=...)."
            )
            return None
        source = replace(run.source(data), digests=run.store.read("image_digest"))
        if source.location is None and source.preprocessing.transform not in (None, FROM_DATASET):
            raise InputError(
                "The run's images went through your own transform, so the report cannot tell "
                "whether this Dataset is the same. Leave `data` out, or extract from the files."
            )
        if np.isnan(self._windows).all():
            self.remark = (
                f"The run's transform hides which part of an image the model saw, {_ONLY_EXAMPLES}."
            )
        elif any(map(source.exists, self._previews)):
            return source
        elif data is not None:
            source.require_all(sorted(self._previews))
        else:
            self.remark = (
                f"The images are no longer in {source.location}, {_ONLY_EXAMPLES}. For more, run "
                "`eclad report --data FOLDER` with their new folder."
            )
        return None

    def is_available(self) -> np.ndarray:
        """Say for each image whether there may be a picture of it."""
        is_available = np.full(len(self._sizes), self._source is not None)
        is_available[list(self._previews)] = True
        return is_available

    def picture(self, image: int) -> CasePicture | None:
        window = Window(*self._windows[image])
        if self._source is not None:
            try:
                return case_picture(self._source, image, window, self._sizes[image])
            except InputError as error:
                self._failures.append(str(error))
        return preview_picture(self._previews[image], window) if image in self._previews else None

    def warn(self) -> None:
        """Tell the user of any originals that the page lacks."""
        if self._failures:
            self.remark = (
                f"Of the images for this page, {len(self._failures):,} could not be used. They are "
                f"left out, or shown small from the store. The first: {min(self._failures)}"
            )
        if self.remark:
            log.warning("%s", self.remark)


class Tile(NamedTuple):
    """Holds one example of a concept, as the model was shown it."""

    image: int  # its position in the run
    name: str
    pixels: np.ndarray
    mask: np.ndarray


def typical_tiles(run: StoredRun, concept: int, limit: int) -> list[Tile]:
    """Return up to `limit` examples, taken in turn from the concept's main classes."""
    names, classes = run.store.read("image_name"), run.classes()
    by_class: dict[int, list[Tile]] = {k: [] for k in run.summary.classes_to_show(concept).tolist()}
    for image, pixels, masks in run.examples().of(concept):
        tile = Tile(image, str(names[image]), pixels, masks[concept])
        by_class.setdefault(classes[image], []).append(tile)
    turns = zip_longest(*by_class.values())
    return list(islice(filter(None, chain.from_iterable(turns)), limit))


def outlined_tiles(
    run: StoredRun,
    concept: int,
    limit: int,
    draw: Callable[[np.ndarray, np.ndarray], np.ndarray] = outlined,
) -> list[tuple[str, str]]:
    """Return the name of each of the `typical_tiles`, and a data URI with the concept outlined."""
    tiles = typical_tiles(run, concept, limit)
    return [(tile.name, jpeg_uri(draw(tile.pixels, tile.mask))) for tile in tiles]
