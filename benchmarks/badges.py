"""A workload whose model knows its classes, which the evidence method needs to find anything."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.linear_model import RidgeClassifier

from benchmarks.workload import Workload
from eclad_rapids.sources.preprocessing import Preprocessing, normalise


@dataclass(frozen=True)
class BadgeWorkload(Workload):
    """Images that hold their class's badge, a square of four colours, at a random place.

    The model's weights are random, except that its last layer is fitted to the images.
    """

    @property
    def layers(self) -> tuple[str, ...]:
        return ("act1", "layer1", "layer2", "layer3")

    @property
    def backward_passes(self) -> int:
        return 1

    @property
    def _head_file(self) -> Path:
        return self.scratch / f"head-{self.classes}.safetensors"

    def network(self) -> torch.nn.Module:
        model = super().network()
        model.fc.load_state_dict(load_file(self._head_file))
        return model

    def folder(self) -> Path:
        root = self.scratch / f"{self.images}-badges-{self.classes}"
        if not root.exists():
            backgrounds, side = self._originals(), self.size // 4
            badges = np.random.default_rng(0).integers(256, size=(self.classes, 2, 2, 3))
            for index in range(self.images):
                rng, k = np.random.default_rng([1, index]), index % self.classes
                picture = Image.open(backgrounds[rng.integers(len(backgrounds))])
                badge = Image.fromarray(badges[k].astype(np.uint8))
                corner = rng.integers(self.size - side, size=2).tolist()
                picture.paste(badge.resize((side, side), Image.Resampling.NEAREST), corner)
                (root / f"{k:04d}").mkdir(parents=True, exist_ok=True)
                picture.save(root / f"{k:04d}" / f"{index:07d}.jpg", quality=90)
        return root

    def prepare(self) -> None:
        """Write the images, and fit the last layer to them. Call this before `network`."""
        model, files = super().network(), sorted(self.folder().rglob("*.jpg"))
        model.fc = torch.nn.Identity()
        pixels = (torch.from_numpy(np.array(Image.open(file)))[None] for file in files)
        features = torch.cat([model(normalise(Preprocessing(), image)) for image in pixels])
        scale = features.std(dim=0).clamp(min=1e-3 * features.std())
        fit = RidgeClassifier().fit(features.double() / scale, [f.parent.name for f in files])
        weight = torch.tensor(np.atleast_2d(fit.coef_)).float() / scale
        bias = torch.tensor(fit.intercept_).float()
        if self.classes == 2:  # scikit-learn gives two classes a single score.
            weight, bias = torch.cat([-weight, weight]), torch.cat([-bias, bias])
        save_file({"weight": weight.contiguous(), "bias": bias}, self._head_file)
