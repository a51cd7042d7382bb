"""Everything about a run that is fixed before its first block, and how a store records it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from eclad_rapids.images.preprocessing import Preprocessing
from eclad_rapids.lads.upsampling import Matrices
from eclad_rapids.models.interpolation import centred_matrices, upsampling_matrices
from eclad_rapids.models.layers import Centres, Layer
from eclad_rapids.models.logit_location import LogitLocation
from eclad_rapids.pipeline.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Plan:
    settings: Settings
    preprocessing: Preprocessing
    layers: tuple[Layer, ...]
    class_names: tuple[str, ...]
    class_outputs: tuple[int, ...]
    n_images: int
    dtype: str
    scoring: str  # backward or forward
    block_size: int
    centres: tuple[Centres, ...] | None = None  # each layer's, with --focus
    logit_location: LogitLocation = field(default_factory=LogitLocation)

    def to_attributes(self) -> dict[str, Any]:
        attributes = asdict(self)
        attributes["head"] = attributes.pop("logit_location")
        return attributes

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> "Plan":
        return cls(
            settings=Settings.from_json(attributes["settings"]),
            preprocessing=Preprocessing.from_json(attributes["preprocessing"]),
            layers=tuple(Layer(**layer) for layer in attributes["layers"]),
            class_names=tuple(attributes["class_names"]),
            class_outputs=tuple(attributes["class_outputs"]),
            centres=attributes["centres"] and tuple(map(tuple, attributes["centres"])),
            logit_location=LogitLocation.from_json(attributes.get("head", {})),
            **{name: attributes[name] for name in ("n_images", "dtype", "scoring", "block_size")},
        )

    @property
    def n_blocks(self) -> int:
        return math.ceil(self.n_images / self.block_size)

    def rows(self, block: int) -> slice:
        return slice(block * self.block_size, min((block + 1) * self.block_size, self.n_images))

    def blocks_holding(self, images: np.ndarray) -> list[int]:
        return np.unique(images // self.block_size).tolist()

    def part_in(self, block: int, images: np.ndarray) -> range:
        """Which of some sorted positions in the run lie in a block."""
        rows = self.rows(block)
        return range(*np.searchsorted(images, [rows.start, rows.stop]))

    def output_name(self, output: int) -> str:
        """Return the class that an output stands for, or "output N" if it is none of the run's."""
        return self._class_of_output.get(output, f"output {output}")

    @cached_property
    def _class_of_output(self) -> dict[int, str]:
        return dict(zip(self.class_outputs, self.class_names, strict=True))

    @property
    def n_classes(self) -> int:
        return len(self.class_names)

    @property
    def n_channels(self) -> int:
        return sum(layer.channels for layer in self.layers)

    @property
    def n_pixels(self) -> int:
        return math.prod(self.preprocessing.size)

    @property
    def mask_bytes(self) -> int:
        """Of one image's labels or masks, at most."""
        planes = {"eclad": 1, "ace": self.settings.n_concepts * self.n_classes}
        return self.n_pixels * planes.get(self.settings.method, self.settings.n_concepts)

    @property
    def stores_lads(self) -> bool:
        return self.settings.method == "eclad" and self.settings.descriptors == "store"

    @property
    def stores_gradients(self) -> bool:
        return self.stores_lads and self.scoring == "backward"

    @property
    def activation_bytes(self) -> int:
        """Of one image, at native resolution."""
        return sum(math.prod(layer.shape) for layer in self.layers) * np.dtype(self.dtype).itemsize

    @property
    def map_bytes(self) -> int:
        """Of one full-size map."""
        return self.n_pixels * np.dtype(self.dtype).itemsize

    @cached_property
    def matrices(self) -> list[Matrices]:
        how = (self.preprocessing.size, self.settings.upsample)
        grids = [(layer.height, layer.width) for layer in self.layers]
        if self.centres is None:
            return [upsampling_matrices(grid, *how, self.settings.align_corners) for grid in grids]
        return [centred_matrices(g, *how, c) for g, c in zip(grids, self.centres, strict=True)]
