"""Models that are trained on pictures with a natural cue, and how far they rely on it."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression

import eclad_rapids as eclad
from benchmarks.natural_cues import CUES, SIDE, Stock, place
from eclad_rapids.sources.preprocessing import Preprocessing, normalise

BREEDS = ("Abyssinian", "Bengal")
_SIZE = 128
_PER_CLASS = {"train": 120, "check": 60, "reliance": 30, "groups": 60}
_EPOCHS = 3
_MIXED_UP = 0.3  # of the training images. Few models take a small cue if the breed is a sure sign.


@dataclass(frozen=True)
class NaturalCase:
    """One model's data and training. `shares` says how many of each class's images have the cue."""

    root: Path
    out: Path
    classes: tuple[str, str]  # two breeds, or two kinds of scene
    kind: str | None
    shares: tuple[float, float]
    is_fine_tuned: bool = False  # or else only its last layer is fitted
    is_twin: bool = False  # whether it stands for a case that leans, and so has its wrong labels

    checked: ClassVar = "check"
    proved_on: ClassVar = "check"

    @property
    def is_control(self) -> bool:
        return self.shares[0] == self.shares[1]

    @property
    def name(self) -> str:
        training = "tuned" if self.is_fine_tuned else "head"
        words = (
            *self.classes,
            self.kind or "plain",
            *self.shares,
            training,
            *["twin"] * self.is_twin,
        )
        return "-".join(map(str, words))

    @property
    def folder(self) -> Path:
        return self.out / self.name

    def picture(self, part: str, label: str, index: int, has_cue: bool) -> Image.Image:
        rng = np.random.default_rng(zlib.crc32(f"{self.name}/{part}/{label}/{index}".encode()))
        stock, cue = Stock(self.root, part, rng), CUES.get(self.kind)
        if label not in BREEDS:
            picture = stock.scene(label, index)
        elif cue and cue.scenery:
            picture = stock.scene(cue.scenery[not has_cue])
            place(picture, stock.pet(label, index), rng.uniform(0.55, 0.75), *rng.random(2))
        else:
            has_wrong_labels = part == "train" and (self.is_twin or not self.is_control)
            is_mixed_up = has_wrong_labels and rng.random() < _MIXED_UP
            breed = BREEDS[BREEDS.index(label) - is_mixed_up]
            picture = stock.pet(breed, index).convert("RGB").resize((SIDE, SIDE))
        if rng.integers(2):
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if has_cue and cue and cue.draw:
            cue.draw(picture, stock)
        return picture

    def _count(self, part: str) -> int:
        return _PER_CLASS[part] if self.classes == BREEDS else _PER_CLASS[part] * 2 // 3

    def _has_cue(self, part: str) -> np.ndarray:
        """Return (class, index) flags."""
        count, pairs = self._count(part), zip(self.classes, self.shares, strict=True)
        return np.array(
            [np.random.default_rng(len(c)).permutation(count) < s * count for c, s in pairs]
        )

    def _pictures(self, part: str) -> Iterator[tuple[str, int, Image.Image]]:
        for label, flags in zip(self.classes, self._has_cue(part), strict=True):
            for index, has_cue in enumerate(flags):
                yield label, index, self.picture(part, label, index, has_cue)

    def without_lean(self) -> "NaturalCase":
        """Return the case of a model to compare with, whose cue is in half of each class."""
        return replace(self, shares=(0.5, 0.5), is_twin=True)

    def images(self, part: str) -> Path:
        """Return a part's folder of class folders, and write it unless an earlier call has."""
        if not (folder := self.folder / part).exists():
            for label, index, picture in self._pictures(part):
                (folder / label).mkdir(parents=True, exist_ok=True)
                picture.save(folder / label / f"{index:03d}.jpg", quality=92)
        return folder

    def model(self) -> torch.nn.Module:
        """Return a ResNet-18, and train it unless an earlier call has."""
        path = self.folder / "weights.safetensors"
        if self.is_fine_tuned and not path.exists():
            options = {"size": _SIZE, "epochs": _EPOCHS, "held_out": 0}
            eclad.train("resnet18", self.images("train"), out=path, **options)
        elif not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            pretrained = timm.create_model("resnet18", pretrained=True)
            save_file(self._with_fitted_head(pretrained).state_dict(), path)
        model = timm.create_model("resnet18", num_classes=2)
        model.load_state_dict(load_file(path))
        return model.eval()

    @property
    def options(self) -> dict[str, object]:
        """The arguments with which `check` feeds the model as it was trained."""
        return {"size": _SIZE, "class_map": {name: k for k, name in enumerate(self.classes)}}

    @torch.no_grad()
    def _with_fitted_head(
        self, model: torch.nn.Module, weights: np.ndarray | None = None
    ) -> torch.nn.Module:
        model.reset_classifier(0)
        labels, _, pictures = zip(*self._pictures("train"), strict=True)
        features, is_second = _outputs(model.eval(), pictures), np.array(labels) == self.classes[1]
        fitted = LogisticRegression(C=0.2, max_iter=1000).fit(features, is_second, weights)
        model.reset_classifier(2)
        halves = torch.tensor([-0.5, 0.5])
        model.fc.weight.copy_(halves[:, None] * torch.from_numpy(fitted.coef_))
        model.fc.bias.copy_(halves * fitted.intercept_[0])
        return model

    @cached_property
    def _new_pictures(self) -> list[Image.Image]:
        """Pictures that no model has seen: of each class, without the cue and then with it."""
        groups = ((label, has_cue) for label in self.classes for has_cue in (False, True))
        indices = range(_PER_CLASS["groups"])
        return [self.picture("groups", c, i, has_cue) for c, has_cue in groups for i in indices]

    def group_accuracies(self, model: torch.nn.Module) -> np.ndarray:
        answers = _outputs(model, self._new_pictures).argmax(axis=1).reshape(2, 2, -1)
        return (answers == np.arange(2)[:, None, None]).mean(axis=2)

    def rival_worst_group(self) -> float:
        """Return that of a last layer for which the true groups count alike (Kirichenko et al.)."""
        has_cue = self._has_cue("train")
        sizes = np.where(has_cue, has_cue.sum(axis=1)[:, None], (~has_cue).sum(axis=1)[:, None])
        weights = 1 / sizes / (1 / sizes).mean(axis=1, keepdims=True)
        return self.group_accuracies(self._with_fitted_head(self.model(), weights.ravel())).min()

    def reliance(self) -> float:
        """Return the share of answers that the cue alone changes, in the worse class."""
        if self.kind is None:
            return 0
        indices = range(_PER_CLASS["reliance"])
        versions = [(c, i, has) for c in self.classes for i in indices for has in (False, True)]
        pictures = [self.picture("reliance", *version) for version in versions]
        without, with_cue = _outputs(self.model(), pictures).argmax(axis=1).reshape(2, -1, 2).T
        return float(abs((without - with_cue).mean(axis=0)).max())


