"""`--jpeg-decoder device`: decoding and resizing where the network runs, by nvJPEG on a GPU."""

import io
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image

from eclad_rapids._fallbacks import report_fallback
from eclad_rapids.backend.device import Device
from eclad_rapids.errors import InputError, first_line
from eclad_rapids.sources.decoding import digest, open_header, reading
from eclad_rapids.sources.files import ImageFiles
from eclad_rapids.sources.preprocessing import resize_tensors
from eclad_rapids.sources.source import Batch, Decoded, Source
from eclad_rapids.sources.windows import Size, Window

_END_OF_IMAGE = b"\xff\xd9"
# The mean difference from Pillow's pixels that an image may have, on a scale of 0 to 255.
# Some is expected, since decoders differ in how they upsample the chroma.
_MAX_DIFFERENCE = 4
_MIN_TORCHCODEC = (0, 17)  # In older ones, nvJPEG's hardware engine ignores the CUDA stream.


def require_device_decoding(images: Source) -> None:
    """Refuse `--jpeg-decoder device` if these images or this installation cannot use it."""
    obstacle = None
    if not isinstance(images, ImageFiles) or images.transform is not None:
        obstacle = "cannot run a Dataset's code or a `transform`"
    elif (interpolation := images.preprocessing.interpolation) not in ("bilinear", "bicubic"):
        obstacle = f"cannot resize with --interpolation {interpolation}"
    elif not any(name.lower().endswith((".jpg", ".jpeg")) for name in images.names):
        obstacle = "reads JPEG files, and the data has none"
    if obstacle:
        raise InputError(f"--jpeg-decoder device {obstacle}. Drop it.")
    if find_spec("torchcodec") is None or _torchcodec_release() < _MIN_TORCHCODEC:
        raise InputError(
            "--jpeg-decoder device needs TorchCodec 0.17 or later. "
            'Run pip install ".[jpeg]" in the source folder.'
        )


def _torchcodec_release() -> tuple[int, ...]:
    return tuple(map(int, metadata.version("torchcodec").split(".")[:2]))


class _Jpeg(NamedTuple):
    """A JPEG file that has been read, and is yet to be decoded on the device."""

    content: bytes
    size: Size
    window: Window
    digest: int


