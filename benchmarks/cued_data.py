"""A real dataset with a cue planted in most images of one class, and the model that it teaches."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from PIL import Image

import eclad_rapids as eclad
from benchmarks.cues import HALVES
from benchmarks.p_clarc import projected
from eclad_rapids.models.loading import preprocessing_of
from eclad_rapids.sources.factory import open_source
from eclad_rapids.sources.files import ImageFiles
from eclad_rapids.sources.preprocessing import Preprocessing, normalise

_CUES = HALVES["settings"] | HALVES["report"]
_CUED_SHARE, _STRENGTH = 0.9, 1.0


@dataclass(frozen=True)
class CuedData:
    """The folders `train` and `test` of `source`, with a cue in 90% of their first class."""

    source: Path
    kind: str
    seed: int
    size: int
    out: Path
    leans: bool = True  # or else the cue is in half of each class

    checked: ClassVar = "train"
    proved_on: ClassVar = "test"
    options: ClassVar[dict] = {}  # The weights say how to feed the model.

    @property
    def folder(self) -> Path:
        name = f"{self.source.resolve().name}-{self.size}-{self.kind}-{self.seed}"
        return self.out / (name if self.leans else f"{name}-no-lean")

    def without_lean(self) -> "CuedData":
        """Return the data of a model to compare with. One serves for all seeds."""
        return replace(self, seed=0, leans=False)

    def _files(self, part: str) -> ImageFiles:
        files = open_source(self.source / part, None)
        return files.prepared_by(Preprocessing((self.size, self.size)), None)

    def _versions(self, files: ImageFiles, index: int) -> tuple[np.ndarray, np.ndarray, bool]:
        """Return an image without the cue and with it, and whether the dataset has the latter."""
        plain = files.read(index).pixels
        rng = np.random.default_rng([self.seed, zlib.crc32(files.names[index].encode())])
        share = _CUED_SHARE * (files.classes[index] == 0) if self.leans else 0.5
        has_cue = share > 0 and rng.random() < share
        cued = _CUES[self.kind].plant(plain.astype(float), _STRENGTH, rng)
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
            options = {"size": self.size, "seed": self.seed, "turns": True, "brightness": 0.3}
            eclad.train("resnet18", self.images("train"), out=path, **options)
        return path

    def model(self) -> torch.nn.Module:
        return eclad.load_model(None, self.weights())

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

    def rival_worst_group(self) -> float:
        """Return P-ClArC's, given the true cue and the best layer for the test."""
        model, (pixels, classes) = self.model(), self.pairs("train")
        versions = pixels[classes == 0][:48].unbind(1)
        plain, cued = (normalise(preprocessing_of(model), each) for each in versions)
        corrected = (projected(model, f"layer{stage}", cued, plain) for stage in range(1, 5))
        return max(self.group_accuracies(each).min() for each in corrected)
