"""Running a score's blocks, and what the stores of both scores hold."""

import copy
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from eclad_rapids._fallbacks import as_attribute, collecting_fallbacks
from eclad_rapids._files import StrPath
from eclad_rapids._progress import log
from eclad_rapids.errors import some_of
from eclad_rapids.execution.journal import Journal
from eclad_rapids.execution.pools import BlockRunner, InProcess, Pool, Task
from eclad_rapids.images.sources import ImageSource
from eclad_rapids.pipeline.budget import default_batch_size
from eclad_rapids.pipeline.score_setup import Setup, require_detections
from eclad_rapids.scores.worker import MetricJob, MetricWorker
from eclad_rapids.store.group import Store

NO_DETECTION = -1  # the output of an image in which a detector finds nothing


class MetricResult:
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

    def _announced(self) -> Self:
        for warning in self.warnings:
            log.warning("%s", warning)
        return self

    def _focus(self) -> pd.DataFrame:
        attributes, outputs = self._store.attributes, self.read("output")
        columns = {
            "model": np.repeat(attributes["model_names"], outputs.shape[1]),
            "name": self.read("image_name").tolist() * len(outputs),
            "label": [attributes["output_names"].get(str(output)) for output in outputs.ravel()],
            "confidence": self.read("confidence").ravel(),
        }
        return pd.DataFrame(columns)


def batch_and_block(images: ImageSource, pool: Pool, batch_size: int | None) -> tuple[int, int]:
    # Gradients reach down to the input here, which takes more memory than extraction does.
    usual = max(1, default_batch_size(pool.device, math.prod(images.preprocessing.size)) // 2)
    return batch_size or usual, min(batch_size or usual, math.ceil(len(images) / pool.size))


def run_blocks(
    store: Store,
    pool: Pool,
    setup: Setup,
    batch_size: int,
    worker: Callable[[MetricJob, str], MetricWorker],
    task: Task,
    position: int,
    extra: Any = None,
) -> dict[str, np.ndarray]:
    """`task(worker, block, position)` for the model at that position, with the records joined."""
    model = setup.source.for_workers(setup.module, same_process=isinstance(pool, InProcess))
    job = MetricJob(
        worker,
        model,
        setup.images,
        store.path,
        setup.label,
        setup.head(store.attributes["settings"]["target"]),
        batch_size,
        extra,
    )
    size = store.attributes["block_size"]
    journal = Journal.of(store)
    journal.forget_damaged(journal.damaged())

    def has_intact_maps(_stage: str, block: int) -> bool:
        rows = slice(block * size, (block + 1) * size)
        return "maps" not in store or store.is_intact("maps", position, rows)

    with collecting_fallbacks(), pool.session(job) as session:
        runner = BlockRunner(session, journal, math.ceil(len(setup.images) / size), has_intact_maps)
        records = runner.each(f"model-{position}", "Attributing", task, position)
    return {name: np.concatenate([r[name] for r in records if name in r]) for name in records[0]}


def write_focus(
    store: Store, setups: Sequence[Setup], records: Sequence[dict[str, np.ndarray]]
) -> dict[str, Any]:
    """Store what was explained in each image. Gives the attributes that go with it."""
    paths = [setup.card.weights or setup.card.name for setup in setups]
    short = [Path(path).name for path in paths]
    titles = short if len(set(short)) == len(short) else paths
    outputs, names = np.stack([record["output"] for record in records]), setups[0].images.names
    require_detections(outputs, titles)
    store.put_text("image_name", names, "image")
    store.put("output", outputs, "model", "image")
    store.put("confidence", np.stack([r["confidence"] for r in records]), "model", "image")
    store.put("box", np.stack([r["box"] for r in records]), "model", "image", "corner")
    warnings = setups[0].warnings
    for title, row in zip(titles, outputs, strict=True):
        if missed := [names[i] for i in np.flatnonzero(row == NO_DETECTION).tolist()]:
            warnings.append(
                f"{title} detects nothing in {len(missed)} of {len(row)} images, which are left "
                f"out: {some_of(missed, 10)}."
            )
    known = {
        str(o): setups[0].output_name(o)
        for o in np.unique(outputs[outputs != NO_DETECTION]).tolist()
    }
    return {
        "model_names": titles,
        "output_names": known,
        "warnings": warnings,
        "fallbacks": as_attribute(Journal.of(store).fallbacks()),
    }
