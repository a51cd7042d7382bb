"""A workload for each task. All use the same backbone, with as little after it as will do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from benchmarks.workload import LAYERS, Workload
from eclad_rapids.sources.preprocessing import Preprocessing, normalise

_OUTPUTS = {"regression": 1, "segmentation": 3, "embedding": 0}  # The other tasks have 2.
_CALIBRATION_IMAGES = 16
_DETECTED_FROM = 0.97  # the quantile of the cells' scores


class Segmenter(nn.Module):
    """Scores each cell of a backbone's last map, and enlarges that to the image's size."""

    def __init__(self, backbone: nn.Module, n_outputs: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.fc = nn.Conv2d(backbone.num_features, n_outputs, 1)

    def cells(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.fc(self.backbone.forward_features(inputs))

    def forward(self, inputs: torch.Tensor) -> Any:
        return functional.interpolate(self.cells(inputs), inputs.shape[2:], mode="bilinear")


class CellScorer(Segmenter):
    def forward(self, inputs: torch.Tensor) -> Any:
        return self.cells(inputs)


class Detector(Segmenter):
    """Makes a box of each cell and class that scores over 5%."""

    def forward(self, inputs: torch.Tensor) -> Any:
        found = []
        for scores in self.cells(inputs).sigmoid():
            labels, y, x = (scores > 0.05).nonzero().T
            boxes = torch.stack([x, y, x + 1, y + 1], dim=1) * inputs.shape[2] / scores.shape[1]
            found.append({"boxes": boxes, "labels": labels, "scores": scores[labels, y, x]})
        return found


@dataclass(frozen=True, kw_only=True)
class TaskWorkload(Workload):
    """The AB images, and a random model whose last layer is shifted to give varied answers."""

    task: str
    method: str

    @property
    def _is_spatial(self) -> bool:
        return self.task in ("segmentation", "detection")

    @property
    def layers(self) -> tuple[str, ...]:
        own = (
            LAYERS[self.model] if self.method == "eclad" else ("act1", "layer1", "layer2", "layer3")
        )
        return tuple(f"backbone.{name}" for name in own) if self._is_spatial else own

    @property
    def backward_passes(self) -> int:
        """One for each of two classes, unless the evidence is only for the one that is given."""
        has_one = (self.task, self.method) == ("embedding", "evidence")
        return 1 if has_one or self.task == "regression" else 2

    @property
    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"task": self.task, "method": self.method, "layers": self.layers}
        if self.method == "evidence":
            options["n_concepts"] = None
        if self.task == "multilabel":
            options["targets"] = ["first", "second"]
        if self.task == "segmentation":  # Random weights show no background or activation.
            options |= {"class_map": {"first": 1, "second": 2}, "activation": "softmax"}
        return options

    def _built(self, detector: type[Segmenter]) -> nn.Module:
        torch.manual_seed(0)
        n_outputs = _OUTPUTS.get(self.task, 2)
        model = timm.create_model(self.model, num_classes=n_outputs, zero_init_last=False)
        if self._is_spatial:
            model = (detector if self.task == "detection" else Segmenter)(model, n_outputs)
        if self._head_file.exists():
            model.fc.load_state_dict(torch.load(self._head_file, weights_only=True))
        return model.eval().requires_grad_(False)

    def network(self) -> nn.Module:
        return self._built(Detector)

    def bare_network(self) -> nn.Module:
        return self._built(CellScorer)

    @property
    def _head_file(self) -> Path:
        return self.scratch / f"head-{self.task}.pt"

    def folder(self) -> Path:
        """Return the folder of images, or a manifest of made-up labels for them."""
        root = super().folder()
        if self.task not in ("multilabel", "regression"):
            return root
        table = pd.DataFrame({"path": sorted(root.rglob("*.jpg"))})
        values = np.random.default_rng(0).normal(size=(len(table), 2))
        labels = {"first": values[:, 0] > 0, "second": values[:, 1] > 0}
        manifest = root / f"{self.task}.csv"
        table = table.assign(**labels if self.task == "multilabel" else {"label": values[:, 0]})
        table.to_csv(manifest, index=False)
        return manifest

    def prepare(self) -> None:
        """Give each output a mean of 0 and a spread of 1. Call this before `network`."""
        if self.task == "embedding" or self._head_file.exists():
            return
        model, files = self.bare_network(), self._originals()[:_CALIBRATION_IMAGES]
        pixels = torch.from_numpy(np.stack([Image.open(file) for file in files]))
        outputs = model(normalise(Preprocessing(), pixels)).transpose(0, 1).flatten(1)
        centre = outputs.quantile(_DETECTED_FROM if self.task == "detection" else 0.5, dim=1)
        spread, head = outputs.std(dim=1), model.fc
        head.weight /= spread.view(-1, *[1] * (head.weight.ndim - 1))
        head.bias.sub_(centre).div_(spread)
        torch.save(head.state_dict(), self._head_file)