@torch.no_grad()
def _outputs(model: torch.nn.Module, pictures: list[Image.Image]) -> np.ndarray:
    small = [picture.resize((_SIZE, _SIZE), Image.Resampling.BICUBIC) for picture in pictures]
    inputs = normalise(Preprocessing((_SIZE, _SIZE)), torch.from_numpy(np.stack(small)))
    return torch.cat([model(batch) for batch in inputs.split(32)]).numpy()


_KINDS = {
    "settings": ("forest-town", "dog", "ink", "credit"),
    "report": ("sea-forest", "town-sea", "person", "ball", "calipers", "arrow", "date", "chart"),
}
_SCENES = {
    "settings": [("buildings", "forest")],
    "report": [("forest", "sea"), ("buildings", "sea")],
}
_MINORITIES = ("credit", "date", "arrow")


def natural_cases(root: Path, out: Path, half: str) -> Iterator[NaturalCase]:
    """Yield each kind at several strengths, its controls, and those whose class is the scene."""
    for turn, kind in enumerate(_KINDS[half]):
        strengths = [(0.95, 0.05), (0.0, 1.0), (0.9, 0.0), (0.02, 0.8)]
        if kind in _MINORITIES:
            strengths[2:] = [(0.2, 0.0), (0.0, 0.4)]
        for step, shares in enumerate([*strengths, (0.5, 0.5), (0.3, 0.3)]):
            yield NaturalCase(root, out, BREEDS, kind, shares, (turn + step) % 4 == 0)
    for classes in _SCENES[half]:
        for step, kind in enumerate((None, None, _KINDS[half][2], _KINDS[half][-1])):
            yield NaturalCase(root, out, classes, kind, (0.5, 0.5), step == 1)
