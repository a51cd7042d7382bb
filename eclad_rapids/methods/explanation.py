"""A run's concepts in new images."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from eclad_rapids._progress import track
from eclad_rapids.backend.device import choose_device, open_device, slices
from eclad_rapids.errors import InputError, require_range
from eclad_rapids.images.datasets import prepare
from eclad_rapids.images.decoding import open_picture
from eclad_rapids.images.folders import list_images
from eclad_rapids.images.masks import resize_labels
from eclad_rapids.images.sources import stack_pixels
from eclad_rapids.lads.importance import mean_or_zero
from eclad_rapids.methods import budget
from eclad_rapids.methods.eclad.engine import Concepts, Engine
from eclad_rapids.methods.inputs import is_path
from eclad_rapids.methods.plan import Plan
from eclad_rapids.methods.provenance import ModelRecord
from eclad_rapids.methods.regions import as_masks
from eclad_rapids.models.layers import trace
from eclad_rapids.models.loading import ModelSource, is_timm_name
from eclad_rapids.store.group import Store


@dataclass(frozen=True)
class Explanation:
    """Where the concepts are in one image, and how much they matter there."""

    name: str
    predicted: str
    """The class with the highest output, or "output N" if that is none of the run's classes."""
    labels: np.ndarray = field(repr=False)
    """Each pixel's concept, (y, x), at the image's own size."""
    area: pd.Series = field(repr=False)
    """The share of the image that each concept covers."""
    importance: pd.DataFrame = field(repr=False)
    """Local importance: the mean sensitivity of a concept's pixels (rows) to a class (columns)."""

    @property
    def masks(self) -> np.ndarray:
        """Boolean (concept, y, x), at the image's own size."""
        return as_masks(self.labels[None], len(self.area))[0]


def named_images(images: Any, pattern: str | None = None) -> list[tuple[str, Any]]:
    """Files are named by their path below the folder that holds them all, others by position."""
    is_batch = isinstance(images, torch.Tensor | np.ndarray) and images.ndim == 4
    found: list[Any] = []
    roots = []
    for item in images if is_batch or isinstance(images, list | tuple | Iterator) else [images]:
        if not is_path(item):
            found.append(item)
            continue
        path = Path(os.path.abspath(item))  # noqa: PTH100, since links should keep their names
        if not path.exists():
            raise InputError(f"{item} does not exist. Give image files or folders of them.")
        files = [path / name for name in list_images(path, pattern)] if path.is_dir() else [path]
        if not files:
            raise InputError(f"{item} holds no images. Give image files or folders of them.")
        found += files
        roots.append(path if path.is_dir() else path.parent)
    if not found:
        raise InputError("There are no images to explain. Give at least one.")
    root = os.path.commonpath(roots) if roots else ""
    return [
        (item.relative_to(root).as_posix() if isinstance(item, Path) else str(position), item)
        for position, item in enumerate(found)
    ]


def model_of_run(store: Store, plan: Plan, source: ModelSource) -> nn.Module:
    """A frozen copy of the run's model, refusing any other."""
    recorded = ModelRecord(**store.attributes["model"])
    if source.model is None and not is_timm_name(recorded.name):
        raise InputError(
            f"The run's model is {recorded.name}, and a store is never allowed to run code. "
            "Name it yourself with --model."
        )
    if not isinstance(source.model, nn.Module):
        source = ModelSource(source.model or recorded.name, source.weights or recorded.weights)
    module, card = source.load()
    record = ModelRecord.of(module, card, trace(module, plan.preprocessing))
    if changed := record.changes_from(recorded):
        raise InputError(
            f"Concepts hold only for the model that they came from, but {changed[0]}. "
            "Give the run's --model and --weights."
        )
    return module


def explain_images(
    store: Store,
    plan: Plan,
    source: ModelSource,
    named: Sequence[tuple[str, Any]],
    device_name: str,
    batch_size: int | None,
) -> Iterator[Explanation]:
    require_range("--batch-size", batch_size, 1)
    module = model_of_run(store, plan, source)
    concepts = Concepts(store.read("centroids"), store.read("channel_scale"))
    with closing(open_device(choose_device(device_name))) as device:
        batch_size = batch_size or budget.default_batch_size(device.kind, plan.n_pixels)
        engine = Engine(module, plan, device, batch_size)
        batches = slices(len(named), engine.batch_size)
        results = (e for rows in batches for e in _explain_batch(engine, concepts, named[rows]))
        yield from track(results, "Explaining", len(named))


def _explain_batch(
    engine: Engine, concepts: Concepts, named: Sequence[tuple[str, Any]]
) -> Iterator[Explanation]:
    plan = engine.plan

    def read(item: tuple[str, Any]) -> tuple[np.ndarray, tuple[int, int]]:
        name, image = item
        return prepare(
            open_picture(image) if isinstance(image, Path) else image, plan.preprocessing, name
        )

    arrays, sizes = zip(*engine.device.threads.map(read, named), strict=True)
    pixels = stack_pixels(arrays, engine.device)
    described = engine.describe(pixels, differentiate=plan.scoring == "backward")
    labels = engine.assign(described.activations, concepts)
    if plan.scoring == "backward":
        sums, counts = engine.score_maps(labels, described.sensitivities)
    else:
        sums, counts = engine.score_forward(labels, pixels, described.activations)
    (labels,) = engine.download([labels])
    index = pd.RangeIndex(counts.shape[1], name="concept")
    class_of = dict(zip(plan.class_outputs, plan.class_names, strict=True))
    for i, output in enumerate(described.predicted.tolist()):
        means = mean_or_zero(sums[i], counts[i][:, None])
        yield Explanation(
            name=named[i][0],
            predicted=class_of.get(output, f"output {output}"),
            labels=resize_labels(labels[i], sizes[i]),
            area=pd.Series(counts[i] / plan.n_pixels, index, name="area"),
            importance=pd.DataFrame(means, index, pd.Index(plan.class_names, name="class")),
        )