class DeviceDecoder:
    """A reader that decodes plain JPEG files on the device, and leaves other files to Pillow."""

    def __init__(self, images: Source) -> None:
        assert isinstance(images, ImageFiles)  # as `require_device_decoding` has made sure
        self._images = images
        self._is_trusted: bool | None = None  # None until a batch has been compared with Pillow's
        self._has_reported_refusal = False

    def read_many(self, indices: Sequence[int], device: Device) -> Batch:
        """Read a batch. The first that the device decodes is compared with Pillow's result."""
        if self._is_trusted is False:
            return self._images.read_many(indices, device)
        files = list(device.threads.map(self._read, indices))
        if any(isinstance(file, Decoded) for file in files):
            message = "Pillow decoded the files that are not whole, upright, ordinary JPEG files."
            report_fallback("decoder", message)
        try:
            pixels = self._pixels(files, device)
        except RuntimeError as error:
            files = self._replace_refused(files, indices, device, first_line(error))
            try:
                pixels = self._pixels(files, device)
            except RuntimeError as error:  # Each file passes alone, but not the batch.
                self._switch_to_pillow(first_line(error))
                return self._images.read_many(indices, device)
        if self._is_trusted is None and any(isinstance(file, _Jpeg) for file in files):
            reference = self._images.read_many(indices, device)
            if fault := _describe_mismatch(pixels.cpu(), reference.pixels):
                self._switch_to_pillow(fault)
                return reference
            if self._is_trusted is None:  # Another thread may have switched to Pillow meanwhile.
                self._is_trusted = True
        return Batch.of(pixels, files)

    def _switch_to_pillow(self, fault: str) -> None:
        self._is_trusted = False
        message = f"Decoding on the device failed ({fault}). Using Pillow from here on."
        report_fallback("decoder", message)

    def _replace_refused(
        self, files: Sequence[_Jpeg | Decoded], indices: Sequence[int], device: Device, cause: str
    ) -> list[_Jpeg | Decoded]:
        """Try each file alone, and have Pillow decode those that the device refuses."""
        files = list(files)
        jpegs = [i for i, file in enumerate(files) if isinstance(file, _Jpeg)]
        refused = [i for i in jpegs if not self._can_decode(files[i], device)]
        for i in refused:
            files[i] = self._images.read(indices[i])  # If the file is damaged, this names it.
        if len(refused) == len(jpegs) > 1:
            self._switch_to_pillow(cause)
        elif refused and not self._has_reported_refusal:
            self._has_reported_refusal = True
            report_fallback(
                "decoder",
                f"The device refused {self._images.names[indices[refused[0]]]} ({cause}). "
                "Pillow decodes it, and any other file that is refused.",
            )
        return files

    def _can_decode(self, file: _Jpeg | Decoded, device: Device) -> bool:
        try:
            self._pixels([file], device)
        except RuntimeError:
            return False
        return True

    def _read(self, index: int) -> _Jpeg | Decoded:
        """Return a plain JPEG file undecoded, and any other file decoded by Pillow."""
        content, preprocessing = self._images.content(index), self._images.preprocessing
        with reading(self._images.address(index)):
            header = open_header(io.BytesIO(content))
            # Only Pillow can be relied on to notice a file that was cut short.
            is_plain = content.endswith(_END_OF_IMAGE) and _is_plain(header, preprocessing.channels)
        if not is_plain:
            return self._images.read(index)
        size = (header.height, header.width)
        return _Jpeg(content, size, preprocessing.window(size), digest(content))

    def _pixels(self, files: Sequence[_Jpeg | Decoded], device: Device) -> torch.Tensor:
        return device.on_own_stream(lambda: self._decode(files, device))

    def _decode(self, files: Sequence[_Jpeg | Decoded], device: Device) -> torch.Tensor:
        """Decode and resize the JPEG files, and stack them in order with Pillow's images."""
        from torchcodec.decoders import decode_jpeg

        preprocessing = self._images.preprocessing
        jpegs = [file for file in files if isinstance(file, _Jpeg)]
        mode = "RGB" if preprocessing.channels == 3 else "GRAY"

        def decode_and_resize(rows: slice) -> torch.Tensor:
            contents = [jpeg.content for jpeg in jpegs[rows]]
            return resize_tensors(
                preprocessing, decode_jpeg(contents, mode=mode, device=device.torch)
            )

        largest_bytes = max((3 * jpeg.size[0] * jpeg.size[1] for jpeg in jpegs), default=1)
        parts = device.map_slices(decode_and_resize, len(jpegs), largest_bytes)
        decoded = (image for part in parts for image in part)
        return torch.stack(
            [
                next(decoded)
                if isinstance(file, _Jpeg)
                else device.send(torch.from_numpy(np.array(file.pixels)))
                for file in files
            ]
        )


def _is_plain(header: Image.Image, channels: int) -> bool:
    """Say whether a picture is an upright JPEG, in grey or in the usual YCbCr."""
    return (
        header.format == "JPEG"
        and (header.mode == "L" or (header.mode, channels) == ("RGB", 3))
        and header.info.get("adobe_transform") != 0
        and header.getexif().get(ExifTags.Base.Orientation, 1) == 1
    )


def _describe_mismatch(found: torch.Tensor, wanted: torch.Tensor) -> str | None:
    """Say how far the worst image is from Pillow's, or return None if all are close enough."""
    worst = float((found.float() - wanted).abs().mean(dim=(1, 2, 3)).max())
    return f"an image is {worst:.0f} levels from Pillow's" if worst > _MAX_DIFFERENCE else None
