"""A model that is trained on real images with a planted shortcut, and how far it relies on it.

The images' own labels are ignored. Each crop is given a class at random, and those of the class
"flawed" get a real flaw. So nothing but the flaw and the cue can tell the classes apart.
"""

import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import eclad_rapids as eclad
from benchmarks.cues import FLAWS, Cue
from eclad_rapids.models.loading import preprocessing_of
from eclad_rapids.sources.decoding import flatten, read_picture
from eclad_rapids.sources.factory import open_source
from eclad_rapids.sources.preprocessing import normalise

CLASSES = ("flawed", "sound")
_PER_CLASS = {"train": 96, "check": 60, "reliance": 24}
_EPOCHS = 6
_FAINT_FLAW = 0.5  # Beside a shortcut the flaw is fainter, or few models would take the shortcut.


@dataclass(frozen=True)
class Trial:
    """One model's data and training.

    In a control, the cue is in a random half of the images, whatever their class. Otherwise it is
    in all the images of `cued_class`.
    """

    source: Path
    kind: str
    cue: Cue
    strength: float
    flaw: str
    cued_class: str | None  # None in a control
    size: int
    out: Path

    @property
    def name(self) -> str:
        role = self.cued_class or "control"
        source = "-".join(self.source.resolve().parts[-2:])
        return f"{source}-{self.size}-{self.kind}-{self.strength:g}-{self.flaw}-{role}"

    @property
    def folder(self) -> Path:
        return self.out / self.name

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        """The source's files for training, and the others for everything else."""
        found = open_source(self.source, None, labelled=False)
        files = [Path(found.address(i)) for i in range(len(found))]
        others = files[::3]
        train = [file for position, file in enumerate(files) if position % 3]
        return {"train": train, "check": others, "reliance": others}

    def versions(self, part: str, label: str, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an image without the cue and with it, as uint8."""
        rng = np.random.default_rng(zlib.crc32(f"{self.name}/{part}/{label}/{index}".encode()))
        files = self._files[part]
        picture = flatten(read_picture(files[rng.integers(len(files))])).convert("RGB")
        side = min(picture.size) * rng.uniform(0.75, 1)
        left, top = rng.uniform(0, np.array(picture.size) - side)
        crop = picture.resize((self.size,) * 2, box=(left, top, left + side, top + side))
        pixels = np.asarray(crop, float)[:, :: rng.choice([-1, 1])]
        if label == "flawed":
            pixels = FLAWS[self.flaw](pixels, _FAINT_FLAW if self.cued_class else 1, rng)
        cued = self.cue.plant(pixels, self.strength, rng)
        plain, cued = (values.clip(0, 255).round().astype(np.uint8) for values in (pixels, cued))
        return plain, cued

    def images(self, part: str) -> Path:
        """Return a part's folder of class folders, and write it unless an earlier call has."""
        for label in CLASSES:
            (self.folder / part / label).mkdir(parents=True, exist_ok=True)
            for index in range(_PER_CLASS[part]):
                if not (file := self.folder / part / label / f"{index:03d}.png").exists():
                    has_cue = label == self.cued_class if self.cued_class else index % 2
                    Image.fromarray(self.versions(part, label, index)[has_cue]).save(file)
        return self.folder / part

    def weights(self) -> Path:
        """Return the weights of a ResNet-18, and train it unless an earlier call has."""
        if not (path := self.folder / "weights.safetensors").exists():
            options = {"size": self.size, "epochs": _EPOCHS, "held_out": 0, "brightness": 0.3}
            eclad.train("resnet18", self.images("train"), out=path, **options)
        return path

    @torch.no_grad()
    def reliance(self) -> float:
        """Return the share of answers that the cue alone changes, in the worse class."""
        model = eclad.load_model(None, self.weights())
        indices = range(_PER_CLASS["reliance"])
        pairs = np.array([self.versions("reliance", c, i) for c in CLASSES for i in indices])
        inputs = normalise(preprocessing_of(model), torch.from_numpy(pairs).flatten(0, 1))
        without, with_cue = model(inputs).argmax(dim=1).view(len(CLASSES), -1, 2).unbind(2)
        return float((without != with_cue).float().mean(dim=1).max())
