"""Images that are files, on a disk or at a URL."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from eclad_rapids._remote import RemotePath
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.decoding import (
    DECODING_LIMIT,
    decode,
    decode_pixels,
    decoding_bytes,
    digest,
    flatten,
    for_display,
    open_header,
    reading,
    room_to_decode,
)
from eclad_rapids.sources.file_names import stamp_of
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.sources.source import NO_STAMP, Decoded, Source, as_picture, prepare
from eclad_rapids.sources.transforms import UserTransform

_MAX_HEADERS = 2000  # With more files, `decoding_bytes` reads no headers and assumes the worst.
_FILES_TO_LOOK_AT, _PIXELS_TO_LOOK_AT = 32, 8_000_000


@dataclass(frozen=True)
class ImageFiles(Source):
    """Images that are read from files. Their names are paths below `root`."""

    root: Path

    @property
    def location(self) -> str:
        return str(self.root)

    def address(self, index: int) -> str:
        return str(self.root / self.names[index])

    def exists(self, index: int) -> bool:
        return (self.root / self.names[index]).is_file()

    def ready_for(self, preprocessing: Preprocessing, transform: UserTransform | None) -> Source:
        if transform is not None:  # It might not resize, so measure its output on a real picture.
            size = transform.output_size(self._first_readable_picture())
            preprocessing = replace(preprocessing, size=size).checked()
        return self.prepared_by(preprocessing, transform)

    def _first_readable_picture(self) -> Image.Image:
        for index in range(len(self)):
            with suppress(InputError):  # The run reports or skips an unreadable file later.
                return self.picture(index)
        return self.picture(0)  # None is readable, so raise the first one's error.

    def content(self, index: int) -> bytes:
        with reading(path := self.root / self.names[index]):
            return path.read_bytes()

    def open(self, index: int) -> BinaryIO:
        return (self.root / self.names[index]).open("rb")

    @contextmanager
    def _header(self, index: int) -> Iterator[Image.Image]:
        with reading(self.address(index)), self.open(index) as file:
            yield open_header(file)

    def upright_size(self, index: int) -> tuple[int, int]:
        """Return an image's height and width, as far as possible without decoding it."""
        with self._header(index) as header:
            # A PNG's own method would decode it, to look for the tag behind the pixels too.
            is_turned = Image.Image.getexif(header).get(ExifTags.Base.Orientation, 1) > 4
            return header.size if is_turned and header.format != "TIFF" else header.size[::-1]

    @contextmanager
    def _decoded(self, index: int, content: bytes, side: int = 0) -> Iterator[Image.Image]:
        """Decode a file, and hold the memory that it takes for the block."""
        with reading(self.address(index)):
            header = open_header(io.BytesIO(content))
            if side:
                header.draft(None, (side, side))  # A large JPEG then decodes much faster.
            size = decoding_bytes(header)
        with room_to_decode(size):
            with reading(self.address(index)):
                picture = decode_pixels(header, self.preprocessing.intensity_range)
            yield picture

    def read(self, index: int) -> Decoded:
        with self._decoded(index, content := self.content(index)) as picture:
            prepared = prepare(picture, self.preprocessing, self.transform, self.address(index))
        if self.annotations is not None:
            self.annotations.require_size(self.names[index], prepared.size)
        return Decoded(*prepared, digest(content))

    def picture(self, index: int) -> Image.Image:
        with reading(self.address(index)):
            return decode(self.content(index), self.preprocessing.intensity_range)

    def whole(self, index: int, side: int = 0) -> np.ndarray:
        content, address = self.content(index), self.address(index)
        if self.digests is not None and digest(content) != self.digests[index]:
            raise InputError(f"{address} has changed since the run. Put the old file back.")
        with self._decoded(index, content, side) as picture, reading(address):
            return for_display(flatten(picture), self.preprocessing)

    def digest(self, index: int) -> int:
        return digest(self.content(index))

    def file_format(self, index: int) -> str:
        with self._header(index) as header:
            return f"{header.format} {header.mode}"

    def transparent_example(self) -> str | None:
        budget = _PIXELS_TO_LOOK_AT
        for index in range(0, len(self), max(1, len(self) // _FILES_TO_LOOK_AT)):
            with suppress(InputError), self._header(index) as header:
                if header.has_transparency_data and header.width * header.height <= budget:
                    budget -= header.width * header.height
                    if np.asarray(header.convert("RGBA").getchannel("A")).min() < 255:
                        return self.names[index]
        return None

    def stamp(self, index: int) -> int:
        with reading(path := self.root / self.names[index]):
            facts = stamp_of(path)
        return NO_STAMP if facts is None else digest(repr(facts).encode())

    def decoding_bytes(self, threads: int) -> int:
        if len(self) > _MAX_HEADERS or isinstance(self.root, RemotePath):
            return DECODING_LIMIT
        sizes = []
        for index in range(len(self)):
            # A bad file is for `read` to report, which keeps the work done before it.
            with suppress(InputError), self._header(index) as header:
                sizes.append(decoding_bytes(header))
        return min(sum(sorted(sizes)[-threads:]), DECODING_LIMIT)


@dataclass(frozen=True)
class LooseImages(ImageFiles):
    """Files, among which may be images that are in memory."""

    in_memory: Mapping[str, Any]  # by name

    def read(self, index: int) -> Decoded:
        if (name := self.names[index]) not in self.in_memory:
            return super().read(index)
        return Decoded(*prepare(self.in_memory[name], self.preprocessing, self.transform, name), 0)

    @property
    def are_model_inputs(self) -> bool:
        in_memory = list(self.in_memory.values())
        return len(in_memory) == len(self) and all(as_picture(each) is None for each in in_memory)

    def alone(self, index: int) -> Source | None:
        if (name := self.names[index]) in self.in_memory:
            return None
        return ImageFiles([name], ("",), np.zeros(1, int), self.preprocessing, self.root)


def image_files(
    root: Path, names: Sequence[str], classes: Sequence[str], *, numbered: bool = False
) -> ImageFiles:
    """Put the images in a run's order: by class, then by name."""
    if garbled := [name for name in names if name.encode(errors="replace").decode() != name]:
        raise InputError(
            f"These names are not UTF-8: {some_of(map(ascii, garbled))}. Rename them, or if it is "
            "the locale that is not, set PYTHONUTF8=1."
        )
    order = sorted(set(classes), key=int if numbered else str)
    positions = {name: position for position, name in enumerate(order)}
    pairs = sorted(zip(map(positions.get, classes), names, strict=True))
    numbers, names = zip(*pairs, strict=True)
    return ImageFiles(
        names=list(names),
        class_names=tuple(order),
        classes=np.array(numbers),
        preprocessing=Preprocessing(),
        root=root.resolve(),
        numbered=numbered,
    )
