"""The results of `consistency` and `fairness`, read from their stores."""

import copy
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from eclad_rapids._files import StrPath
from eclad_rapids.store.group import Store

NO_DETECTION = -1  # the output of an image in which a detector finds nothing


class ScoreResult:
    kind: ClassVar[str]

    def __init__(self, path: StrPath) -> None:
        """Open a finished store."""
        self._store = Store.open_finished(Path(path).absolute(), self.kind)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.path}>"

    @property
    def path(self) -> Path:
        return self._store.path

    @property
    def attributes(self) -> dict[str, Any]:
        return copy.deepcopy(self._store.attributes)

    @property
    def warnings(self) -> list[str]:
        return list(self._store.attributes["warnings"])

    @property
    def without_detection(self) -> list[str]:
        """The images that were left out because a detector found nothing in them."""
        return self.read("image_name")[(self.read("output") == NO_DETECTION).any(axis=0)].tolist()

    def read(self, name: str) -> np.ndarray:
        """One of the store's arrays, whole and checked."""
        return self._store.read(name)

    def _focus(self) -> pd.DataFrame:
        attributes, outputs = self._store.attributes, self.read("output")
        columns = {
            "model": np.repeat(attributes["model_names"], outputs.shape[1]),
            "name": self.read("image_name").tolist() * len(outputs),
            "label": [attributes["output_names"].get(str(output)) for output in outputs.ravel()],
            "confidence": self.read("confidence").ravel(),
        }
        return pd.DataFrame(columns)
