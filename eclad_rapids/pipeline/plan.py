"""Everything about a run that is fixed before its first block."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from eclad_rapids.models.layers import Centres, Layer
from eclad_rapids.pipeline.settings import Settings
from eclad_rapids.pipeline.traits import Traits, traits_of
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.tasks.classification import CLASSIFIER
from eclad_rapids.tasks.head import Head
from eclad_rapids.tasks.logit_location import MAP, LogitLocation
from eclad_rapids.tasks.task import Task

_MAX_SLOTS = 6


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Holds a run's settings, layers and classes, and how its images are split into blocks."""

    settings: Settings
    preprocessing: Preprocessing
    layers: tuple[Layer, ...]
    class_names: tuple[str, ...]
    class_outputs: tuple[int, ...]
    n_images: int
    dtype: str
    scoring: str  # backward, forward, or none if the model has no answers to score
    block_size: int
    centres: tuple[Centres, ...] | None = None  # each layer's, if it is upsampled from them
    logit_location: LogitLocation = field(default_factory=LogitLocation)
    task: Task = CLASSIFIER

    @property
    def traits(self) -> Traits:
        return traits_of(self.settings.method)

    @property
    def head(self) -> Head:
        size, score = self.preprocessing.size, self.settings.target
        return self.task.head(self.task, self.class_outputs, self.logit_location, size, score)

    @property
    def labels_every_pixel(self) -> bool:
        """Whether the model is a segmenter that has no background."""
        location = self.logit_location
        return location.form == MAP and location.competes and location.background is None

    @property
    def n_blocks(self) -> int:
        return math.ceil(self.n_images / self.block_size)

    def rows(self, block: int) -> slice:
        """Return the positions in the run of a block's images."""
        return slice(block * self.block_size, min((block + 1) * self.block_size, self.n_images))

    def blocks_holding(self, images: np.ndarray) -> list[int]:
        """Return the blocks that hold the images at these positions in the run."""
        return np.unique(images // self.block_size).tolist()

    def indices_in_block(self, block: int, images: np.ndarray) -> range:
        """Return the indices into `images`, sorted positions in the run, that lie in a block."""
        rows = self.rows(block)
        return range(*np.searchsorted(images, [rows.start, rows.stop]))

    def output_name(self, output: int) -> str:
        """Return the class that an output stands for, or "output N" if it is none of the run's."""
        return self._class_of_output.get(output, f"output {output}")

    @cached_property
    def _class_of_output(self) -> dict[int, str]:
        return dict(zip(self.class_outputs, self.class_names, strict=True))

    def class_positions(self, outputs: np.ndarray) -> np.ndarray:
        """Return each output's position among the run's classes, or −1 if it is none of them."""
        return pd.Index(self.class_outputs).get_indexer(outputs)

    @property
    def n_classes(self) -> int:
        return len(self.class_names)

    @property
    def n_targets(self) -> int:
        """How many scores are differentiated. A regressor's two directions share one."""
        return len(self.task.targets or self.class_names)

    @property
    def n_slots(self) -> int:
        """For how many of an image's classes the evidence method looks for evidence, at most."""
        return 1 if self.task.is_exclusive else min(self.n_targets, _MAX_SLOTS)

    @property
    def n_channels(self) -> int:
        return sum(layer.channels for layer in self.layers)

    @property
    def coarsest_layer(self) -> int:
        """The position of the layer with the fewest cells, or of the last among equals."""
        cells = [layer.height * layer.width for layer in self.layers]
        return len(cells) - 1 - cells[::-1].index(min(cells))

    @property
    def n_pixels(self) -> int:
        return math.prod(self.preprocessing.size)

    @property
    def mask_bytes(self) -> int:
        """The most bytes that one image's labels or masks can take."""
        if not self.traits.overlapping:
            return self.n_pixels
        copies = self.n_classes if self.traits.concepts_per_class else 1
        return self.n_pixels * self.settings.n_concepts * copies

    @property
    def stores_lads(self) -> bool:
        return self.traits.uses_lads and self.settings.descriptors == "store"

    @property
    def stores_gradients(self) -> bool:
        return self.stores_lads and self.scoring == "backward"

    @property
    def activation_bytes(self) -> int:
        """The bytes of one image's activations, at the layers' own resolution."""
        return sum(math.prod(layer.shape) for layer in self.layers) * np.dtype(self.dtype).itemsize

    @property
    def map_bytes(self) -> int:
        """The bytes of one map with a value for each pixel of the model's input."""
        return self.n_pixels * np.dtype(self.dtype).itemsize
