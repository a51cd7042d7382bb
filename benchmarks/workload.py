"""The images and the model that every measurement shares."""

import io
import os
import random
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import timm
import torch
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids.models.layer_choice import PRESETS

LAYERS = {
    "resnet18": PRESETS["resnet18"],
    "resnet50": tuple(f"layer{i}" for i in (1, 2, 3, 4)),
}
_DISTINCT_PER_CLASS = 200
_PER_SHARD, _PER_ROW_GROUP = 2000, 100


def _write_shard(stem: Path, files: list[Path]) -> None:
    with tarfile.open(stem.with_suffix(".tar"), "w", format=tarfile.USTAR_FORMAT) as shard:
        for file in files:
            for suffix, content in (("jpg", file.read_bytes()), ("cls", file.parent.name.encode())):
                header = tarfile.TarInfo(f"{file.stem}.{suffix}")
                header.size = len(content)
                shard.addfile(header, io.BytesIO(content))


def _write_table(stem: Path, files: list[Path]) -> None:
    images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    table = pd.DataFrame({"image": images, "label": [int(file.parent.name) for file in files]})
    table.to_parquet(stem.with_suffix(".parquet"), row_group_size=_PER_ROW_GROUP)


@dataclass(frozen=True)
class Workload:
    """A benchmark's inputs: JPEG files of the synthetic AB set, and a model.

    The model has seeded random weights, so nothing is downloaded.
    """

    scratch: Path
    device: str
    images: int
    model: str = "resnet18"
    size: int = 224
    classes: int = 2
    concepts: int = 10
    packing: str = "files"  # or "shards" or "parquet"
    is_cold: bool = False  # whether the images are first dropped from the file cache

    @property
    def layers(self) -> tuple[str, ...]:
        return LAYERS[self.model]

    @property
    def backward_passes(self) -> int:
        return self.classes

    def network(self) -> torch.nn.Module:
        torch.manual_seed(0)
        model = timm.create_model(self.model, num_classes=self.classes, zero_init_last=False)
        return model.eval().requires_grad_(False)

    def bare_network(self) -> torch.nn.Module:
        """Return the network without any decoding of its output, which the floor leaves out."""
        return self.network()

    def folder(self) -> Path:
        """Return the folder of images, which the first call writes."""
        return self._copies("images", self._originals())

    def data(self) -> Path:
        """Return the images in their `packing`, which the first call writes in a random order."""
        folder = self.folder()
        root = folder if self.packing == "files" else Path(f"{folder}-{self.packing}")
        if not root.exists():
            root.mkdir()
            files = sorted(folder.rglob("*.jpg"))
            random.Random(0).shuffle(files)
            for start in range(0, len(files), _PER_SHARD):
                write = _write_shard if self.packing == "shards" else _write_table
                write(root / f"{start:07d}", files[start : start + _PER_SHARD])
        if self.is_cold:
            os.sync()
            for file in filter(Path.is_file, root.rglob("*")):
                with file.open("rb") as opened:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return root

    def masks(self) -> Path:
        """Return the folder of the images' masks, which the first call writes."""
        components = self.scratch / f"AB-{self.size}" / "components"
        paths = [components / p.parent.name / f"{p.stem}.png" for p in self._originals()]
        return self._copies("masks", paths)

    def _copies(self, kind: str, originals: list[Path]) -> Path:
        """Copy the originals into a folder for each class, and return the folders' parent.

        Beyond 400 images the pictures repeat, each time in a file of its own.
        """
        root = self.scratch / f"{self.images}-{kind}-{self.classes}-classes-{self.size}"
        if not root.exists():
            contents = [path.read_bytes() for path in originals]
            for index in range(self.images):
                path = root / f"{index % self.classes:04d}" / f"{index:07d}{originals[0].suffix}"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(contents[index % len(contents)])
        return root

    def _originals(self) -> list[Path]:
        """Return the AB set's JPEG files, which the first call draws."""
        root = self.scratch / f"AB-{self.size}"
        if not root.exists():
            data = eclad.synthesize("AB", root, per_class=_DISTINCT_PER_CLASS, size=self.size)
            for path in list(data.rglob("*.png")):
                Image.open(path).save(path.with_suffix(".jpg"), quality=90)
        return sorted(root.rglob("*.jpg"), key=lambda path: (path.stem[2:], path.stem))
