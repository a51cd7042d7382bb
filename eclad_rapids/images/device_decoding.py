"""`--jpeg-decoder device`: decoding and resizing where the network runs, by nvJPEG on a GPU."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image

from eclad_rapids._progress import log
from eclad_rapids.backend.device import Device
from eclad_rapids.errors import InputError, first_line
from eclad_rapids.images.decoding import digest, open_header, reading
from eclad_rapids.images.sources import Batch, Decoded, ImageFiles, ImageSource
from eclad_rapids.images.windows import Size, Window

_END_OF_IMAGE = b"\xff\xd9"
# In levels of 255, on average over an image. Decoders differ in how they upsample the chroma.
_MAX_DIFFERENCE = 4


def require_device_decoding(images: ImageSource) -> None:
    obstacle = None
    if not isinstance(images, ImageFiles) or images.transform is not None:
        obstacle = "cannot run a Dataset's code or a `transform`"
    elif (interpolation := images.preprocessing.interpolation) not in ("bilinear", "bicubic"):
        obstacle = f"cannot resize with --interpolation {interpolation}"
    elif not any(name.lower().endswith((".jpg", ".jpeg")) for name in images.names):
        obstacle = "reads JPEG files, and the data has none"
    if obstacle:
        raise InputError(f"--jpeg-decoder device {obstacle}. Drop it.")
    if find_spec("torchcodec") is None:
        raise InputError(
            "--jpeg-decoder device needs TorchCodec. "
            'Run pip install ".[jpeg]" in the source folder.'
        )


class _Jpeg(NamedTuple):
    content: bytes
    size: Size
    window: Window
    digest: int


class DeviceDecoder:
    """Takes the plain JPEG files of a batch, and leaves the others to Pillow."""

    def __init__(self, images: ImageFiles) -> None:
        self._images = images
        self._is_trusted: bool | None = None

    def read_many(self, indices: Sequence[int], device: Device) -> Batch:
        if self._is_trusted is False:
            return self._images.read_many(indices, device)
        files = list(device.threads.map(self._read, indices))
        fault = None
        try:
            batch = Batch.of(self._pixels(files, device), files)
        except RuntimeError as error:
            fault = first_line(error)
        if fault is None and (self._is_trusted or all(isinstance(f, Decoded) for f in files)):
            return batch
        # If a file is to blame, this names it.
        reference = self._images.read_many(indices, device)
        fault = fault or _difference(batch.pixels.cpu(), reference.pixels)
        if fault is None:
            self._is_trusted = self._is_trusted is not False  # Another block may have failed.
            return batch
        self._is_trusted = False
        log.warning("Decoding on the device failed (%s). Using Pillow from here on.", fault)
        return reference

    def _read(self, index: int) -> _Jpeg | Decoded:
        path, preprocessing = (
            self._images.root / self._images.names[index],
            self._images.preprocessing,
        )
        with reading(path):
            content = path.read_bytes()
            header = open_header(content)
            # Only Pillow can be relied on to notice a file that was cut short.
            is_plain = content.endswith(_END_OF_IMAGE) and _is_plain(header, preprocessing.channels)
        if not is_plain:
            return self._images.read(index)
        size = (header.height, header.width)
        return _Jpeg(content, size, preprocessing.window(size), digest(content))

    def _pixels(self, files: Sequence[_Jpeg | Decoded], device: Device) -> torch.Tensor:
        from torchcodec.decoders import decode_jpeg

        preprocessing = self._images.preprocessing
        jpegs = [file for file in files if isinstance(file, _Jpeg)]
        mode = "RGB" if preprocessing.channels == 3 else "GRAY"

        def work(rows: slice) -> torch.Tensor:
            contents = [jpeg.content for jpeg in jpegs[rows]]
            return preprocessing.resize_tensors(
                decode_jpeg(contents, mode=mode, device=device.torch)
            )

        largest = max((3 * jpeg.size[0] * jpeg.size[1] for jpeg in jpegs), default=1)
        decoded = (image for part in device.map_slices(work, len(jpegs), largest) for image in part)
        return torch.stack(
            [
                next(decoded)
                if isinstance(file, _Jpeg)
                else device.send(torch.from_numpy(np.array(file.pixels)))
                for file in files
            ]
        )


def _is_plain(header: Image.Image, channels: int) -> bool:
    """Upright, and in grey or the usual YCbCr."""
    return (
        header.format == "JPEG"
        and (header.mode == "L" or (header.mode, channels) == ("RGB", 3))
        and header.info.get("adobe_transform") != 0
        and header.getexif().get(ExifTags.Base.Orientation, 1) == 1
    )


def _difference(found: torch.Tensor, wanted: torch.Tensor) -> str | None:
    worst = float((found.float() - wanted).abs().mean(dim=(1, 2, 3)).max())
    return f"an image is {worst:.0f} levels from Pillow's" if worst > _MAX_DIFFERENCE else None
