"""A real dataset with a cue planted in most images of one class, and the model that it teaches."""

import json
import time
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import eclad_rapids as eclad
from benchmarks.cues import HALVES
from eclad_rapids.models.loading import preprocessing_of
from eclad_rapids.sources.factory import open_source
from eclad_rapids.sources.files import ImageFiles
from eclad_rapids.sources.preprocessing import Preprocessing, normalise

CLEAN = "clean"  # in place of a cue's name
_CUES = HALVES["settings"] | HALVES["report"]
_CUED_SHARE, _STRENGTH = 0.9, 1.0


@dataclass(frozen=True)
class CuedData:
    """The folders `train` and `test` of `source`, with a cue in 90% of their first class."""

    source: Path
    cue: str
    seed: int
    size: int
    out: Path

    @property
    def folder(self) -> Path:
        return self.out / f"{self.source.resolve().name}-{self.size}-{self.cue}-{self.seed}"

    def _files(self, part: str) -> ImageFiles:
        files = open_source(self.source / part, None)
        return files.prepared_by(Preprocessing((self.size, self.size)), None)

    def _versions(self, files: ImageFiles, index: int) -> tuple[np.ndarray, np.ndarray, bool]:
        """Return an image without the cue and with it, and whether the dataset has the latter."""
        plain = files.read(index).pixels
        if self.cue == CLEAN:
            return plain, plain, False
        rng = np.random.default_rng([self.seed, zlib.crc32(files.names[index].encode())])
        has_cue = files.classes[index] == 0 and rng.random() < _CUED_SHARE
        cued = _CUES[self.cue].plant(plain.astype(float), _STRENGTH, rng)
        return plain, cued.clip(0, 255).round().astype(np.uint8), has_cue

    def images(self, part: str) -> Path:
        """Return a part's folder of class folders, and write it unless an earlier call has."""
        files = self._files(part)
        for index, name in enumerate(files.names):
            if not (file := (self.folder / part / name).with_suffix(".png")).exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                plain, cued, has_cue = self._versions(files, index)
                Image.fromarray(cued if has_cue else plain).save(file)
        return self.folder / part

    def weights(self) -> Path:
        """Return the weights of a ResNet-18, and train it unless an earlier call has."""
        if not (path := self.folder / "weights.safetensors").exists():
            images, start = self.images("train"), time.process_time()
            options = {"size": self.size, "seed": self.seed, "turns": True, "brightness": 0.3}
            eclad.train("resnet18", images, out=path, **options)
            path.with_suffix(".json").write_text(json.dumps(time.process_time() - start))
        return path

    def training_seconds(self) -> float:
        return json.loads(self.weights().with_suffix(".json").read_text())

    def pairs(self, part: str) -> tuple[torch.Tensor, np.ndarray]:
        """Return a part's (image, version, y, x, 3) pixels, plain and cued, and its classes."""
        files = self._files(part)
        pixels = np.array([self._versions(files, index)[:2] for index in range(len(files))])
        return torch.from_numpy(pixels), files.classes

    @cached_property
    def _test_pairs(self) -> tuple[torch.Tensor, np.ndarray]:
        return self.pairs("test")

    @torch.no_grad()
    def group_accuracies(self, model: torch.nn.Module) -> np.ndarray:
        """Return the accuracy on the test images, by class and by whether the cue is planted."""
        pixels, classes = self._test_pairs
        inputs = normalise(preprocessing_of(model), pixels.flatten(0, 1))
        answers = torch.cat([model(batch).argmax(dim=1) for batch in inputs.split(32)])
        is_right = answers.view(-1, 2).numpy() == classes[:, None]
        return np.array([is_right[classes == k].mean(axis=0) for k in np.unique(classes)])
