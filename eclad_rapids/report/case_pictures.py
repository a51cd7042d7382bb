"""Reading a run's images for its pages: the originals, or else the store's small previews."""

import io
from collections.abc import Callable
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from eclad_rapids._files import is_path
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError
from eclad_rapids.images import decoding
from eclad_rapids.images.decoding_memory import room_to_decode
from eclad_rapids.images.windows import Size, Window
from eclad_rapids.report.pictures import jpeg_uri, outlined
from eclad_rapids.runs.stored_run import StoredRun

_MAX_SIDE = 1536
_ONLY_EXAMPLES = "so the page has only the store's small examples"


class CasePicture(NamedTuple):
    """Holds an image in its own aspect ratio, and the part of it that the model saw."""

    picture: Image.Image
    window: Window  # in shares of the picture's height and width
    is_preview: bool  # whether it is only that part, at no more than the model's size


def whole_picture(pixels: np.ndarray, window: Window, size: Size) -> CasePicture:
    """Wrap the pixels of a whole image, whose `window` is in pixels of its own `size`."""
    picture = Image.fromarray(pixels)
    picture.thumbnail((_MAX_SIDE, _MAX_SIDE), Image.Resampling.LANCZOS)
    return CasePicture(picture, Window(*np.divide(window, [*size, *size]).tolist()), False)


def preview_picture(pixels: np.ndarray, window: Window) -> CasePicture:
    """Stretch a preview of the model's input back to the shape that its window has in the image."""
    picture = Image.fromarray(pixels)
    if window.is_known:
        sides = np.array([window.right - window.left, window.bottom - window.top])
        width, height = (sides * max(picture.size) / sides.max()).round().clip(1).astype(int)
        picture = picture.resize((width, height), Image.Resampling.BICUBIC)
    return CasePicture(picture, Window.whole((1, 1)), True)


def _given_folder(data: Any) -> Path:
    if is_path(data) and Path(data).is_dir():
        return Path(data)
    from eclad_rapids.pipeline.original_inputs import folder_of  # This imports PyTorch.

    return folder_of(data)


class CasePictures:
    """Finds the best picture of each image. `data` is as `write_report` takes it."""

    def __init__(self, run: StoredRun, data: Any) -> None:
        self._run = run
        self._names = run.store.read("image_name")
        self._sizes, self._digests = run.store.read("image_size"), run.store.read("image_digest")
        self._windows = run.store.read("image_window")
        self._previews = run.examples().previews()
        self._failures: list[str] = []
        self.remark = ""
        """Why the page lacks some or all of the originals, if it does."""
        root = run.image_root
        self._read = self._dataset_reader(data) if root is None else self._file_reader(root, data)
        """Reads an original. It is None if they are out of reach."""

    def is_available(self) -> np.ndarray:
        """Say for each image whether there may be a picture of it."""
        is_available = np.full(len(self._names), self._read is not None)
        is_available[list(self._previews)] = True
        return is_available

    def picture(self, image: int) -> CasePicture | None:
        if self._read is not None:
            try:
                return self._read(image)
            except InputError as error:
                self._failures.append(str(error))
        if image not in self._previews:
            return None
        return preview_picture(self._previews[image], Window(*self._windows[image]))

    def warn(self) -> None:
        """Tell the user of any originals that the page lacks."""
        if self._failures:
            self.remark = (
                f"Of the images for this page, {len(self._failures):,} could not be used. They are "
                f"left out, or shown small from the store. The first: {min(self._failures)}"
            )
        if self.remark:
            log.warning("%s", self.remark)

    def _dataset_reader(self, data: Any) -> Callable[[int], CasePicture] | None:
        if data is None:
            self.remark = (
                f"The images came from a Dataset, {_ONLY_EXAMPLES}. For more, pass it as "
                "write_report(run, data=...)."
            )
            return None
        from eclad_rapids.pipeline.original_inputs import dataset_reader

        return partial(self._from_dataset, dataset_reader(self._run.store, self._run.plan, data))

    def _file_reader(self, root: Path, data: Any) -> Callable[[int], CasePicture] | None:
        if np.isnan(self._windows).all():
            self.remark = (
                f"The run's transform hides which part of an image the model saw, {_ONLY_EXAMPLES}."
            )
            return None
        folder = root if data is None else _given_folder(data)
        if any((folder / self._names[image]).is_file() for image in self._previews):
            return partial(self._from_file, folder)
        if data is not None:
            raise InputError(f"{folder} lacks {self._names[0]}. Give the run's images with --data.")
        self.remark = (
            f"The images are no longer in {root}, {_ONLY_EXAMPLES}. For more, give their folder to "
            "`eclad report --data`."
        )
        return None

    def _from_file(self, folder: Path, image: int) -> CasePicture:
        path, window = folder / self._names[image], Window(*self._windows[image])
        with decoding.reading(path):
            content = path.read_bytes()
        if decoding.digest(content) != self._digests[image]:
            raise InputError(f"{path} has changed since the run. Put the old file back.")
        if not window.is_known:
            raise InputError(f"The run's transform hides which part of {path} the model saw.")
        with decoding.reading(path):
            header = decoding.open_header(io.BytesIO(content))
            header.draft(None, (_MAX_SIDE, _MAX_SIDE))  # A large JPEG then decodes much faster.
            with room_to_decode(decoding.decoding_bytes(header)):
                used = self._run.plan.preprocessing
                picture = decoding.flatten(decoding.decode_pixels(header, used.intensity_range))
                pixels = decoding.for_display(picture, used)
                return whole_picture(pixels, window, self._sizes[image])

    def _from_dataset(
        self, read: Callable[[int], tuple[np.ndarray, bool]], image: int
    ) -> CasePicture:
        (pixels, is_whole), window = read(image), Window(*self._windows[image])
        if is_whole:
            return whole_picture(pixels, window, self._sizes[image])
        return preview_picture(pixels, window)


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


def outlined_tiles(run: StoredRun, concept: int, limit: int) -> list[tuple[str, str]]:
    """Return the name of each of the `typical_tiles`, and a data URI with the concept outlined."""
    tiles = typical_tiles(run, concept, limit)
    return [(tile.name, jpeg_uri(outlined(tile.pixels, tile.mask))) for tile in tiles]
