"""The things that the user suspects, each given as an overlay, as masks or as a function."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from PIL import Image

from eclad_rapids._random import Stream, random_generator
from eclad_rapids._user_code import blaming, defined_in
from eclad_rapids.errors import InputError
from eclad_rapids.runs.ground_truth import find_masks
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import GRID, SUSPECT, Outlines, thing_key
from eclad_rapids.sources.decoding import read_picture
from eclad_rapids.sources.mask_legend import MaskLegend
from eclad_rapids.sources.mask_pixels import brightness_of
from eclad_rapids.sources.windows import Window

Placement = tuple[np.ndarray, Window, np.random.Generator]
"""An image's own size, the window of it that the model sees, and what draws an overlay's place."""

_MAX_MASKS = 32
_WHOLE_FROM = 0.9  # of both of an image's sides, from which an overlay is laid over all of it


@dataclass(frozen=True)
class Suspect:
    """Holds one suspect, with just one of its three forms."""

    name: str
    fingerprint: str
    overlay: Image.Image | None = None
    function: Callable[[Image.Image], Any] | None = None
    outlines: Outlines | None = None

    @property
    def key(self) -> str:
        return thing_key(SUSPECT, self.name)

    def added(self, pixels: torch.Tensor, placements: Iterable[Placement]) -> torch.Tensor:
        """Apply the overlay or the function to the (image, y, x, channel) pixels of some images."""
        pixels, size = pixels.float(), (pixels.shape[2], pixels.shape[1])
        if self.overlay is None:
            plain = pixels.clamp(0, 255).round().byte().expand(-1, -1, -1, 3).cpu().numpy()
            changes = np.stack([self._edited(each).astype(np.float32) - each for each in plain])
            return pixels + _in_channels_of(pixels, _beside(pixels, changes))
        layers = np.stack([np.asarray(_layer(self.overlay, *each, size)) for each in placements])
        colours, opacity = _beside(pixels, layers).float().split(3, dim=3)
        return pixels.lerp(_in_channels_of(pixels, colours), opacity / 255)

    def _edited(self, pixels: np.ndarray) -> np.ndarray:
        assert self.function is not None
        with blaming(f"The function of the suspect {self.name}"):
            result = self.function(Image.fromarray(pixels))
        edited = np.asarray(result.convert("RGB") if isinstance(result, Image.Image) else result)
        if edited.shape != pixels.shape or edited.dtype != np.uint8:
            raise InputError(
                f"The function of the suspect {self.name} gave {result!r:.60}. Make it return a "
                "PIL image of the size that it gets."
            )
        return edited


def _beside(pixels: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values).to(pixels.device, non_blocking=True)


def _in_channels_of(pixels: torch.Tensor, colours: torch.Tensor) -> torch.Tensor:
    return colours if pixels.shape[3] == 3 else colours.mean(dim=3, keepdim=True)


def _layer(
    overlay: Image.Image,
    image_size: np.ndarray,
    window: Window,
    rng: np.random.Generator,
    size: tuple[int, int],
) -> Image.Image:
    """Return what the model sees of an overlay. One smaller than the image lies anywhere."""
    window = window if window.is_known else Window.whole(tuple(image_size))
    sides, corner = image_size[::-1], np.array([window.left, window.top])
    seen = np.array([window.right, window.bottom]) - corner
    scale, layer = size / seen, Image.new("RGBA", size)
    is_whole = (overlay.size >= _WHOLE_FROM * sides).all()
    shown = ((sides if is_whole else overlay.size) * scale).round().clip(1).astype(int)
    place = -corner * scale if is_whole else rng.random(2) * (size - shown)
    layer.paste(overlay.resize(shown.tolist()), place.round().astype(int).tolist())
    return layer


def is_code(source: Any) -> bool:
    return callable(source) or str(source).rpartition(":")[0].endswith(".py")


def open_suspect(name: str, source: Any, run: StoredRun | None) -> Suspect | None:
    """Read a suspect. Masks need a run, and give None without one."""
    if callable(source):
        return Suspect(name, _digest(cloudpickle.dumps(source)), function=source)
    if is_code(source):
        file, _, title = str(source).rpartition(":")
        if not callable(function := defined_in(Path(file), title, "--suspect")):
            raise InputError(f"{file} has no function {title!r}. Correct the suspect {name}.")
        return Suspect(name, _digest(Path(file).read_bytes() + title.encode()), function=function)
    if (path := Path(source)).is_dir():
        return None if run is None else _from_masks(name, path, run)
    if not path.is_file() or path.suffix == ".py":
        raise InputError(
            f"The suspect {name} is {source}, which is no picture, folder of masks or "
            "file.py:function. Correct that."
        )
    overlay = read_picture(path).convert("RGBA")
    if not 0 < np.asarray(overlay)[..., 3].mean() < 255:
        raise InputError(
            f"{path} is {'opaque' if overlay.getbbox() else 'transparent'} all over. An overlay "
            "shows the suspect on a transparent ground, so save it as a PNG file with one."
        )
    return Suspect(name, _digest(path.read_bytes()), overlay=overlay)


def _from_masks(name: str, folder: Path, run: StoredRun) -> Suspect:
    try:
        files = find_masks(run, folder, (), np.arange(run.plan.n_images), some_suffice=True)
    except InputError as error:
        cause = str(error).partition(" Add it,")[0]  # The rest is about --masks.
        raise InputError(f"Cannot use the masks of the suspect {name}. {cause}") from error
    images = np.flatnonzero(files.is_given())
    images = random_generator(run.plan.settings.seed, Stream.SUSPECT_PLACES).permutation(images)
    parts = []
    for image in images.tolist():
        if white := brightness_of(
            files.census(image).by_value(by_position=False).index.to_numpy()
        ).max():
            marked = files.read(image, (GRID, GRID), MaskLegend(int(white), {}, {1})) > 0
            parts.append(Outlines.of(np.array([image]), marked[None]))
        if len(parts) == _MAX_MASKS:
            break
    if not len((outlines := Outlines.joined(parts)).images):
        raise InputError(f"The masks in {folder} mark nothing. Mark the suspect {name} in white.")
    return Suspect(name, _digest(b"".join(each.tobytes() for each in outlines)), outlines=outlines)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
